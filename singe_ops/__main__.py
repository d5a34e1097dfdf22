"""The command line: `python -m singe_ops`."""

import argparse

from singe_ops._cli import demo, info
from singe_ops._native import cache


def clear_cache() -> None:
    try:
        before = cache.size()
        cache.clear()
    except OSError as error:
        raise SystemExit(f"Could not clear the cache: {error}") from None
    print(f"Removed {(before - cache.size()) / 2**20:.1f} MiB from the cache.")


COMMANDS = {
    "demo": (demo.main, "time patch, fuse and a single op beside stock code"),
    "info": (info.main, "report on the installation, and run a quick self-test"),
    "clear-cache": (clear_cache, "remove the cached kernels and rebuilt libraries"),
}

parser = argparse.ArgumentParser(prog="python -m singe_ops")
commands = parser.add_subparsers(dest="command", required=True)
for name, (run, summary) in COMMANDS.items():
    commands.add_parser(name, help=summary).set_defaults(run=run)
parser.parse_args().run()
