"""Model selection under a time split, where earlier periods are further validation windows."""

import numpy as np

from fraud_core.data.split import Split
from fraud_core.evaluation.selection import select_model

INDICES = np.arange(5000)
RANDOM = np.random.default_rng(0)
LOG_ODDS = RANDOM.normal(-3, 2, len(INDICES))
LABELS = (RANDOM.logistic(size=len(INDICES)) < LOG_ODDS).astype(np.float32)
NOISE = RANDOM.normal(size=len(INDICES))
SPLIT = Split("time", *np.split(INDICES, [4000, 5000]), LABELS, np.ones(len(INDICES)), INDICES)


def test_a_model_that_leads_only_in_the_last_window_is_not_recommended():
    erratic = np.where(INDICES >= 4000, LOG_ODDS, 2 * NOISE - 3)
    selection = select_model({"steady": LOG_ODDS + NOISE, "erratic": erratic}, SPLIT)
    assert (selection.model, selection.unstable) == ("steady", ["erratic"])


def test_a_deficit_in_the_oldest_period_does_not_outweigh_a_lead_since():
    recent = np.where(INDICES >= 1500, LOG_ODDS, 2 * NOISE - 3)
    selection = select_model({"steady": LOG_ODDS + NOISE, "recent": recent}, SPLIT)
    assert (selection.model, selection.unstable) == ("recent", [])


def test_a_simpler_model_must_also_tie_in_the_oldest_period():
    simple = np.where(INDICES >= 300, LOG_ODDS, -9)
    selection = select_model({"simple": simple, "complex": LOG_ODDS + 1e-3 * LABELS}, SPLIT)
    assert selection.model == "complex"
    assert select_model({"simple": LOG_ODDS, "complex": LOG_ODDS}, SPLIT).model == "simple"
