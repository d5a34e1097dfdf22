"""Kernels are few, compile for every architecture, and survive any state of the disk cache."""

import json
import os
import resource
import stat

import pytest
import torch

import singe_ops
from singe_ops import _native
from singe_ops._ops.matvec import Norm, project, rope_append
from tests.support.nvrtc import needs_nvrtc, new_kernel
from tests.support.processes import run_python
from tests.table import gathers

# Builds one kernel for each of some dtypes. With a GPU it also runs them.
BUILD = """
    import json, os
    import torch, singe_ops

    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name in os.environ["DTYPES"].split():
        x = torch.ones(64, dtype=getattr(torch, name), device=device)
        singe_ops.plan("add", x, x).compile()
        assert singe_ops.add(x, x).tolist() == [2] * 64
    print(json.dumps(singe_ops._native.kernel_counts()))
"""


def build(cache, dtypes="float32"):
    """How many kernels a new process compiles, and how many it loads from disk."""
    return tuple(json.loads(run_python(BUILD, SINGE_CACHE_DIR=cache, DTYPES=dtypes)))


def entries(cache):
    return sorted((cache / "kernels").iterdir())


@needs_nvrtc
def test_damaged_entries_are_recompiled_and_sound_ones_loaded(tmp_path):
    dtypes = "float32 float64 int32 int64 int16 int8"
    assert build(tmp_path, dtypes) == (6, 0)
    original = {path: path.read_bytes() for path in entries(tmp_path)}
    truncated, emptied, flipped, swapped, exposed, sound = original
    truncated.write_bytes(original[truncated][:-100])
    emptied.write_bytes(b"")
    flipped.write_bytes(original[flipped][:-1] + bytes([original[flipped][-1] ^ 1]))
    swapped.write_bytes(original[sound])  # whole and valid, but another kernel
    exposed.chmod(0o666)  # anyone may have written it
    assert build(tmp_path, dtypes) == (5, 1)
    assert {path: path.read_bytes() for path in entries(tmp_path)} == original


@needs_nvrtc
def test_an_unwritable_cache_costs_only_time(tmp_path):
    """A file is in the way of the folder, which stops root too, as permissions would not."""
    (tmp_path / "file").touch()
    assert build(tmp_path / "file" / "cache") == (1, 0)


@needs_nvrtc
def test_the_cache_is_private_and_ignored_once_others_can_write_it(tmp_path):
    cache = tmp_path / "cache"
    build(cache)
    folder = cache / "kernels"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, folder)] == [0o700, 0o700]
    folder.chmod(0o777)
    assert build(cache) == (1, 0)


@needs_nvrtc
def test_a_full_disk_costs_only_time_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SINGE_CACHE_DIR", str(tmp_path))
    kernel, before = new_kernel(), _native.kernel_counts().compiled
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # cuts a write short likewise
    try:
        kernel.compile()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert _native.kernel_counts().compiled == before + 1
    assert entries(tmp_path) == []


@needs_nvrtc
def test_the_entries_used_longest_ago_make_room_and_other_files_stay(tmp_path):
    folder = tmp_path / "kernels"
    folder.mkdir(mode=0o700)
    names = ["weights.bin", "1.singe", "2.singe", "3.singe"]
    for last_used, name in enumerate(names):
        (folder / name).touch()
        os.truncate(folder / name, 100 << 20)  # sparse
        os.utime(folder / name, (last_used, last_used))
    build(tmp_path)
    assert [name for name in names if not (folder / name).exists()] == ["1.singe"]


@needs_nvrtc
def test_8_processes_build_one_kernel_at_once(tmp_path):
    """They are forked after the import, which is the slow part, and all start at one signal."""
    script = """
        import os, torch, singe_ops

        x = torch.ones(64, device="meta")
        wait, go = os.pipe()
        for _ in range(8):
            if os.fork() == 0:
                os.close(go)
                os.read(wait, 1)
                singe_ops.plan("add", x, x, arch="sm_90").compile()
                os._exit(0)
        os.close(go)
        print([os.wait()[1] for _ in range(8)])
        singe_ops.plan("add", x, x, arch="sm_90").compile()
        print(tuple(singe_ops._native.kernel_counts()))
    """
    statuses, counts = run_python(script, SINGE_CACHE_DIR=tmp_path).splitlines()
    assert statuses == str([0] * 8)
    assert counts == "(0, 1)"
    assert len(entries(tmp_path)) == 1


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


FAMILIES = {
    "copy": ("stream", "concat", [meta(999, 777), meta(999, 333)], 1),
    "pad": ("stream", "pad", meta(999, 777), (3, 2), "reflect"),
    "fold": ("stream", torch.ops.singe._pad_backward, meta(999, 777), (3, 2), "reflect"),
    "arithmetic": ("stream", "pow", meta(999, 777, dtype=torch.float16), meta(777)),
    "float8": ("stream", "cast", meta(4096), torch.float8_e4m3fn),
    "wide_index": ("stream", "add", meta(1 << 33), 1),
    "tile": ("tile", "transpose", meta(999, 777)),
    "spliced": ("tile", "pad", meta(7, 99999).T, (3, 2), "reflect"),
    "march": ("march", "pad", meta(1 << 24, 7, dtype=torch.uint8), (3, 2)),
    "row": ("row", "masked_softmax", meta(999, 2048), meta(2048, dtype=torch.bool), 0.5, True),
    "cluster": ("row", "softmax", meta(999, 32768)),
    "decode_attention": (
        "decode_attention",
        "decode_attention",
        meta(2, 32, 1, 128),
        *[meta(2, 8, 999, 128)] * 2,
        meta(999, dtype=torch.bool),
    ),
    "matvec": (
        "matvec",
        lambda x, scale, *weights: project(
            x, weights, [None] * 2, norm=Norm(scale, 0.1), gate="silu"
        ),
        meta(1, 2048),
        meta(2048),
        *[meta(999, 2048)] * 2,
    ),
    "rope_append": (
        "rope_append",
        rope_append,
        *[meta(2, 8, 1, 128)] * 3,
        *[meta(2, 1, 64)] * 2,
        *[meta(2, 8, 999, 128) for _ in range(2)],
        meta(2, dtype=torch.int64),
    ),
    "rotary": ("rotary", "rope", *[meta(2, 8, 999, 128)] * 2, *[meta(999, 128)] * 2),
    "sample": ("sample", "sample", meta(4, 50257)),
    "sample_top_k": (
        "sample",
        lambda logits: singe_ops.sample(logits, top_k=50),
        meta(4, 128256, dtype=torch.bfloat16),
    ),
    "gathered": (
        "stream",
        torch.ops.singe.fused,
        *gathers.weighted(meta(99, 777), meta(999, 1, dtype=torch.int32), meta(777), -2).args,
    ),
    "segments": (
        "stream + segment_sum",
        torch.ops.singe._gather_backward,
        *(meta(999, 64), meta(999, 1, dtype=torch.int64), -2, (99, 64), True),
    ),
    "indexed": (
        "stream",
        "kv_append",
        *[meta(2, 8, length, 128) for length in (999, 999, 1, 1)],
        meta(1, dtype=torch.int64),
    ),
    "split_rows": ("reduce", "argmax", meta(1 << 24)),
    "split_columns": ("reduce", "logsumexp", meta(1 << 20, 64), 0),
}


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("case", FAMILIES)
@needs_nvrtc
def test_nvrtc_compiles_each_family(case, arch):
    family, *call = FAMILIES[case]
    plan = singe_ops.plan(*call, arch=arch)
    assert plan.family == family
    plan.compile()
    counts = _native.kernel_counts()
    assert sum(counts) > 0
    plan.compile()
    assert _native.kernel_counts() == counts  # the second time it is in memory


def decode_calls(length, device):
    """The calls of one step of a Llama-3-8B layer whose cache holds `length` tokens."""

    def tensor(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=device)

    scores, hidden = tensor(2, 32, 1, length + 1), tensor(2, 1, 1, length + 1, dtype=torch.bool)
    return [
        (singe_ops.concat, [tensor(2, 8, length, 128), tensor(2, 8, 1, 128)], 2),
        (singe_ops.repeat_kv, tensor(2, 8, length + 1, 128), 4),
        (singe_ops.masked_fill, scores, hidden, -torch.inf),
    ]


HANDFUL = 12  # for three ops


def test_1000_decode_steps_plan_a_handful_of_kernels():
    sources = {
        launch.source
        for length in range(16, 1016)
        for call in decode_calls(length, "meta")
        for launch in singe_ops.plan(*call, arch="sm_90").launches
    }
    assert len(sources) <= HANDFUL


@pytest.mark.cuda
def test_1000_decode_steps_need_a_handful_of_kernels():
    before = sum(_native.kernel_counts())
    for length in range(16, 1016):
        for op, *arguments in decode_calls(length, "cuda"):
            op(*arguments)
    assert sum(_native.kernel_counts()) - before <= HANDFUL
