"""What `patch` did."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class PatchReport:
    """The fields are keyed by module name, as in `model.named_modules()`.

    `replaced` says what now runs in a module. `left` says why a module, or the named part of a
    replaced one, still runs its own code. `generate` says which loop a model that can generate
    gets as it is now, and why. `loss` says the same of what computes its loss.
    """

    replaced: dict[str, str]
    left: dict[str, str]
    generate: dict[str, str]
    loss: dict[str, str]

    def __str__(self) -> str:
        lines = [*_section("Replaced", self.replaced), *_section("Left", self.left)]
        if self.generate:
            lines += _section("Generate", self.generate)
        if self.loss:
            lines += _section("Loss", self.loss)
        return "\n".join(lines)


def _section(title: str, notes: Mapping[str, str]) -> Iterator[str]:
    yield f"{title}:" if notes else f"{title}: nothing"
    names_by_note = defaultdict(list)
    for name, note in notes.items():
        names_by_note[note].append(name or "the model")
    for note, (first, *others) in names_by_note.items():
        yield f"  {first} and {len(others)} more: {note}" if others else f"  {first}: {note}"
