"""Lists the functions that the patch knows in one release of transformers, and not in another.

The exit status is 1 if there are any. Neither release is imported.
"""

import argparse
import ast
import copy
import difflib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from singe_ops._transformers.fingerprint import fingerprint_of_tree
from singe_ops._transformers.known_code import ROLES


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.changed_code", description=__doc__)
    parser.add_argument("known", type=Path, help="the transformers folder of a known release")
    parser.add_argument("new", type=Path, help="that of the new release")
    options = parser.parse_args(argv)
    if not any(options.known.rglob("*.py")):
        parser.error(f"{options.known} holds no Python files")

    places, differences = defaultdict(list), {}
    for place, old, new in _edited(options.known, options.new):
        before, after = _fingerprint(old), new and _fingerprint(new)
        if before in ROLES and ROLES.get(after or "") is None:
            change = ROLES[before], after or "removed"
            places[change].append(place)
            lines = (_lines(old), _lines(new)) if new else ([], [])
            differences[change] = list(difflib.unified_diff(*lines, n=1, lineterm=""))[2:]
    for (role, after), (first, *others) in sorted(places.items()):
        print(f"{role}: {after}, in {first}" + f" and {len(others)} more" * bool(others))
        print(*(f"    {line}" for line in differences[role, after]), sep="\n", end="\n\n")
    print(f"{len(places)} changes to known code")
    return int(bool(places))


def _edited(
    known: Path, new: Path
) -> Iterator[tuple[str, ast.FunctionDef, ast.FunctionDef | None]]:
    """The functions of each file that differs, before and after."""
    for path in sorted(known.rglob("*.py")):
        relative = path.relative_to(known)
        if "models" in relative.parts and not path.name.startswith("modeling_"):
            continue
        old_source = path.read_text()
        new_source = (new / relative).read_text() if (new / relative).exists() else ""
        if old_source != new_source:
            after = _functions(new_source)
            for name, (text, function) in _functions(old_source).items():
                new_text, new_function = after.get(name, ([], None))
                if text != new_text:
                    yield f"{relative}: {name}", function, new_function


def _functions(source: str) -> dict[str, tuple[list[str], ast.FunctionDef]]:
    lines, functions = source.split("\n"), {}
    for node in ast.parse(source).body:
        prefix, members = (
            (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        )
        for each in members:
            if isinstance(each, ast.FunctionDef):
                functions[prefix + each.name] = lines[each.lineno - 1 : each.end_lineno], each
    return functions


def _fingerprint(function: ast.FunctionDef) -> str:
    return fingerprint_of_tree(copy.deepcopy(function))


def _lines(function: ast.FunctionDef) -> list[str]:
    statements = function.body[1:] if ast.get_docstring(function) else function.body
    return [ast.unparse(function.args), *"\n".join(map(ast.unparse, statements)).splitlines()]


if __name__ == "__main__":
    sys.exit(main())
