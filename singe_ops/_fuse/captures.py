"""Makes a trace check, at each call, everything that its function reads from outside itself.

A captured number reaches the tracer as a bare constant, with no sign of where it came from. So this
walks from the function through globals, closures, attributes, containers and other functions, and
writes the same walk into the host program. What it cannot see into, it refuses.
"""

import collections
import contextlib
import functools
import importlib.util
import inspect
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from singe_ops._fuse.arguments import DICTS
from singe_ops._fuse.errors import is_library, refuse
from singe_ops._fuse.host import BrokenAssumptionError, Host, has_type, is_alike, is_same, unary
from singe_ops._fuse.kinds import (
    hides_state,
    is_fixed,
    is_plain,
    is_pure_module,
    is_torch_function,
    is_transform,
)
from singe_ops._fuse.reads import WHOLE, Path, Reads, reads_of
from singe_ops._fuse.settings import QUESTIONS, is_about_state
from singe_ops._fuse.snapshot import Snapshot

_MAX_VALUES = 2000
_CONTAINERS = (tuple, list, *DICTS, collections.defaultdict)
# With these, code can set an attribute whose name it does not hold.
_SETTERS = ("setattr", "delattr", "vars", "__dict__", "__setattr__")


class Captures:
    """What `function`, and the `objects` and `strings` among its arguments, lead to."""

    def __init__(
        self, host: Host, function: object, objects: Sequence[int] = (), strings: Sequence[str] = ()
    ) -> None:
        self.tensors: dict[int, int] = {}  # the slot of each tensor, by its id
        self.questions: set[Callable[[], bool]] = set()  # about torch's settings
        self._host = host
        self._functions: dict[types.FunctionType, None] = {}
        self._holders: dict[int, str] = {}  # the name of each slot that the walk looked into
        self._unloaded: set[str] = set()  # modules that the function may import
        self._reads_any_attribute = False
        self._reads = Reads()
        self._first_slots: dict[int, int] = {}
        self._reached: set[int] = set()
        self._defined: set[int] = set()  # the functions whose definitions are checked
        for string in strings:
            self._reads.add(string)  # it may reach `getattr`
        root = host.constant(function)
        if isinstance(function, types.FunctionType) and any(_definition_of(function)[1:]):
            self._pin_definition(root)
        # Code that is found late may name attributes of an object that was found early.
        known = None
        while known != (self._reads.names, self._reads_any_attribute):
            known = dict(self._reads.names), self._reads_any_attribute
            self._seen: set[tuple[int, object]] = set()
            self._look_into(root, getattr(function, "__name__", "the function"))
            for slot in objects:
                self._watch(slot, f"a {type(host.values[slot]).__name__} argument")

    @property
    def are_empty(self) -> bool:
        """Whether the dtypes, sizes and numbers of its arguments are all that the function uses."""
        asks_about_tensors = self.compare_identity or "Parameter" in self._reads.names
        return not (self._reached or self.questions or asks_about_tensors)

    @property
    def compare_identity(self) -> bool:
        return self._reads.compares_identity

    @property
    def objects(self) -> dict[int, int]:
        """The slot of everything but numbers and options, by its id."""
        return {id(self._host.values[slot]): slot for slot in self._holders}

    def snapshot(self) -> Snapshot:
        """Of what the function could change."""
        snapshot, reads = Snapshot(), self._reads
        keys = reads.written if reads.names.keys().isdisjoint(_SETTERS) else None
        for function in self._functions:
            written = reads_of(function.__code__).written
            for name in written:
                snapshot.add_items(name, function.__globals__, [name])
            for name, cell in _cells_of(function):
                if name in written:
                    snapshot.add_slots(name, cell, ["cell_contents"])
        for slot, name in self._holders.items():
            value = self._host.values[slot]
            grows = isinstance(value, collections.defaultdict)
            if isinstance(value, (list, dict, set)) and (reads.changes_items or grows):
                snapshot.add_items(name, value)
            if keys is None or keys:
                is_module = inspect.ismodule(value)  # to which an import may add a name
                snapshot.add_attributes(
                    name, value, reads.names if keys is None and is_module else keys
                )
        return snapshot

    @property
    def miss_a_module(self) -> bool:
        """Whether the function has since imported one, which the walk could not look into."""
        return any(name in sys.modules for name in self._unloaded)

    def _watch(self, slot: int, name: str, paths: frozenset[Path] = WHOLE) -> None:
        value = self._host.values[slot]
        if is_pure_module(value):
            return
        self._reached.add(slot)
        if len(self._reached) > _MAX_VALUES:
            refuse(f"expected the function to capture at most {_MAX_VALUES} values")
        if is_plain(value):
            self._host.pin(slot, is_alike)
            if isinstance(value, str):
                self._reads.add(value)  # it may reach `getattr`
            return
        first = self._first_slots.setdefault(id(value), slot)
        if first != slot:
            self._host.check(is_same, slot, first)
        if isinstance(value, types.FunctionType):
            self._pin_definition(first)
        elif inspect.isclass(value) or (inspect.isroutine(value) and not inspect.ismethod(value)):
            self._host.pin(first, is_same)
        else:
            self._host.check(has_type, first, self._host.constant(type(value)))
        self._look_into(first, name, paths)

    def _pin_definition(self, slot: int) -> None:
        if slot not in self._defined:
            self._defined.add(slot)
            function = self._host.values[slot]
            expected = self._host.constant((function, *_definition_of(function)))
            self._host.check(_require_definition, slot, expected)

    def _look_into(self, slot: int, name: str, paths: frozenset[Path] = WHOLE) -> None:
        if (slot, paths) in self._seen:
            return
        self._seen.add((slot, paths))
        value = self._host.values[slot]
        self._holders.setdefault(slot, name)
        if is_torch_function(value) or is_transform(value):
            self._watch_setting(value, [value.__name__])
        if isinstance(value, Tensor):
            self.tensors[id(value)] = slot
            self._watch_added_attributes(slot, name)
        elif isinstance(value, types.FunctionType):
            self._watch_function(value)
            self._watch_added_attributes(slot, name)
        elif isinstance(value, types.MethodType):
            self._watch_attributes(slot, name, ["__func__", "__self__"])
        elif isinstance(value, functools.partial):
            self._watch_attributes(slot, name, ["func", "args", "keywords"])
        elif isinstance(value, (tuple, list, dict)):
            is_builtin = type(value) in _CONTAINERS
            self._watch_items(slot, name, paths if is_builtin else WHOLE)
            if not is_builtin:
                self._watch_object(slot, name)
        elif isinstance(value, (set, frozenset)):
            self._host.pin(self._host.apply(unary, slot, frozenset))
        elif is_fixed(value):
            self._host.pin(slot, is_same)
        elif hides_state(value):
            refuse(
                f"cannot tell when `{name}`, a {type(value).__name__}, would give another value; "
                "pass what it gives as an argument"
            )
        else:
            self._watch_object(slot, name)

    def _watch_function(self, function: types.FunctionType) -> None:
        host = self._host
        if is_library(function.__globals__):
            if hasattr(function, "__wrapped__"):  # a fused function, or one under `no_grad`
                self._look_into(host.constant(function.__wrapped__), function.__name__)
                return
            if function.__name__ != "forward":
                self._follow_method(function)
                return
        reads = reads_of(function.__code__)
        self._reads.update(reads)
        if not is_library(function.__globals__):
            self._functions[function] = None
            self._watch_builtins_and_settings(function, reads)
        self._reads_any_attribute |= not all(
            is_pure_module(function.__globals__.get(name)) for name in reads.searched
        )
        namespace = host.constant(function.__globals__)
        for name in sorted(reads.globals & function.__globals__.keys()):
            self._watch(host.apply(operator.getitem, namespace, name), name, reads.names[name])
        for name, cell in _cells_of(function):
            if name in reads.names and _is_bound(cell):
                contents = host.apply(getattr, host.constant(cell), "cell_contents")
                self._watch(contents, name, reads.names[name])
        for name in sorted(reads.imports):
            self._watch_import(name, function.__globals__.get("__package__"))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if not is_plain(default):
                self._watch(host.constant(default), f"a default of {function.__name__}")

    def _follow_method(self, function: types.FunctionType) -> None:
        """One of torch's own, such as a scheduler's `get_last_lr` or a module's `train`."""
        name = function.__name__
        # A name that tensors have too, such as `float`, is seldom meant for the object.
        if "." in function.__qualname__ and name[:2] != "__" and not hasattr(Tensor, name):
            reads = reads_of(function.__code__)
            self._reads.update(
                Reads(reads.names, written=reads.written, changes_items=reads.changes_items)
            )

    def _watch_builtins_and_settings(self, function: types.FunctionType, reads: Reads) -> None:
        for name in sorted(reads.uncheckable - function.__globals__.keys()):
            advice = "use isinstance" if name == "type" else "pass what it gives as an argument"
            refuse(f"cannot tell when `{name}` in `{function.__name__}` would differ; {advice}")
        variables = collections.ChainMap(
            {name: cell.cell_contents for name, cell in _cells_of(function) if _is_bound(cell)},
            function.__globals__,
            *(_variables_from(name) for name in reads.imports if name.split(".")[0] == "torch"),
        )
        for variable, *attributes in sorted(reads.dotted):
            value: Any = variables.get(variable)
            if inspect.ismodule(value) and is_library(vars(value)):
                path = [*value.__name__.split("."), *attributes]
                for attribute in attributes:
                    value = vars(value).get(attribute) if inspect.ismodule(value) else None
                self._watch_setting(value, path)
                if inspect.ismodule(value):
                    self._watch_loose_module(value)
                elif inspect.isfunction(value) and not is_library(value.__globals__):
                    self._look_into(self._host.constant(value), ".".join(path))  # a patch of torch
            elif is_torch_function(value):
                self._watch_setting(value, [value.__name__])

    def _watch_loose_module(self, module: types.ModuleType) -> None:
        """In `getattr(torch, name)`, or after `t = torch`, any name may be one of its own."""
        pending, seen = [module], {module}
        for parent in pending:
            for name in sorted(self._reads.names.keys() & vars(parent).keys()):
                value = vars(parent)[name]
                self._watch_setting(value, [parent.__name__, name])
                if inspect.ismodule(value) and value not in seen and is_library(vars(value)):
                    seen.add(value)
                    pending.append(value)

    def _watch_setting(self, value: Any, path: list[str]) -> None:
        if is_transform(value):
            refuse("cannot fuse a transform of torch.func; apply it to the fused function")
        if any(value is question for question in QUESTIONS):
            self.questions.add(value)
        elif any(map(is_about_state, path)) and not inspect.isclass(value):
            refuse(
                f"cannot tell when `{'.'.join(path)}` would give another value; "
                "pass what it gives as an argument"
            )

    def _watch_import(self, name: str, package: str | None) -> None:
        with contextlib.suppress(ImportError):  # the function's own import will raise it
            name = importlib.util.resolve_name(name, package)
        if name in sys.modules:
            self._watch(self._host.constant(sys.modules[name]), name)
        # `from package import module` may load one too.
        loadable = {name, *(f"{name}.{attribute}" for attribute in self._reads.names)}
        self._unloaded |= {module for module in loadable if module not in sys.modules}

    def _watch_items(self, slot: int, name: str, paths: frozenset[Path]) -> None:
        value = self._host.values[slot]
        is_dict = isinstance(value, dict)
        present = value.keys() if is_dict else range(-len(value), len(value))
        if all(path and path[0] in present for path in paths):
            parts = {
                key: frozenset(path[1:] for path in paths if path[0] == key)
                for key, *_ in sorted(paths, key=repr)
            }
        else:
            self._host.pin(self._host.apply(unary, slot, tuple if is_dict else len))
            parts = dict.fromkeys(value if is_dict else range(len(value)), WHOLE)
        for key, rest in parts.items():
            self._watch(self._host.apply(operator.getitem, slot, key), f"{name}[{key!r}]", rest)

    def _watch_object(self, slot: int, name: str) -> None:
        value = self._host.values[slot]
        attributes = []
        names = [*self._reads.names, "__init__"] if inspect.isclass(value) else [*self._reads.names]
        if inspect.ismodule(value):  # asking one for a name that it lacks can import or warn
            names = [name for name in names if name in vars(value) and name != "__getattr__"]
        for attribute in names:
            static = inspect.getattr_static(value, attribute, None)
            is_code = isinstance(static, property) or attribute.startswith("__")
            for candidate in (static if is_code else None, *self._inherited(value, attribute)):
                code = candidate.fget if isinstance(candidate, property) else candidate
                if isinstance(code, types.FunctionType):
                    self._look_into(self._host.constant(code), f"{name}.{attribute}")
            # The items are all that a container's compiled methods read.
            reads_items = (
                isinstance(value, _CONTAINERS) and type(static) is types.MethodDescriptorType
            )
            if not is_code and not reads_items and hasattr(value, attribute):
                attributes.append(attribute)
        if self._reads_any_attribute:
            own = getattr(value, "__dict__", {}).items()
            attributes += [key for key, item in own if is_plain(item) and key[:2] != "__"]
        if isinstance(value, torch.nn.Module) and hasattr(value, "__iter__"):
            attributes += ["_modules", "_parameters"]
        self._watch_attributes(slot, name, attributes)
        self._watch_for_new_attributes(slot)

    def _inherited(self, value: object, attribute: str) -> list[object]:
        """The attributes that `super()` may reach."""
        classes = type(value).__mro__ if "super" in self._reads.globals else ()
        return [vars(base)[attribute] for base in classes if attribute in vars(base)]

    def _watch_added_attributes(self, slot: int, name: str) -> None:
        """Those that a user has set on a tensor or a function, as in `weight.lr_scale`."""
        value = self._host.values[slot]
        added = [key for key in vars(value) if key in self._reads.names and key[:2] != "__"]
        self._watch_attributes(slot, name, added)

    def _watch_for_new_attributes(self, slot: int) -> None:
        """An attribute that is missing now may come later."""
        asks = self._reads_any_attribute or {"getattr", "hasattr"} & self._reads.globals
        if asks and hasattr(self._host.values[slot], "__dict__"):
            self._host.pin(
                self._host.apply(unary, self._host.apply(getattr, slot, "__dict__"), len)
            )

    def _watch_attributes(self, slot: int, name: str, attributes: list[str]) -> None:
        for attribute in attributes:
            value = self._host.apply(getattr, slot, attribute)
            self._watch(value, f"{name}.{attribute}", self._reads.names.get(attribute, WHOLE))


def _definition_of(function: types.FunctionType) -> tuple[Any, ...]:
    """What can be replaced in a function, as a notebook does when it reloads a module."""
    keywords = function.__kwdefaults__
    return function.__code__, function.__defaults__, keywords and dict(keywords)


def _require_definition(function: Any, expected: tuple[Any, ...]) -> None:
    same, code, defaults, keywords = expected
    if not (
        function is same
        and function.__code__ is code
        and function.__defaults__ is defaults
        and function.__kwdefaults__ == keywords
    ):
        raise BrokenAssumptionError


def _variables_from(module: str) -> dict[str, Any]:
    """Those that a function's own import of a part of torch may bind."""
    return {**getattr(sys.modules.get(module), "__dict__", {}), "torch": torch}


def _cells_of(function: types.FunctionType) -> list[tuple[str, types.CellType]]:
    return list(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_bound(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True
