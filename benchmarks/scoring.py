"""Batch scoring throughput, beside that of another checkout.

    python -m benchmarks.scoring [--baseline CHECKOUT] [--model DIRECTORY]

Each checkout trains its default `xgboost` on the Handbook's week, unless --model names a saved one
that both can load. The history is the table's first million rows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import EXAMPLES, load_handbook_dataset, print_table

RUNNER = Path(__file__).with_name("scoring_runner.py")


def measure_checkout(checkout: Path, options: dict[str, Any]) -> dict[str, list[float]]:
    """Return the wall-clock and CPU seconds of each case."""
    with tempfile.TemporaryDirectory() as home:
        process = subprocess.run(
            [sys.executable, "-P", str(RUNNER), json.dumps(options)],
            env=os.environ | {"PYTHONPATH": str(checkout.resolve()), "FRAUDFLOW_HOME": home},
            check=True,
            stdout=subprocess.PIPE,
        )
    return json.loads(process.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier commit")
    parser.add_argument("--model", help="a saved model to score with, in place of training")
    parser.add_argument("--history-rows", type=int, default=1_000_000)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = vars(parser.parse_args())
    checkouts = {"baseline": options.pop("baseline"), "this checkout": RUNNER.parents[1]}
    options |= {
        "dataset": str(EXAMPLES / "handbook.toml"),
        "source": load_handbook_dataset().source,
    }
    table = [
        [case, name, *(f"{options['rows'] / seconds:,.0f}" for seconds in timings)]
        for name, checkout in checkouts.items()
        if checkout
        for case, timings in measure_checkout(checkout, options).items()
    ]
    print_table(["Case", "Code", "Rows per second", "Rows per CPU second"], sorted(table))


if __name__ == "__main__":
    main()
