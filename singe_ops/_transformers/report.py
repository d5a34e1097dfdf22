"""What `patch` did."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class PatchReport:
    """Both fields are keyed by module name, as in `model.named_modules()`.

    `replaced` says what now runs in a module. `left` says why a module, or the named part of a
    replaced one, still runs its own code.
    """

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        return "\n".join([*_section("Replaced", self.replaced), *_section("Left", self.left)])


def _section(title: str, notes: Mapping[str, str]) -> Iterator[str]:
    yield f"{title}:" if notes else f"{title}: nothing"
    names_by_note = defaultdict(list)
    for name, note in notes.items():
        names_by_note[note].append(name or "the model")
    for note, (first, *others) in names_by_note.items():
        yield f"  {first} and {len(others)} more: {note}" if others else f"  {first}: {note}"
