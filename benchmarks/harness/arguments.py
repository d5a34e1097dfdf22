"""The command-line arguments that several commands take."""

import argparse
import fnmatch
import textwrap
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from benchmarks.harness.result import COMPILED, PEERS

T = TypeVar("T")

_RESULTS_DIR = Path(__file__).parents[1] / "results"
_MAX_NAMES_WIDTH = 1000


def add_json(parser: argparse.ArgumentParser, stem: str) -> None:
    parser.add_argument(
        "--json",
        type=Path,
        metavar="PATH",
        default=_RESULTS_DIR / f"{stem}-{datetime.now():%Y%m%d-%H%M%S}.json",
        help="where to write every figure (default: a new file in benchmarks/results)",
    )


def add_peers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*PEERS, COMPILED],
        default=PEERS,
        help=f"what to time beside singe, which may be nothing (default: {' '.join(PEERS)}); "
        f"{COMPILED} is the singe call under torch.compile",
    )


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_with_patterns(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    named: Mapping[str, T],
    example: str,
) -> tuple[argparse.Namespace, list[T]]:
    """The options, and those of `named` that the command line selects."""
    parser.add_argument(
        "patterns", nargs="*", metavar="PATTERN", help=f"such as {example!r} (default: all)"
    )
    options = parser.parse_args(argv)
    return options, list(select(parser, named, options.patterns).values())


def parse_for_models(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    named: Mapping[str, T],
    example: str,
) -> tuple[argparse.Namespace, list[T]]:
    """As `parse_with_patterns`, for a command that times whole models."""
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu runs tiny models, to try the benchmark itself",
    )
    parser.add_argument("--profile", action="store_true", help="list the kernels of singe's steps")
    options, rows = parse_with_patterns(parser, argv, named, example)
    if options.profile and options.device != "cuda":
        parser.error("--profile needs --device cuda")
    return options, rows


def select(
    parser: argparse.ArgumentParser, named: Mapping[str, T], patterns: Sequence[str]
) -> dict[str, T]:
    """Those that match any of the shell-style patterns, or all if none is given."""
    names: set[str] = set()
    for pattern in patterns or ["*"]:
        matches = fnmatch.filter(named, pattern)
        if not matches:
            known = textwrap.shorten(", ".join(named), _MAX_NAMES_WIDTH)
            parser.error(f"nothing matches {pattern!r}; there are {known}")
        names.update(matches)
    return {name: item for name, item in named.items() if name in names}
