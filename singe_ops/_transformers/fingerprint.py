"""A digest of what a function computes, which is blind to how its source is dressed.

Comments, docstrings, layout, annotations, the names of variables and the decorators of
transformers do not count. Nor does a parameter that is only handed on as a keyword of the same
name, because the replacements hand on whatever they get.
"""

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

_GRAD_MODE_DECORATORS = "torch.utils._contextlib"
# Their decorators rename keywords, checkpoint, or offer a kernel for the same formula. Anyone
# else's may do anything, even if `functools.wraps` makes it look like the original.
_TRUSTED_DECORATORS = ("transformers.", "kernels.", _GRAD_MODE_DECORATORS)


def decorators_and_body(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """`function` and all that it wraps, for as long as the wrappers are trusted."""
    yield function
    if (inner := _wrapped_by(function)) is not None:
        yield from decorators_and_body(inner)


def undecorated(function: Callable[..., Any]) -> Callable[..., Any]:
    return list(decorators_and_body(function))[-1]


def sets_grad_mode(function: Callable[..., Any]) -> bool:
    """Whether one of its decorators is `torch.no_grad()` or the like."""
    return has_decorator_from(function, _GRAD_MODE_DECORATORS)


def has_decorator_from(function: Callable[..., Any], module: str) -> bool:
    return module in map(_home_of, decorators_and_body(function))


def module_of(function: Callable[..., Any]) -> Any:
    """The Python module in which its body finds its helpers."""
    return sys.modules[_home_of(undecorated(function))]


def closure_of(function: Any) -> dict[str, Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def fingerprint(function: Callable[..., Any]) -> str | None:
    """None for anything but a function with readable source."""
    body = undecorated(function)
    return _digest(body) if isinstance(body, FunctionType) else None


def fingerprint_of_tree(tree: ast.FunctionDef) -> str:
    """It spoils the tree."""
    return hashlib.sha256(repr(_essence(tree)).encode()).hexdigest()[:12]


@functools.cache
def _digest(function: FunctionType) -> str | None:
    try:
        # Given the function itself, `getsource` would look through any wrapper.
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError):
        return None
    return fingerprint_of_tree(tree) if isinstance(tree, ast.FunctionDef) else None


def _wrapped_by(function: object) -> Any:
    if _is_trusted(function):
        return getattr(function, "__wrapped__", None)
    # The `kernels` package turns a function into a module whose `forward` closes over it.
    forward = getattr(getattr(function, "forward", None), "__func__", None)
    return closure_of(forward).get("func") if _is_trusted(forward) else None


def _is_trusted(function: object) -> bool:
    return _home_of(function).startswith(_TRUSTED_DECORATORS)


def _home_of(function: object) -> str:
    """The module that defines it, which `functools.wraps` cannot disguise."""
    return function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""


def _essence(tree: ast.FunctionDef) -> object:
    statements = tree.body[1:] if ast.get_docstring(tree) else tree.body
    body = _AnnotationRemover().visit(ast.Module(statements, []))
    arguments = tree.args
    positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    named = [*positional, *(argument.arg for argument in arguments.kwonlyargs)]
    relayed = _remove_relayed(body, named)

    aliases = {name: f"parameter {index}" for index, name in enumerate(named)}
    if arguments.kwarg:
        aliases[arguments.kwarg.arg] = "keywords"
    names = [node for node in ast.walk(body) if isinstance(node, ast.Name)]
    assigned = (node.id for node in names if isinstance(node.ctx, ast.Store))
    for index, name in enumerate(dict.fromkeys(assigned)):
        aliases.setdefault(name, f"local {index}")
    for node in names:
        node.id = aliases.get(node.id, node.id)

    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    signature = [
        (aliases[name], _plain(defaults.get(name))) for name in named if name not in relayed
    ]
    return signature, _plain(body)


class _AnnotationRemover(ast.NodeTransformer):
    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.Assign | None:
        return ast.Assign([node.target], node.value) if node.value else None


def _remove_relayed(body: ast.AST, parameters: list[str]) -> set[str]:
    """Removes each `p=p` that stands beside a `**` and is the only use of parameter `p`."""
    uses = Counter(node.id for node in ast.walk(body) if isinstance(node, ast.Name))
    relayed = set()
    for call in ast.walk(body):
        if isinstance(call, ast.Call) and any(keyword.arg is None for keyword in call.keywords):
            for keyword in list(call.keywords):
                name = keyword.arg
                is_own_name = isinstance(keyword.value, ast.Name) and keyword.value.id == name
                if name is not None and name in parameters and is_own_name and uses[name] == 1:
                    call.keywords.remove(keyword)
                    relayed.add(name)
    return relayed


def _plain(node: object) -> object:
    """Nested lists in place of `ast.dump`, whose text differs between versions of Python."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _plain(value)) for name, value in ast.iter_fields(node) if value]
        return [type(node).__name__, *fields]
    return [_plain(item) for item in node] if isinstance(node, list) else node
