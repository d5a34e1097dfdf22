"""`python -m benchmarks` is the command in `forward`."""

import sys

from benchmarks.forward.command import main

if __name__ == "__main__":
    sys.exit(main())
