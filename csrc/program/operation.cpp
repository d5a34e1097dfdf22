#include "program/operation.h"

#include <algorithm>
#include <numbers>

#include "program/algebra.h"
#include "program/composites.h"
#include "program/partials.h"
#include "support/refusal.h"

namespace singe {

using namespace algebra;

#define PARTIAL(...)                                                              \
  [](const Partial& partial) -> Value {                                           \
    const auto& [g, a, b, c, y, own, other, which, first, dims, count] = partial; \
    return __VA_ARGS__;                                                           \
  }
#define COMPOSITE(...)                                                                \
  [](std::span<const Value> all, [[maybe_unused]] DimMask dims) -> Value {            \
    [[maybe_unused]] const Value a = all[0], b = all[all.size() > 1], c = all.back(); \
    return __VA_ARGS__;                                                               \
  }
#define OPERATION(name_, arity_, typing_, accepts_, ...) \
  {.name = #name_, .arity = arity_, .typing = Typing::typing_, .accepts = accepts_, __VA_ARGS__},

constexpr Numbers kPrecise = Numbers::kPrecise;

constinit const Operation kOperations[] = {
#include "program/operation_table.h"
};

#undef OPERATION
#undef COMPOSITE
#undef PARTIAL

std::span<const Operation> operations() { return kOperations; }

std::optional<Op> operation_named(std::string_view name) {
  const auto found = std::ranges::find(kOperations, name, &Operation::name);
  return found == std::end(kOperations) ? std::nullopt : std::optional(Op(found - kOperations));
}

}  // namespace singe
