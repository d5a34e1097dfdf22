// Checks of arguments, and the Python exceptions that they become.
#pragma once

#include "support/refusal.h"
#include "tensor/torch.h"

namespace singe {

// Refusals that Python sees as another class than RuntimeError, as it does torch's.
struct BadIndex : Refusal {
  using Refusal::Refusal;
};
struct BadValue : Refusal {
  using Refusal::Refusal;
};
struct BadType : Refusal {
  using Refusal::Refusal;
};

inline bool holds(bool condition, const char*, int) { return condition; }

// One that depends on data becomes an assertion in the compiled graph.
inline bool holds(const c10::SymBool& condition, const char* file, int line) {
  return condition.expect_true(file, line);
}

template <class Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw Error(c10::str(parts...));
}

#define SINGE_REQUIRE_AS(Error, condition, ...)                            \
  do {                                                                     \
    if (!holds(condition, __FILE__, __LINE__)) refuse<Error>(__VA_ARGS__); \
  } while (false)
#define SINGE_REQUIRE(...) SINGE_REQUIRE_AS(Refusal, __VA_ARGS__)

// Raises the refusal being handled as a Python exception that names the op.
[[noreturn]] void raise_named(std::string_view op);

template <class Body>
void with_errors_named(std::string_view op, Body body) {
  try {
    body();
  } catch (const Refusal&) {
    raise_named(op);
  }
}

// A dim that may count from the end. A 0-d tensor has the dims of a 1-d one, as in torch.
inline int wrap_dim(int64_t dim, int64_t rank, const char* argument) {
  rank = std::max<int64_t>(rank, 1);
  SINGE_REQUIRE_AS(BadIndex, -rank <= dim && dim < rank, "expected ", argument, " in [", -rank,
                   ", ", rank - 1, "], but got ", dim);
  return dim < 0 ? dim + rank : dim;
}

}  // namespace singe
