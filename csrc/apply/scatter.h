// The transpose of a gather: it adds each term to the element of a table that its index picks.
#pragma once

#include "apply/shapes.h"

namespace singe {

struct Scatter {
  Tensor terms, index;
  Sizes sizes;  // of the table
  DimMask dim;
  bool wraps;
  // If defined, each term is first multiplied by its weight and rounded to the table's dtype. The
  // weights vary only along dims that the index varies along. Only kernels take them.
  Tensor weights = {};
};

// The shape and strides that `scatter_into` needs of the table.
Shape table_shape(const Scatter& scatter);

// Writes all of `table`, with zeros where no index points.
void scatter_into(const Tensor& table, const Scatter& scatter);

}  // namespace singe
