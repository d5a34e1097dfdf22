"""Times `decode_attention` and `sample`. The exit status is 1 if any raised or was wrong."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

from benchmarks.decoding.rows import ROWS, judge
from benchmarks.harness import arguments, output
from benchmarks.harness.measure import measure, precompile
from benchmarks.harness.result import EAGER, Result


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    arguments.add_json(parser, "decoding")
    named = {name: (name, case) for name, case in ROWS.items()}
    options, rows = arguments.parse_with_patterns(parser, argv, named, "attention.*")
    machine = output.describe_machine()
    precompile(case for _, case in rows)
    results = [measure(name, case, [EAGER]) for name, case in rows]
    print(output.format_table(list(map(_cells, results))))
    output.write_json(options.json, {**machine, "rows": list(map(dataclasses.asdict, results))})
    return int(any(result.error for result in results))


def _cells(result: Result) -> dict[str, str]:
    if result.error:
        return {"row": result.name, "verdict": output.format_failure(result)}
    return {
        "row": result.name,
        "MB": f"{result.nbytes / 1e6:.1f}",
        **{f"{name} us": f"{us:.1f}" for name, us in result.device_us.items()},
        "speed": f"{result.speed():.2f}",
        "verdict": output.format_verdicts(judge(result)),
    }


if __name__ == "__main__":
    sys.exit(main())
