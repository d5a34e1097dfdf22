"""A Ctrl-C at any step of a trace or a plan leaves torch, and the user's objects, as they were."""

import contextlib
import gc
import itertools
import sys

import pytest
import torch
from torch import nn

import singe_ops
from singe_ops import _unobserved, fuse
from singe_ops._fuse import hooks, snapshot, trace, tracing
from singe_ops._plan import dry_run

# Every bytecode of these is tried. Elsewhere it is each call and return, as with a real signal.
STEPPED = {
    module.__file__
    for module in (contextlib, hooks, snapshot, trace, tracing, dry_run, _unobserved)
}


def interrupt_at(step, action):
    """Returns False if `action` ends in fewer steps. A step in a loop counts only twice."""
    steps, visits = itertools.count(), {}

    def on_event(frame, event, _):
        frame.f_trace_opcodes = frame.f_code.co_filename in STEPPED
        frame.f_trace_lines = False
        caller = frame.f_back.f_code if frame.f_trace_opcodes else None
        place = frame.f_code, frame.f_lasti, event, caller
        visits[place] = visits.get(place, 0) + 1
        if visits[place] <= 2 and next(steps) == step:
            raise KeyboardInterrupt
        return on_event

    previous = sys.gettrace()
    try:
        sys.settrace(on_event)
        action()
    except (KeyboardInterrupt, NotImplementedError):
        pass
    finally:
        sys.settrace(previous)
    return next(steps) > step


def state_of_torch():
    return (
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_enabled(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        len(nn.modules.module._global_forward_pre_hooks),
        tracing.activity.is_tracing,
        torch.ops._singe.end_plan(False),
    )


@torch.no_grad()
def activation(x):
    return nn.functional.silu(x)


class Holder:
    kept = None

    def keep(self, x):
        self.kept = x


HOLDER, X = Holder(), torch.ones(4)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "action",
    [
        lambda: fuse(activation)(X),
        lambda: fuse(HOLDER.keep)(X),
        lambda: singe_ops.plan(lambda x: singe_ops.add(nn.functional.silu(x), 1), X),
    ],
    ids=["trace", "refused", "plan"],
)
def test_an_interrupt_at_each_step(action):
    interrupt_at(-1, action)  # imports, and fills caches
    before = state_of_torch()
    for step in itertools.count():
        was_interrupted = interrupt_at(step, action)
        gc.collect(0)
        assert (state_of_torch(), HOLDER.kept) == (before, None), step
        if not was_interrupted:
            break
    assert step > 100
    assert torch.func.grad(torch.sum)(X).tolist() == [1] * 4
