"""Turns a Python function into a program for `singe::fused`.

`function` keeps a function's traces and picks one for each call. `tracer` makes a trace: it runs
the function on stand-ins, whose operations `rules` writes to a `graph`. All that a trace assumes,
and all arithmetic among numbers, is a `host` program that runs before each launch.
"""

from singe_ops._fuse.function import fuse

__all__ = ["fuse"]
