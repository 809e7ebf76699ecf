"""Resumable fine-tuning, with the tree's log-odds as offsets: supervised, then RLCD epochs."""

import math
import time
from dataclasses import asdict

import numpy as np
import torch
from torch import nn

from fraud_core.models.neural.cuda_graphs import copy_to_device
from fraud_core.models.neural.torch_training import BestWeights
from fraud_core.models.system_one.batches import BatchRunner
from fraud_core.models.system_one.messages import (
    Examples,
    FineTuningConfig,
    FineTuningResult,
    RunOptions,
)
from fraud_core.models.system_one.objective import (
    compute_cross_entropy,
    compute_rlcd_loss,
    fit_temperature,
)
from fraud_core.utils.atomic import write_atomically
from fraud_core.utils.progress import ProgressCallback

CHECKPOINT_FILE = "system_one.pt"


class FineTuner:
    """Trains the trainable weights of `runner.network`, then restores those of the best epoch."""

    def __init__(
        self,
        runner: BatchRunner,
        config: FineTuningConfig,
        train: Examples,
        validation: Examples,
        run: RunOptions,
    ) -> None:
        self.runner, self.config, self.run = runner, config, run
        self.train, self.validation = train, validation
        self.sequences = runner.prompt_builder.tokenize_prompts(train.prompts)
        self.lengths = np.array([len(sequence) for sequence in self.sequences])
        self.steps_per_epoch = math.ceil(len(self.sequences) / config.batch_size)
        self.epoch_count = config.supervised_epochs + config.rlcd_epochs
        self.best = BestWeights(runner.network)
        self.optimizer = _create_optimizer(runner.network, config)
        self.tree_losses = _compute_row_losses(validation.offsets, validation)
        self.result = FineTuningResult(runner.device.type, [float(self.tree_losses.mean())])

    def fit(self, progress: ProgressCallback) -> FineTuningResult:
        self._load_checkpoint()
        self.runner.network.train(self.config.dropout)
        self.runner.prepare_training(self.sequences, self.config.compile_layers)
        result, last_save_time = self.result, time.monotonic()
        step_count = self.epoch_count * self.steps_per_epoch
        while (epoch := len(result.validation_losses) - 1) < self.epoch_count:
            if result.best_epoch < epoch:  # Stop after the first epoch without improvement.
                break
            rng = np.random.default_rng([self.run.seed, epoch])
            batches = self.runner.plan_batches(self.lengths, self.config.batch_size, rng)
            for batch in batches[result.step_count - epoch * self.steps_per_epoch :]:
                self._run_step(batch)
                if time.monotonic() - last_save_time >= self.config.checkpoint_seconds:
                    self._save_checkpoint()
                    last_save_time = time.monotonic()
                progress(
                    result.step_count / step_count, f"step {result.step_count} of {step_count}"
                )
            self._validate_epoch(epoch + 1)
            self._save_checkpoint()
        self.best.restore()
        result.micro_batch_size = self.runner.micro_batch_size
        return result

    def _run_step(self, batch: np.ndarray) -> None:
        config, step, device = self.config, self.result.step_count, self.runner.device
        # Seed each step, so that a resumed run draws the same numbers as an uninterrupted one.
        step_seed = int(np.random.default_rng([self.run.seed, step, 1]).integers(2**62))
        self.runner.network.train(config.dropout)
        rlcd_step = step - config.supervised_epochs * self.steps_per_epoch

        def accumulate_gradients(micro_batches: list[np.ndarray]) -> None:
            torch.manual_seed(step_seed)
            self.optimizer.zero_grad()
            for indices in micro_batches:
                labels, offsets, weights = (
                    copy_to_device(torch.tensor(values[indices], dtype=torch.float32), device)
                    for values in (self.train.labels, self.train.offsets, self.train.weights)
                )
                logits = self.runner.compute_logits([self.sequences[index] for index in indices])
                logits = logits + torch.stack([torch.zeros_like(offsets), offsets], dim=-1)
                if rlcd_step < 0:
                    losses = compute_cross_entropy(logits, labels)
                else:
                    fraction_done = rlcd_step / (config.rlcd_epochs * self.steps_per_epoch)
                    losses = compute_rlcd_loss(logits, labels, fraction_done)
                (losses @ weights / len(batch)).backward()

        self.runner.run_in_micro_batches(batch, accumulate_gradients)
        nn.utils.clip_grad_norm_(self.best.parameters, 1.0)
        step_count = self.epoch_count * self.steps_per_epoch
        warmup_factor = min(1.0, (step + 1) / max(1.0, config.warmup * step_count))
        for group in self.optimizer.param_groups:
            group["lr"] = (
                group["peak_lr"] * warmup_factor * (1 + math.cos(math.pi * step / step_count)) / 2
            )
        self.optimizer.step()
        self.result.step_count += 1
        self.result.token_count += int(self.lengths[batch].sum())

    def _validate_epoch(self, epoch: int) -> None:
        rows = self.validation
        corrections = self.runner.compute_corrections(
            self.runner.prompt_builder.tokenize_prompts(rows.prompts)
        )
        temperature = fit_temperature(
            *(
                torch.tensor(values, dtype=torch.float64)
                for values in (corrections, rows.offsets, rows.labels, rows.weights)
            )
        )
        losses = _compute_row_losses(rows.offsets + corrections / temperature, rows)
        self.result.validation_losses.append(float(losses.mean()))
        loss_reductions = self.tree_losses - losses
        # With a fitted temperature, half of all uninformative epochs score slightly better than the
        # tree, so require an improvement of one standard error.
        beats_tree = loss_reductions.mean() > loss_reductions.std() / math.sqrt(
            len(loss_reductions)
        )
        if self.config.keep_only_gains:
            is_best = beats_tree and self.best.update_if_better(float(losses.mean()))
        else:
            is_best = self.best.update_if_better(-epoch)  # Always selects the latest.
        if is_best:
            self.result.best_epoch, self.result.temperature = epoch, temperature

    def _save_checkpoint(self) -> None:
        if self.run.checkpoint_directory is None:
            return
        state = {
            "weights": self.best.parameters,
            "best_weights": self.best.weights,
            "best_loss": self.best.loss,
            "optimizer": self.optimizer.state_dict(),
            "result": asdict(self.result),
        }
        self.run.checkpoint_directory.mkdir(parents=True, exist_ok=True)
        with (
            write_atomically(self.run.checkpoint_directory / CHECKPOINT_FILE) as path,
            path.open("wb") as file,
        ):
            torch.save(state, file)

    def _load_checkpoint(self) -> None:
        directory, device = self.run.checkpoint_directory, self.runner.device
        if directory is None or not (path := directory / CHECKPOINT_FILE).is_file():
            return
        state = torch.load(path, map_location=device, weights_only=True)
        self.best.weights = state["weights"]
        self.best.restore()
        self.best.weights, self.best.loss = state["best_weights"], state["best_loss"]
        self.optimizer.load_state_dict(state["optimizer"])
        self.result = FineTuningResult(**state["result"])
        self.result.device, self.result.resumed_at_step = device.type, self.result.step_count


def _create_optimizer(network: nn.Module, config: FineTuningConfig) -> torch.optim.AdamW:
    learning_rates = {
        "encoder.": config.learning_rate,
        "scorer.3.": config.readout_learning_rate,
        "": config.head_learning_rate,
    }
    weights: dict[str, list[nn.Parameter]] = {prefix: [] for prefix in learning_rates}
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            weights[next(filter(name.startswith, learning_rates))].append(weight)
    groups = [
        {"params": weights[prefix], "peak_lr": rate} for prefix, rate in learning_rates.items()
    ]
    return torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)


def _compute_row_losses(log_odds: np.ndarray, rows: Examples) -> np.ndarray:
    return rows.weights * (np.logaddexp(0, log_odds) - rows.labels * log_odds)
