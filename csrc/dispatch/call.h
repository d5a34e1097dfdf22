// One call of an op: its arguments, and the tensors that it writes.
#pragma once

#include "tensor/errors.h"
#include "tensor/shape.h"

namespace singe {

// What a result is made from, which a tensor that the caller gave for it must not overlap.
struct Sources {
  const TensorRefs& tensors;
  // Each element is read by the thread that writes its place, so the very same view is safe.
  bool elementwise = false;
};

class Call {
 public:
  Call(Arguments arguments, Arguments destinations, bool may_resize)
      : arguments(arguments), destinations_(destinations), may_resize_(may_resize) {}

  const Tensor& tensor(size_t index) const { return arguments[index].toTensor(); }

  // The tensor that the caller gave for the next result, if any.
  const Tensor* destination() const {
    return results.size() < destinations_.size() ? &destinations_[results.size()].toTensor()
                                                 : nullptr;
  }

  // The next result: a new tensor, or the caller's once it is checked.
  Tensor result(const Shape& shape, ScalarType dtype, c10::Device device, Sources sources);

  const Arguments arguments;
  c10::SmallVector<Tensor, 3> results;

 private:
  void check(const Tensor& out, const Shape& shape, bool resizes, Sources sources) const;

  Arguments destinations_;
  bool may_resize_;
};

// Whether a tensor has plain sizes and a storage, unlike those of tracers and transforms.
bool is_concrete(const Tensor& tensor);

// The tensors among some values, in order, with lists flattened.
Tensors tensors_in(Arguments values);

// The device of some operands. With `host_scalars`, 0-d tensors on the CPU go with any device.
c10::Device common_device(const TensorRefs& operands, bool host_scalars = false);

// Whether the storages of two tensors overlap.
bool may_share_memory(const Tensor& a, const Tensor& b);

inline bool is_host_scalar(const Tensor& tensor) { return tensor.is_cpu() && tensor.dim() == 0; }

}  // namespace singe
