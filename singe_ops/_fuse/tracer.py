"""Records what a function does with the stand-ins for its tensors and numbers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from singe_ops._fuse.arguments import OPTIONS, layout_of, number_type, parameter_type
from singe_ops._fuse.autocast import widened
from singe_ops._fuse.errors import is_library, refuse
from singe_ops._fuse.graph import Graph, Node
from singe_ops._fuse.numbers import Number
from singe_ops._fuse.queries import QUERIES, device_of
from singe_ops._fuse.rules import AUGMENTED, KEYWORDS, MAY_ALIAS, NAMES_A_DEVICE, RULES
from singe_ops._fuse.settings import pin_answer
from singe_ops._fuse.trace import Trace
from singe_ops._fuse.values import Value
from singe_ops._program.graph import dtype_name
from singe_ops._unobserved import unobserved

_READS_A_VALUE = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero")
_TENSORLESS = (torch._C._set_grad_enabled, torch.device, torch.promote_types, torch.can_cast)


class Tracer(TorchFunctionMode):
    def __init__(self, graph: Graph, captured: dict[int, int], aliases: dict[int, int]) -> None:
        super().__init__()
        self._graph = graph
        self._host = graph.host
        self._captured = captured
        self._aliases = aliases
        self._inputs: dict[int, Value] = {}
        self._input_nodes: dict[int, Node] = {}  # before any update
        self._grad_modes: set[bool] = set()
        self._callers_grad_mode = torch.is_grad_enabled()
        self._sets_grad_mode = False
        self._conversions: list[tuple[Node, Node]] = []  # of one tensor to be like another

    def stand_in(self, slot: int) -> Any:
        value = self._host.values[slot]
        if isinstance(value, Tensor):
            return self._input(slot)
        return Number(self._host, slot) if parameter_type(value) else value

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = name_of(func)
        if func in _TENSORLESS:
            self._sets_grad_mode |= func is torch._C._set_grad_enabled
            return unobserved(func, *args, **kwargs or {})
        if name in _READS_A_VALUE:
            refuse(
                f"cannot read a tensor's value with `{name}`, as a branch on it does; "
                "use torch.where"
            )
        args = [self._traced(arg) for arg in args]
        options = {KEYWORDS.get(key, key): self._traced(arg) for key, arg in (kwargs or {}).items()}
        if func is Tensor.where:  # the method has its condition second
            options |= dict(zip(("a", "cond", "b"), args, strict=False))
            args = []
        if name in QUERIES:
            return self._call(name, QUERIES[name], args, options)
        return self._operate(name, args, options)

    def _operate(self, name: str, args: list[Any], options: dict[str, Any]) -> Value:
        subject: Any = args[0] if args else options.get("a")
        destination = options.pop("out", None)
        rule_name = rule_name_of(name)
        if options.pop("inplace", False) or rule_name != name:
            destination = subject
        if rule_name not in RULES:
            refuse(f"cannot fuse `{name}`")
        self._grad_modes.add(torch.is_grad_enabled())
        self._sets_grad_mode |= torch.is_inference_mode_enabled()
        if len(self._grad_modes) > 1:
            refuse("cannot fuse a function of which only a part is under `no_grad`")
        if rule_name in NAMES_A_DEVICE:
            targets = [*args[1:], options.get("device"), options.get("b")]
            self._require_no_move(subject.node, targets, rule_name in MAY_ALIAS)
        # Autocast leaves alone an operation that has a destination.
        node = self._call(name, RULES[rule_name], args, options, autocasts=destination is None)
        if destination is not None:
            return self._update(destination, node, name)
        if name in MAY_ALIAS and node is subject.node and not _asks_for_copy(args, options):
            return subject  # type: ignore[no-any-return]
        return Value.of(node)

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
            nodes = widened(self._graph, name, nodes)
        keywords = dict(zip(options, nodes[len(args) :], strict=True))
        try:
            return rule(self._graph, *nodes[: len(args)], **keywords)
        except TypeError as error:
            if str(error).startswith("singe_ops.fuse"):
                raise
            # Not a TypeError, which an operator would turn into NotImplemented.
            refuse(f"cannot fuse `{name}` with these arguments")

    def _update(self, destination: Value, node: Node, name: str) -> Value:
        old = destination.node
        if not torch.can_cast(node.dtype, old.dtype):
            reason = f"`{name}` gives {dtype_name(node.dtype)}, which can't be cast to"
            refuse(f"{reason} its destination's {dtype_name(old.dtype)}", RuntimeError)
        if node.rank != old.rank:
            reason = f"`{name}` gives {node.rank} dims, but its destination has {old.rank}"
            refuse(reason, RuntimeError)
        if node.is_reduced:
            destination.node = self._graph.convert(node, old.dtype)
        else:
            destination.node = self._graph.spread(node, old, old.dtype)
        for slot, value in self._inputs.items():
            if value is destination:
                self._update_aliases(slot)
        return destination

    def _update_aliases(self, updated: int) -> None:
        node = self._inputs[updated].node
        for slot in self._aliases_of(updated):
            alias = self._input(slot)
            if slot != updated:
                alias.node = self._graph.viewed(node, self._input_nodes[slot])

    def _aliases_of(self, slot: int) -> list[int]:
        """The slots that hold the same elements, and that one, with the most dims first."""
        first = self._aliases.get(slot, slot)
        slots = [first, *(other for other in self._aliases if self._aliases[other] == first)]
        with torch._C.DisableTorchFunction():
            return sorted(slots, key=lambda other: -self._host.values[other].ndim)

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
        if isinstance(value, Value) or not isinstance(value, Tensor):
            return value
        if id(value) not in self._captured:
            refuse("cannot tell where a captured tensor comes from; pass it as an argument")
        slot = self._captured[id(value)]
        for attribute in ("dtype", "ndim"):
            self._host.pin(self._host.apply(getattr, slot, attribute))
        return self._input(slot)

    def _input(self, slot: int) -> Value:
        if slot not in self._inputs:
            tensor = self._host.values[slot]
            with torch._C.DisableTorchFunction():
                node = self._graph.tensor(slot, tensor.dtype, tensor.ndim)
            self._input_nodes[slot] = node
            self._inputs[slot] = Value.of_input(node, self._host, slot)
        return self._inputs[slot]

    def _leaf_slot(self, leaf: Any, returned: list[Value]) -> int:
        """The slot of a leaf of the result, given the new tensors that the result holds."""
        if isinstance(leaf, Value):
            for slot, value in self._inputs.items():
                if value is leaf:
                    return slot
            return [id(value) for value in returned].index(id(leaf)) - len(returned)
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
        new = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Value)}
        for value in self._inputs.values():
            new.pop(id(value), None)
        results = [self._leaf_slot(leaf, list(new.values())) for leaf in leaves]

        updates = {
            slot: x.node
            for slot, x in self._inputs.items()
            if x.node.slot != slot and slot == self._aliases_of(slot)[0]
        }
        grad_mode = None
        if self._sets_grad_mode:
            pin_answer(self._host, torch.is_grad_enabled)
            grad_mode = next(iter(self._grad_modes - {self._callers_grad_mode}), None)
        outputs = [*updates.values(), *(value.node for value in new.values())]
        program, inputs = self._graph.program(outputs) if outputs else (None, [])
        for node, target in self._conversions:
            if not (node.sources | target.sources).issubset(inputs):  # or else the op checks
                self._require_device(node, device_of(self._graph, target))
        slots = {node.slot: node.rank for node in inputs if node.slot is not None}
        aliased = (*self._aliases, *self._aliases.values())
        return Trace(
            host=self._host.finish([*results, *slots, *updates, *aliased]),
            program=program,
            inputs=tuple(slots),
            tensors=tuple(slot for slot, rank in slots.items() if rank is not None),
            numbers=tuple(slot for slot, rank in slots.items() if rank is None),
            updated=tuple(updates),
            aliased=aliased,
            results=tuple(results),
            layout=layout,
            constants=frozenset(self._graph.constants),
            grad_mode=grad_mode,
        )


def name_of(func: Any) -> str:
    """The name that every spelling of a function shares."""
    name: str = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):  # a property
        return str(func.__self__.__name__) + "=" * (name == "__set__")
    # Another library's function may have the name of one of torch's, and compute anything.
    op = getattr(func, "overloadpacket", func)
    if isinstance(op, torch._ops.OpOverloadPacket):
        if not op._qualified_op_name.startswith(("aten::", "singe::")):
            return op._qualified_op_name
    elif inspect.isfunction(func) and not is_library(func.__globals__):
        return f"{func.__module__}.{name}"
    return name.partition(".")[0].removeprefix("special_")


def rule_name_of(name: str) -> str:
    """It differs from `name` if the function is in place."""
    return AUGMENTED.get(name, name if name.endswith("__") else name.removesuffix("_"))


def _asks_for_copy(args: list[Any], options: dict[str, Any]) -> bool:
    """The flags of `to` are `non_blocking` and `copy`."""
    flags = [arg for arg in args if type(arg) is bool]
    return bool(options.get("copy")) or flags[1:] == [True]


def _node_of(value: Any) -> Any:
    return value.node if isinstance(value, Value) else value
