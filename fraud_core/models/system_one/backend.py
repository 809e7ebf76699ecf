"""System One's torch operations, with picklable arguments so that a subprocess can run them."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from transformers.utils import logging

from fraud_core.errors import InputError
from fraud_core.models.neural.torch_training import choose_device, make_deterministic
from fraud_core.models.system_one.batches import BatchRunner
from fraud_core.models.system_one.finetune import FineTuner
from fraud_core.models.system_one.messages import (
    Examples,
    FineTuningConfig,
    FineTuningResult,
    RunOptions,
    ScoringDtype,
    SerializedRows,
)
from fraud_core.models.system_one.network import DecisionNetwork, load_network, read_laya_config
from fraud_core.models.system_one.packed_runner import PackedRunner, can_pack_rows
from fraud_core.models.system_one.prompts import PromptBuilder
from fraud_core.utils.progress import ProgressCallback

_GPU_SCORING_BATCH_SIZE = 128
_PRECISION_CHECK_ROW_COUNT = 256
_PRECISION_CHECK_MARGIN = 2  # The largest error of a sample underestimates that of all rows.


class EncoderBackend:
    """Tokenizes, fine-tunes and scores. All methods except `get_device` require `open` first."""

    _runner: BatchRunner

    def get_device(self) -> str:
        return choose_device().type

    def limit_threads(self, max_threads: int) -> None:
        """Cap torch's thread count, whose default ignores a container's CPU quota."""
        if max_threads < torch.get_num_threads():
            torch.set_num_threads(max_threads)

    def open(self, base: Path, config: FineTuningConfig) -> None:
        """Load the tokenizer of `base`. `fine_tune` or `restore` loads its weights."""
        logging.disable_progress_bar()
        self._base, self._config = base, config
        laya_config = read_laya_config(base)
        tokenizer = AutoTokenizer.from_pretrained(base / "tokenizer" if laya_config else base)
        roles = ("cls", "sep", "mask", "pad")
        if missing := [role for role in roles if getattr(tokenizer, f"{role}_token_id") is None]:
            raise InputError(
                f"The tokenizer in {base} has no {missing[0]} token: "
                "System One's base must be Laya or an encoder like BERT"
            )
        # Without tokenizer files, transformers builds a tokenizer that maps every word to [UNK].
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"The base in {base} has no vocabulary: add its tokenizer.json")
        model_max_tokens = (
            laya_config.get("max_len", 512) if laya_config else tokenizer.model_max_length
        )
        question_budget = laya_config.get("head_max_len", 192) if laya_config else None
        self.prompt_builder = PromptBuilder(
            tokenizer, config.question, min(config.max_tokens, model_max_tokens), question_budget
        )

    def build_prompts(self, evidence: SerializedRows) -> tuple[list[str], Counter[str]]:
        """Return each row's truncated prompt, and the number of truncated rows per field."""
        return self.prompt_builder.build_prompts(
            evidence, whole_fields=self._config.evidence == "compact"
        )

    def compute_mean_tokens(self, prompts: list[str]) -> float:
        return float(
            np.mean([len(sequence) for sequence in self.prompt_builder.tokenize_prompts(prompts)])
        )

    def fine_tune(
        self, train: Examples, validation: Examples, run: RunOptions, *, progress: ProgressCallback
    ) -> FineTuningResult:
        make_deterministic(run.seed, run.threads)
        network = self._load_adapted_network()
        if self._config.start_at_tree:
            network.zero_output_layer()
        runner = self._create_runner(network, self._config.batch_size, torch.bfloat16)
        result = FineTuner(runner, self._config, train, validation, run).fit(progress)
        is_packed = isinstance(runner, PackedRunner)
        del runner  # Frees its CUDA graphs and its bfloat16 weights.
        self._start_scoring(network, "float32")
        if result.best_epoch and is_packed:
            result.gpu_scoring_dtype = self._select_scoring_dtype(validation, result.temperature)
        return result

    def compute_corrections(self, prompts: list[str]) -> np.ndarray:
        """Return each prompt's log-odds correction, before division by the temperature."""
        return self._runner.compute_corrections(self.prompt_builder.tokenize_prompts(prompts))

    def save(self, directory: Path) -> None:
        adapter = {name: value for name, value in self._trained_weights.items() if "lora_" in name}
        head = {name: value for name, value in self._trained_weights.items() if name not in adapter}
        save_file(adapter, directory / "adapter.safetensors")
        save_file(head, directory / "head.safetensors")

    def restore(self, weights: list[Path], gpu_scoring_dtype: ScoringDtype) -> None:
        """Load the base, then the adapter and head from `weights`, the files that `save` wrote."""
        # Weights are initialised on the CPU, which must not advance the caller's generator.
        with torch.random.fork_rng(devices=[]):
            network = self._load_adapted_network()
        saved_weights = {name: value for path in weights for name, value in load_file(path).items()}
        if saved_weights.keys() != _get_trainable_weights(network).keys():
            raise InputError("The saved adapter does not match its base: train the model again")
        network.load_state_dict(saved_weights, strict=False)
        self._start_scoring(network, gpu_scoring_dtype)

    def _load_adapted_network(self) -> DecisionNetwork:
        network = load_network(self._base, self._config)
        network.add_adapter(self._config)
        return network.to(choose_device())

    def _create_runner(
        self, network: DecisionNetwork, micro_batch_size: int, dtype: torch.dtype
    ) -> BatchRunner:
        """Return a packed runner in `dtype` if it is enabled and supported, else a padded one."""
        if self._config.pack_rows and dtype != torch.float32 and can_pack_rows(network):
            return PackedRunner(network, self.prompt_builder, micro_batch_size, dtype)
        return BatchRunner(network, self.prompt_builder, micro_batch_size)

    def _start_scoring(self, network: DecisionNetwork, gpu_scoring_dtype: ScoringDtype) -> None:
        self._trained_weights = _get_trainable_weights(network)
        network.merge_adapter()
        # Matrix products round differently by shape. On a CPU, a batch size of 1 makes a row's
        # score independent of the other rows, and avoids padding.
        micro_batch_size = 1 if self.get_device() == "cpu" else _GPU_SCORING_BATCH_SIZE
        self._runner = self._create_runner(
            network, micro_batch_size, getattr(torch, gpu_scoring_dtype)
        )

    def _select_scoring_dtype(self, validation: Examples, temperature: float) -> ScoringDtype:
        """Switch to float16 if it is within `float16_tolerance` of float32 on validation rows."""
        stride = math.ceil(len(validation.prompts) / _PRECISION_CHECK_ROW_COUNT)
        sequences = self.prompt_builder.tokenize_prompts(validation.prompts[::stride])
        expected = self._runner.compute_corrections(sequences)
        runner = self._create_runner(
            self._runner.network, self._runner.micro_batch_size, torch.float16
        )
        max_error = np.abs(runner.compute_corrections(sequences) - expected).max() / temperature
        if _PRECISION_CHECK_MARGIN * max_error < self._config.float16_tolerance:
            self._runner = runner
            return "float16"
        return "float32"


def _get_trainable_weights(network: DecisionNetwork) -> dict[str, torch.Tensor]:
    weights = network.named_parameters()
    return {name: weight.detach().cpu() for name, weight in weights if weight.requires_grad}
