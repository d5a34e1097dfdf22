#include "dispatch/definition.h"

#include "dispatch/dispatch_keys.h"
#include "support/memo.h"

namespace singe {
namespace {

std::string full_name(const Definition& definition) {
  return definition.overload.empty() ? definition.name
                                     : definition.name + "." + definition.overload;
}

}  // namespace

void Registry::define(Definition definition) {
  const std::string name = full_name(definition);
  const std::string schema = name + "(" + definition.parameters + ") -> " + definition.returns;
  library_.def(schema.c_str(), {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  implement_dispatch_keys(library_, name, std::move(definition));
}

void Registry::define_with_out(Definition definition) {
  define(definition);
  definition.functional = [name = full_name(definition)](Arguments arguments) {
    return call_op(name, arguments.vec());
  };
  definition.overload += definition.overload.empty() ? "out" : "_out";
  const bool has_keywords = definition.parameters.find('*') != std::string::npos;
  definition.parameters += has_keywords ? ", Tensor(a!) out" : ", *, Tensor(a!) out";
  definition.returns = Definition::kDestination;
  definition.derive = nullptr;
  definition.for_training = nullptr;
  definition.writes = Writes::kOut;
  define(std::move(definition));
}

Tensors call_op(std::string_view name, torch::jit::Stack arguments) {
  static auto& handles = *new Memo<std::string, c10::OperatorHandle>;
  const c10::OperatorHandle& op = handles.get(name, [&] {
    const size_t dot = std::min(name.find('.'), name.size());
    const std::string overload(name.substr(std::min(dot + 1, name.size())));
    return c10::Dispatcher::singleton().findSchemaOrThrow(
        std::string("singe::").append(name.substr(0, dot)).c_str(), overload.c_str());
  });
  op.callBoxed(arguments);
  return tensors_in(arguments);
}

}  // namespace singe
