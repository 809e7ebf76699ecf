"""From a saved model and raw rows to probabilities, decisions and reasons."""

from fraud_core.score.files import ScoringSummary, score_file
from fraud_core.score.results import PROBABILITY
from fraud_core.score.scorer import Scorer

__all__ = ["PROBABILITY", "Scorer", "ScoringSummary", "score_file"]
