"""Converts between a program and the text that `singe::fused` takes."""

import functools

import torch

from singe_ops._program.graph import Node, Output, Program, dtype_name
from singe_ops._unobserved import unobserved

_STATES_DTYPE = ("tensor", "scalar", "number", "constant", "cast")


def write(program: Program) -> str:
    names = {node: f"%{index}" for index, node in enumerate(program.nodes)}
    lines: list[list[object]] = [["singe-program", 2, dtype_name(program.default_dtype)]]
    for node, name in names.items():
        words: list[object] = [name, "=", node.operation, *map(names.get, node.arguments)]
        if node.operation in _STATES_DTYPE:
            words.append(dtype_name(node.dtype))
        if node.constant is not None:
            words.append(int(node.constant) if node.dtype == torch.bool else node.constant)
        lines.append([*words, *node.dims])
    lines += [["output", names[node], *squeezed] for node, squeezed in program.outputs]
    return "".join(" ".join(map(str, words)) + "\n" for words in lines)


@functools.lru_cache(maxsize=1024)
def read(text: str) -> Program:
    """The inputs come first. Composites are expanded, and every conversion is a cast.

    Format 1 leaves its dims to the call, so only `lowering` gives the true ones.
    """
    values, outputs = unobserved(torch.ops._singe.read_program, text)
    nodes: list[Node] = []
    for value in values:
        arguments = tuple(nodes[index] for index in value["arguments"])
        dtype, dims = getattr(torch, value["dtype"]), tuple(value["dims"])
        nodes.append(Node(value["operation"], arguments, dtype, dims, value["constant"]))
    results = (Output(nodes[output["value"]], tuple(output["squeezed"])) for output in outputs)
    return Program(tuple(nodes), tuple(results))
