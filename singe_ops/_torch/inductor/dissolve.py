"""The pass over Inductor's joint graph, and its place in Inductor's cache keys."""

import functools
import hashlib
import os
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, fx
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.fx_passes import joint_graph

from singe_ops import _native
from singe_ops._ops.catalog import INFERENCE_ONLY, LOSSES
from singe_ops._torch.inductor.cost import kernel_is_faster
from singe_ops._torch.inductor.decomposition import decomposition_of
from singe_ops._torch.inductor.nodes import is_singe, source_of
from singe_ops._torch.inductor.ties import calls_that_find_ties

# Of a node's metadata, what describes its own op and value. The rest, such as the user's line and
# whether it is checkpointed, passes to the nodes that replace it.
_OWN_META = {"val", "tensor_meta", "eager_input_vals", "unbacked_bindings", "original_aten"}

_has_warned = False


def install() -> None:
    """Uses two lists of the whole process.

    Inductor's settings would not do: each holds one value, which a user may replace, and recent
    releases keep them by thread.
    """
    dissolving: Any = _Dissolving()
    # Both are looked up before either is used, since the pass must not run without its cache key.
    add_pass, add_to_cache_keys = joint_graph.pass_patterns.insert, custom_backend_passes.update
    # Every cache key holds the `uuid` of these. No device has this name, so none is run from here.
    add_to_cache_keys(singe=dissolving)
    add_pass(0, dissolving)


def dissolve(graph: fx.Graph) -> int:
    """Replaces the singe ops that are faster fused. Returns how many."""
    count = 0
    exact: set[fx.Node] = set()
    try:
        for call in [] if _keeps_ops() else list(filter(is_singe, graph.nodes)):
            if call in exact or _always_stays(call):
                continue
            if not (decomposition := decomposition_of(call)):
                continue
            if ties := calls_that_find_ties(call):
                exact.update(ties)
            elif not kernel_is_faster(call, decomposition):
                count += 1  # first, so that Inductor also tidies a graph that is changed in part
                _replace(call, decomposition)
    except Exception as error:  # Tracing uses private names of torch, which any release may change.
        # All later calls stay too, since they may have to find the ties of this one.
        _warn_once(error)
    return count


def _always_stays(call: fx.Node) -> bool:
    return getattr(call.target, "_opname", None) in (*INFERENCE_ONLY, *LOSSES)


def _warn_once(error: Exception) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        message = f"singe_ops could not dissolve an op, so Inductor will not fuse it: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


class _Dissolving(CustomGraphModulePass):
    apply = staticmethod(dissolve)

    def __call__(self, gm: fx.GraphModule) -> None:
        dissolve(gm.graph)

    def uuid(self) -> str:
        return f"{_digest()} {_keeps_ops()}"


def _keeps_ops() -> bool:
    return os.environ.get("SINGE_KEEP_OPS", "0") not in ("", "0")


@functools.cache
def _digest() -> str:
    """Of all the code that shapes a graph: derivatives, decompositions, rules and this pass."""
    digest = hashlib.sha256()
    for path in [_native.LIBRARY, *sorted(Path(_native.__file__).parents[1].rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _replace(call: fx.Node, decomposition: fx.Graph) -> None:
    graph = call.graph
    copies = dict(
        zip(decomposition.find_nodes(op="placeholder"), call.all_input_nodes, strict=True)
    )
    given = set(copies)
    with graph.inserting_before(call):
        values: Any = graph.graph_copy(decomposition, copies)
    inherited = {key: value for key, value in call.meta.items() if key not in _OWN_META}
    for original, copy in copies.items():
        if original not in given:
            copy.meta.update(inherited)

    if isinstance(call.meta["val"], Tensor):
        _hand_over(call, values[0])
        return
    for item in list(call.users):
        _hand_over(item, values[item.args[1]])
    graph.erase_node(call)


def _hand_over(old: fx.Node, new: fx.Node) -> None:
    """The fake tensors must stay views of each other, since that is how Inductor sees aliases."""
    fake, source = old.meta["val"], source_of(new)
    source.meta["val"] = fake.as_strided(source.meta["val"].shape, source.meta["val"].stride())
    new.meta["val"] = fake
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
