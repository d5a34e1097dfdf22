#include "dispatch/dispatch_keys.h"

#include "dispatch/autograd.h"

namespace singe {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// The stack of one call, seen through its op's schema.
struct Frame {
  Frame(const Definition& definition, const c10::OperatorHandle& op, Stack& stack)
      : schema(op.schema()),
        stack(stack),
        arguments(torch::jit::last(stack, schema.arguments().size())) {
    if (definition.writes == Writes::kOut) {
      destinations = arguments.slice(arguments.size() - 1);
      arguments = arguments.slice(0, arguments.size() - 1);
    } else if (definition.writes == Writes::kGiven) {
      const auto is_written = [](const c10::Argument& a) { return a.alias_info() != nullptr; };
      const auto first = std::ranges::find_if(schema.arguments(), is_written);
      destinations = arguments.slice(first - schema.arguments().begin(),
                                     std::ranges::count_if(schema.arguments(), is_written));
      if (destinations[0].isList()) destinations = destinations[0].toListRef();
    }
  }

  // `results` start with the destinations, which a schema returns only if it has one result.
  void finish(c10::ArrayRef<Tensor> results) {
    const size_t written = destinations.size();
    torch::jit::drop(stack, schema.arguments().size());
    if (schema.returns().empty()) return;
    if (schema.returns()[0].type()->kind() == c10::TypeKind::ListType) {
      stack.emplace_back(c10::List<Tensor>(results.slice(written)));
    } else {
      stack.insert(stack.end(), results.begin(), results.end());
    }
  }

  const c10::FunctionSchema& schema;
  Stack& stack;
  Arguments arguments, destinations;
};

// `place` names the argument.
template <class... Place>
void require_plain(const IValue& value, const Place&... place) {
  if (!value.isTensor()) return;
  const Tensor& tensor = value.toTensor();
  // Python lets None through for any tensor.
  SINGE_REQUIRE(tensor.defined(), "expected a tensor for ", place..., ", but got None");
  SINGE_REQUIRE_AS(
      Unsupported, tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
      "expected a plain strided tensor for ", place..., ", but got ", tensor.toString());
}

void require_plain_tensors(const c10::FunctionSchema& schema, const Stack& stack) {
  const Arguments values = torch::jit::last(stack, schema.arguments().size());
  for (size_t index = 0; index < values.size(); ++index) {
    const std::string& name = schema.arguments()[index].name();
    require_plain(values[index], name);
    const Arguments list = values[index].isList() ? values[index].toListRef() : Arguments();
    for (size_t at = 0; at < list.size(); ++at) require_plain(list[at], name, '[', at, ']');
  }
}

void run(const Definition& definition, const c10::OperatorHandle& op, c10::DispatchKeySet,
         Stack& stack) {
  Frame frame(definition, op, stack);
  Call call(frame.arguments, frame.destinations, definition.writes == Writes::kOut);
  with_errors_named(definition.name, [&] {
    require_plain_tensors(frame.schema, stack);
    definition.run(call);
  });
  frame.finish(call.results);
}

void lower(const Definition& definition, const c10::OperatorHandle& op, c10::DispatchKeySet,
           Stack& stack) {
  const Frame frame(definition, op, stack);
  Stack lowered;
  with_errors_named(definition.name, [&] {
    lowered = definition.lower(Call(frame.arguments, frame.destinations, false));
  });
  torch::jit::drop(stack, frame.schema.arguments().size());
  stack.insert(stack.end(), lowered.begin(), lowered.end());
}

void differentiate(const Definition& definition, const c10::OperatorHandle& op,
                   c10::DispatchKeySet keys, Stack& stack) {
  const auto redispatch = [&] {
    const at::AutoDispatchBelowAutograd below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
  };
  const Arguments arguments = torch::jit::last(stack, op.schema().arguments().size());
  if (!needs_autograd(arguments)) return redispatch();

  if (definition.for_training) {
    Tensors results;
    with_errors_named(definition.name, [&] { results = definition.for_training(arguments); });
    if (!results.empty()) return Frame(definition, op, stack).finish(results);
  }
  const Stack kept(arguments.begin(), arguments.end());
  const Tensors written = tensors_in(Frame(definition, op, stack).destinations);
  History history(definition, kept, written);
  redispatch();
  // torch.func has wrapped the destination anew, without its history.
  if (definition.returns_destination()) stack.back() = written[0];
  history.record(tensors_in(torch::jit::last(stack, op.schema().returns().size())));
}

void count_writes(const Definition& definition, const c10::OperatorHandle& op,
                  c10::DispatchKeySet keys, Stack& stack) {
  const Tensors written = tensors_in(Frame(definition, op, stack).destinations);
  for (const Tensor& tensor : written) {
    // Raises torch's own error, before the write.
    if (tensor.is_inference()) torch::autograd::impl::bump_version(tensor);
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
  }
  for (const Tensor& tensor : written) torch::autograd::impl::bump_version(tensor);
}

// torch functionalizes only ops that return no alias, and these return their destination as
// torch's own do. So they become their functional form and a `copy_`.
void functionalize(const Definition& definition, const c10::OperatorHandle& op, c10::DispatchKeySet,
                   Stack& stack) {
  Frame frame(definition, op, stack);
  Tensors results = definition.functional(frame.arguments);
  for (size_t index = 0; index < frame.destinations.size(); ++index) {
    const Tensor& destination = frame.destinations[index].toTensor();
    const c10::SymIntArrayRef sizes = results[index].sym_sizes();
    if (definition.writes == Writes::kOut && !same_sizes(destination.sym_sizes(), sizes)) {
      destination.resize__symint(sizes);
    }
    results[index] = destination.copy_(results[index]);
  }
  frame.finish(results);
}

// torch's own handling of lazily negated and conjugated views expects an op to return the one
// tensor that it writes. For the others, such views are resolved here and written back.
void resolve_lazy_views(const Definition& definition, const c10::OperatorHandle& op,
                        c10::DispatchKeySet, Stack& stack) {
  const Tensors views = tensors_in(Frame(definition, op, stack).destinations);
  const auto resolved = [](const Tensor& tensor) { return tensor.resolve_conj().resolve_neg(); };
  for (IValue& argument : std::span(stack).last(op.schema().arguments().size())) {
    if (argument.isTensor()) argument = resolved(argument.toTensor());
    if (!argument.isTensorList()) continue;
    Tensors list = argument.toTensorVector();
    std::ranges::transform(list, list.begin(), resolved);
    argument = list;
  }
  const Tensors written = tensors_in(Frame(definition, op, stack).destinations);
  op.callBoxed(stack);
  for (size_t index = 0; index < views.size(); ++index) {
    if (!views[index].is_same(written[index])) views[index].copy_(written[index]);
  }
}

using Handler = void (*)(const Definition&, const c10::OperatorHandle&, c10::DispatchKeySet,
                         Stack&);

class BoxedKernel final : public c10::OperatorKernel {
 public:
  BoxedKernel(Handler handler, std::shared_ptr<const Definition> definition)
      : handler_(handler), definition_(std::move(definition)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    handler_(*definition_, op, keys, *stack);
  }

 private:
  Handler handler_;
  std::shared_ptr<const Definition> definition_;
};

}  // namespace

void implement_dispatch_keys(torch::Library& library, const std::string& name,
                             Definition definition) {
  const auto shared = std::make_shared<const Definition>(std::move(definition));
  const auto implement = [&](DispatchKey key, Handler handler) {
    auto kernel =
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(handler, shared));
    library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
  };
  implement(DispatchKey::CompositeExplicitAutograd, run);
  implement(DispatchKey::Autograd, differentiate);
  if (shared->writes != Writes::kNothing) implement(DispatchKey::ADInplaceOrView, count_writes);
  if (shared->writes == Writes::kGiven && !shared->returns_destination()) {
    implement(DispatchKey::Conjugate, resolve_lazy_views);
    implement(DispatchKey::Negative, resolve_lazy_views);
  }
  if (shared->functional) implement(DispatchKey::Functionalize, functionalize);
}

void implement_lowering(torch::Library& library, const std::string& name, Definition definition) {
  auto kernel = std::make_unique<BoxedKernel>(
      lower, std::make_shared<const Definition>(std::move(definition)));
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

}  // namespace singe
