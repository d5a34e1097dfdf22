"""Runs many calls in one compiled graph, since starting Inductor takes far longer than any op."""

import re

import torch
from torch._inductor.utils import run_and_get_code

from tests.table.op import tensors_in

# Inductor cannot add in a fixed order, nor leave out a position that is out of range.
ALWAYS_STAY = ("_gather_backward", "_pad_backward", "kv_append")


def singe_ops_in(codes):
    return sorted(re.findall(r"^[^#\n]*torch\.ops\.singe\.(\w+)", "\n".join(codes), re.MULTILINE))


def run_compiled(function, *args, **options):
    """The result, and the singe ops that the generated code calls."""
    torch.compiler.reset()
    result, codes = run_and_get_code(torch.compile(function, fullgraph=True, **options), *args)
    assert codes
    return result, singe_ops_in(codes)


def all_at_once(ops):
    """A function from each op's `(args, kwargs)` to each op's results."""
    functions = [op.function for op in ops]
    return lambda calls: [f(*a, **k) for f, (a, k) in zip(functions, calls, strict=True)]


def arguments_of(samples):
    return [(sample.args, sample.kwargs) for sample in samples]


def outcomes(ops, samples, results):
    rows = zip(ops, samples, results, strict=True)
    return [tensors_in(result) + op.updated(sample) for op, sample, result in rows]
