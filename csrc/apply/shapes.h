// The shapes of a program's values in one call.
#pragma once

#include "apply/application.h"

namespace singe {

struct Shapes {
  // Refuses operands that do not broadcast.
  explicit Shapes(const Application& application);

  c10::SmallVector<Sizes, 2> outputs;     // with no dims squeezed
  c10::SmallVector<Sizes, 2> reductions;  // of their arguments
};

// The shape of an input, which is empty for a number.
Sizes input_sizes(const Application& application, int input);

// The size of the dim that is the one bit of `dim`, which is 1 beyond the rank.
SymInt size_along(c10::SymIntArrayRef sizes, DimMask dim);

// The dims whose size is not 1.
DimMask varying_dims(c10::SymIntArrayRef sizes);

// With size 1 along `dims`.
Sizes reduced(Sizes sizes, DimMask dims);

// Of a gather along `dim`. Refuses one that has no element to pick.
Sizes gathered_sizes(c10::SymIntArrayRef table, c10::SymIntArrayRef index, DimMask dim);

// Without `dims`, which must have size 1.
Sizes squeezed(const Sizes& sizes, DimMask dims);

// Refuses reductions over too many elements, and over none if they have no identity.
void check_reductions(const Application& application, const Shapes& shapes);

// For such a reduction. torch raises an IndexError if the call `names_dims`.
void require_elements(c10::SymIntArrayRef sizes, DimMask dims, bool names_dims);

}  // namespace singe
