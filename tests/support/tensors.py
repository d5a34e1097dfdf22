"""Makes tensors of any dtype and layout, and moves them without changing how they lie."""

import torch

from tests.support import layouts, values


class Maker:
    """Makes seeded CPU tensors. The gaps of a layout hold values too, so a stray read shows."""

    def __init__(self, dtype=torch.float32, domain=values.ordinary):
        self.dtype, self.domain = dtype, domain
        self.generator = torch.Generator().manual_seed(0)
        self.fraction = 1.7

    def __call__(self, shape, layout=layouts.dense, *, dtype=None, domain=None):
        strides, offset = layout(shape)
        count = layouts.span(shape, strides, offset)
        flat = (domain or self.domain)(count, dtype or self.dtype, self.generator)
        return flat.as_strided(shape, strides, offset)

    def mask(self, shape, layout=layouts.dense, dtype=torch.bool):
        return self(shape, layout, dtype=dtype, domain=values.few)

    def number(self):
        """A positive Python number that does not promote this dtype."""
        if self.dtype == torch.bool:
            return True
        return self.fraction if self.dtype.is_floating_point or self.dtype.is_complex else 3


def storage_bytes(tensor):
    """All the memory under a tensor, as a view."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def moved(tensor, device):
    """A copy of the whole storage on `device`, under the same strides and offset."""
    storage = storage_bytes(tensor).to(device, copy=True).untyped_storage()
    copy = torch.empty(0, dtype=tensor.dtype, device=device)
    copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    copy = copy.conj() if tensor.is_conj() else copy
    return torch._neg_view(copy) if tensor.is_neg() else copy


def on_cpu(tensor):
    tensor = tensor.detach()
    return (tensor if tensor.is_cpu else moved(tensor, "cpu")).resolve_conj().resolve_neg()


def byte_view(raw, tensor):
    """The bytes of `raw` that `tensor` would occupy, with those of an element as a last dim."""
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return raw.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def bytes_of(tensor):
    """The elements of a CPU tensor as bytes, which ATen can index whatever their dtype."""
    return byte_view(storage_bytes(tensor), tensor)


def from_bytes(raw, dtype):
    tensor = torch.empty(raw.shape[:-1], dtype=dtype)
    bytes_of(tensor).copy_(raw)
    return tensor


def with_strides(tensor, strides):
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype)
    bytes_of(result).copy_(bytes_of(tensor))
    return result
