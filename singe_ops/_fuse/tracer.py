"""Records what a function does with the stand-ins for its tensors and numbers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from singe_ops._fuse.arguments import OPTIONS, layout_of, number_type, parameter_type
from singe_ops._fuse.autocast import autocast_operands
from singe_ops._fuse.composites import COMPOSITE_KEYWORDS, COMPOSITES, Composite
from singe_ops._fuse.errors import refuse, require
from singe_ops._fuse.factories import listed_index
from singe_ops._fuse.graph import Graph
from singe_ops._fuse.memory import Memory
from singe_ops._fuse.names import name_of, rule_name_of
from singe_ops._fuse.nodes import Node, View
from singe_ops._fuse.numbers import Number
from singe_ops._fuse.queries import QUERIES, device_of
from singe_ops._fuse.rules import KEYWORDS, MAY_ALIAS, NAMES_A_DEVICE, RULES
from singe_ops._fuse.schedule import Schedule
from singe_ops._fuse.settings import pin_answer
from singe_ops._fuse.shapes import are_equal
from singe_ops._fuse.steps import Step
from singe_ops._fuse.trace import Trace
from singe_ops._fuse.values import Value
from singe_ops._fuse.views import VIEWS
from singe_ops._ops.counterparts import is_narrow
from singe_ops._program.graph import dtype_name
from singe_ops._unobserved import restoring, under_mode, unobserved

_READS_A_VALUE = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero")
_TENSORLESS = (torch._C._set_grad_enabled, torch.device, torch.promote_types, torch.can_cast)


class Tracer(TorchFunctionMode):
    def __init__(self, graph: Graph, captured: dict[int, int], aliases: dict[int, int]) -> None:
        super().__init__()
        self._graph = graph
        self._host = graph.host
        self._captured = captured
        self._memory = Memory(graph, aliases)
        self._is_in_composite = False
        self._grad_modes: set[bool] = set()
        self._callers_grad_mode = torch.is_grad_enabled()
        self._sets_grad_mode = False
        self._conversions: list[tuple[Node, Node]] = []  # of one tensor to be like another

    def stand_in(self, slot: int) -> Any:
        value = self._host.values[slot]
        if isinstance(value, Tensor):
            return self._memory.input(slot)
        return Number(self._host, slot) if parameter_type(value) else value

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = name_of(func)
        _require_plain_autograd()
        if func in _TENSORLESS:
            self._sets_grad_mode |= func is torch._C._set_grad_enabled
            return unobserved(func, *args, **kwargs or {})
        if name in _READS_A_VALUE:
            refuse(
                f"cannot read a tensor's value with `{name}`, as a branch on it does; "
                "use torch.where"
            )
        args = [self._traced(arg) for arg in args]
        kwargs = (kwargs or {}) | _withheld(func)
        options = {key: self._traced(arg) for key, arg in kwargs.items()}
        keywords = COMPOSITE_KEYWORDS if rule_name_of(name) in COMPOSITES else KEYWORDS
        options = {keywords.get(key, key): arg for key, arg in options.items()}
        if options.get("memory_format") in (None, torch.preserve_format):
            options.pop("memory_format", None)
        if func is Tensor.where:  # the method has its condition second
            options |= dict(zip(("a", "cond", "b"), args, strict=False))
            args = []
        if name in QUERIES:
            return self._call(name, QUERIES[name], args, options)
        if name == "__setitem__":
            return self._assign(*args)
        if name == "data=" and _is_view_of(args[1], args[0], View("data")):
            return None  # as after `x.data += y`
        indices = []
        if name == "__getitem__":
            args[1] = self._with_lists_as_tensors(*args)
            indices = _tensors_in(args[1])
        if name in VIEWS and not indices:
            return self._view(name, args, options)
        if name != "to" and options.get("memory_format") == torch.contiguous_format:
            del options["memory_format"]
            return self._view("contiguous", [self._operate(name, args, options)], {})
        result = self._operate(name, args, options)
        if indices and not any(index.node.rank for index in indices):
            return self._memory.picked(args[0], result.node)
        return result

    def _with_lists_as_tensors(self, subject: Value, index: Any) -> tuple[Any, ...]:
        if type(index) is list and not all(map(number_type, index)):
            refuse("cannot fuse a list of indices that torch takes for a tuple; write the tuple")
        return tuple(
            Value.of(listed_index(self._graph, subject.node, item))
            if isinstance(item, (list, tuple, range))
            else item
            for item in (index if isinstance(index, tuple) else [index])
        )

    def _note_grad_mode(self) -> None:
        self._grad_modes.add(torch.is_grad_enabled())
        self._sets_grad_mode |= torch.is_inference_mode_enabled()
        if len(self._grad_modes) > 1:
            refuse("cannot fuse a function of which only a part is under `no_grad`")

    def _view(self, name: str, args: list[Any], options: dict[str, Any]) -> Any:
        if name not in ("detach", "data"):
            self._note_grad_mode()
        subject = args[0] if args else options["a"]
        views = self._call(name, VIEWS[name], args, options)
        if isinstance(views, tuple):
            return tuple(self._memory.view(subject, part) for part in views)
        return self._memory.view(subject, views)

    def _assign(self, subject: Value, index: Any, value: Any) -> None:
        if _tensors_in(index):
            is_mask = isinstance(index, Value) and index.node.dtype == torch.bool
            if not is_mask or (isinstance(value, Value) and value.node.rank):
                refuse("cannot fuse writing through an index tensor, but for one value by a mask")
            shape = self._graph.shapes.of(index.node)
            fits = are_equal(shape, self._graph.shapes.of(subject.node)[: len(shape)])
            require(fits, "a mask with the shape of the first dims", IndexError)
            ones = [None] * ((subject.node.rank or 0) - len(shape))
            mask = self._view("__getitem__", [index, (..., *ones)], {})
            self._operate("masked_fill_", [subject, mask, value], {})
            return
        part = self._view("__getitem__", [subject, index], {})
        if not isinstance(value, Value):
            self._operate("fill_", [part, value], {})
        elif not _is_view_of(value, part):  # which it is after `x[i] += y`
            extra = range((value.node.rank or 0) - part.node.rank)
            self._operate("copy_", [part, self._view("squeeze", [value, list(extra)], {})], {})

    def _operate(self, name: str, args: list[Any], options: dict[str, Any]) -> Any:
        subject: Any = args[0] if args else options.get("a", options.get("input"))
        destination = options.pop("out", None)
        rule_name = rule_name_of(name)
        if options.pop("inplace", False) or rule_name != name:
            destination = subject
        if rule_name not in RULES and rule_name not in COMPOSITES:
            refuse(f"cannot fuse `{name}`; call it outside the fused function, and pass its result")
        self._note_grad_mode()
        if rule_name in NAMES_A_DEVICE:
            targets = [*args[1:], options.get("device"), options.get("b")]
            self._require_no_move(subject.node, targets, rule_name in MAY_ALIAS)
        # Autocast leaves alone an operation that has a destination.
        autocasts = destination is None and not self._is_in_composite
        if rule_name in COMPOSITES:
            node = self._compose(rule_name, COMPOSITES[rule_name], args, options, autocasts)
        else:
            node = self._call(name, RULES[rule_name], args, options, autocasts)
        if isinstance(node, tuple):
            if destination is not None:
                refuse(f"cannot fuse `{name}` with `out`; return its results")
            return type(node)(list(map(Value.of, node)))
        if destination is not None:
            return self._update(destination, node, name)
        may_alias = name in MAY_ALIAS or "dropout" in name
        if may_alias and node is subject.node and not _asks_for_copy(args, options):
            return subject
        return Value.of(node)

    def _compose(
        self,
        name: str,
        composite: Composite,
        args: list[Any],
        options: dict[str, Any],
        autocasts: bool,
    ) -> Any:
        """Traces a function that is written in torch, with its halves widened to float32."""
        graph, was_in_composite = self._graph, self._is_in_composite
        try:
            bound = inspect.signature(composite.function).bind(*args, **options)
        except TypeError:
            refuse(f"cannot fuse `{name}` with these arguments")
        given = {key: x.node for key, x in bound.arguments.items() if isinstance(x, Value)}
        given = {key: node for key, node in given.items() if key not in composite.updated}
        nodes = (
            autocast_operands(graph, name, list(given.values()))
            if autocasts
            else list(given.values())
        )
        dtype = bound.arguments.get("dtype")
        if dtype:
            nodes[0] = graph.cast(next(iter(given.values())), dtype)
        dtype = composite.result_dtype(name, graph, nodes)
        for key, node in zip(given, nodes, strict=True):
            is_operand = node.dtype.is_floating_point or node is nodes[0]
            wide = torch.float32 if is_narrow(dtype) else dtype
            bound.arguments[key] = Value.of(graph.convert(node, wide) if is_operand else node)

        def run() -> Any:
            self._is_in_composite = True
            return under_mode(self, lambda: composite.function(*bound.args, **bound.kwargs))

        def narrowed(value: Value) -> Node:
            node = value.node
            return graph.convert(node, dtype) if node.dtype.is_floating_point else node

        result = restoring(lambda: setattr(self, "_is_in_composite", was_in_composite), run)
        if result is bound.args[0]:
            return nodes[0]
        return (
            type(result)(list(map(narrowed, result)))
            if isinstance(result, tuple)
            else narrowed(result)
        )

    def _call(
        self,
        name: str,
        rule: Callable[..., Any],
        args: list[Any],
        options: dict[str, Any],
        autocasts: bool = False,
    ) -> Any:
        nodes = [_node_of(value) for value in (*args, *options.values())]
        if autocasts:
            nodes = autocast_operands(self._graph, name, nodes)
        keywords = dict(zip(options, nodes[len(args) :], strict=True))
        try:
            return rule(self._graph, *nodes[: len(args)], **keywords)
        except TypeError as error:
            if str(error).startswith("singe_ops.fuse"):
                raise
            # Not a TypeError, which an operator would turn into NotImplemented.
            refuse(f"cannot fuse `{name}` with these arguments")

    def _update(self, destination: Value, node: Node, name: str) -> Value:
        old, shapes = destination.node, self._graph.shapes
        if not torch.can_cast(node.dtype, old.dtype):
            reason = f"`{name}` gives {dtype_name(node.dtype)}, which can't be cast to"
            refuse(f"{reason} its destination's {dtype_name(old.dtype)}", RuntimeError)
        if node.rank != old.rank:
            reason = f"`{name}` gives {node.rank} dims, but its destination has {old.rank}"
            refuse(reason, RuntimeError)
        node = self._graph.spread(node, old, old.dtype)
        # The op checks the shape of what it writes to an argument.
        if destination.views and not are_equal(shapes.of(node), shapes.of(old)):
            refuse(f"`{name}` gives another shape than its destination has", RuntimeError)
        self._memory.write(destination, node)
        return destination

    def _require_no_move(self, node: Node, targets: list[Any], follows_tensors: bool) -> None:
        # A 0-d tensor on the host works beside those of any device, so it need not move.
        for target in targets if node.rank else ():
            if isinstance(target, (str, torch.device)):
                self._require_device(node, torch.device(target))
            elif follows_tensors and isinstance(target, Value) and target.node.rank:
                self._conversions.append((node, target.node))

    def _require_device(self, node: Node, wanted: torch.device) -> None:
        device = device_of(self._graph, node)
        if wanted not in (device, torch.device(device.type)):
            refuse(f"cannot fuse a move from {device} to {wanted}")

    def _traced(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._traced, value))
        if isinstance(value, Value):
            return self._memory.readable(value)
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._captured:
            refuse("cannot tell where a captured tensor comes from; pass it as an argument")
        slot = self._captured[id(value)]
        for attribute in ("dtype", "ndim"):
            self._host.pin(self._host.apply(getattr, slot, attribute))
        return self._memory.input(slot)

    def _slot_of_constant(self, leaf: Any) -> int:
        if isinstance(leaf, Number):
            return leaf.slot
        if not isinstance(leaf, OPTIONS) and not number_type(leaf):
            refuse(
                "expected tensors, numbers, tuples, lists and dicts in the result, "
                f"but got a {type(leaf).__name__}"
            )
        return self._host.constant(leaf)

    def finish(self, result: Any) -> Trace:
        leaves: list[Any] = []
        layout = layout_of(result, leaves)
        leaves = [self._traced(leaf) for leaf in leaves]
        memory, schedule = self._memory, Schedule(self._graph)
        slots = {id(x): self._slot_of_constant(x) for x in leaves if not isinstance(x, Value)}
        writes = memory.writes()
        returned = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Value)}
        slots |= memory.schedule(schedule, list(returned.values()))
        results = [slots[id(leaf)] for leaf in leaves]
        to_destinations: list[Step] = []
        destinations = [schedule.viewed(slot, views, to_destinations) for slot, views, _ in writes]

        grad_mode = None
        if self._sets_grad_mode:
            pin_answer(self._host, torch.is_grad_enabled)
            grad_mode = next(iter(self._grad_modes - {self._callers_grad_mode}), None)
        work = filter(None, (*to_destinations, *schedule.before, schedule.last, *schedule.after))
        used = {slot for step in work for slot in step.operands}
        seen = schedule.last.operands if schedule.last else ()
        for node, target in self._conversions:
            if any(slot not in seen for _, slot in node.inputs | target.inputs):  # or the op checks
                self._require_device(node, device_of(self._graph, target))
        updated = tuple(dict.fromkeys(slot for slot, _, _ in writes))
        touched = sorted({*used.intersection(memory.inputs), *updated, *memory.aliased})
        return Trace(
            host=self._host.finish([*results, *used, *touched]),
            before=tuple(schedule.before),
            call=schedule.last,
            after=tuple(schedule.after),
            touched=tuple(touched),
            updated=updated,
            to_destinations=tuple(to_destinations),
            destinations=tuple(destinations),
            is_buffered=memory.needs_buffers(schedule),
            results=tuple(results),
            layout=layout,
            constants=frozenset(self._graph.constants),
            grad_mode=grad_mode,
        )


def _withheld(func: Any) -> dict[str, Any]:
    """The arguments that a function of torch forgets to hand to a mode."""
    frame = inspect.currentframe() if func is torch.nn.functional.l1_loss else None
    while frame and frame.f_code is not func.__code__:
        frame = frame.f_back
    return {"weight": frame.f_locals["weight"]} if frame else {}


def _require_plain_autograd() -> None:
    """No mode sees a Function's `apply`, but that turns forward mode off while it runs."""
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        refuse(
            "cannot fuse an autograd.Function, whose backward would be lost; call it outside, "
            "or write a straight-through gradient as `x + (f(x) - x).detach()`"
        )


def _tensors_in(index: Any) -> list[Value]:
    return [x for x in (index if type(index) is tuple else [index]) if isinstance(x, Value)]


def _is_view_of(value: Any, other: Value, *views: View) -> bool:
    """Whether `value` is what these very `views` of `other` give."""
    is_part = isinstance(value, Value) and value.viewed is other.whole
    return is_part and value.views == (*other.views, *views)


def _asks_for_copy(args: list[Any], options: dict[str, Any]) -> bool:
    """The flags of `to` are `non_blocking` and `copy`."""
    flags = [arg for arg in args if type(arg) is bool]
    return bool(options.get("copy")) or flags[1:] == [True]


def _node_of(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_node_of, value))
    return value.node if isinstance(value, Value) else value
