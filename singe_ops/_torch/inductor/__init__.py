"""Dissolves singe ops into Inductor's graph, wherever fusing with their neighbours is faster.

`decomposition` traces a call into ATen ops, `cost` decides whether that beats the kernel,
and `dissolve` is the graph pass. Only Inductor runs it, so export and other backends keep the ops.
"""

from singe_ops._torch.imports import when_imported


def _install() -> None:
    from singe_ops._torch.inductor import dissolve

    dissolve.install()


when_imported("torch._inductor.compile_fx", _install, otherwise="Inductor will not fuse its ops")
