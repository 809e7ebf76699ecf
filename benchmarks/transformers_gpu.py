"""The tabular transformers on a GPU beside the same machine's CPU, each fit in a new process.

    python -m benchmarks.transformers_gpu [DATASET] [--models NAME,NAME] [--threads N]

Each model that the GPU trains is also saved, and scored by a process that cannot see the GPU.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fraud_core.data.describe import load_dataset
from fraud_core.evaluation.metrics import compute_average_precision
from fraud_core.models.base import FitContext
from fraud_core.models.catalog import FAMILIES, ModelSpec
from fraud_core.prepare import Prepared, prepare
from fraud_core.store import ArtifactRef, Store


def fit_and_score(
    spec: ModelSpec,
    prepared_ref: ArtifactRef,
    threads: int,
    output_directory: Path,
    cuda_graphs: bool,
) -> tuple[str, np.ndarray]:
    """Return a row of the table, and the test rows' log-odds."""
    prepared, model_type = Prepared.open(prepared_ref), FAMILIES[spec.family].import_class()
    settings = model_type.presets[spec.preset].model_copy(update={"cuda_graphs": cuda_graphs})
    rows, split, model = prepared.rows, prepared.split, model_type(settings)
    start = time.perf_counter()
    model.fit(rows, split, FitContext(threads=threads))
    fit_end = time.perf_counter()
    log_odds = model.score(rows, split.test)
    score_end = time.perf_counter()
    model.save(output_directory)
    fitted_params, precision = (
        model.get_fitted_params(),
        compute_average_precision(prepared.test_labels, log_odds),
    )
    device = (
        f"{fitted_params['device']}, with `cuda_graphs`" if cuda_graphs else fitted_params["device"]
    )
    return (
        f"| `{spec.name}` | {device} | {fitted_params['steps']} | {fit_end - start:.1f} "
        f"| {score_end - fit_end:.2f} | {precision:.3f} |"
    ), log_odds


def score_saved_model(spec: ModelSpec, prepared_ref: ArtifactRef, directory: Path) -> np.ndarray:
    prepared, model_type = Prepared.open(prepared_ref), FAMILIES[spec.family].import_class()
    model = model_type.load(directory, model_type.presets[spec.preset])
    return model.score(prepared.rows, prepared.split.test)


def hide_gpus() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def run_in_subprocess(function: Callable[..., Any], *arguments: Any, use_gpu: bool) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, None if use_gpu else hide_gpus) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", default="ato")
    parser.add_argument("--models", default="tab_transformer,ft_transformer")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")

    print(f"{torch.cuda.get_device_name()}, {arguments.threads} threads, torch {torch.__version__}")
    print("| Model | Device | Steps | Fit, s | Score, s | AP | Log-odds moved on a CPU |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        prepared_ref = prepare(load_dataset(arguments.dataset), Store(directory / "store"))
        for spec in map(ModelSpec.parse, arguments.models.split(",")):
            job = (spec, prepared_ref, arguments.threads, directory)
            print(run_in_subprocess(fit_and_score, *job, False, use_gpu=False)[0], "|")
            for cuda_graphs in (False, True):
                table_row, log_odds = run_in_subprocess(
                    fit_and_score, *job, cuda_graphs, use_gpu=True
                )
                cpu_log_odds = run_in_subprocess(
                    score_saved_model, spec, prepared_ref, directory, use_gpu=False
                )
                print(table_row, f"{np.abs(cpu_log_odds - log_odds).max():.1e} |")


if __name__ == "__main__":
    main()
