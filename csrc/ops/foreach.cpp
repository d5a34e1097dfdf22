// The op under `foreach`: many calls of `singe::fused_`, in a few launches.
//
// Calls come in groups that share a program. A group's operands are its destinations, its tensors
// and then its numbers. Operand `k` of its call `i` is item `starts[k] + i * steps[k]` of `tensors`
// or of `numbers`. The op returns the new results of each call in turn. If the calls may depend on
// each other, or a tensor is not plain, it does nothing and returns None.
//
// It records no gradients, and no graph holds it, so it may change.
#include <deque>

#include "apply/job.h"
#include "backend/batcher.h"
#include "program/parser.h"

namespace singe {
namespace {

// Where the operands of one call are.
struct Places {
  const Program* program;
  size_t destinations, tensors;  // how many of `items`, and numbers follow
  c10::SmallVector<size_t, 16> items;
};

std::vector<Places> find_places(Arguments groups, size_t tensors, size_t numbers) {
  std::vector<Places> calls;
  for (const IValue& group : groups) {
    const Arguments fields = group.toTupleRef().elements();
    const Program& program = parse_program(fields[0].toStringRef());
    const size_t count = fields[1].toInt(), destinations = fields[2].toInt();
    const std::vector<int64_t> starts = fields[3].toIntVector(), steps = fields[4].toIntVector();
    SINGE_REQUIRE(destinations <= program.outputs.size() && starts.size() == steps.size() &&
                      starts.size() == destinations + program.inputs.size(),
                  "expected a start and a step for each destination and each input");
    const size_t own_numbers =
        std::ranges::count_if(program.inputs, is_given_a_number, &ProgramInput::kind);
    for (size_t call = 0; call < count; ++call) {
      Places& places = calls.emplace_back(
          Places{&program, destinations, program.inputs.size() - own_numbers, {}});
      for (size_t k = 0; k < starts.size(); ++k) {
        places.items.push_back(starts[k] + call * steps[k]);
        SINGE_REQUIRE(places.items.back() < (k + own_numbers < starts.size() ? tensors : numbers),
                      "expected each operand among the tensors and the numbers");
      }
    }
  }
  return calls;
}

bool is_plain(const Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.is_conj() && !tensor.is_neg() && is_concrete(tensor);
}

// Whether what a call writes is touched only by that call, and only as that very item.
bool are_independent(std::span<const Places> calls, Arguments tensors) {
  struct Span {
    const void* space;  // meta tensors have an address only within their storage
    uintptr_t begin, end;
    const Places* user = nullptr;
    bool is_shared = false, is_written = false;
  };
  std::vector<Span> spans;
  spans.reserve(tensors.size());
  for (const IValue& item : tensors) {
    const Tensor& tensor = item.toTensor();
    if (!is_plain(tensor)) return false;
    const uintptr_t begin = view_of(tensor, 0).address;  // which refuses a freed storage
    const size_t bytes =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
    spans.push_back({tensor.is_meta() ? tensor.storage().unsafeGetStorageImpl() : nullptr, begin,
                     begin + bytes});
  }
  for (const Places& call : calls) {
    for (size_t k = 0; k < call.destinations + call.tensors; ++k) {
      Span& span = spans[call.items[k]];
      span.is_shared |= span.user && span.user != &call;
      span.is_written |= k < call.destinations;
      span.user = &call;
      if (span.is_shared && span.is_written) return false;
    }
  }
  std::erase_if(spans, [](const Span& span) { return span.begin == span.end; });
  std::ranges::sort(spans, {}, [](const Span& span) { return std::pair(span.space, span.begin); });
  uintptr_t touched_to = 0, written_to = 0;
  for (const void* space = nullptr; const Span& span : spans) {
    if (std::exchange(space, span.space) != span.space) touched_to = written_to = 0;
    if (span.begin < (span.is_written ? touched_to : written_to)) return false;
    touched_to = std::max(touched_to, span.end);
    if (span.is_written) written_to = span.end;
  }
  return true;
}

// One call, checked and with its results made.
struct Member {
  Member(const Places& places, Arguments tensors, Arguments numbers)
      : operands(picked(places, tensors, numbers)),
        destinations(Arguments(operands).slice(0, places.destinations)),
        application(with_operands(*places.program,
                                  Arguments(operands).slice(places.destinations, places.tensors),
                                  Arguments(operands).slice(places.destinations + places.tensors))),
        call({}, destinations, false),
        job(call, application) {}

  static c10::SmallVector<IValue, 16> picked(const Places& places, Arguments tensors,
                                             Arguments numbers) {
    c10::SmallVector<IValue, 16> values;
    for (const size_t item : places.items)
      values.push_back(
          (values.size() < places.destinations + places.tensors ? tensors : numbers)[item]);
    return values;
  }

  c10::SmallVector<IValue, 16> operands;
  Arguments destinations;
  Application application;
  Call call;
  Job job;
};

IValue run_all(Arguments groups, Arguments tensors, Arguments numbers) {
  const std::vector<Places> calls = find_places(groups, tensors.size(), numbers.size());
  if (!are_independent(calls, tensors)) return {};
  const at::AutoDispatchBelowADInplaceOrView below;
  std::deque<Member> members;
  for (const Places& places : calls) members.emplace_back(places, tensors, numbers);
  // For an inference tensor this raises torch's own error, so it comes before the writes.
  for (const Member& member : members) {
    for (const IValue& written : member.destinations)
      torch::autograd::impl::bump_version(written.toTensor());
  }
  Batcher batcher;
  c10::List<Tensor> results;
  for (const Member& member : members) {
    member.job.compute(&batcher);
    for (size_t at = member.destinations.size(); at < member.call.results.size(); ++at)
      results.push_back(member.call.results[at]);
  }
  batcher.flush();
  return results;
}

void foreach (const c10::OperatorHandle&, torch::jit::Stack * stack) {
  const Arguments lists = torch::jit::last(*stack, 3);
  IValue results;
  with_errors_named("fused_", [&] {
    results = run_all(lists[0].toListRef(), lists[1].toListRef(), lists[2].toListRef());
  });
  torch::jit::drop(*stack, 3);
  stack->push_back(std::move(results));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_singe, library) {
  // A group is its program, how many calls and destinations it has, its starts and its steps.
  library.def(
      "foreach((str, int, int, int[], int[])[] groups, Tensor(a!)[] tensors, Scalar[] numbers) -> "
      "Tensor[]?",
      torch::CppFunction::makeFromBoxedFunction<foreach>());
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})
    library.impl("foreach", torch::dispatch(key, torch::CppFunction::makeFallthrough()));
}

}  // namespace singe
