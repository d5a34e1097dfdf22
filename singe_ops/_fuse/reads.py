"""What Python code may read from outside itself, according to its bytecode."""

import dataclasses
import dis
import functools
import itertools
import types
from typing import TypeAlias

# Constant subscripts that lead to a part of a value. The empty path leads to all of it.
Path: TypeAlias = tuple[str | int, ...]
WHOLE: frozenset[Path] = frozenset([()])

# An object may be used through these without their names appearing in the code that uses it.
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_IMPLICIT = (
    *("__call__", "__getattr__", "__getitem__", "__iter__", "__next__", "__len__", "__contains__"),
    *("__bool__", "__int__", "__index__", "__float__", "__neg__", "__abs__", "forward"),
    *("__lt__", "__le__", "__gt__", "__ge__", "__enter__", "__exit__", "__missing__"),
    "__setitem__",
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")),
)
_NAMED_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NAMED_STORES = tuple(
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")
)
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
# The methods that change a list, a dict or a set.
_MUTATORS = frozenset(
    """append extend insert pop popitem remove clear sort reverse update setdefault move_to_end add
    discard difference_update intersection_update symmetric_difference_update setitem delitem
    __setitem__ __delitem__""".split()  # noqa: SIM905
)
# The builtins whose answers no trace can check. `type` and `id` would see a stand-in.
_UNCHECKABLE = ("globals", "eval", "exec", "open", "input", "__import__", "type", "id")


@dataclasses.dataclass
class Reads:
    """Names of variables and attributes alike. It errs on the side of too many."""

    names: dict[str, frozenset[Path]] = dataclasses.field(
        default_factory=lambda: dict.fromkeys(_IMPLICIT, WHOLE)
    )
    globals: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)  # with a dot for each level up
    # The variables from which an attribute is read whose name the code does not hold.
    searched: set[str] = dataclasses.field(default_factory=set)
    # Each variable with the attributes that follow it, as in `torch.cuda.is_available`.
    dotted: set[tuple[str, ...]] = dataclasses.field(default_factory=set)
    uncheckable: set[str] = dataclasses.field(default_factory=set)  # builtins that it calls
    written: set[str] = dataclasses.field(default_factory=set)
    changes_items: bool = False
    compares_identity: bool = False

    def add(self, name: str, paths: frozenset[Path] = WHOLE) -> None:
        self.names[name] = self.names.get(name, paths) | paths

    def update(self, other: "Reads") -> None:
        for name, paths in other.names.items():
            self.add(name, paths)
        self.globals |= other.globals
        self.imports |= other.imports
        self.searched |= other.searched
        self.dotted |= other.dotted
        self.uncheckable |= other.uncheckable
        self.written |= other.written
        self.changes_items |= other.changes_items
        self.compares_identity |= other.compares_identity


@functools.lru_cache(maxsize=256)
def reads_of(code: types.CodeType) -> Reads:
    reads = Reads()
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        name, following = instruction.argval, instructions[index + 1 : index + 9]
        if instruction.opname == "IMPORT_NAME":
            reads.imports.add("." * _import_level(instructions[:index]) + name)
        elif instruction.opname in _NAMED_STORES:
            reads.written.add(name)
        elif instruction.opname in _ITEM_STORES or _is_augmented(instruction):
            reads.changes_items = True
        elif instruction.opname == "IS_OP":
            reads.compares_identity |= not _is_constant(instructions[index - 1])
        elif instruction.opname.startswith("LOAD_FAST") and name == "torch":  # imported here
            reads.dotted.add(_dotted(name, following))
        elif instruction.opname in _NAMED_LOADS:
            reads.add(name, frozenset([_subscripts(following)]))
            reads.changes_items |= name in _MUTATORS
            if instruction.opname not in _ATTRIBUTE_LOADS:
                reads.dotted.add(_dotted(name, following))
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                reads.globals.add(name)
                if name in _UNCHECKABLE and not _is_harmless(name, instructions[index + 1 :]):
                    reads.uncheckable.add(name)
            if name in ("vars", "__dict__") or (name == "getattr" and not _spells_name(following)):
                reads.searched.add(str(following[0].argval) if name == "getattr" else name)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            reads.update(reads_of(constant))
        for item in constant if isinstance(constant, tuple) else (constant,):
            if isinstance(item, str):
                reads.add(item)  # it may reach `getattr`
    return reads


def _is_constant(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def _import_level(before: list[dis.Instruction]) -> int:
    """The last two constants before an import are its level and the names that it takes."""
    return int([load.argval for load in before if load.opname != "EXTENDED_ARG"][-2])


def _spells_name(arguments: list[dis.Instruction]) -> bool:
    """Whether these begin as in `getattr(a.b, "name")` or `getattr(a.b, "name", default)`."""
    rest = list(itertools.dropwhile(lambda step: step.opname == "LOAD_ATTR", arguments[1:]))
    return (
        isinstance(arguments[0].argval, str)  # from Python 3.13, one step may load two variables
        and len(rest) > 1
        and _is_constant(rest[0])
        and isinstance(rest[0].argval, str)
        and any("CALL" in step.opname for step in rest[1:3])
    )


def _dotted(name: str, following: list[dis.Instruction]) -> tuple[str, ...]:
    loads = itertools.takewhile(lambda step: step.opname in _ATTRIBUTE_LOADS, following)
    return (name, *(load.argval for load in loads))


def _is_augmented(instruction: dis.Instruction) -> bool:
    """Whether it is an operator such as `+=`."""
    is_operator = instruction.opname == "BINARY_OP"
    return instruction.opname.startswith("INPLACE_") or (is_operator and "=" in instruction.argrepr)


def _is_harmless(builtin: str, following: list[dis.Instruction]) -> bool:
    """Whether the call is `type(self)`, or only helps to word an error."""
    if builtin == "type" and following[0].argval == "self" and "CALL" in following[1].opname:
        return True
    ends = ("RAISE", "RETURN", "JUMP", "STORE", "POP")
    last = next((step.opname for step in following if step.opname.startswith(ends)), "")
    return last.startswith("RAISE")


def _subscripts(following: list[dis.Instruction]) -> Path:
    """The keys in `name[0]["lr"]`. Without them, all of an optimizer's groups would be read."""
    path = []
    for key, use in zip(following[::2], following[1::2], strict=False):
        subscripts = use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"
        if not (subscripts and _is_constant(key) and isinstance(key.argval, (str, int))):
            break
        path.append(key.argval)
    return tuple(path)
