"""Samples made ready for autograd."""

import torch


def as_function(op, sample):
    """The call as a function of its float64 tensors, and those tensors as leaves."""
    tensors = sample.tensors
    places = [index for index, tensor in enumerate(tensors) if tensor.dtype == torch.float64]

    def function(*leaves):
        replaced = dict(zip(places, leaves, strict=True))
        given = sample.with_tensors(replaced.get(i, x) for i, x in enumerate(tensors))
        # A leaf cannot be updated in place, and finite differences call this many times.
        given = given.map(torch.clone) if op.updates else given
        return tuple(op.outcome(op.function, given))

    # Finite differences need a place for each element.
    leaves = [tensors[i].clone() if 0 in tensors[i].stride() else tensors[i] for i in places]
    return function, [leaf.detach().requires_grad_() for leaf in leaves]


def smooth_samples(op):
    """The float64 samples that finite differences can judge."""
    return [
        sample
        for sample in op.samples(torch.float64)
        if any(tensor.dtype == torch.float64 for tensor in sample.tensors)
        and all(r.dtype == torch.float64 and r.isfinite().all() for r in op.expected(sample))
        and not any(overlaps_itself(tensor) for tensor in sample.tensors)
    ]


def overlaps_itself(tensor):
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return len(set(strides)) < len(strides)


def without_nans(sample):
    return sample.map(lambda x: x.nan_to_num(1.0) if x.isnan().any() else x)


def needing_gradients(op, sample):
    """Of a tensor that is updated in place, autograd wants a history; it gets none here."""
    if not op.differentiable or op.updates:
        return sample
    return sample.map(lambda tensor: tensor.requires_grad_(tensor.is_floating_point()))
