"""What is known about one case after a run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

SINGE, EAGER, INDUCTOR = "singe", "eager", "inductor"
PEERS = (EAGER, INDUCTOR)
# The singe call under `torch.compile`. It has a target of its own, and is no peer of singe's.
COMPILED = "compiled"
FLOOR = "floor"
HOST_BASELINE = "torch.add"
COLD, FROM_DISK = "cold", "disk"


@dataclass
class Fallible:
    error: str | None = field(default=None, kw_only=True)

    @contextlib.contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Turns an exception into this case's failure, so that the other cases still run."""
        try:
            yield
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"


@dataclass
class Result(Fallible):
    name: str
    call: str
    nbytes: int
    # Keyed by SINGE, the peers that ran, and FLOOR.
    device_us: dict[str, float] = field(default_factory=dict)
    # Keyed by SINGE, the peers that ran, and HOST_BASELINE.
    host_us: dict[str, float] = field(default_factory=dict)
    # For each kernel, keyed by COLD and FROM_DISK. Empty if an earlier workload had built them.
    first_use_ms: dict[str, float] = field(default_factory=dict)
    launches: list[dict[str, str]] = field(default_factory=list)
    # The singe ops that COMPILED still calls, if it ran.
    kept_ops: list[str] | None = None

    def speed(self, contender: str = SINGE) -> float:
        """Floor time over device time, so that 1 is memory speed."""
        return self.device_us[FLOOR] / self.device_us[contender]
