#include "dispatch/call.h"

#include "backend/backend.h"
#include "plan/overlap.h"
#include "tensor/dtypes.h"

namespace singe {
namespace {

Region region_of(const Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  Region region = {address_of(tensor), tensor.element_size(), {}, {}};
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) continue;
    region.sizes.push_back(sizes[dim]);
    region.strides.push_back(strides[dim]);
  }
  return region;
}

bool clashes(const Tensor& out, const Region& written, const Tensor& other,
             bool same_view_is_safe) {
  if (!is_concrete(other) || other.numel() == 0 || !may_share_memory(out, other)) return false;
  const Region read = region_of(other, other.sizes(), other.strides());
  const bool same_view = same_view_is_safe && other.numel() == out.numel() &&
                         at::is_expandable_to(other.sizes(), out.sizes()) &&
                         read.address == written.address && read.strides == written.strides &&
                         read.element_bytes == written.element_bytes;
  return !same_view && may_overlap(written, read);
}

}  // namespace

bool is_concrete(const Tensor& tensor) {
  return !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && tensor.has_storage() &&
         !tensor.key_set().has_any(c10::python_ks |
                                   c10::DispatchKeySet(c10::DispatchKey::Functionalize));
}

Tensors tensors_in(Arguments values) {
  Tensors tensors;
  for (const IValue& value : values) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (!value.isTensorList()) continue;
    for (const IValue& element : value.toListRef()) tensors.push_back(element.toTensor());
  }
  return tensors;
}

bool may_share_memory(const Tensor& a, const Tensor& b) {
  if (a.is_alias_of(b)) return true;
  if (!is_concrete(a) || !is_concrete(b)) return false;
  // Storages made by DLPack or from NumPy can overlap without being the same.
  const auto begin = [](const Tensor& t) {
    return reinterpret_cast<uintptr_t>(t.storage().data());
  };
  return !a.is_meta() && a.device() == b.device() && begin(a) < begin(b) + b.storage().nbytes() &&
         begin(b) < begin(a) + a.storage().nbytes();
}

c10::Device common_device(const TensorRefs& operands, bool host_scalars) {
  std::optional<c10::Device> device;
  for (const Tensor* operand : operands) {
    if (host_scalars && is_host_scalar(*operand)) continue;
    if (!device) device = operand->device();
    SINGE_REQUIRE(operand->device() == *device, "expected all tensors on one device, but got ",
                  *device, " and ", operand->device());
  }
  return device.value_or(at::kCPU);
}

void Call::check(const Tensor& out, const Shape& shape, bool resizes, Sources sources) const {
  for (const Tensor* source : sources.tensors) {
    SINGE_REQUIRE(!resizes || !out.is_same(*source), "expected the destination to have shape ",
                  c10::SymIntArrayRef(shape.sizes), ", since it is also an input, but got ",
                  out.sym_sizes());
  }
  const auto sizes = c10::asIntArrayRefSlowOpt(shape.sizes);
  if (!is_concrete(out) || !sizes || c10::multiply_integers(*sizes) == 0) return;
  const Region written =
      region_of(out, *sizes, resizes ? c10::asIntArrayRefUnchecked(shape.strides) : out.strides());
  SINGE_REQUIRE(!may_overlap_itself(written),
                "expected the destination to have one place for each element, but got shape ",
                out.sizes(), " with strides ", out.strides());
  for (const Tensor* source : sources.tensors) {
    SINGE_REQUIRE(!clashes(out, written, *source, sources.elementwise && !resizes),
                  "the destination overlaps an input of shape ", source->sizes(),
                  "; clone one of them first");
  }
  for (const Tensor& earlier : results) {
    SINGE_REQUIRE(!clashes(out, written, earlier, false), "two destinations overlap");
  }
}

Tensor Call::result(const Shape& shape, ScalarType dtype, c10::Device device, Sources sources) {
  const Tensor* out = destination();
  if (!out) return results.emplace_back(allocate(shape, dtype, device));

  SINGE_REQUIRE(common_device({out}) == device, "expected the destination on ", device,
                ", but got ", out->device());
  SINGE_REQUIRE(out->scalar_type() == dtype, "expected the destination to have dtype ",
                name_of(dtype), ", but got ", name_of(out->scalar_type()));
  const bool resizes = !same_sizes(out->sym_sizes(), shape.sizes);
  SINGE_REQUIRE(!resizes || may_resize_, "expected the destination to have shape ",
                c10::SymIntArrayRef(shape.sizes), ", but got ", out->sym_sizes());
  // A lazy clone gets memory of its own now, and so overlaps its original no more.
  if (is_concrete(*out)) out->storage().mutable_data();
  check(*out, shape, resizes, sources);
  if (resizes) {
    at::native::resize_output_symint(*out, shape.sizes);
    out->as_strided__symint(shape.sizes, shape.strides);
  }
  return results.emplace_back(*out);
}

}  // namespace singe
