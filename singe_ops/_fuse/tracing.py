"""Runs a function once to make a trace of it, and leaves everything else as it was."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.aliases import Aliases
from singe_ops._fuse.arguments import layout_of, parameter_type, substitute
from singe_ops._fuse.captures import Captures
from singe_ops._fuse.deferred_math import with_deferred_math
from singe_ops._fuse.errors import refuse, without_fallbacks
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.hooks import without_hooks
from singe_ops._fuse.host import Host, unary
from singe_ops._fuse.settings import pin_answer
from singe_ops._fuse.trace import Trace
from singe_ops._fuse.tracer import Tracer
from singe_ops._fuse.values import Value
from singe_ops._unobserved import restoring, under_mode, unobserved


class _Activity(threading.local):
    is_tracing = False


activity = _Activity()


def trace_call(
    function: Callable[..., Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    leaves: list[Any],
    aliases: Aliases,
    usual_constants: frozenset[str] | None,
) -> Trace:
    trace = None
    while trace is None:
        graph = Graph(Host(leaves), usual_constants)
        trace = unobserved(_attempt, function, arguments, leaves, graph, aliases)
    return trace


def _attempt(
    function: Callable[..., Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    leaves: list[Any],
    graph: Graph,
    aliases: Aliases,
) -> Trace | None:
    """None if the function imports a module, which the next attempt can look into."""
    host = graph.host
    tensors = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    objects = [
        slot for slot, leaf in enumerate(leaves) if slot not in tensors and not parameter_type(leaf)
    ]
    strings = [leaf for leaf in _contents_of(arguments)[2] if isinstance(leaf, str)]
    captures = Captures(host, function, objects, strings)
    for question in captures.questions:
        pin_answer(host, question)
    first_slots = _pin_identities(host, tensors, captures) if captures.compare_identity else {}
    tracer = Tracer(graph, captures.tensors, dict(aliases))
    stand_ins = (tracer.stand_in(first_slots.get(slot, slot)) for slot in range(len(leaves)))
    args, kwargs = substitute(arguments, stand_ins)
    given = _contents_of((args, kwargs))
    snapshot, slots = captures.snapshot(), captures.objects

    def slot_of(value: object) -> int:
        return slots[id(value)] if id(value) in slots else host.constant(value)

    def run() -> tuple[Any, str | None]:
        call = functools.partial(with_deferred_math(function), *args, **kwargs)
        result = without_hooks(host, slot_of, lambda: _run_under(tracer, call, captures))
        return result, snapshot.first_change(_stands_for)

    result, changed = restoring(snapshot.restore, run)
    if captures.miss_a_module:
        return None
    if changed:
        refuse(
            f"the function changes `{changed}`, which only tracing would repeat; "
            "change it outside, or update a tensor in place"
        )
    if _contents_of((args, kwargs))[:2] != given[:2]:
        refuse(
            "cannot store a result in a list or a dict that is an argument, or change one; "
            "return it, or update the tensor in place"
        )
    try:
        return tracer.finish(result)
    except RecursionError:
        refuse("the chain of views and gathers is too long; fuse the function in parts")


def _run_under(tracer: Tracer, call: Callable[[], Any], captures: Captures) -> Any:
    was_tracing, grad_mode = activity.is_tracing, torch.is_grad_enabled()
    # Otherwise the caller's inference mode would hide the function's own.
    asks = torch.is_inference_mode_enabled in captures.questions
    inference = asks and torch.is_inference_mode_enabled()

    def run() -> Any:
        # This guard also puts back the grad mode and the dispatch keys, autocast's among them.
        with torch._C._InferenceMode(inference):
            torch._C._set_grad_enabled(grad_mode)
            activity.is_tracing = True
            with torch._C._EnableTorchFunction():
                result = under_mode(tracer, lambda: without_fallbacks(call))
            if torch.is_grad_enabled() != grad_mode:
                refuse("the function changes the grad mode, which only tracing would repeat")
        return result

    return restoring(lambda: setattr(activity, "is_tracing", was_tracing), run)


def _pin_identities(host: Host, tensors: list[int], captures: Captures) -> dict[int, int]:
    """For `a is b`. Returns the first slot of each of `tensors`, which are the arguments."""
    if any(id(host.values[slot]) in captures.tensors for slot in tensors):
        refuse("cannot fuse `is` while a tensor is both an argument and captured")
    slots = [*tensors, *captures.objects.values()]
    values = host.constant(())
    for slot in slots:
        values = host.compute(_appended, values, slot)
    positions = host.pin(host.apply(unary, values, _first_positions))
    return {slot: slots[position] for slot, position in zip(tensors, positions, strict=False)}


def _appended(values: tuple[Any, ...], value: object) -> tuple[Any, ...]:
    return (*values, value)


def _first_positions(values: tuple[Any, ...]) -> list[int]:
    first: dict[int, int] = {}
    return [first.setdefault(id(value), position) for position, value in enumerate(values)]


def _stands_for(new: object, old: object) -> bool:
    return isinstance(new, Value) and new.stands_for(old)


def _contents_of(arguments: object) -> tuple[object, list[int], list[Any]]:
    """Leaves go by their ids, since comparing them is an operation. The list keeps them alive."""
    leaves: list[Any] = []
    return layout_of(arguments, leaves), list(map(id, leaves)), leaves
