"""Times a step of AdamW over GPT-2's parameters, as `foreach` and as torch's `fused=True`."""

import argparse
import functools
import statistics
from collections.abc import Sequence

import torch

from benchmarks.harness import arguments, output, timing
from benchmarks.harness.targets import at_most
from benchmarks.optimizer import adamw

_TARGET = 1.05
_ROUNDS = 15
_CLOCKS = {"in a row": 20, "alone": 1}  # the steps between two syncs


def checked_steps(shapes: Sequence[tuple[int, ...]], device: str) -> dict[str, timing.Call]:
    """Each optimizer's step, on its own copy of the parameters."""
    ours = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    theirs = [param.detach().clone().requires_grad_() for param in ours]
    for one, other in zip(ours, theirs, strict=True):
        one.grad = other.grad = torch.randn_like(one)
    stock = torch.optim.AdamW(
        theirs, adamw.LR, adamw.BETAS, adamw.EPS, adamw.WEIGHT_DECAY, fused=True
    )
    steps: dict[str, timing.Call] = {"singe": adamw.AdamW(ours).step, "torch": stock.step}
    for step in 2 * list(steps.values()):
        step()
    torch.testing.assert_close(ours, theirs)
    return steps


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimizer", description=__doc__)
    arguments.add_json(parser, "optimizer")
    options = parser.parse_args(argv)
    machine = output.describe_machine()
    steps = checked_steps(adamw.gpt2_shapes(), "cuda")

    rows, figures = [], {}
    for name, count in _CLOCKS.items():
        clock = functools.partial(timing.wall_time, count=count)
        samples = timing.take_turns(clock, steps, _ROUNDS)
        times = figures[name] = {who: statistics.median(us) for who, us in samples.items()}
        ratio = times["singe"] / times["torch"]
        cells = {"steps": name} | {who: f"{us:.0f}" for who, us in times.items()}
        verdict = output.format_verdicts([at_most("x torch", ratio, _TARGET)])
        rows.append(cells | {"ratio": f"{ratio:.3f}", "target": verdict})
    print(f"{machine['gpu']}, torch {machine['torch']}; times are us a step, with the host's\n")
    print(output.format_table(rows))
    output.write_json(options.json, {**machine, "wall_us": figures})


if __name__ == "__main__":
    main()
