"""The ways to run an op that are timed against each other."""

from collections.abc import Callable

from benchmarks.harness import inductor
from benchmarks.harness.case import Function, Op
from benchmarks.harness.result import COMPILED, EAGER, INDUCTOR, SINGE

CONTENDERS: dict[str, Callable[[Op], Function]] = {
    SINGE: lambda op: op.singe,
    EAGER: lambda op: op.eager,
    INDUCTOR: lambda op: inductor.compiled_afresh(op.eager),
    COMPILED: lambda op: inductor.compiled_afresh(op.singe),
}

# Those that run singe's code, whose results are checked before they are timed.
CHECKED = (SINGE, COMPILED)
THROUGH_INDUCTOR = (INDUCTOR, COMPILED)
