"""What `patch` did."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class PatchReport:
    """The fields are keyed by module name, as in `model.named_modules()`.

    `replaced` says what now runs in a module. `left` says why a module, or the named part of a
    replaced one, still runs its own code. `generate` says which loop a model that can generate
    gets as it is now, and why. `loss` says the same of what computes its loss. `classes` names the
    class of each module in the others.
    """

    replaced: dict[str, str]
    left: dict[str, str]
    generate: dict[str, str] = field(default_factory=dict)
    loss: dict[str, str] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(PatchReport(**state)))  # Earlier releases stored fewer fields.

    def __str__(self) -> str:
        sections = {
            "Replaced": self.replaced,
            "Left": self.left,
            "Generate": self.generate,
            "Loss": self.loss,
        }
        lines = [line for section in sections.items() for line in self._lines(*section)]
        return "\n".join(lines if self.replaced else ["Replaced: nothing", *lines])

    def _lines(self, title: str, notes: Mapping[str, str]) -> Iterator[str]:
        if list(notes) == [""]:
            yield f"{title}: {notes['']}"
        elif notes:
            yield f"{title}:"
            counts = Counter((self.classes.get(name, name), note) for name, note in notes.items())
            for (kind, note), count in counts.items():
                yield f"  {count} x {kind}: {note}"
