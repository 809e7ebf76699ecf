"""Time batch scoring with the fraudflow on PYTHONPATH, and print one line of JSON.

It uses only names of the released manual, so that `benchmarks.scoring` can run it on any checkout.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import polars as pl

from fraud_core.benchmark import benchmark
from fraud_core.data.describe import load_dataset
from fraud_core.score import Scorer, score_file


def measure_median(function: Callable[[], object], repeat_count: int) -> tuple[float, float]:
    """Return the median wall-clock and CPU seconds of `function`."""
    wall_seconds, cpu_seconds = [], []
    for _ in range(repeat_count):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        function()
        wall_seconds.append(time.perf_counter() - wall_start)
        cpu_seconds.append(time.process_time() - cpu_start)
    return statistics.median(wall_seconds), statistics.median(cpu_seconds)


def main() -> None:
    options = json.loads(sys.argv[1])
    dataset = load_dataset(options["dataset"], source=options["source"])
    model = options["model"] or benchmark(dataset, ["xgboost"]).models["xgboost"].bundle_folder
    table = pl.read_parquet(dataset.source).sort(dataset.time)
    rows = table.slice(options["history_rows"], options["rows"])
    scorer = Scorer.load(model, table.head(options["history_rows"]))
    scorer.score(rows.head(1000))  # Indexes the history, and compiles.
    with tempfile.TemporaryDirectory() as directory:
        rows.write_parquet(source := Path(directory, "rows.parquet"))
        cases: dict[str, Callable[[], object]] = {
            "Raw rows to decisions": lambda: scorer.score(rows, reasons=False),
            "Parquet to Parquet, with reasons": lambda: score_file(
                scorer, source, Path(directory, "scores.parquet")
            ),
        }
        print(
            json.dumps({name: measure_median(f, options["repeats"]) for name, f in cases.items()})
        )


if __name__ == "__main__":
    main()
