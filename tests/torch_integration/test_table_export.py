"""torch.export keeps every op, and what it saved runs in a new process and in later releases."""

import pytest
import torch

import singe_ops
from tests.fixtures import every_overload
from tests.support.processes import run_python
from tests.table import OPS


def singe_calls(program):
    targets = [node.target for node in program.graph.nodes]
    return [op.name() for op in targets if getattr(op, "namespace", None) == "singe"]


def test_every_overload_is_kept_saved_and_run_in_a_new_process(tmp_path):
    calls, path = every_overload.one_call_of_each_overload(), tmp_path / "calls.pt2"
    assert singe_calls(every_overload.export(list(calls.values()), path)) == list(calls)
    script = f"""
        from tests.fixtures.every_overload import check

        print(check({str(path)!r}))
    """
    assert int(run_python(script)) >= len(calls)


def test_the_archive_of_an_earlier_release_still_runs():
    assert every_overload.check(every_overload.ARCHIVE) == 269


@pytest.mark.parametrize("strict", [False, True])
def test_ops_outlast_decomposition(strict):
    calls = [(op, op.samples()[0]) for op in OPS if not op.updates and op.public]
    tensors = [sample.tensors for _, sample in calls]
    program = torch.export.export(every_overload.Calls(calls), (tensors,), strict=strict)
    kept = singe_calls(program.run_decompositions())
    assert kept == [op.dispatched(sample)[0].name() for op, sample in calls]


def test_a_cache_of_any_length_is_updated_in_place(tmp_path):
    class Decode(torch.nn.Module):
        def forward(self, cache, token, position):
            singe_ops.kv_append(cache[0], cache[1], token, singe_ops.mul(token, 2), position)
            return singe_ops.repeat_kv(singe_ops.concat([cache[0], token], 2), 2)

    def inputs(length):
        return torch.zeros(2, 1, 3, length, 4), torch.ones(1, 3, 1, 4), torch.tensor([2])

    shapes = ({3: torch.export.Dim("length", min=3)}, None, None)
    torch.export.save(
        torch.export.export(Decode(), inputs(5), dynamic_shapes=shapes), tmp_path / "a.pt2"
    )
    cache, *rest = inputs(9)
    keys = torch.export.load(tmp_path / "a.pt2").module()(cache, *rest)
    assert cache[:, 0, 0, :, 0].tolist() == [[0, 0, n, 0, 0, 0, 0, 0, 0] for n in (1, 2)]
    assert keys.shape == (1, 6, 10, 4)
    assert keys[0, 5, :, 0].tolist() == [0, 0, 1, 0, 0, 0, 0, 0, 0, 1]
