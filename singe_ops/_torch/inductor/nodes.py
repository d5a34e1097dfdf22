"""Questions about the nodes of a graph, which look through views."""

import operator
from collections.abc import Iterator

from torch import Tensor, fx
from torch.utils import _pytree as pytree


def is_singe(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "singe"


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def source_of(node: fx.Node) -> fx.Node:
    return source_of(node.all_input_nodes[0]) if _is_view(node) else node


def readers_of(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if _is_view(user):
            yield from readers_of(user)
        elif user.op == "output" or tensors_of(user):  # not one that only asks for a size
            yield user


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]
