"""The folders of the C++ sources, and the modules of the package, depend on each other one way."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "singe_ops"

# A part of the package may import only from earlier layers.
LAYERS = [
    "_native _transforms _unobserved",
    "_program",
    "_ops",
    "_fuse _plan nn",
    "_stored_names _torch _transformers",
    "__init__",
    "_cli",
    "__main__",
]


def allowed_folders():
    """By the table in the architecture page. A folder may use what those that it uses may."""
    page = (ROOT / "docs" / "architecture.md").read_text()
    allowed = {}
    for folder, uses in re.findall(r"^\| `csrc/(\w+)/` \|.*\|(.*)\|$", page, re.MULTILINE):
        words = set(re.findall(r"\w+", uses))
        used = [other for other in allowed if other in words or "all the above" in uses]
        allowed[folder] = {folder, *words & {"torch"}}.union(*(allowed[other] for other in used))
    return allowed


def folders_included_by(source):
    folders = set(re.findall(r'^#include ["<](\w+)/', source.read_text(), re.MULTILINE))
    return {"torch" if folder in ("ATen", "c10") else folder for folder in folders}


def test_includes_follow_the_architecture_page():
    allowed = allowed_folders()
    sources = sorted((ROOT / "csrc").glob("*/*"))
    assert allowed.keys() == {source.parent.name for source in sources}
    assert not [
        f"{source.relative_to(ROOT)} includes {folder}"
        for source in sources
        for folder in folders_included_by(source) & {*allowed, "torch"}
        if folder not in allowed[source.parent.name]
    ]


def file_of(module):
    path = PACKAGE.joinpath(*module.split(".")[1:])
    return next(filter(Path.is_file, [path / "__init__.py", path.with_suffix(".py")]), None)


def files_imported_by(source):
    """Those of the package, in functions too."""
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import):
            yield from (file_of(x.name) for x in node.names if x.name.startswith("singe_ops"))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("singe_ops"):
            yield from (
                file_of(f"{node.module}.{x.name}") or file_of(node.module) for x in node.names
            )


def test_imports_follow_the_layers_and_have_no_cycle():
    def part_of(source):
        return source.relative_to(PACKAGE).parts[0].removesuffix(".py")

    layer = {part: index for index, parts in enumerate(LAYERS) for part in parts.split()}
    imports = {source: set(files_imported_by(source)) for source in PACKAGE.rglob("*.py")}
    parts = {(part_of(source), part_of(other)) for source in imports for other in imports[source]}
    assert layer.keys() == set(map(part_of, imports))
    assert not [f"{a} imports {b}" for a, b in parts if a != b and layer[a] <= layer[b]]
    graphlib.TopologicalSorter(imports).prepare()
