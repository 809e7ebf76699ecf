"""Training: from a `Job` to a saved model and its scores. Every entry point calls `train`."""

import shutil
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel

from fraud_core.data.column_types import ROW, TIME, WEIGHT
from fraud_core.diagnostics import Diagnostic
from fraud_core.features.history_checks import HistorySummary
from fraud_core.models.attributions import compute_feature_importances
from fraud_core.models.base import FitContext
from fraud_core.models.bundle import BundleMetadata, to_log_odds, write_bundle
from fraud_core.models.calibration import adapt_calibration, fit_calibration
from fraud_core.models.catalog import FAMILIES, ModelSpec, create_model, get_setting_overrides
from fraud_core.models.policy import estimate_daily_rows, fit_policy
from fraud_core.models.system_one.backend_process import create_backend
from fraud_core.prepare import Prepared
from fraud_core.settings import get_settings
from fraud_core.store import ArtifactRef, Store
from fraud_core.utils.cache_keys import compute_cache_key, get_code_version
from fraud_core.utils.manifest import compute_file_sha256
from fraud_core.utils.progress import ProgressCallback

IMPORTANCE_ROW_COUNT = 200


class Job(BaseModel, frozen=True):
    """Every input of one model's training, serializable for another process or machine.

    Args:
        model: The family and preset.
        prepared: The result of `prepare`.
        parents: The trained base models of a stacked model, by name.
        settings: Overrides of the preset's settings and of the dataset's `model_settings`.
        seed: The seed of sampling and initialization. It does not change the split.
        threads: The thread count. It does not change the result.
        device: Where a family that can use a GPU is trained.
        store: The URL of the `Store` that receives the result.

    Example:
        >>> prepared = ArtifactRef(url="store/prepared/1", sha256="0" * 64)
        >>> job = Job(model=ModelSpec.parse("xgboost"), prepared=prepared, store="store")
        >>> job.model.name, job.seed
        ('xgboost', 0)
    """

    model: ModelSpec
    prepared: ArtifactRef
    parents: dict[str, ArtifactRef] = {}
    settings: dict[str, Any] = {}
    seed: int = 0
    threads: int = 1
    device: Literal["cpu", "gpu"] = "cpu"
    store: str

    @property
    def key(self) -> str:
        """The cache key. `prepared.sha256` covers the dataset, and so its `model_settings`."""
        parents = {name: ref.sha256 for name, ref in self.parents.items()}
        parameters = self.model_dump(include={"model", "settings", "seed", "device"})
        return compute_cache_key(
            "trained", self.prepared.sha256, parents, parameters, self._get_family_fingerprint()
        )

    def _get_family_fingerprint(self) -> list[str]:
        """Return digests of the code and weights that the library's code version omits."""
        if plugin := FAMILIES[self.model.family].plugin:
            return plugin.get_fingerprint()
        base = get_settings().system_one_base
        if not (base and FAMILIES[self.model.family].has_pretrained_base):
            return []
        files = sorted(path for path in Path(base).rglob("*") if path.is_file())
        return [base, *map(compute_file_sha256, files)]


class _TrainingRecord(BaseModel):
    seed: int
    facts: dict[str, str | float]
    curves: dict[str, list[float | None]]
    diagnostics: list[Diagnostic]
    feature_importances: dict[str, float]
    seconds: dict[str, tuple[float, float]]  # Fit and scoring time, by model and base model.


class Trained:
    """The result of a `Job`. `fit_seconds` and `score_seconds` include its base models.

    Args:
        ref: The reference that `train` returned.
        directory: The local copy of `ref`. `Trained.open(ref)` fetches it.

    Example:
        >>> from fraud_core import load_dataset
        >>> from fraud_core.prepare import prepare
        >>> store = Store()
        >>> prepared = prepare(load_dataset("generated:ato?rows=3000"), store)
        >>> job = Job(model=ModelSpec.parse("logistic"), prepared=prepared, store=store.url)
        >>> trained = Trained.open(train(job))
        >>> trained.name, trained.probabilities.shape
        ('logistic', (3000,))
    """

    def __init__(self, ref: ArtifactRef, directory: Path) -> None:
        self.ref = ref
        self._directory = directory
        self.bundle_folder = directory / "bundle"
        metadata = BundleMetadata.load(self.bundle_folder)
        self.spec = metadata.spec
        self.name = metadata.spec.name
        self.settings = metadata.settings
        self.calibration = metadata.calibration
        self.policy = metadata.policy
        record = _TrainingRecord.model_validate_json((directory / "record.json").read_bytes())
        self.seed = record.seed
        self.facts = record.facts
        self.curves = {
            name: [np.nan if value is None else value for value in values]
            for name, values in record.curves.items()
        }
        self.diagnostics = record.diagnostics
        self.feature_importances = record.feature_importances
        self.seconds = record.seconds
        self.fit_seconds = sum(fit for fit, _ in record.seconds.values())
        self.score_seconds = sum(score for _, score in record.seconds.values())

    @classmethod
    def open(cls, ref: ArtifactRef) -> Self:
        """Fetch `ref` from its store.

        Returns:
            The training result.

        Raises:
            ChecksumError: A stored file differs from its manifest.
        """
        return cls(ref, ref.fetch())

    @cached_property
    def probabilities(self) -> np.ndarray:
        """(n_rows,) out-of-fold probabilities of training and test rows; NaN if there is none."""
        return np.load(self._directory / "probabilities.npy")


def train(
    job: Job, progress: ProgressCallback = lambda fraction_done, message: None
) -> ArtifactRef:
    """Fit, calibrate and save in this process, unless the store has the job's result.

    If `job.device` is "gpu" and the model will not run on one, the result gets the CPU job's key.

    Args:
        job: The model, its inputs and its store.
        progress: Called with the fraction done and a message.

    Returns:
        The reference that `Trained.open` takes.

    Raises:
        DoesNotApply: The table lacks what the model needs.
        InputError: A setting of `job` is invalid.

    Example:
        >>> from fraud_core import ModelSpec, load_dataset
        >>> from fraud_core.prepare import prepare
        >>> store = Store()
        >>> prepared = prepare(load_dataset("generated:ato?rows=3000"), store)
        >>> job = Job(model=ModelSpec.parse("logistic"), prepared=prepared, store=store.url)
        >>> Trained.open(train(job)).name
        'logistic'
    """
    if finished := Store(job.store).find(job.key):
        return finished
    if job.device == "gpu" and not _can_use_gpu(job):
        job = job.model_copy(update={"device": "cpu"})
    checkpoints = get_settings().cache_directory / "checkpoints" / Path(job.key).name
    context = FitContext(
        seed=job.seed, threads=job.threads, progress=progress, checkpoint_directory=checkpoints
    )

    def write_result(directory: Path) -> None:
        checkpoints.mkdir(parents=True, exist_ok=True)
        _write_result(directory, job, context)
        shutil.rmtree(checkpoints, ignore_errors=True)

    return Store(job.store).get_or_create(job.key, write_result)


def _can_use_gpu(job: Job) -> bool:
    return FAMILIES[job.model.family].prefers_gpu and create_backend().get_device() == "cuda"


def _write_result(directory: Path, job: Job, context: FitContext) -> None:
    prepared = Prepared.open(job.prepared)
    parents = {name: Trained.open(ref) for name, ref in job.parents.items()}
    parent_scores = {name: to_log_odds(parent.probabilities) for name, parent in parents.items()}
    rows, split = replace(prepared.rows, parent_scores=parent_scores), prepared.split
    overrides = get_setting_overrides(prepared.dataset, job.model) | job.settings
    model = create_model(job.model, overrides)
    plugin = FAMILIES[job.model.family].plugin

    started = time.perf_counter()
    log_odds = model.fit(rows, split, context).astype(np.float64)
    scored_indices = split.train[~np.isnan(log_odds[split.train])]
    labels, weights = split.labels[scored_indices], split.weights[scored_indices]
    calibration = fit_calibration(
        log_odds[scored_indices],
        labels,
        weights,
        split.groups[scored_indices],
        model.settings.calibration,
    )
    has_earlier_scores = len(scored_indices) > len(split.held)
    if split.strategy == "time" and has_earlier_scores and model.settings.calibration is None:
        calibration = adapt_calibration(
            calibration, log_odds[split.held], split.labels[split.held], split.weights[split.held]
        )
    fitted = time.perf_counter()
    log_odds[split.test] = model.score(rows, split.test)
    scored = time.perf_counter()
    if not np.isfinite(log_odds[np.concatenate([split.held, split.test])]).all():
        raise RuntimeError(f"{job.model.name} returned a non-finite validation or test score")

    probabilities = np.full(len(rows), np.nan)
    for indices in (scored_indices, split.test):
        probabilities[indices] = calibration.to_probabilities(log_odds[indices])
    np.save(directory / "probabilities.npy", probabilities)

    dataset = prepared.dataset
    traffic = prepared.read_columns(TIME, WEIGHT)
    if split.strategy == "time" and len(split.test):  # Later traffic must not set the policy.
        traffic = traffic.head(int(split.test[0]))
    policy = fit_policy(
        probabilities[split.train],
        split.labels[split.train],
        split.weights[split.train],
        prepared.read_columns(ROW, dataset.amount, dataset.currency)[split.train],
        dataset,
        daily_rows=estimate_daily_rows(traffic),
    )
    roles = (dataset.id, dataset.time, dataset.label, dataset.amount, dataset.declined)
    trained_until = rows.frame[TIME][int(split.train[-1])] if rows.plan.has_time else None
    history_summary = None
    if rows.plan.entities and trained_until is not None:
        account = rows.plan.entities[0]
        history_summary = HistorySummary.from_training_table(rows.frame, account, trained_until)
    metadata = BundleMetadata(
        spec=job.model,
        settings=model.settings.model_dump(mode="json"),
        setting_overrides=overrides,
        plugin=plugin.requirement if plugin else None,
        dataset=dataset,
        table_schema=prepared.schema.select(
            filter(None, [*rows.plan.columns, *roles, dataset.currency])
        ),
        plan=rows.plan,
        calibration=calibration,
        policy=policy,
        parents=list(parents),
        trained_until=trained_until,
        history_summary=history_summary,
        data_digest=prepared.digest,
        code_version=get_code_version(),
    )
    parent_directories = {name: parent.bundle_folder for name, parent in parents.items()}
    write_bundle(directory / "bundle", metadata, model, parent_directories)

    seconds = {name: pair for parent in parents.values() for name, pair in parent.seconds.items()}
    seconds[job.model.name] = (fitted - started, scored - fitted)
    top_indices = np.sort(split.held[np.argsort(-log_odds[split.held])[:IMPORTANCE_ROW_COUNT]])
    # A stacked model reports the pretrained encoder of its base models.
    bases = {k: v for parent in parents.values() for k, v in parent.facts.items() if k == "base"}
    record = _TrainingRecord(
        seed=job.seed,
        facts=bases | model.get_fitted_params(),
        curves={name: list(values) for name, values in context.curves.items()},
        diagnostics=context.diagnostics,
        feature_importances=compute_feature_importances(
            model, rows, top_indices, {name: p.feature_importances for name, p in parents.items()}
        ),
        seconds=seconds,
    )
    (directory / "record.json").write_text(record.model_dump_json(), encoding="utf-8")
