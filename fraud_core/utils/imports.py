"""Faster imports, for processes that run only fraudflow's own code."""

import importlib
import sys


def import_xgboost_without_sklearn() -> None:
    """Import XGBoost in a seventh of the time. `XGBClassifier` and the like then do not work."""
    if "sklearn" not in sys.modules:
        sys.modules["sklearn"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("xgboost")
        finally:
            del sys.modules["sklearn"]
