#include "plan/sample.h"

#include "backend/backend.h"
#include "dispatch/definition.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

// The arguments of a call. A filter that is not given has the value at which it removes nothing.
struct Sample {
  explicit Sample(Arguments arguments)
      : logits(arguments[0].toTensor()),
        temperature(arguments[1].toDouble()),
        top_k(arguments[2].isNone() ? SymInt(0) : arguments[2].toSymInt()),
        top_p(arguments[3].toOptional<double>().value_or(1)),
        min_p(arguments[4].toOptional<double>().value_or(0)),
        generator(arguments[5].toOptional<at::Generator>()) {}

  const Tensor& logits;
  double temperature;
  SymInt top_k;
  double top_p, min_p;
  std::optional<at::Generator> generator;
};

void check(const Sample& sample) {
  const auto& [logits, temperature, top_k, top_p, min_p, generator] = sample;
  SINGE_REQUIRE(logits.dim() == 2, "expected logits of shape [batch, vocabulary], but got ",
                logits.sym_sizes());
  const SymInt vocabulary = logits.sym_size(1);
  SINGE_REQUIRE(vocabulary.sym_gt(0), "expected logits of at least one token, but got shape ",
                logits.sym_sizes());
  SINGE_REQUIRE_AS(Unsupported, is_in(dtype_of(logits.scalar_type()), kFloat),
                   "expected floating-point logits, but got ", name_of(logits.scalar_type()));
  SINGE_REQUIRE_AS(BadValue, temperature > 0 && std::isnormal(float(temperature)),
                   "expected a positive temperature in the range of float32, but got ", temperature,
                   temperature == 0 ? "; for greedy decoding, use argmax" : "");
  SINGE_REQUIRE_AS(BadValue, top_k.sym_ge(0), "expected top_k of at least 0, but got ", top_k);
  for (const auto& [name, p] : {std::pair("top_p", top_p), std::pair("min_p", min_p)})
    SINGE_REQUIRE_AS(BadValue, 0 <= p && p <= 1, "expected ", name, " in [0, 1], but got ", p);
  SINGE_REQUIRE(
      !generator || logits.is_meta() || generator->device().type() == logits.device().type(),
      "expected a generator for ", logits.device(), ", but got one for ", generator->device());
}

// What `torch.multinomial` divides the probabilities by, before it takes their argmax.
Tensor draw_noise(const Sample& sample) {
  const Tensor& logits = sample.logits;
  const Tensor noise =
      allocate(dense_shape(Sizes(logits.sym_sizes())), at::kFloat, logits.device());
  return noise.is_meta() ? noise : noise.exponential_(1, sample.generator);
}

void solve(Backend& backend, const Sample& sample, const Tensor& drawn) {
  const Tensor& logits = sample.logits;
  const int64_t vocabulary = logits.size(1), top_k = sample.top_k.expect_int();
  SINGE_REQUIRE(vocabulary <= kLargestVocabulary, "expected logits of at most ", kLargestVocabulary,
                " tokens, but got ", vocabulary);
  if (drawn.numel() == 0) return;
  const View logits_view = view_of(logits, 2);  // it may refuse, so before the generator moves
  const Tensor noise = draw_noise(sample);
  const Filters filters = {.inverse_temperature = float(1 / sample.temperature),
                           .top_k = uint32_t(top_k < vocabulary ? top_k : 0),
                           .top_p = float(sample.top_p),
                           .log_min_p = float(std::log(sample.min_p))};
  backend.solve(Sampling{.dtype = dtype_of(logits.scalar_type()),
                         .rows = logits.size(0),
                         .vocabulary = vocabulary,
                         .logits = logits_view,
                         .noise = view_of(noise, 2),
                         .drawn = view_of(drawn, 1),
                         .filters = filters},
                logits.device());
}

Tensor sample_portably(const Sample& sample) {
  Tensor scores = sample.logits.to(at::kFloat) / sample.temperature;
  const Tensor max = scores.amax(-1, true);
  const auto remove = [&](const Tensor& mask) { scores = scores.masked_fill(mask, -INFINITY); };
  if (sample.top_k > 0 && sample.top_k < scores.sym_size(1))
    remove(scores < std::get<0>(scores.topk_symint(sample.top_k)).slice(-1, -1));
  if (sample.top_p < 1) {
    const auto [sorted, order] = scores.sort(/*stable=*/true, -1, /*descending=*/false);
    const Tensor in_tail = sorted.softmax(-1).cumsum(-1) <= 1 - sample.top_p;
    in_tail.select(-1, -1).fill_(false);
    remove(in_tail.scatter(-1, order, in_tail));
  }
  if (sample.min_p > 0) remove((scores - max).exp() < sample.min_p);
  const Tensor winners = (scores.softmax(-1) / draw_noise(sample)).argmax(-1);
  return at::where(max.squeeze(-1).isfinite(), winners, 0);
}

void sample(Call& call) {
  const Sample sample(call.arguments);
  check(sample);
  const Tensor& logits = sample.logits;
  const Tensor drawn =
      call.result(dense_shape({logits.sym_size(0)}), at::kLong, logits.device(), {{&logits}});
  solve_or_decompose(
      logits.device(), [&](Backend& backend) { solve(backend, sample, drawn); },
      [&] { drawn.copy_(sample_portably(sample)); });
}

}  // namespace

void define_sample(Registry& registry) {
  registry.define({.name = "sample",
                   .overload = "",
                   .parameters = "Tensor logits, *, float temperature=1.0, SymInt? top_k=None, "
                                 "float? top_p=None, float? min_p=None, Generator? generator=None",
                   .run = sample,
                   .is_random = true});
}

}  // namespace singe
