"""The `system_one` family: the tree's log-odds, plus an encoder's correction on uncertain rows."""

import math
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import numpy as np
from pydantic import BaseModel, Field

from fraud_core.data.split import Split
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import DoesNotApply
from fraud_core.features.model_input import ModelInput
from fraud_core.models.base import FitContext, Model
from fraud_core.models.system_one.backend_process import create_backend
from fraud_core.models.system_one.evidence import EvidenceFormat
from fraud_core.models.system_one.messages import Examples, FineTuningResult, RunOptions
from fraud_core.models.system_one.pretrained import PretrainedBase
from fraud_core.models.system_one.sampling import (
    deduplicate_examples,
    draw_sample,
    fit_cascade_threshold,
)
from fraud_core.models.system_one.settings import PRESETS, SystemOneSettings
from fraud_core.settings import get_settings
from fraud_core.utils.parallel import get_core_count

if TYPE_CHECKING:
    from fraud_core.models.system_one.backend import EncoderBackend

_STATE_FILE = "system_one.json"
_MIN_ROWS_PER_CLASS = 3  # In both the training and the validation sample.
_LENGTH_SAMPLE_SIZE = 200
_SERIALIZATION_BATCH_SIZE = 4096  # Bounds the memory of prompts.


class SystemOneState(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The fitted state, except for the adapter and head weights."""

    base: PretrainedBase
    evidence: EvidenceFormat
    # The largest |log-odds| of the tree that is encoded; None for any.
    cascade_threshold: Annotated[float | None, Field(alias="gate")]
    fine_tuning: Annotated[FineTuningResult, Field(alias="outcome")]
    counts: dict[str, float] = {}


def get_tree_name(rows: ModelInput) -> str:
    """Return the name of the parent that System One corrects."""
    return next(name for name in rows.parent_scores if name.partition("-")[0] == "xgboost")


class SystemOne(Model[SystemOneSettings]):
    """Stage 2 of the model card. With `best_epoch` 0, it equals the tree and needs no torch."""

    presets: ClassVar = PRESETS
    state: SystemOneState

    def __init__(self, settings: SystemOneSettings) -> None:
        super().__init__(settings)
        self._backend: EncoderBackend | None = None
        self._saved_weights: list[Path] = []

    def fit(self, rows: ModelInput, split: Split, context: FitContext) -> np.ndarray:
        if np.isnan(_get_tree_logits(rows)[split.fit]).any():
            raise DoesNotApply(
                f"It learns from out-of-fold scores, and {get_tree_name(rows)} has no folds: "
                "name xgboost or xgboost:card first in `models`"
            )
        backend = self._backend = create_backend()
        self._saved_weights = []
        device = backend.get_device()
        on_gpu = self.settings.prefer_gpu and device == "cuda"
        settings = self.settings.to_gpu_preset() if on_gpu else self.settings
        context.progress(0.0, "loading the base")
        requested_base = get_settings().system_one_base or settings.base
        base, directory = PretrainedBase.resolve(requested_base)
        backend.open(directory, settings.to_fine_tuning_config())
        setup = f"the base {base} on {device}"
        if self.settings.prefer_gpu:
            setup += f", with the {'gpu' if on_gpu else 'cpu'} preset"
        # Save and log the resolved settings, not the requested preset.
        self.settings = settings.model_copy(update={"base": requested_base, "prefer_gpu": False})

        rng, tree_logits = np.random.default_rng(context.seed), _get_tree_logits(rows)
        evidence = EvidenceFormat.fit(
            rows, split, tree_logits, settings.evidence, settings.context_fields, rng
        )
        sample_indices = rng.permutation(split.fit)[:_LENGTH_SAMPLE_SIZE]
        mean_token_count = backend.compute_mean_tokens(
            backend.build_prompts(evidence.serialize_rows(rows, sample_indices, tree_logits))[0]
        )
        max_cascade_rows = min(
            len(split.fit), (settings.gate_tokens or math.inf) / mean_token_count
        )
        threshold = fit_cascade_threshold(
            tree_logits[split.fit], settings.gate_doubt, int(max_cascade_rows)
        )
        self.state = SystemOneState(
            base=base,
            evidence=evidence,
            cascade_threshold=threshold,
            fine_tuning=FineTuningResult(device),
        )
        self.state.counts["share_of_rows_in_gate"] = self.is_uncertain(rows, split.held).mean()

        row_count = int(
            min(settings.sample_rows, (settings.sample_tokens or math.inf) / mean_token_count)
        )
        train, validation = self._build_examples(rows, split, row_count, context)
        if train and validation:
            run = RunOptions(context.seed, context.threads, context.checkpoint_directory)
            self.state.fine_tuning = backend.fine_tune(
                train, validation, run, progress=context.progress
            )
            context.curves["validation_loss"] = self.state.fine_tuning.validation_losses
        context.diagnostics.append(
            Diagnostic(f"It used {setup}. {_describe_result(self.state.fine_tuning)}")
        )
        out_of_fold_logits = np.full(len(rows), np.nan)
        # With no correction it is the tree, and is calibrated on the same rows as the tree.
        scored_indices = split.held if self.state.fine_tuning.best_epoch else split.train
        out_of_fold_logits[scored_indices] = self.score(rows, scored_indices)
        return out_of_fold_logits

    def score(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        log_odds = _get_tree_logits(rows)[row_indices].astype(np.float64)
        encoded = self.is_encoded(rows, row_indices)
        log_odds[encoded] += self.compute_corrections(rows, row_indices[encoded])
        return log_odds

    def is_uncertain(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose tree |log-odds| is within the cascade threshold."""
        threshold = (
            math.inf if self.state.cascade_threshold is None else self.state.cascade_threshold
        )
        return np.abs(_get_tree_logits(rows)[row_indices].astype(np.float64)) <= threshold

    def is_encoded(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that `score` passes through the encoder."""
        return self.is_uncertain(rows, row_indices) & (self.state.fine_tuning.best_epoch > 0)

    def compute_corrections(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        """Return each row's log-odds correction, ignoring the cascade threshold."""
        corrections = np.zeros(len(row_indices))
        if self.state.fine_tuning.best_epoch:
            for start in range(0, len(row_indices), _SERIALIZATION_BATCH_SIZE):
                batch = slice(start, start + _SERIALIZATION_BATCH_SIZE)
                corrections[batch] = self._get_backend().compute_corrections(
                    self.build_prompts(rows, row_indices[batch])
                )
        return corrections / self.state.fine_tuning.temperature

    def build_prompts(self, rows: ModelInput, row_indices: np.ndarray) -> list[str]:
        """Return each row's prompt as the encoder receives it, after truncation."""
        return self._build_prompts_and_counts(rows, row_indices)[0]

    def compute_contributions(
        self, rows: ModelInput, row_indices: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return occlusion attributions of text columns. The tree explains the other columns."""
        encoded = self.is_encoded(rows, row_indices)
        text_columns = [field.name for field in self.state.evidence.fields if field.free_text]
        contributions = {name: np.zeros(len(row_indices)) for name in text_columns}
        full_corrections = (
            self.compute_corrections(rows, row_indices[encoded]) if text_columns else 0
        )
        for name in text_columns:
            occluded_rows = replace(
                rows, frame=rows.frame.with_columns(rows.frame[name].clear(len(rows)))
            )
            contributions[name][encoded] = full_corrections - self.compute_corrections(
                occluded_rows, row_indices[encoded]
            )
        return contributions

    def save(self, directory: Path) -> None:
        (directory / _STATE_FILE).write_text(self.state.model_dump_json(), encoding="utf-8")
        for path in self._saved_weights:
            shutil.copy(path, directory)
        if self.state.fine_tuning.best_epoch and not self._saved_weights:
            self._get_backend().save(directory)

    @classmethod
    def load(cls, directory: Path, settings: SystemOneSettings) -> Self:
        model = cls(settings)
        model.state = SystemOneState.model_validate_json((directory / _STATE_FILE).read_bytes())
        model._saved_weights = sorted(directory.glob("[!.]*.safetensors"))
        if model.state.fine_tuning.best_epoch:
            model._get_backend()  # A missing base must fail here, not during scoring.
        return model

    def get_fitted_params(self) -> dict[str, str | float]:
        base, result = self.state.base, self.state.fine_tuning
        return {
            "base": str(base),
            "base_sha256": base.weights_sha256,
            "device": result.device,
            "kept_epoch": result.best_epoch,
            "temperature": result.temperature,
            "training_steps": result.step_count,
            "training_tokens": result.token_count,
            "rows_at_once": result.micro_batch_size,
            "resumed_at_step": result.resumed_at_step,
            "gpu_scoring_dtype": result.gpu_scoring_dtype,
            **{name: float(count) for name, count in self.state.counts.items()},
        }

    def _get_backend(self) -> "EncoderBackend":
        if self._backend is None:
            backend = create_backend()
            backend.limit_threads(get_core_count())
            backend.open(self.state.base.fetch(), self.settings.to_fine_tuning_config())
            if self._saved_weights:
                backend.restore(self._saved_weights, self.state.fine_tuning.gpu_scoring_dtype)
            self._backend = backend
        return self._backend

    def _build_prompts_and_counts(
        self, rows: ModelInput, row_indices: np.ndarray
    ) -> tuple[list[str], Counter[str]]:
        return self._get_backend().build_prompts(
            self.state.evidence.serialize_rows(rows, row_indices, _get_tree_logits(rows))
        )

    def _build_examples(
        self, rows: ModelInput, split: Split, row_count: int, context: FitContext
    ) -> list[Examples | None]:
        """Return the training and validation examples. Either is None if a class is too rare."""
        settings, tree_logits, counts = self.settings, _get_tree_logits(rows), self.state.counts
        rng = np.random.default_rng([context.seed, 1])
        cascade_indices = split.fit[self.is_uncertain(rows, split.fit)]
        is_validation = (
            split.assign_folds(settings.validation_folds, context.seed)[cascade_indices] == 0
        )
        subsets = {
            "training": (cascade_indices[~is_validation], row_count),
            "validation": (
                cascade_indices[is_validation],
                row_count // 2 if settings.sample_tokens else row_count // 8,
            ),
        }
        examples: list[Examples | None] = []
        truncation_counts: Counter[str] = Counter()
        prompt_count = 0
        for name, (candidates, size) in subsets.items():
            sampled, shifts = draw_sample(
                tree_logits[candidates],
                split.labels[candidates],
                max(size, 2),
                settings.hard_sampling,
                rng,
            )
            row_indices = candidates[sampled]
            labels = split.labels[row_indices]
            if min(labels.sum(), (1 - labels).sum()) < _MIN_ROWS_PER_CLASS:
                examples.append(None)
                continue
            prompts, subset_truncation_counts = self._build_prompts_and_counts(rows, row_indices)
            truncation_counts += subset_truncation_counts
            prompt_count += len(prompts)
            # The offsets absorb the prior shift, so the correction holds at the true fraud rate.
            subset = deduplicate_examples(
                prompts, labels, tree_logits[row_indices] - shifts, split.weights[row_indices]
            )
            counts[f"{name}_rows"] = len(subset.labels)
            counts[f"{name}_frauds"] = subset.labels.sum()
            counts[f"{name}_prior_shift"] = shifts.mean()
            examples.append(subset)
        counts["fields_cut"] = truncation_counts.total()
        if truncation_counts:
            most_truncated = ", ".join(
                f"{name} on {count:,}" for name, count in truncation_counts.most_common(5)
            )
            context.diagnostics.append(
                Diagnostic(
                    f"max_tokens truncated or dropped {len(truncation_counts)} fields "
                    f"in a sample of {prompt_count:,} rows: {most_truncated}"
                    f"{', and others' if len(truncation_counts) > 5 else ''}."
                )
            )
        return examples


def _get_tree_logits(rows: ModelInput) -> np.ndarray:
    return rows.parent_scores[get_tree_name(rows)]


def _describe_result(result: FineTuningResult) -> str:
    if not result.validation_losses:
        return (
            "It did not help: the tree's uncertain rows include too few frauds or "
            "legitimate rows to train on, so its scores are the tree's."
        )
    if not result.best_epoch:
        return (
            "It did not help: fine-tuning did not clearly beat the tree on validation "
            "rows, so its scores are the tree's."
        )
    before, after = result.validation_losses[0], result.validation_losses[result.best_epoch]
    return (
        f"It kept epoch {result.best_epoch}: log loss on its validation sample is "
        f"{after:.4f}, against the tree's {before:.4f}."
    )
