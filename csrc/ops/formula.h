// A program that is one step of an op, written beside its operands. Any of those may be absent.
#pragma once

#include "apply/application.h"
#include "program/builder.h"
#include "support/memo.h"
#include "tensor/dtypes.h"

namespace singe {

// An operand as the program sees it. It is false for None or an undefined tensor.
struct Input : Value {
  explicit operator bool() const { return builder != nullptr; }
};

struct FormulaOperand {
  template <class T>
  FormulaOperand(const T& operand) : value(operand) {}
  FormulaOperand(const Tensor& tensor) : value(tensor.defined() ? IValue(tensor) : IValue()) {}

  // 0, 1, 2 and so on along the last dim.
  static FormulaOperand iota(const SymInt& length) {
    FormulaOperand operand(length);
    operand.is_iota = true;
    return operand;
  }

  ProgramInput input() const {
    return is_iota ? ProgramInput{DType::I64, Kind::iota, 1} : input_of(value);
  }

  IValue value;
  bool is_iota = false;
};

// Applies the program that `build(builder, inputs...)` makes. That is built once for each
// combination of dtypes and absent operands, so whatever else it depends on goes in `variant`.
template <size_t kCount, class Build>
Application formula(const FormulaOperand (&operands)[kCount], Build build, int variant = 0) {
  using Key = std::pair<int, std::array<int, kCount>>;
  static auto& programs = *new Memo<Key, const Program*>;

  Application application = {nullptr, {}};
  Key key = {variant, {}};
  for (size_t index = 0; index < kCount; ++index) {
    if (operands[index].value.isNone()) continue;
    const ProgramInput input = operands[index].input();
    key.second[index] = 1 | int(input.kind) << 1 | int(input.dtype) << 8;
    application.operands.push_back(&application.own_numbers.emplace_front(operands[index].value));
  }
  application.program = programs.get(key, [&] {
    Builder builder;
    std::array<Input, kCount> inputs = {};
    for (size_t index = 0; index < kCount; ++index) {
      if (key.second[index]) inputs[index] = {builder.input(operands[index].input())};
    }
    std::apply([&](auto... each) { build(builder, each...); }, inputs);
    return &builder.finish();
  });
  return application;
}

// Runs it beneath the dispatcher. The first outputs go to `destinations`, and the rest are new.
inline Tensors evaluate(const Application& application, Arguments destinations = {}) {
  Call call({}, destinations, false);
  run(call, application);
  return {call.results.begin(), call.results.end()};
}

}  // namespace singe
