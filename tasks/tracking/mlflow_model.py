"""The MLflow model. MLflow saves a copy of this file, so all logic stays in `fraud_core`."""

import atexit
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow import MlflowException
from mlflow.models import set_model
from mlflow.protos.databricks_pb2 import BAD_REQUEST
from mlflow.pyfunc import PythonModel, PythonModelContext

# An installed fraudflow opens the models of every earlier release, so it comes first.
if not importlib.util.find_spec("fraud_core"):
    _code_directory = tempfile.mkdtemp(prefix="fraudflow-")
    atexit.register(shutil.rmtree, _code_directory, ignore_errors=True)
    shutil.unpack_archive(Path(__file__).with_name("fraud_core.zip"), _code_directory)
    sys.path.append(_code_directory)

from fraud_core.errors import InputError
from fraud_core.score import PROBABILITY, Scorer
from fraud_core.score.stateful import StatefulScorer
from fraud_core.settings import get_settings


class BadRequestError(MlflowException, InputError):
    """MLflow's server passes on the message of its own errors alone, after adding the rows."""

    def __init__(self, error: InputError) -> None:
        self._text = str(error)
        super().__init__(self._text, error_code=BAD_REQUEST)

    @property
    def message(self) -> str:
        return self._text

    @message.setter
    def message(self, message_with_rows: str) -> None:
        """Ignore it: the rows may hold card numbers."""


class FraudModel(PythonModel):
    """Scores and remembers raw rows. Settings come from `model_config` or the environment."""

    def load_context(self, context: PythonModelContext) -> None:
        config, settings = context.model_config or {}, get_settings()

        def get_flag(name: str, default: bool) -> bool:
            return str(config.get(name) or default).lower() in ("1", "true")

        scorer = Scorer.load(
            Path(context.artifacts["bundle"]),
            history=str(config.get("history") or "") or settings.history,
            no_history=get_flag("no_history", settings.no_history),
            allow_stale=get_flag("allow_stale", settings.allow_stale),
        )
        self.scorer = StatefulScorer(scorer)

    # MLflow enforces nothing for this hint: over HTTP, the rows may also be a dict or a list.
    def predict(
        self,
        context: PythonModelContext,
        model_input: pd.DataFrame,
        params: dict[str, Any] | None = None,
    ) -> pd.DataFrame:
        params = params or {}
        explain, remember = params.get("explain", False), params.get("remember", True)
        try:
            scores = self.scorer.score(model_input, reasons=explain, remember=remember)
        except InputError as error:
            raise BadRequestError(error) from None
        names = scores.columns if explain else [PROBABILITY]
        index = model_input.index if isinstance(model_input, pd.DataFrame) else None
        return pd.DataFrame({name: scores[name].to_numpy() for name in names}, index=index)


set_model(FraudModel())
