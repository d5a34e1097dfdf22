"""Sets a case's backward pass up to run again and again, and counts the bytes that it must move."""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.harness import ops
from benchmarks.harness.case import Args, Case, Function, distinct_bytes, map_tensors, tensors_in

# How many leading arguments take gradients, where not all floating ones do. No model trains rope's
# tables.
_TRAINED_ARGUMENTS = {ops.ROPE: 2, ops.ROPE_BY_HALVES: 1}

# The gradients of these do not depend on the values of the trained arguments.
_LINEAR = {
    *(ops.CONCAT, ops.REPEAT_KV, ops.PERMUTE, ops.SLICE),
    *(ops.ADD, ops.SUM, ops.WHERE, ops.MASKED_FILL, ops.ROPE, ops.ROPE_BY_HALVES),
}

# From the incoming gradients and the arguments to tensors as large as what must be read, for the
# ops that follow neither rule.
_READS: dict[str, Function] = {
    "pad": lambda incoming, x, amounts: x,
    "adam": lambda incoming, param, *others: [incoming, others],
    # Its result, which has the size of `x`, spares it the mask.
    "masked_softmax": lambda incoming, x, mask, scale: [incoming, x],
}


@dataclass(frozen=True)
class BackwardPass:
    outputs: list[Tensor]
    leaves: list[Tensor]
    incoming: list[Tensor]

    def run(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.outputs, self.leaves, self.incoming, retain_graph=True)

    def computed_gradients(self) -> list[Tensor]:
        """Runs the pass, and leaves out the gradients that are only views of an incoming one."""
        given = {tensor.untyped_storage() for tensor in self.incoming}
        return [gradient for gradient in self.run() if gradient.untyped_storage() not in given]


def is_differentiable(case: Case) -> bool:
    return all(output.is_floating_point() for output in case.outputs)


def record_forward(case: Case, function: Function, args: Args) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the leaves that take gradients."""
    count = _TRAINED_ARGUMENTS.get(case.op, len(args))
    trained = map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), args[:count])
    outputs = tensors_in(function(*trained, *args[count:]))
    return outputs, [tensor for tensor in tensors_in(trained) if tensor.requires_grad]


def run_forward(case: Case, function: Function, args: Args, seed: int = 0) -> BackwardPass:
    """The incoming gradients' values depend on the seed alone."""
    outputs, leaves = record_forward(case, function, args)
    torch.manual_seed(seed)
    # Each has its output's layout, since a compiled backward pass would first copy any other.
    incoming = [
        torch.empty_like(output).copy_(torch.randn(output.shape, device=output.device))
        for output in outputs
    ]
    return BackwardPass(outputs, leaves, incoming)


def bytes_moved(case: Case) -> int:
    """Each byte that is needed once, and each gradient once unless eager torch gives a view."""
    backward = run_forward(case, case.op.eager, case.args)
    written = backward.computed_gradients()
    if not written:
        return 0
    if case.op.name in _READS:
        return distinct_bytes([written, _READS[case.op.name](backward.incoming, *case.args)])
    needless = backward.leaves if case.op in _LINEAR else []
    return distinct_bytes([written, backward.incoming, case.args]) - distinct_bytes(needless)
