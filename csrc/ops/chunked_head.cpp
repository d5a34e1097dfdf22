#include "ops/chunked_head.h"

#include "backend/backend.h"
#include "program/algebra.h"

namespace singe {
namespace {

using namespace algebra;
using enum Head::Parameter;

// Fewer logits than this are not worth dividing.
constexpr int64_t kSmallBytes = 256 << 20;

// Each chunk reads the whole weight twice, and a chunk that adds to its gradient moves four times
// as much again. These many tokens hide that behind the arithmetic.
int64_t most_tokens_in_chunk(const Head& head) { return head.wanted[kWeight] ? 4096 : 2048; }

// Whether a float32 sum of the weight's gradient takes memory that matters.
bool has_large_gradient(const Head& head) {
  return head.wanted[kWeight] &&
         (head.chunk || SINGE_KNOWN((head.weight.sym_numel() * 4).sym_gt(kSmallBytes)));
}

// Into `chunks` of whole tiles. With other sizes, the matmul of the input's gradient left
// multiprocessors idle, and took up to 25% longer on an H100.
int64_t divide_tokens(int64_t tokens, int64_t chunks) {
  constexpr int64_t kTokenMultiple = 512;
  return std::min(round_up(divide_up(tokens, chunks), kTokenMultiple), tokens);
}

int64_t tokens_in_chunk(const Head& head) {
  if (head.chunk) return *head.chunk;
  const int64_t tokens = head.target.numel(), hidden = head.weight.size(1);
  const int64_t small = kSmallBytes / (head.weight.size(0) * head.weight.element_size());
  if (tokens <= small) return std::max<int64_t>(tokens, 1);
  // The backward pass copies the weight's gradient, so logits of its size add little to the peak.
  if (has_bfloat16_gradient(head)) return divide_tokens(tokens, tokens * 4 <= hidden * 5 ? 1 : 2);
  // Smaller chunks make room for a float32 sum.
  const int64_t fewest = has_large_gradient(head) ? 3 : 2;
  const int64_t most = std::max(most_tokens_in_chunk(head), small);
  return divide_tokens(tokens, std::max(divide_up(tokens, most), fewest));
}

// Rows start at multiples of 128 bytes. cuBLAS is several times slower for rows that are unaligned.
Tensor allocate_logits(const Head& head, int64_t tokens) {
  const int64_t classes = head.weight.size(0), line = 128 / head.weight.element_size();
  const Shape shape = {{tokens, classes}, {round_up(classes, line), 1}};
  return allocate(shape, head.weight.scalar_type(), head.weight.device());
}

// `out = a @ b`, or `out += a @ b`, where `out` may be float32 beside halves.
void multiply(Tensor out, const Tensor& a, const Tensor& b, bool adds) {
  const ScalarType dtype = out.scalar_type();
  if (dtype != a.scalar_type() && out.is_cuda()) {  // no other device has this overload
    at::addmm_out(out, out, a, b, dtype, /*beta=*/adds ? 1 : 0);
  } else {
    out.addmm_(a.to(dtype), b.to(dtype), /*beta=*/adds ? 1 : 0);
  }
}

// As many classes as a matmul takes whose logits are only passing through.
int64_t classes_in_slice(const Head& head) { return head.chunk.value_or(8192); }

struct Slice {
  int64_t start, count;

  Tensor of(const Tensor& tensor, int dim) const { return tensor.narrow(dim, start, count); }
};

// The classes in slices of up to `most`. cuBLAS took 4 to 7 times as long for GPT-2's 50,257 on an
// H100, so those past the last multiple of 8 get a slice of their own.
std::vector<Slice> slices_of(const Head& head, int64_t most = INT64_MAX) {
  const int64_t classes = head.weight.size(0);
  const int64_t aligned = classes > head.chunk.value_or(4096) ? classes / 8 * 8 : classes;
  std::vector<Slice> slices;
  for (int64_t start = 0; start < classes; start += slices.back().count)
    slices.push_back({start, std::min(most, (start < aligned ? aligned : classes) - start)});
  return slices;
}

// torch has cuBLAS add a bias before it rounds only if the result is contiguous. Added afterwards,
// a bias is rounded the same way for most tokens, and that error does not average out.
void project(const Head& head, const Tensor& x, Tensor logits) {
  if (!head.bias.defined()) {
    for (const Slice slice : slices_of(head)) {
      Tensor out = slice.of(logits, 1);
      at::mm_out(out, x, slice.of(head.weight, 0).t());
    }
  } else if (logits.is_contiguous()) {
    at::addmm_out(logits, head.bias, x, head.weight.t());
  } else {
    for (const Slice slice : slices_of(head, classes_in_slice(head))) {
      copy_into(slice.of(logits, 1),
                at::addmm(slice.of(head.bias, 0), x, slice.of(head.weight, 0).t()));
    }
  }
}

// The weight's gradient from those of two chunks' logits. It overwrites the `first`, which lies
// transposed at the start of its rows.
void multiply_two_chunks(const Head& head, const Tensor& gradient, const Tensor& first,
                         const Tensor& second, const Tensor& input) {
  const int64_t most = std::min(classes_in_slice(head), gradient.size(0));
  const Tensor buffer = gradient.new_empty({input.size(0), most});
  for (const Slice slice : slices_of(head, most)) {
    const Tensor both = buffer.narrow(1, 0, slice.count);
    copy_into(both.slice(0, 0, first.size(0)), slice.of(first, 1));
    copy_into(both.slice(0, first.size(0)), slice.of(second, 1));
    multiply(slice.of(gradient, 0), both.t(), input, false);
  }
}

// The upstream gradient that the forward pass assumes. It also writes `factor`, which corrects for
// that. A mean's own is assumed, so that a plain `backward()` has next to nothing to correct. For
// float16 it is as large as fits, since the loss scale is not known yet and small terms must
// survive.
Tensor assumed_upstream(const Head& head, const Tensor& divisor, const Tensor& factor) {
  const DType dtype = dtype_of(head.input.scalar_type());
  const bool is_mean = head.options.reduction == Reduction::kMean;
  const auto build = [=](Builder& builder, Input divisor, Input largest_weight) {
    const Value one = apply(Op::expand, builder.cast(builder.real(1), divisor.dtype), divisor);
    const Value exact = is_mean ? where(equal(divisor, 0), 0.0, one / divisor) : one;
    Value assumed = builder.cast(builder.cast(is_mean ? one / divisor : one, dtype), divisor.dtype);
    if (dtype == DType::F16) assumed = one * 0x1p14;
    if (largest_weight) assumed = assumed / where(largest_weight > 0, largest_weight, 1.0);
    builder.output(exact / assumed);
    builder.output(assumed);
  };
  const Tensor largest_weight = dtype == DType::F16 && head.class_weight.defined()
                                    ? head.class_weight.abs().max().to(at::kFloat)
                                    : Tensor();
  return evaluate(formula({divisor, largest_weight}, build, int(dtype) * 2 + is_mean), {factor})[1];
}

}  // namespace

// A float32 sum would be larger than all the logits of a small batch. There the first of two chunks
// waits in the memory of a bfloat16 gradient, which one matmul then writes. Adding to it would
// round too often, and float16 lacks the range.
bool has_bfloat16_gradient(const Head& head) {
  const SymInt tokens = head.target.sym_numel();
  return head.weight.scalar_type() == at::kBFloat16 && has_large_gradient(head) &&
         SINGE_KNOWN(tokens.sym_le(head.weight.sym_size(1) * 2)) &&
         (!head.chunk || SINGE_KNOWN(tokens.sym_le(2 * *head.chunk)));
}

void compute_in_chunks(const Head& head, const Tensor& loss, const Tensor& factor,
                       const Tensors& gradients) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t tokens = head.target.numel(), hidden = head.weight.size(1);
  const Tensor input = head.input.reshape({tokens, hidden});
  const auto column = [&](ScalarType type) {
    return allocate(dense_shape({tokens, 1}), type, loss.device());
  };
  const Rows rows = {column(label_dtype(head.weight.size(0))), column(loss.scalar_type()),
                     column(input.scalar_type()), column(loss.scalar_type())};
  const Tensor divisor = loss.new_empty({});
  const CrossEntropy entropy("linear_cross_entropy", head.options, head.target.reshape({tokens, 1}),
                             rows, head.class_weight, head.weight.size(0), divisor);

  const bool differentiates = std::ranges::count(head.wanted, true);
  Tensor upstream;
  if (head.upstream.defined()) {
    upstream = head.upstream.reshape({tokens, 1});
    factor.fill_(1);
  } else if (factor.defined()) {
    upstream = assumed_upstream(head, divisor, factor);
  }

  int64_t chunk = tokens_in_chunk(head);
  Tensor waiting;  // the first chunk's logits
  if (chunk < tokens && has_bfloat16_gradient(head)) {
    chunk = std::min(chunk, hidden);
    waiting = gradients[kWeight].narrow(1, 0, chunk).t();
  }
  const Tensor buffer = allocate_logits(head, chunk);
  for (int64_t start = 0; start < std::max<int64_t>(tokens, 1); start += chunk) {
    const int64_t count = std::min(chunk, tokens - start);
    const Tensor x = input.narrow(0, start, count);
    const Tensor logits = waiting.defined() && start == 0 ? waiting : buffer.narrow(0, 0, count);
    project(head, x, logits);
    entropy.measure(logits, start, differentiates ? upstream : Tensor());
    if (!differentiates) continue;

    // From here on the logits hold their gradient.
    for (const Slice slice : slices_of(head)) {
      const Tensor part = slice.of(logits, 1);
      if (head.wanted[kInput]) {
        const Tensor out = gradients[kInput].view({tokens, hidden}).narrow(0, start, count);
        multiply(out, part, slice.of(head.weight, 0), slice.start > 0);
      }
      if (head.wanted[kWeight] && !waiting.defined())
        multiply(slice.of(gradients[kWeight], 0), part.t(), x, start > 0);
    }
    if (waiting.defined() && start > 0)
      multiply_two_chunks(head, gradients[kWeight], waiting, logits, input);
    if (head.wanted[kBias]) {
      const Tensor sum = sum_over(logits, 0b10, false, loss.scalar_type());
      start > 0 ? gradients[kBias].add_(sum) : gradients[kBias].copy_(sum);
    }
  }
  entropy.finish(head.options.reduction == Reduction::kNone ? loss.view(tokens) : loss);
}

}  // namespace singe
