"""Fine-tuning with CUDA graphs and compiled layers: repeatability, resuming and the fallbacks."""

import gc
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fraud_core.models.system_one.messages import Examples, RunOptions
from tests.core.models.system_one.test_network import TEST_CONFIG, open_backend
from tests.support.gpu import requires_gpu
from tests.support.tiny_laya import write_tiny_checkpoint

pytestmark = [pytest.mark.integration, requires_gpu]

GPU_CONFIG = replace(
    TEST_CONFIG,
    pack_rows=True,
    learning_rate=1e-3,
    head_learning_rate=1e-4,
    readout_learning_rate=1e-2,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("laya"), width=128, num_hidden_layers=4)


def generate_examples(row_count):
    """Lengths vary widely, so that a run captures several graphs."""
    labels, repeats = np.arange(row_count) % 2.0, np.random.default_rng(0).integers(5, 200, 10_000)
    prompts = [
        (" prize" if label else " lunch") * repeats[index] for index, label in enumerate(labels)
    ]
    return Examples(prompts, labels, np.zeros(row_count), np.ones(row_count))


def fine_tune(base, config, checkpoint_directory=None, interrupt_after=None, row_count=61):
    def report_progress(fraction_done, message):
        if message.startswith(f"step {interrupt_after} "):
            raise KeyboardInterrupt

    backend, validation = open_backend(base, config), generate_examples(16)
    result = backend.fine_tune(
        generate_examples(row_count),
        validation,
        RunOptions(checkpoint_directory=checkpoint_directory),
        progress=report_progress,
    )
    return result, backend.compute_corrections(validation.prompts)


def fine_tune_in_subprocess(base, directory, **environment):
    """Train compiled, with an empty compiler cache. Return the corrections and standard error."""
    script = f"""
from tests.core.models.system_one.test_gpu import *
config, directory = replace(GPU_CONFIG, compile_layers=True), Path({str(directory)!r})
np.save(directory / "corrections.npy", fine_tune(Path({str(base)!r}), config, directory)[1])
"""
    caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), f"{directory}/cache")
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | caches | environment,
        cwd=Path(__file__).parents[4],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return np.load(directory / "corrections.npy"), result.stderr


@pytest.mark.parametrize("compile_layers", [False, True])
def test_repeated_and_resumed_runs_are_bitwise_equal(base, tmp_path, compile_layers, caplog):
    config = replace(GPU_CONFIG, compile_layers=compile_layers)
    expected_outcome, expected = fine_tune(base, config)
    assert expected_outcome.validation_losses[-1] < 0.9 * expected_outcome.validation_losses[0]
    np.testing.assert_array_equal(fine_tune(base, config)[1], expected)
    for step in (3, 11):  # In the supervised epoch, then in the RLCD epoch.
        with pytest.raises(KeyboardInterrupt):
            fine_tune(base, config, tmp_path, interrupt_after=step)
    result, corrections = fine_tune(base, config, tmp_path)
    assert result == replace(expected_outcome, resumed_at_step=11)
    np.testing.assert_array_equal(corrections, expected)
    assert "uncompiled" not in caplog.text


def test_a_compiled_run_resumes_in_a_process_that_compiles_again(base, tmp_path):
    config = replace(GPU_CONFIG, compile_layers=True)
    with pytest.raises(KeyboardInterrupt):
        fine_tune(base, config, tmp_path, interrupt_after=3)
    corrections, _ = fine_tune_in_subprocess(base, tmp_path)
    np.testing.assert_array_equal(corrections, fine_tune(base, config)[1])


def test_compiled_layers_train_the_same_model(base):
    config = replace(GPU_CONFIG, dropout=False, rlcd_epochs=0)
    compiled, uncompiled = (
        fine_tune(base, replace(config, compile_layers=enabled))[1] for enabled in (True, False)
    )
    assert 0 < np.abs(compiled - uncompiled).max() < 0.1 * np.ptp(uncompiled)


def test_without_a_c_compiler_it_warns_and_trains_uncompiled(base, tmp_path):
    corrections, errors = fine_tune_in_subprocess(base, tmp_path, CC=str(tmp_path / "missing"))
    assert "trains with uncompiled layers" in errors
    np.testing.assert_array_equal(corrections, fine_tune(base, GPU_CONFIG)[1])


def test_running_out_of_gpu_memory_halves_the_micro_batch_and_trains_the_same_model(base):
    config = replace(GPU_CONFIG, dropout=False, rlcd_epochs=0, batch_size=1024)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_reserved()
    expected_outcome, expected = fine_tune(base, config, row_count=4096)
    limit_bytes = initial_bytes + (torch.cuda.max_memory_reserved() - initial_bytes) / 4
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        result, corrections = fine_tune(base, config, row_count=4096)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 16 < result.micro_batch_size < expected_outcome.micro_batch_size == 1024
    assert np.abs(corrections - expected).max() < 0.05 * np.ptp(expected)


def test_a_step_does_not_synchronise_with_the_host(base):
    def forbid_synchronisation(fraction_done, message):
        # Steps 2 and 3 replay the graph of step 1. Validation follows step 3.
        torch.cuda.set_sync_debug_mode("default" if fraction_done in (0.5, 1) else "error")

    train = replace(generate_examples(24), prompts=["prize"] * 24)
    try:
        result = open_backend(base, GPU_CONFIG).fine_tune(
            train, train, RunOptions(), progress=forbid_synchronisation
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.step_count == 6
