"""What can be reached through the storage of an `nn.KVCache`."""

import pytest
import torch

from singe_ops import nn


@pytest.fixture
def new_memory_is_nan():
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # This fills what `torch.empty` returns.
    yield
    torch.use_deterministic_algorithms(was_deterministic)


@pytest.mark.usefixtures("new_memory_is_nan")
def test_the_spare_room_holds_zeros(device):
    cache = nn.KVCache()
    for count in (5, 1, 70, 1):
        tokens = torch.ones(2, 3, count, 8, device=device)
        for held in cache.update(tokens, tokens):
            whole = held.new_empty(0).set_(held.untyped_storage())
            assert whole.numel() > held.numel()
            assert whole.count_nonzero() == whole.sum() == held.numel()
