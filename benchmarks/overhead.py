"""What Prefect and MLflow add to `fraudflow benchmark`, over the library alone.

Both sides train the same models on the same table, and write the same report. Each is a new
process with an empty store, and the median of three.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import print_table

DATA, MODELS = "ato-small", "xgboost"
REPEATS = 3
LIBRARY = f"""
from pathlib import Path
from fraud_core.benchmark import benchmark
from fraud_core.data.describe import load_dataset
from fraud_core.report.files import write_results
write_results(benchmark(load_dataset({DATA!r}), {MODELS.split(",")}), Path("out"))
"""
FRAUDFLOW = [sys.executable, "-m", "deployments.cli"]
COMMAND = [*FRAUDFLOW, "benchmark", DATA, "--models", MODELS, "--out", "out"]


def time_command(command: list[str], directory: Path) -> float:
    shutil.rmtree(directory / "home" / "cache" / "store", ignore_errors=True)
    started = time.perf_counter()
    environment = os.environ | {"FRAUDFLOW_HOME": str(directory / "home")}
    subprocess.run(command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure_round() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        return {
            "Library alone": time_command([sys.executable, "-c", LIBRARY], Path(directory)),
            "Command, new home": time_command(COMMAND, Path(directory)),
            "Command, home used before": time_command(COMMAND, Path(directory)),
        }


def main() -> None:
    rounds = [measure_round() for _ in range(REPEATS)]
    medians = {mode: statistics.median(times[mode] for times in rounds) for mode in rounds[0]}
    rows = [
        (mode, f"{median:.1f}", f"{median - medians['Library alone']:.1f}")
        for mode, median in medians.items()
    ]
    print_table([f"{MODELS} on {DATA}", "Seconds", "Added"], rows)


if __name__ == "__main__":
    main()
