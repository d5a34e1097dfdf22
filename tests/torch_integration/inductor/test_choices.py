"""Which ops stay singe kernels on a GPU. Fake tensors stand in for it."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import singe_ops as singe
from singe_ops._torch.inductor.dissolve import dissolve
from singe_ops._torch.inductor.nodes import is_singe

LARGE, SMALL, LOGITS = (8192, 8192), (8, 4096), (1, 151936)

CASES = {
    "alone": (LARGE, lambda x: singe.transpose(x), ["transpose"]),
    "small": (SMALL, lambda x: singe.transpose(x), []),
    "between matmuls": (LARGE, lambda x: singe.transpose(x @ x) @ x, ["transpose"]),
    "after a pointwise op": (LARGE, lambda x: singe.transpose(x.relu().t()), []),
    "before a reduction": (LARGE, lambda x: singe.pad(x, (1, 1)).t().sum(0), []),
    "beside a reader of its input": (LARGE, lambda x: (singe.sum(x, 1), x.amax(1)), []),
    "beside each other": (LARGE, lambda x: singe.mul(singe.add(x, 1), 2), []),
    "a small gain, alone": (LARGE, lambda x: singe.concat([x, x[:1]]), ["concat"]),
    "a small gain, in company": (LARGE, lambda x: singe.concat([x, x[:1]]) @ x, []),
    "many pieces": (LARGE, lambda x: singe.concat(x.split(16), 1) @ x.view(-1, 16), ["concat"]),
    "argmax of one row": (LOGITS, lambda x: singe.argmax(x / 0.7, 1), ["argmax"]),
    "argmax of short rows": ((4096, 8), lambda x: singe.argmax(x, 1), []),
    "logsumexp": ((1024, 128256), lambda x: singe.logsumexp(x, 1) * 2, ["logsumexp"]),
    "softmax": (LARGE, lambda x: singe.masked_softmax(x @ x, causal=True) @ x, ["masked_softmax"]),
}


def staying(function, shape, device):
    with FakeTensorMode():
        graph = make_fx(function)(torch.empty(shape, dtype=torch.bfloat16, device=device)).graph
    dissolve(graph)
    return [node.target._opname for node in filter(is_singe, graph.nodes)]


@pytest.mark.parametrize(("shape", "function", "expected"), CASES.values(), ids=CASES)
def test_an_op_stays_where_its_kernel_is_faster_than_fusing(shape, function, expected):
    assert staying(function, shape, "cuda") == expected
    assert staying(function, shape, "cpu") == []
