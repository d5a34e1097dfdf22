// The operands of a built-in op, and its program for their dtypes, which is built once.
#pragma once

#include "apply/application.h"
#include "program/builder.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {

// One word that tells apart the programs of a few inputs.
uint64_t key_of(c10::ArrayRef<ProgramInput> inputs);

// The program that `build` makes of a few inputs. `key` tells apart the builds of one type.
template <class Key, class Build>
const Program& built_once(Key key, c10::ArrayRef<ProgramInput> inputs, Build build) {
  static auto& programs = *new Memo<std::pair<Key, uint64_t>, const Program*>;
  return *programs.get(std::pair(key, key_of(inputs)), [&] {
    Builder builder(default_float());
    std::vector<Value> values;
    for (const ProgramInput& input : inputs) values.push_back(builder.input(input));
    build(builder, values);
    return &builder.finish();
  });
}

class OperandList {
 public:
  using Build = void (*)(Builder&, std::span<const Value> inputs);

  // The value must outlive the application.
  void add(const IValue& operand);
  void add_number(const SymInt& number);
  void add_iota(DimMask dim, const SymInt& length);

  // Uses the list up.
  Application applying(Build build) {
    application_.program = &built_once(build, inputs_, build);
    return std::move(application_);
  }

 private:
  static constexpr size_t kMostInputs = 7;  // that fit in a key

  // Ops that torch lacks give contiguous results.
  Application application_ = {nullptr, {}, Strides::kContiguous};
  c10::SmallVector<ProgramInput, kMostInputs> inputs_;
};

}  // namespace singe
