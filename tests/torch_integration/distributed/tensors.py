"""Makes DTensors of values that every rank knows, compares them, and counts collectives."""

import contextlib
from collections import Counter

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

R, P = Replicate(), Partial()
S0, S1, S2 = map(Shard, range(3))


def spread(whole, mesh, *placements):
    """A leaf. The terms of a partial one are 2x and -x, which only a linear op can work on."""
    values = whole.detach().clone(memory_format=torch.contiguous_format)
    shards = [R if placement == P else placement for placement in placements]
    local = distribute_tensor(values, mesh, shards, src_data_rank=None).to_local()
    for dim, placement in enumerate(placements):
        if placement == P:
            local = local * (-1 if mesh.get_local_rank(dim) else mesh.size(dim))
    tensor = DTensor.from_local(local, mesh, placements, shape=values.shape, stride=values.stride())
    return tensor.requires_grad_(whole.requires_grad)


def placements_for(tensor):
    if tensor.dtype == torch.int16:  # which gloo cannot send
        return [R]
    # torch's `expand`, which derivatives call, fails on a sharded dim of size 1.
    shards = [Shard(dim) for dim, size in enumerate(tensor.shape) if size != 1]
    return [R, *shards, *([P] if tensor.is_floating_point() else [])]


def assert_whole(actual, expected):
    """Allows for the roundings of each rank's share, which may cancel."""
    tolerance = 32 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    torch.testing.assert_close(
        actual.full_tensor(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )


def assert_gradients(results, leaves, expected, wholes, seeded_as=None, **collectives):
    """Checks a backward pass and its collectives, and gives the placement of each gradient."""
    weights = [torch.randn_like(whole) for whole in expected]
    seeds = [
        spread(weight, y.device_mesh, seeded_as or (R if P in y.placements else y.placements[0]))
        for weight, y in zip(weights, results, strict=True)
    ]
    with communicating(**collectives):
        gradients = torch.autograd.grad(results, leaves, seeds)
    for actual, wanted in zip(
        gradients, torch.autograd.grad(expected, wholes, weights), strict=True
    ):
        assert_whole(actual, wanted)
    return [gradient.placements[0] for gradient in gradients]


class Traffic(CommDebugMode):
    """Also notes how many elements this rank gives to each collective."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if self.get_total_counts() > len(self.sent):
            self.sent.append(args[0].numel())
        return result


@contextlib.contextmanager
def communicating(**expected):
    """Checks the count of each collective, such as `all_reduce=1`. Gives `Traffic.sent`."""
    with Traffic() as traffic:
        yield traffic.sent
    counts = Counter()
    for op, count in traffic.get_comm_counts().items():
        counts["_".join(op.__name__.split("_")[:2])] += count
    assert counts == Counter(expected), f"expected {expected}, but got {dict(counts)}"
