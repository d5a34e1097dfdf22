// The operands of a built-in op, and its program for their dtypes, which is built once.
#pragma once

#include "ops/application.h"
#include "program/builder.h"

namespace singe {

class Recipe {
 public:
  using Build = void (*)(Builder&, std::span<const Value> inputs);

  // The value must outlive the recipe.
  void add(const IValue& operand);
  void add_number(const SymInt& number) { add(made_[count_++] = number); }
  // Each element's position along `dim`, which counts from the end.
  void add_position(int dim);

  const Program& program(Build build) const;

  // Ops that torch lacks give contiguous results. It must not outlive the recipe.
  Application applying(Build build) const {
    return {&program(build), operands_, {}, Strides::kContiguous};
  }

 private:
  static constexpr size_t kMostInputs = 7;  // that fit in a signature

  decltype(Application::operands) operands_;
  c10::SmallVector<ProgramInput, kMostInputs> inputs_;
  std::array<IValue, 3> made_;
  size_t count_ = 0;
};

// One word that tells apart the programs of a few inputs.
uint64_t signature_of(c10::ArrayRef<ProgramInput> inputs);

}  // namespace singe
