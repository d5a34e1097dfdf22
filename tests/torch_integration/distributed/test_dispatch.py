"""What holds for every op: the choice of placements, kinds of meshes and tensors, and errors."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.placement_types import _StridedShard

import singe_ops
from tests.support.processes import run_python
from tests.table import attention
from tests.torch_integration.distributed.ranks import on_each_rank
from tests.torch_integration.distributed.tensors import (
    S0,
    S1,
    P,
    R,
    assert_gradients,
    assert_whole,
    communicating,
    spread,
)


@on_each_rank
def test_the_smaller_operand_is_the_one_that_moves(mesh):
    large, small = torch.randn(6, 8), torch.randn(8)
    with communicating(all_gather=1) as sent:
        result = singe_ops.add(spread(small, mesh, S0), spread(large, mesh, S0))
    assert (result.placements, sent) == ((S0,), [4])
    assert_whole(result, small + large)


@on_each_rank
def test_linear_ops_keep_a_sum_partial(mesh):
    a, b = torch.randn(2, 3, 4)
    terms = [spread(x, mesh, P) for x in (a, b)]
    with communicating():
        joined = singe_ops.concat([singe_ops.sub(*terms), singe_ops.mul(terms[0], 3)])
        result = singe_ops.mean(singe_ops.cast(singe_ops.transpose(joined), torch.float64), 0)
    assert result.placements == (P,)
    assert_whole(result.float(), torch.cat([a - b, a * 3]).mean(1))


@on_each_rank
def test_a_sum_is_finished_before_it_grows_or_rounds(mesh):
    x = spread(torch.randn(1, 2, 3, 4), mesh, P)
    assert singe_ops.repeat_kv(x, 2).placements == (R,)
    assert singe_ops.cast(x, torch.bfloat16).placements == (R,)


@on_each_rank
def test_an_operand_that_is_given_twice_moves_once(mesh):
    whole = torch.randn(5)
    x = spread(whole, mesh, P)
    with communicating(all_reduce=1):
        result = singe_ops.mul(x, x)
    assert_whole(result, whole * whole)


@on_each_rank
def test_a_partial_maximum_is_no_sum(mesh):
    x = DTensor.from_local(torch.tensor([1.0, 2.0]) + mesh.get_rank(), mesh, [Partial("max")])
    assert_whole(singe_ops.mul(x, -1), torch.tensor([-2.0, -3.0]))
    assert_whole(singe_ops.mul(x, -1, out=x), torch.tensor([-2.0, -3.0]))


@on_each_rank
def test_equal_numbers_of_different_types_have_their_own_plans(mesh):
    x = spread(torch.ones(4, dtype=torch.bool), mesh, S0)
    dtypes = [singe_ops.add(x, one).dtype for one in (True, 1, 1.0)]
    assert dtypes == [torch.bool, torch.int64, torch.float32]


@on_each_rank
def test_a_result_has_the_strides_of_torchs(mesh):
    whole = torch.randn(4, 6)
    result = singe_ops.mul(spread(whole, mesh, S0).t(), 2)
    assert result.stride() == (whole.t() * 2).stride()
    assert_whole(result.t().view(24), whole.view(24) * 2)


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)], ids=str)
@on_each_rank
def test_a_mesh_of_two_dims(mesh, shape):
    grid, whole = init_device_mesh("cpu", shape), torch.randn(5, 7)
    for placements in [(S0, S1), (S1, S1), (P, S0), (S1, P)]:
        x = spread(whole, grid, *placements)
        assert_whole(singe_ops.mean(x, 1), whole.mean(1))
        assert_whole(singe_ops.argmax(x), whole.argmax())
        assert_whole(singe_ops.masked_softmax(x), whole.softmax(-1))


@on_each_rank
def test_strided_shards_stay_where_they_are(mesh):
    """FSDP makes them of the parameters that tensor parallelism has sharded already."""
    grid, whole = init_device_mesh("cpu", (1, 2)), torch.randn(8, 3)
    placements = (_StridedShard(0, split_factor=2), S0)
    x = spread(whole, grid, *placements)
    with communicating():
        result = singe_ops.fma(x, x, 1)
    assert result.placements == placements
    assert_whole(result, whole * whole + 1)
    assert_whole(singe_ops.argmax(x, 0), whole.argmax(0))
    assert_whole(singe_ops.add(x, spread(whole, grid, R, R)), whole * 2)


@on_each_rank
def test_a_rank_outside_the_mesh_holds_nothing(mesh):
    x = spread(torch.ones(4, 3), DeviceMesh("cpu", [0]), S0)
    result = singe_ops.amax(x, 0)
    assert result.shape == (3,)
    assert result.to_local().tolist() == ([] if mesh.get_rank() else [1, 1, 1])


@on_each_rank
def test_plain_tensors_mix_in_as_with_torchs_ops(mesh):
    whole = torch.randn(5, 3)
    x = spread(whole, mesh, S0)
    assert_whole(singe_ops.mul(x, torch.tensor(2.0)), whole * 2)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        singe_ops.mul(x, whole)
    with implicit_replication():
        assert_whole(singe_ops.mul(x, whole), whole * whole)


@on_each_rank
def test_errors_speak_of_whole_tensors_and_come_before_any_collective(mesh):
    x = spread(torch.ones(5, 3), mesh, S0)
    elsewhere = spread(torch.ones(5, 3), DeviceMesh("cpu", [[0, 1]]), R, R)
    with communicating():
        with pytest.raises(RuntimeError, match=r"singe::slice: .* dim 0 of size 5"):
            singe_ops.slice(x, (3, 0), (3, 3))
        with pytest.raises(RuntimeError, match=r"singe::sum: expected out of shape \[5\]"):
            singe_ops.sum(x, 1, out=spread(torch.ones(0), mesh, R))
        with pytest.raises(ValueError, match="singe::add: expected one mesh"):
            singe_ops.add(x, elsewhere)


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


@on_each_rank
def test_torch_compile(mesh):
    def function(x, weight):
        normed = singe_ops.rms_norm(x, weight)
        return singe_ops.concat([normed, x], 1), singe_ops.mean(singe_ops.mul(normed, x), 0)

    wholes = [torch.randn(shape, requires_grad=True) for shape in [(5, 8), (8,)]]
    leaves = [spread(wholes[0], mesh, S0), spread(wholes[1], mesh, R)]
    results = compiled(function)(*leaves)
    normed = attention.rms_norm(*wholes)
    expected = [torch.cat([normed, wholes[0]], 1), (normed * wholes[0]).mean(0)]
    assert [result.placements for result in results] == [(S0,), (P,)]
    for result, wanted in zip(results, expected, strict=True):
        assert_whole(result, wanted)
    assert assert_gradients(results, leaves, expected, wholes) == [S0, P]


@on_each_rank
def test_torch_compile_with_symbolic_sizes(mesh):
    function = compiled(lambda x: (singe_ops.mean(x, 0), singe_ops.argmax(x)), dynamic=True)
    for rows in (6, 10, 7):
        whole = torch.randn(rows, 4)
        mean, position = function(spread(whole, mesh, S0))
        assert_whole(mean, whole.mean(0))
        assert_whole(position, whole.argmax())


@on_each_rank
def test_torch_compile_with_a_destination(mesh):
    def function(x, mask, out):
        singe_ops.add(singe_ops.masked_fill_(x, mask, 2), 1, out=out)

    whole, mask = torch.randn(6, 4), torch.arange(4) == 1
    x, out = spread(whole, mesh, S0), spread(whole, mesh, S0)
    compiled(function)(x, spread(mask, mesh, R), out)
    assert_whole(x, whole.masked_fill(mask, 2))
    assert_whole(out, whole.masked_fill(mask, 2) + 1)


def test_dtensor_is_not_imported_until_the_user_does():
    """The ranks import the two in the other order."""
    script = """
        import sys, torch, singe_ops
        assert "torch.distributed.tensor" not in sys.modules

        from torch.distributed.tensor import DTensor, DeviceMesh, Shard
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        x = DTensor.from_local(torch.ones(3), DeviceMesh("cpu", [0]), [Shard(0)])
        print(singe_ops.sum(x).placements)
    """
    assert run_python(script, GLOO_SOCKET_IFNAME="lo") == "(Partial(sum),)"
