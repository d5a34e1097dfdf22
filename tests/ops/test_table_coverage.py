"""The table leaves nothing out, so a new op or overload cannot go untested."""

import singe_ops
from singe_ops._ops.catalog import LOSSES
from tests.support.dispatch import registered_overloads
from tests.table import OPS, each_op

# The ops for inference and the losses have test files of their own.
TESTED_APART = {"singe::sample", "singe::decode_attention", "singe::decode_attention.out"}
TESTED_APART |= {f"singe::{name}" for name in LOSSES}
TABLED = registered_overloads() - TESTED_APART


def test_every_registered_op_has_a_row():
    registered = {name.removeprefix("singe::").split(".")[0] for name in TABLED}
    assert registered == {op.name for op in OPS}


def test_every_overload_is_reached_by_a_sample():
    reached = set()
    for op in OPS:
        for sample in op.samples():
            reached.add(op.dispatched(sample)[0].name())
            if op.has_out:
                out = op.expected(sample)[0]
                reached.add(op.dispatched(sample, out=out)[0].name())
    assert reached == TABLED


def test_labels_are_unique():
    assert len({op.label for op in OPS}) == len(OPS)


@each_op(lambda op: op.public)
def test_wrapper_is_exported_and_documented(op):
    assert op.name in singe_ops.__all__
    assert op.function.__doc__
