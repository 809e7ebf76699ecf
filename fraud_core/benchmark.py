"""The order of a benchmark's stages. The library runs them directly, and the flow as tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fraud_core.compare import compare
from fraud_core.comparison import Comparison, SkippedModel
from fraud_core.config.dataset import DatasetConfig
from fraud_core.errors import DoesNotApply, FraudflowError, InputError
from fraud_core.models.catalog import (
    ModelSpec,
    choose_models,
    select_parents,
    validate_model_settings,
)
from fraud_core.prepare import PreparationStages, Prepared, prepare
from fraud_core.process import train_in_process
from fraud_core.store import ArtifactRef, Store
from fraud_core.train import Job, Trained
from fraud_core.utils.parallel import get_core_count


@dataclass(frozen=True)
class BenchmarkStages:
    """The functions that `benchmark` calls, in order."""

    preparation: PreparationStages = field(default_factory=PreparationStages)
    on_prepared: Callable[[Prepared], object] = lambda prepared: None
    train_model: Callable[[Job], ArtifactRef] = train_in_process
    evaluate_models: Callable[[Prepared, list[Trained], list[SkippedModel]], Comparison] = compare


def benchmark(
    dataset: DatasetConfig,
    models: Sequence[str] = (),
    *,
    seed: int = 0,
    store: Store | None = None,
    threads: int | None = None,
    stages: BenchmarkStages | None = None,
) -> Comparison:
    """Train `models` (by default the quick ones), and compare them on the same test rows.

    Args:
        dataset: The table and its columns' roles.
        models: Model names, or ["all"].
        seed: The seed of every model.
        store: Where features and models are cached. By default, in FRAUDFLOW_HOME.
        threads: The thread count of each model. By default, every core.
        stages: Replacements for the stages, such as Prefect tasks.

    Returns:
        The leaderboard, the recommended model, and the models that were skipped.

    Raises:
        InputError: The table or an argument is invalid, or no model can be trained.

    Example:
        >>> from fraud_core import load_dataset
        >>> benchmark(load_dataset("generated:ato?rows=3000"), ["logistic"]).recommended
        'logistic'
    """
    validate_training_options(seed, threads)
    specs, store, stages = choose_models(models), store or Store(), stages or BenchmarkStages()
    validate_model_settings(dataset)
    prepared = Prepared.open(prepare(dataset, store, stages.preparation))
    stages.on_prepared(prepared)
    trained, skipped = train_models(
        prepared.ref, specs, store, seed=seed, threads=threads, trainer=stages.train_model
    )
    return stages.evaluate_models(prepared, trained, skipped)


def validate_training_options(seed: int = 0, threads: int | None = None) -> None:
    if seed < 0:
        raise InputError(f"`seed` must be 0 or more, and is {seed}")
    if threads is not None and threads < 1:
        raise InputError(f"`threads` must be 1 or more, and is {threads}")


def train_models(
    prepared: ArtifactRef,
    specs: Sequence[ModelSpec],
    store: Store,
    *,
    seed: int = 0,
    threads: int | None = None,
    trainer: Callable[[Job], ArtifactRef] = train_in_process,
) -> tuple[list[Trained], list[SkippedModel]]:
    """Train each model after its base models. One that fails or is skipped stops no other."""
    trained: dict[ModelSpec, Trained] = {}
    skipped = []
    for spec in specs:
        try:
            job = Job(
                model=spec,
                prepared=prepared,
                parents={p.name: trained[p].ref for p in select_parents(spec, list(trained))},
                seed=seed,
                threads=threads or get_core_count(),
                store=store.url,
            )
            trained[spec] = Trained.open(trainer(job))
        except FraudflowError as error:
            skipped.append(SkippedModel(spec.name, str(error), not isinstance(error, DoesNotApply)))
    return list(trained.values()), skipped
