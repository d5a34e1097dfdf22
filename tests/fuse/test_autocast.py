"""Under autocast, each composite function gives the dtype that torch gives."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

import singe_ops
from singe_ops import fuse
from singe_ops._fuse.composites import COMPOSITES

OF_ONE = """hardtanh relu6 leaky_relu elu celu selu softplus logsigmoid mish hardsigmoid hardswish
    hardshrink softshrink tanhshrink softsign glu normalize dropout dropout1d alpha_dropout
    feature_alpha_dropout rrelu gumbel_softmax"""
OF_TWO = """cosine_similarity pairwise_distance l1_loss mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy_with_logits soft_margin_loss multilabel_soft_margin_loss
    hinge_embedding_loss poisson_nll_loss cross_entropy"""
METHODS = """tril triu log2 log10 exp2 tan sinh cosh atan arctan asin arcsin acos arccos atanh
    arctanh logit deg2rad rad2deg frac isposinf isneginf asinh arcsinh acosh arccosh sinc var std
    nanmean count_nonzero aminmax signbit erfinv"""
OTHERS = """F.threshold(x,0,1) F.prelu(x,x[0]) x[0].outer(x[0]) x.flip(0) x.repeat_interleave(2,0)
    x.repeat(2,1) x.tile(2) x.roll(1,0) F.pad(x,(1,1)) F.one_hot(i,4)
    F.softmax(x,-1) F.softmin(x,-1) F.log_softmax(x,-1) F.rms_norm(x,(4,)) F.layer_norm(x,(4,))
    F.group_norm(x,2) F.local_response_norm(x[None],2) F.batch_norm(x,None,None,training=True)
    F.instance_norm(x[None]) F.kl_div(x,x,reduction="sum") F.margin_ranking_loss(x,x,x)
    F.cosine_embedding_loss(x,x,x[0]) F.triplet_margin_loss(x,x,x) F.gaussian_nll_loss(x,x,0.5)
    F.triplet_margin_with_distance_loss(x,x,x) F.nll_loss(x,i) F.cross_entropy(x,i)
    F.triplet_margin_with_distance_loss(x,x,x,distance_function=F.cosine_similarity)
    F.cross_entropy(x,i,reduction="none",label_smoothing=0.1) F.cross_entropy(x,x,reduction="none")
    F.multi_margin_loss(x,i) F.dropout2d(x[None,None]) F.dropout3d(x[None,None]) x.fmax(x) x.fmin(x)
    x.logaddexp2(x) x.ldexp(x) x.ldexp(i) torch.special.entr(x) x.heaviside(x) x.isclose(x)
    torch.var_mean(x) torch.std_mean(x) singe_ops.rms_norm(x,None) singe_ops.layer_norm(x)
    singe_ops.softmax(x) singe_ops.log_softmax(x) singe_ops.pad(x,(1,1)) F.embedding(i,x)
    torch.cat((x,x.float())) x[i] x.norm() torch.linalg.norm(x) x.sum() x.exp()
    torch.special.ndtr(x)"""
CALLS = [
    *(f"F.{name}(x)" for name in OF_ONE.split()),
    *(f"F.{name}(x,x)" for name in OF_TWO.split()),
    *(f"x.{name}()" for name in METHODS.split()),
    *OTHERS.split(),
]


def function_of(text):
    return eval(f"lambda x, i: {text}", {"torch": torch, "F": F, "singe_ops": singe_ops})


def differences(x, i, references):
    def dtypes(function):
        return [result.dtype for result in tree_leaves(function(x, i))]

    pairs = {
        text: (dtypes(fuse(function_of(text))), dtypes(references.get(text, function_of(text))))
        for text in CALLS
    }
    return {text: pair for text, pair in pairs.items() if pair[0] != pair[1]}


def test_every_composite_is_called():
    called = set(re.findall(r"(\w+)\(", " ".join(CALLS).replace("singe_ops.", "singe__")))
    spelt_otherwise = {"_threshold", "log_sigmoid"}
    refused_by_autocast = {"binary_cross_entropy"}
    missing = {name.replace("::", "__") for name in COMPOSITES} - called
    assert missing == spelt_otherwise | refused_by_autocast


@pytest.mark.parametrize("backend", ["portable", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_autocast_gives_torchs_dtypes(device):
    x, i = torch.rand(4, 4, device=device).bfloat16(), torch.arange(4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert not differences(x, i, {})


def test_cudas_rules_hold_for_fake_tensors():
    # A fake tensor would stop at this op, and so miss the rules of those that it calls.
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    references = {"x.ldexp(x)": lambda x, i: torch.ops.aten.ldexp.Tensor._op_dk(key, x, x)}
    with FakeTensorMode():
        x = torch.empty(4, 4, dtype=torch.float16, device="cuda")
        i = torch.empty(4, dtype=torch.int64, device="cuda")
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would want a GPU
        try:
            assert not differences(x, i, references)
        finally:
            torch.set_autocast_enabled("cuda", False)
