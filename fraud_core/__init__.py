"""The fraud-modelling library. It knows nothing of Prefect or MLflow.

Each public name is imported on first use, so `import fraud_core` loads no dependency. The stages
`benchmark`, `backtest`, `prepare`, `train` and `compare` share their modules' names, so they are
imported from those: `from fraud_core.benchmark import benchmark`.
"""

import importlib
from typing import TYPE_CHECKING

_MODULE_BY_NAME = {
    "Backtest": "backtest_result",
    "write_backtest": "report.backtest.files",
    "check_model": "model_checks",
    "Model": "models.base",
    "ModelSettings": "models.base",
    "FitContext": "models.base",
    "Comparison": "comparison",
    "DatasetConfig": "config.dataset",
    "load_dataset": "data.describe",
    "read_raw": "data.files",
    "DoesNotApply": "errors",
    "FraudflowError": "errors",
    "InputError": "errors",
    "TrainingError": "errors",
    "TransientError": "errors",
    "Estimate": "evaluation.estimate",
    "measure": "evaluation.intervals",
    "Resamples": "evaluation.resamples",
    "ModelSpec": "models.catalog",
    "run_night": "nightly.night",
    "FolderRegistry": "nightly.registry",
    "steward_of": "nightly.steward",
    "Prepared": "prepare",
    "train_in_process": "process",
    "write_results": "report.files",
    "Scorer": "score",
    "score_file": "score",
    "score_stages": "score.stages",
    "Store": "store",
    "Job": "train",
    "Trained": "train",
}

if TYPE_CHECKING:
    from fraud_core.backtest_result import Backtest as Backtest
    from fraud_core.comparison import Comparison as Comparison
    from fraud_core.config.dataset import DatasetConfig as DatasetConfig
    from fraud_core.data.describe import load_dataset as load_dataset
    from fraud_core.data.files import read_raw as read_raw
    from fraud_core.errors import DoesNotApply as DoesNotApply
    from fraud_core.errors import FraudflowError as FraudflowError
    from fraud_core.errors import InputError as InputError
    from fraud_core.errors import TrainingError as TrainingError
    from fraud_core.errors import TransientError as TransientError
    from fraud_core.evaluation.estimate import Estimate as Estimate
    from fraud_core.evaluation.intervals import measure as measure
    from fraud_core.evaluation.resamples import Resamples as Resamples
    from fraud_core.model_checks import check_model as check_model
    from fraud_core.models.base import FitContext as FitContext
    from fraud_core.models.base import Model as Model
    from fraud_core.models.base import ModelSettings as ModelSettings
    from fraud_core.models.catalog import ModelSpec as ModelSpec
    from fraud_core.nightly.night import run_night as run_night
    from fraud_core.nightly.registry import FolderRegistry as FolderRegistry
    from fraud_core.nightly.steward import steward_of as steward_of
    from fraud_core.prepare import Prepared as Prepared
    from fraud_core.process import train_in_process as train_in_process
    from fraud_core.report.backtest.files import write_backtest as write_backtest
    from fraud_core.report.files import write_results as write_results
    from fraud_core.score import Scorer as Scorer
    from fraud_core.score import score_file as score_file
    from fraud_core.score.stages import score_stages as score_stages
    from fraud_core.store import Store as Store
    from fraud_core.train import Job as Job
    from fraud_core.train import Trained as Trained
else:  # Hidden from type checkers, so that they still report an unknown name.
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
