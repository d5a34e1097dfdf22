"""The command line: `python -m singe_ops demo`."""

import argparse

from singe_ops import _demo

parser = argparse.ArgumentParser(prog="python -m singe_ops")
commands = parser.add_subparsers(required=True)
commands.add_parser("demo", help="run an attention layer beside torch's").set_defaults(
    run=_demo.main
)
parser.parse_args().run()
