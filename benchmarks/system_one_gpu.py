"""System One's fine-tuning and scoring throughput on a GPU, beside padded baselines.

    python -m benchmarks.system_one_gpu [SCORES.csv] [--rows N] [--small]

It needs only torch, transformers and peft, and downloads nothing: the base is a randomly
initialised ModernBERT-large in Laya's form. SCORES.csv has a `label` column, the tree's probability
as `tree`, and any other fields. Without it, such rows are generated.

A run's fixed seconds are those that its throughput does not explain: loading, compilation, graph
capture and validation. A faster variant gains on runs of more than (its extra fixed seconds) /
(its saving in seconds per token) tokens.
"""

import argparse
import csv
import itertools
import json
import math
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoModel, ModernBertConfig, PreTrainedTokenizerFast

from fraud_core.models.neural.torch_training import choose_device
from fraud_core.models.system_one.backend import EncoderBackend
from fraud_core.models.system_one.batches import has_bfloat16
from fraud_core.models.system_one.messages import (
    LAYA_CONFIG_FILE,
    Examples,
    FineTuningConfig,
    FineTuningResult,
    RunOptions,
)
from fraud_core.models.system_one.network import DecisionNetwork, load_network
from fraud_core.models.system_one.objective import compute_cross_entropy

LARGE = {"hidden_size": 1024, "intermediate_size": 2624, "num_hidden_layers": 28}
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
CONFIG = FineTuningConfig(evidence="compact", start_at_tree=True, readout_learning_rate=1e-3)
PACKED_CONFIG = replace(CONFIG, pack_rows=True)
VARIANTS = {
    "System One": CONFIG,
    "With `pack_rows`": PACKED_CONFIG,
    "With `compile_layers` too": replace(PACKED_CONFIG, compile_layers=True),
}
VALIDATION_ROW_COUNT = 256
SINGLE_ROW_COUNT = 16


@dataclass(frozen=True)
class TrainingMeasurement:
    tokens_per_second: float  # In the second epoch. Padding is not counted.
    total_seconds: float  # Both epochs, with loading, compilation and validation.
    peak_gigabytes: float


class EpochTimer:
    """A progress callback that times the second of two epochs, from the end of its first step."""

    def __init__(self, row_count: int) -> None:
        self.steps_per_epoch = math.ceil(row_count / CONFIG.batch_size)
        self.step_count = 0
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self.timestamps = [read_clock()]

    def record_step(self, *_: object) -> None:
        self.step_count += 1
        if self.step_count in (self.steps_per_epoch + 1, 2 * self.steps_per_epoch):
            self.timestamps.append(read_clock())

    def stop(self, tokens_per_epoch: float) -> TrainingMeasurement:
        start, first_step, last_step = self.timestamps
        epoch_seconds = (last_step - first_step) * self.steps_per_epoch / (self.steps_per_epoch - 1)
        peak_bytes = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0
        return TrainingMeasurement(
            tokens_per_epoch / epoch_seconds, read_clock() - start, peak_bytes / 1e9
        )


def read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def generate_rows(row_count: int) -> list[dict[str, str]]:
    """`channel` depends on the label, so that training yields corrections of a realistic size."""
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.01, 0.5, row_count)
    return [
        {
            "label": str(int(is_fraud)),
            "tree": f"{probability:.2g}",
            "channel": "web" if rng.random() < (0.95 if is_fraud else 0.05) else "till",
        }
        | {f"v{index}": f"{rng.normal():.1f}" for index in range(1, rng.integers(10, 30))}
        for probability, is_fraud in zip(
            probabilities, rng.random(row_count) < probabilities, strict=True
        )
    ]


def read_rows(path: Path, row_count: int) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(itertools.islice(csv.DictReader(file), row_count))


def build_examples(rows: list[dict[str, str]]) -> Examples:
    prompts = [
        " ".join(f"{name} {value}" for name, value in row.items() if name != "label")
        for row in rows
    ]
    tree = np.array([float(row["tree"]) for row in rows]).clip(1e-9, 1 - 1e-9)
    labels = np.array([float(row["label"]) for row in rows])
    return Examples(prompts, labels, np.log(tree / (1 - tree)), np.ones(len(rows)))


def write_random_base(directory: Path, prompts: list[str], sizes: dict[str, int]) -> None:
    special = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "cls", "sep", "mask")}
    byte_pairs = ByteLevelBPETokenizer()
    byte_pairs.train_from_iterator(
        [*prompts, *[CONFIG.question] * 2], special_tokens=[*special.values()], show_progress=False
    )
    tokenizer = Tokenizer.from_str(byte_pairs.to_str())
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        directory / "tokenizer"
    )
    config = ModernBertConfig(**sizes, num_attention_heads=sizes["hidden_size"] // 64)
    config.save_pretrained(directory / "encoder")
    torch.manual_seed(0)
    network = DecisionNetwork(AutoModel.from_config(config), head_layer_count=CONFIG.head_layers)
    network.add_adapter(CONFIG)  # Imports peft, so that no timed run pays for that.
    network.merge_adapter()
    save_file(network.state_dict(), directory / "model.safetensors")
    laya_config = {"head_layers": CONFIG.head_layers, "act_costs": {"escalate": 0.5}}
    (directory / LAYA_CONFIG_FILE).write_text(json.dumps(laya_config), encoding="utf-8")


def open_backend(base: Path, config: FineTuningConfig = CONFIG) -> EncoderBackend:
    backend = EncoderBackend()
    backend.open(base, config)
    return backend


def measure_plain_loop(base: Path, train: Examples) -> TrainingMeasurement:
    """Train the same weights in bfloat16 autocast: file order, every row padded to the window."""
    prompt_builder, device = open_backend(base).prompt_builder, choose_device()
    timer = EpochTimer(len(train.prompts))
    network = load_network(base, CONFIG)
    network.add_adapter(CONFIG)
    network.to(device).train()
    sequences = prompt_builder.tokenize_prompts(train.prompts)
    padded = [row + [prompt_builder.pad_id] * (CONFIG.max_tokens - len(row)) for row in sequences]
    batches = zip(
        torch.tensor(padded, device=device).split(CONFIG.batch_size),
        torch.tensor(train.labels, device=device).float().split(CONFIG.batch_size),
        strict=True,
    )
    optimizer = torch.optim.AdamW(
        [weight for weight in network.parameters() if weight.requires_grad], 1e-4
    )
    for token_ids, labels in 2 * list(batches):
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
            logits = network(token_ids, token_ids != prompt_builder.pad_id, prompt_builder.markers)
        optimizer.zero_grad()
        compute_cross_entropy(logits, labels).mean().backward()
        optimizer.step()
        timer.record_step()
    return timer.stop(sum(map(len, sequences)))


def measure_fine_tuning(
    backend: EncoderBackend, train: Examples
) -> tuple[TrainingMeasurement, FineTuningResult]:
    # Only speed is measured, so training rows can serve as validation rows.
    validation = Examples(*(values[:VALIDATION_ROW_COUNT] for values in vars(train).values()))
    timer = EpochTimer(len(train.prompts))
    run = RunOptions(threads=torch.get_num_threads())
    result = backend.fine_tune(train, validation, run, progress=timer.record_step)
    return timer.stop(result.token_count / 2), result


def measure_scoring(backend: EncoderBackend, prompts: list[str]) -> tuple[np.ndarray, float]:
    """Return the corrections and the seconds that they take, with tokenisation, after a warm-up."""
    backend.compute_corrections(prompts[:VALIDATION_ROW_COUNT])
    start = read_clock()
    corrections = backend.compute_corrections(prompts)
    return corrections, read_clock() - start


def report_training(base: Path, train: Examples, adapter_directory: Path) -> FineTuningResult:
    print("| Training | Tokens a second | Ratio | Whole run, s | Of which fixed, s | Peak, GB |")
    print("|---|---|---|---|---|---|")
    token_count = 2 * len(train.prompts) * open_backend(base).compute_mean_tokens(train.prompts)
    baseline = measure_plain_loop(base, train)  # First: fine-tuning enables deterministic kernels.

    def print_row(title: str, measurement: TrainingMeasurement) -> None:
        rate, seconds = measurement.tokens_per_second, measurement.total_seconds
        print(
            f"| {title} | {rate:,.0f} | {rate / baseline.tokens_per_second:.1f} | {seconds:.1f} "
            f"| {seconds - token_count / rate:.1f} | {measurement.peak_gigabytes:.1f} |"
        )

    print_row(f"Plain loop, padded to {CONFIG.max_tokens}", baseline)
    for title, config in VARIANTS.items():
        backend = open_backend(base, config)
        measurement, result = measure_fine_tuning(backend, train)
        print_row(title, measurement)
        if not has_bfloat16(choose_device()):  # The other variants would repeat this one.
            break
    backend.save(adapter_directory)
    print(f"\nA run has {token_count:,.0f} tokens. Validation losses: {result.validation_losses}\n")
    return result


def report_scoring(
    base: Path, prompts: list[str], weights: list[Path], result: FineTuningResult
) -> None:
    print("| Scoring | Rows a second | Ratio | One row, ms | From float32 | Alone, from batched |")
    print("|---|---|---|---|---|---|")
    baseline = None
    for dtype in dict.fromkeys(["float32", result.gpu_scoring_dtype]):
        backend = open_backend(base, PACKED_CONFIG)  # float32 is never packed.
        backend.restore(weights, dtype)
        corrections, seconds = measure_scoring(backend, prompts)
        expected, baseline_seconds = baseline = baseline or (corrections, seconds)
        singles = [measure_scoring(backend, [prompt]) for prompt in prompts[:SINGLE_ROW_COUNT]]
        alone = np.concatenate([values for values, _ in singles])
        latency = statistics.median(row_seconds for _, row_seconds in singles)
        errors = (corrections - expected, alone - corrections[:SINGLE_ROW_COUNT])
        print(
            f"| {dtype} | {len(prompts) / seconds:,.0f} | {baseline_seconds / seconds:.1f} "
            f"| {1000 * latency:.1f} |",
            *(f"{np.abs(error).max() / result.temperature:.1e} |" for error in errors),
        )
    print(
        "\nThe last two columns are maximum differences in log-odds. Corrections range from "
        f"{expected.min() / result.temperature:.1f} to {expected.max() / result.temperature:.1f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", nargs="?", type=Path)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--small", action="store_true", help="a toy encoder, to try it on a CPU")
    arguments = parser.parse_args()
    if not arguments.small and not torch.cuda.is_available():
        parser.error("there is no CUDA device: pass --small to try the loop on a CPU")
    path, row_count = arguments.scores, arguments.rows
    train = build_examples(read_rows(path, row_count) if path else generate_rows(row_count))
    if len(train.prompts) <= CONFIG.batch_size:
        parser.error(f"need more than {CONFIG.batch_size} rows")

    encoder = "A toy encoder" if arguments.small else "ModernBERT-large"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    print(f"{encoder} on {device}, with {libraries}\n")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory / "cache")  # Compile from scratch.
        write_random_base(directory / "base", train.prompts, SMALL if arguments.small else LARGE)
        result = report_training(directory / "base", train, directory)
        weights = sorted(directory.glob("*.safetensors"))
        report_scoring(directory / "base", train.prompts, weights, result)


if __name__ == "__main__":
    main()
