"""Says what a call would launch, by running the real planner on meta copies of its arguments."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from singe_ops._ops import attention, decoding, elementwise, losses, movement, reductions, rows
from singe_ops._ops.catalog import OVERLOADS
from singe_ops._plan.dry_run import DryRun, Gpu
from singe_ops._program.graph import dtype_name
from singe_ops._unobserved import under_mode

# A common card of each architecture.
_GPUS = {
    "sm_75": Gpu(75, 40, 4 << 20, 1024),  # T4
    "sm_80": Gpu(80, 108, 40 << 20, 2048),  # A100
    "sm_86": Gpu(86, 82, 6 << 20, 1536),  # RTX 3090
    "sm_89": Gpu(89, 128, 72 << 20, 1536),  # RTX 4090
    "sm_90": Gpu(90, 132, 50 << 20, 2048),  # H100
    "sm_100": Gpu(100, 148, 126 << 20, 2048),  # B200
    "sm_120": Gpu(120, 170, 96 << 20, 1536),  # RTX 5090
}


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel launch of a plan."""

    family: str
    """The strategy, such as "stream" or "tile"."""
    variant: str
    """The C++ type that says how the strategy is specialised."""
    program: str = dataclasses.field(repr=False)
    """What the kernel computes from one element of each input."""
    source: str = dataclasses.field(repr=False)
    """The CUDA C++ that NVRTC compiles."""
    blocks: int
    threads: int
    shared_bytes: int
    width: int
    """The elements in one vector access."""
    pack_bytes: int
    """The bytes in the widest vector access."""
    index_bits: int
    accumulator: torch.dtype | None
    """The dtype that values are combined in, if any are."""
    workspace_bytes: int
    bit_exact: bool
    """Whether the result is free of floating-point rounding."""

    def __str__(self) -> str:
        facts = [
            f"{self.blocks} x {self.threads} threads",
            f"width {self.width} ({self.pack_bytes} bytes)",
            f"{self.index_bits}-bit indices",
        ]
        if self.shared_bytes:
            facts.append(f"{self.shared_bytes} bytes of shared memory")
        if self.accumulator:
            facts.append(f"accumulates in {dtype_name(self.accumulator)}")
        if self.workspace_bytes:
            facts.append(f"{self.workspace_bytes} bytes of workspace")
        return f"{self.family}: {', '.join(facts)}\n  {self.variant}"


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a call would do. Its summary fields cover all of its launches."""

    op: str
    arch: str
    launches: tuple[Launch, ...]
    _compile: Callable[[], None] = dataclasses.field(repr=False, compare=False)

    @property
    def family(self) -> str:
        """The launches' distinct families, joined by " + "."""
        return " + ".join(dict.fromkeys(launch.family for launch in self.launches))

    @property
    def variant(self) -> str:
        """The launches' distinct variants, joined by " + "."""
        return " + ".join(dict.fromkeys(launch.variant for launch in self.launches))

    @property
    def width(self) -> int:
        """The narrowest vector width in elements, or 0 if nothing is launched."""
        return min((launch.width for launch in self.launches), default=0)

    @property
    def index_bits(self) -> int:
        """64 if any launch needs 64-bit indices, else 32."""
        return max((launch.index_bits for launch in self.launches), default=32)

    @property
    def accumulator(self) -> torch.dtype | None:
        """The accumulator dtype of the first launch that has one."""
        return next((launch.accumulator for launch in self.launches if launch.accumulator), None)

    @property
    def workspace_bytes(self) -> int:
        """The most scratch memory that a launch takes from torch's allocator."""
        return max((launch.workspace_bytes for launch in self.launches), default=0)

    @property
    def bit_exact(self) -> bool:
        """Whether the results are free of floating-point rounding."""
        return all(launch.bit_exact for launch in self.launches)

    @property
    def deterministic(self) -> bool:
        """Whether the same inputs on the same GPU give the same bits, as every kernel's do."""
        return True

    def compile(self) -> None:
        """Builds the kernels into the memory and disk caches. It needs NVRTC, but no GPU."""
        self._compile()

    def __str__(self) -> str:
        count = f"{len(self.launches)} launch{'' if len(self.launches) == 1 else 'es'}"
        exactness = "bit-exact" if self.bit_exact else "rounded"
        heading = f"{self.op} on {self.arch}: {count}, {exactness}, deterministic"
        return "\n".join([heading, *map(str, self.launches)])


def plan(
    op: Callable[..., Any] | str, /, *args: Any, arch: str | None = None, **kwargs: Any
) -> Plan:
    """Says what `op(*args, **kwargs)` would do on a GPU, without running it.

    `op` is a singe op, its name, or a fused function. Tensors may be on any device, meta included.
    `arch` names an architecture such as "sm_90". By default it is that of the tensors' GPU, or else
    of the current GPU, or else sm_90. Raises what the call would raise.
    """
    function = _op_named(op) if isinstance(op, str) else op
    gpu = gpu_named(arch) if arch is not None else _gpu_of(pytree.tree_leaves((args, kwargs)))
    dry_run = DryRun(gpu)
    under_mode(dry_run, lambda: function(*args, **kwargs))
    launches = tuple(map(_launch_of, dry_run.launches))
    name = getattr(function, "__name__", repr(function))
    return Plan(name, f"sm_{gpu.architecture}", launches, dry_run.compile)


def _launch_of(fields: dict[str, Any]) -> Launch:
    fields = fields | {"accumulator": getattr(torch, fields["accumulator"], None)}
    return Launch(**fields)


def _op_named(name: str) -> Callable[..., Any]:
    for wrappers in (attention, decoding, elementwise, losses, movement, reductions, rows):
        if name in OVERLOADS and not name.startswith("_") and hasattr(wrappers, name):
            function: Callable[..., Any] = getattr(wrappers, name)
            return function
    raise ValueError(f"singe_ops.plan: expected the name of an op, but got {name!r}")


def gpu_named(arch: str) -> Gpu:
    if arch not in _GPUS:
        raise ValueError(f"singe_ops.plan: expected an arch in {list(_GPUS)}, but got {arch!r}")
    return _GPUS[arch]


def _gpu_of(arguments: list[Any]) -> Gpu:
    devices = [value.device for value in arguments if isinstance(value, Tensor) and value.is_cuda]
    if not devices and not torch.cuda.is_available():
        return _GPUS["sm_90"]
    card = torch.cuda.get_device_properties(devices[0] if devices else None)
    return Gpu(
        card.major * 10 + card.minor,
        card.multi_processor_count,
        card.L2_cache_size,
        card.max_threads_per_multi_processor,
    )
