"""A destination is refused exactly when it shares memory with an input, or with itself."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch

import singe_ops

SIZE = 200


def views(shape):
    strides = st.tuples(*[st.integers(0, 12)] * len(shape))
    return st.tuples(st.just(shape), strides, st.integers(0, 30))


@hypothesis.settings(max_examples=500)
@hypothesis.given(
    st.lists(st.integers(2, 4), min_size=1, max_size=3).flatmap(
        lambda shape: st.tuples(views(shape), views(shape))
    )
)
def test_the_verdict_is_that_of_listing_every_address(pair):
    written, read = (torch.arange(SIZE).as_strided(*view).flatten().tolist() for view in pair)
    is_safe = len(set(written)) == len(written) and (written == read or not {*written} & {*read})
    memory, expected = torch.arange(SIZE), torch.arange(SIZE)
    destination, source = (memory.as_strided(*view) for view in pair)
    if is_safe:
        singe_ops.copy_(destination, source)
        expected[written] = torch.tensor(read)
    else:
        with pytest.raises(RuntimeError, match=r"overlaps an input|one place for each element"):
            singe_ops.copy_(destination, source)
    assert torch.equal(memory, expected)


def test_interleaved_halves_of_one_buffer_are_apart(device):
    x = torch.arange(12.0, device=device).view(2, 6)
    singe_ops.add(x[:, ::2], 100, out=x[:, 1::2])
    assert x.tolist() == [[0, 100, 2, 102, 4, 104], [6, 106, 8, 108, 10, 110]]


def test_a_square_cannot_be_transposed_onto_itself(device):
    x = torch.arange(4.0, device=device).view(2, 2)
    with pytest.raises(RuntimeError, match="overlaps an input"):
        singe_ops.transpose(x, out=x)
    assert x.tolist() == [[0, 1], [2, 3]]


def test_a_broadcast_row_of_the_destination_is_an_overlap(device):
    x = torch.ones(3, 4, device=device)
    with pytest.raises(RuntimeError, match="overlaps an input"):
        singe_ops.add(x, x[0], out=x)


def test_the_same_address_under_a_wider_dtype_is_an_overlap():
    wide = torch.zeros(4)
    with pytest.raises(RuntimeError, match="overlaps an input"):
        singe_ops.copy_(wide, wide.view(torch.float16)[:4])


def test_two_storages_over_the_same_memory_overlap():
    array = np.arange(5.0)
    with pytest.raises(RuntimeError, match="overlaps an input"):
        singe_ops.copy_(torch.from_numpy(array[1:]), torch.from_numpy(array[:-1]))


@pytest.mark.parametrize(
    "write",
    [
        lambda clone, original: singe_ops.copy_(clone, original + 1),
        lambda clone, original: singe_ops.add(original, 1, out=clone),
        lambda clone, original: singe_ops.permute(original + 1, [0, 1, 3, 2], out=clone),
        lambda clone, original: singe_ops.add(original.mT, 1, out=clone),
        lambda clone, original: singe_ops.masked_fill_(clone, original > 0, 2),
        lambda clone, original: singe_ops.fuse(lambda a, b: a.add_(b))(clone, original),
        lambda clone, original: singe_ops.kv_append(clone, clone * 0, *[original * 2] * 2, 0),
    ],
)
def test_a_write_to_a_lazy_clone_leaves_its_original(write, device):
    original = torch.ones(1, 1, 2, 2, device=device)
    clone = original._lazy_clone()
    write(clone, original)
    assert (original.unique().tolist(), clone.unique().tolist()) == ([1], [2])
