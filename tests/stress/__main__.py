"""Repeats random calls by the names that a failure prints."""

import argparse
import contextlib

from tests.emulator import emulate
from tests.stress.forms import Form
from tests.stress.runner import run

FORM_HELP = "a row of the op table and a number, as add-3"


def form_named(name):
    try:
        return Form.named(name)
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(f"expected {FORM_HELP}, got {name!r}") from None


parser = argparse.ArgumentParser("python -m tests.stress", description=__doc__)
parser.add_argument("backend", choices=["portable", "emulator", "cuda"])
parser.add_argument("form", type=form_named, help=FORM_HELP)
parser.add_argument("calls", type=int, nargs="*", help="by default, all of the form's")
arguments = parser.parse_args()

calls = arguments.calls or range(arguments.form.scale.calls)
with emulate() if arguments.backend == "emulator" else contextlib.nullcontext():
    run(arguments.form, calls, arguments.backend)
print(f"{len(calls)} passed")
