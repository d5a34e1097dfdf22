#include "dispatch/definition.h"

#include "dispatch/dispatch_keys.h"
#include "support/memo.h"

namespace singe {
namespace {

std::string full_name(const Definition& definition) {
  return definition.overload.empty() ? definition.name
                                     : definition.name + "." + definition.overload;
}

// By their full names. It is filled while the library loads.
std::map<std::string, Definition>& program_ops() {
  static auto& ops = *new std::map<std::string, Definition>;
  return ops;
}

// Defines the op of the namespace `_singe_lowered` that says which program an overload applies, and
// gives its name. Only vmap and DTensor ask, so no import pays for them all.
std::optional<std::string> lowering_of(const std::string& overload) {
  static auto& mutex = *new std::mutex;
  static auto& library = *new torch::Library(torch::Library::FRAGMENT, "_singe_lowered",
                                             std::nullopt, __FILE__, __LINE__);
  const auto found = program_ops().find(overload);
  if (found == program_ops().end()) return std::nullopt;
  const Definition& definition = found->second;
  const std::string name = definition.name + "_as_" + definition.overload;
  const std::lock_guard lock(mutex);
  if (!c10::Dispatcher::singleton().findSchema({"_singe_lowered::" + name, ""})) {
    library.def((name + "(" + definition.parameters + ") -> (str, Tensor[], Scalar[])").c_str());
    implement_lowering(library, name, definition);
  }
  return name;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_singe, library) { library.def("lowering_of", lowering_of); }

void Registry::define(Definition definition) {
  const std::string name = full_name(definition);
  const std::string schema = name + "(" + definition.parameters + ") -> " + definition.returns;
  std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  if (definition.is_random) tags.push_back(at::Tag::nondeterministic_seeded);
  library_.def(schema.c_str(), std::as_const(tags));
  if (definition.lower) program_ops().emplace(name, definition);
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

const c10::OperatorHandle& find_op(const std::string& name) {
  static auto& handles = *new Memo<std::string, c10::OperatorHandle>;
  return handles.get(name, [&] {
    const size_t dot = std::min(name.find('.'), name.size());
    const std::string overload = name.substr(std::min(dot + 1, name.size()));
    return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(),
                                                          overload.c_str());
  });
}

Tensors call_op(std::string_view name, torch::jit::Stack arguments) {
  find_op(std::string("singe::").append(name)).callBoxed(arguments);
  return tensors_in(arguments);
}

}  // namespace singe
