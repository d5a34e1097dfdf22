"""Every output of a program is computed from the inputs as they were before the call."""

import numpy as np
import pytest
import torch

import singe_ops  # noqa: F401 (registers the ops)
from tests.support.backends import on


def program(*lines):
    return "\n".join(["singe-program 1 float32", *lines, ""])


@on("portable", "emulator")
def test_an_update_through_another_storage_is_not_read_back(device):
    memory = np.arange(3, dtype=np.float32)
    text = program(
        *("%0 = tensor float32", "%1 = tensor float32", "%2 = add %0 %0", "%3 = add %0 %1"),
        *("output %2", "output %3"),
    )
    updated, read = torch.from_numpy(memory), torch.from_numpy(memory)
    (rows,) = torch.ops.singe.fused_(text, [updated], [read, torch.zeros(2, 3)], [])
    assert rows.tolist() == [[0, 1, 2]] * 2
    assert memory.tolist() == [0, 2, 4]


def test_the_real_part_of_an_updated_input_is_the_old_one(device):
    z = torch.tensor([1 + 2j, 3 + 4j], device=device)
    text = program(
        *("%0 = tensor complex64", "%1 = add %0 %0", "%2 = cast %0 float32"),
        *("output %1", "output %2"),
    )
    (real,) = torch.ops.singe.fused_(text, [z], [z], [])
    assert real.tolist() == [1, 3]
    assert z.tolist() == [2 + 4j, 6 + 8j]


def test_an_output_may_read_no_input(device):
    text = program("%0 = tensor float32", "%1 = constant float64 2", "output %0", "output %1")
    copy, two = torch.ops.singe.fused(text, [torch.ones(3, device=device)], [])
    assert (copy.tolist(), two.item()) == ([1, 1, 1], 2)


def test_a_result_beside_an_integer_update_does_not_lose_its_gradient_silently():
    start = ("%0 = tensor int64", "%1 = tensor float32", "%2 = neg %0", "output %2")
    count, x = torch.ones(3, dtype=torch.int64), torch.ones(3, requires_grad=True)

    def run(*lines):
        return torch.ops.singe.fused_(program(*start, *lines), [count], [count, x], [])

    assert run("%3 = isnan %1", "output %3")[0].tolist() == [False] * 3
    with pytest.raises(RuntimeError, match="does not support automatic differentiation"):
        run("%3 = neg %1", "output %3")
    assert count.tolist() == [-1] * 3, "only the first call may write"
