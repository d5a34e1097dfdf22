// Arithmetic on the values of a program, so that derivative rules read as formulas.
#pragma once

#include "program/builder.h"

namespace singe::algebra {

// A value, or a literal that joins the program of the value beside it.
inline Value beside(Value, Value value) { return value; }
inline Value beside(Value other, double number) { return other.builder->real(number); }

#define SINGE_OPERATOR(symbol, op)                                                           \
  inline Value operator symbol(Value a, Value b) { return apply(Op::op, a, b); }             \
  inline Value operator symbol(Value a, double b) { return apply(Op::op, a, beside(a, b)); } \
  inline Value operator symbol(double a, Value b) { return apply(Op::op, beside(b, a), b); }
SINGE_OPERATOR(+, add)
SINGE_OPERATOR(-, sub)
SINGE_OPERATOR(*, mul)
SINGE_OPERATOR(/, div)
SINGE_OPERATOR(<, lt)
SINGE_OPERATOR(<=, le)
SINGE_OPERATOR(>, gt)
SINGE_OPERATOR(>=, ge)
#undef SINGE_OPERATOR

inline Value operator-(Value x) { return apply(Op::neg, x); }
inline Value operator&(Value a, Value b) { return apply(Op::bitwise_and, a, b); }
inline Value operator|(Value a, Value b) { return apply(Op::bitwise_or, a, b); }

template <class B>
Value equal(Value a, B b) {
  return apply(Op::eq, a, beside(a, b));
}

template <class A, class B>
Value where(Value condition, A a, B b) {
  return apply(Op::where, condition, beside(condition, a), beside(condition, b));
}

}  // namespace singe::algebra
