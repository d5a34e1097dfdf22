// The operands of a built-in op, and its program for their dtypes, which is built once.
#pragma once

#include "apply/application.h"
#include "program/builder.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {

// One word that tells apart the programs of a few inputs.
uint64_t signature_of(c10::ArrayRef<ProgramInput> inputs);

// The program that `build` makes of a few inputs. `key` tells apart the builds of one type.
template <class Key, class Build>
const Program& built_once(Key key, c10::ArrayRef<ProgramInput> inputs, Build build) {
  static auto& programs = *new Memo<std::pair<Key, uint64_t>, const Program*>;
  return *programs.get(std::pair(key, signature_of(inputs)), [&] {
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

  // The value must outlive the list.
  void add(const IValue& operand);
  void add_number(const SymInt& number) { add(numbers_[number_count_++] = number); }
  // Each element's position along `dim`, which counts from the end.
  void add_position(int dim);

  // Ops that torch lacks give contiguous results. It must not outlive the list.
  Application applying(Build build) const {
    return {&built_once(build, inputs_, build), operands_, {}, Strides::kContiguous};
  }

 private:
  static constexpr size_t kMostInputs = 7;  // that fit in a signature

  decltype(Application::operands) operands_;
  c10::SmallVector<ProgramInput, kMostInputs> inputs_;
  std::array<IValue, 3> numbers_;  // the operands that are not arguments of the op
  size_t number_count_ = 0;
};

}  // namespace singe
