"""The recommended model's accuracy and calibration on generated drifting and small tables.

    python -m benchmarks.drift [--seeds 3]

Figures are means over the seeds. Each table's test rows are its last fifth.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from benchmarks.drift_tables import SCENARIOS, generate_table
from fraud_core.benchmark import train_models
from fraud_core.compare import compare
from fraud_core.data.describe import load_dataset
from fraud_core.models.catalog import choose_models
from fraud_core.prepare import Prepared, prepare
from fraud_core.store import Store
from fraud_core.train import train


def measure_scenario(name: str, seed: int, directory: Path) -> tuple[str, list[float]]:
    generate_table(name, seed).write_parquet(directory / "table.parquet")
    store = Store(directory / "store")
    prepared = prepare(load_dataset(directory / "table.parquet", label="fraud", time="time"), store)
    specs = choose_models(["logistic", "xgboost", "ensemble"])
    comparison = compare(
        Prepared.open(prepared), *train_models(prepared, specs, store, trainer=train)
    )
    models = ("logistic", "xgboost", comparison.recommended)
    precisions = [comparison.figures(model)["average_precision"] for model in models]
    return comparison.recommended, [*precisions, comparison.figures(models[-1])["mean_ratio"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="tables per scenario")
    seed_count, rows = parser.parse_args().seeds, []
    for name in SCENARIOS:
        with tempfile.TemporaryDirectory() as directory:
            runs = [measure_scenario(name, seed, Path(directory)) for seed in range(seed_count)]
        models = ", ".join(sorted({f"`{model}`" for model, _ in runs}))
        means = np.mean([values for _, values in runs], axis=0)
        rows.append([name, models, *(f"{mean:.3f}" for mean in means)])
    header = ["`logistic` AP", "`xgboost` AP", "Recommended AP", "Mean predicted / fraud rate"]
    print_table(["Table", "Recommended", *header], rows)


if __name__ == "__main__":
    main()
