"""Changes of the threshold, the costs and the review capacity without retraining."""

import numpy as np
import polars as pl
import pytest

from fraud_core.errors import InputError
from fraud_core.nightly.policy_changes import get_policy_options, get_policy_overrides
from fraud_core.nightly.status import ModelStatus
from fraud_core.report.nightly import find_champion_metrics
from fraud_core.score import PROBABILITY, Scorer
from tests.support.streams import get_date


def set_policy(feed, reason="", **options):
    with feed.lock_model() as manager:
        return manager.set_policy(options, reason)


def score_days(feed, version, first, last):
    rows = feed.rows.filter(pl.col("time").dt.date().is_between(get_date(first), get_date(last)))
    scorer = Scorer.load(feed.registry.get_bundle_directory(version), history=feed.rows)
    return scorer.score(rows, reasons=False)


def test_a_threshold_is_an_audited_version_with_the_same_probabilities(feed):
    change = set_policy(feed, "Committee of 3 March", threshold="0.3")

    before, after = (score_days(feed, version, 24, 24) for version in "12")
    assert change.version == feed.registry.get_alias_version("champion") == "2"
    np.testing.assert_array_equal(after[PROBABILITY], before[PROBABILITY])
    assert ((after["decision"] == "review") == (after[PROBABILITY] > 0.3)).all()
    assert (after["decision"] != before["decision"]).any()
    expected = "Version 2 is version 1 with threshold 0.3 (was unset). Reason: Committee of 3 March"
    assert expected in ModelStatus.load("cards").format_lines()[-1]
    metrics = find_champion_metrics(feed.log).metrics
    assert "average_precision" in metrics and "recall" not in metrics


def test_a_new_capacity_limits_the_reviews(feed):
    set_policy(feed, reviews_per_day=10, review_cost=0.1)

    review_count = (score_days(feed, "2", 21, 41)["decision"] == "review").sum()

    assert review_count / 21 == pytest.approx(10, rel=0.3)


def test_later_runs_keep_a_changed_option(feed):
    feed.options["max_champion_age"] = "7d"
    set_policy(feed, threshold=0.3)

    tie, replacement = feed.run_retraining(25), feed.run_retraining(31)

    assert (tie.gate.result, tie.outcome) == ("tie", "kept") and replacement.promoted
    bundle = Scorer.load(feed.registry.get_bundle_directory(replacement.version)).bundle
    assert bundle.policy.threshold == 0.3


def test_an_override_ends_with_a_rollback_or_a_change_of_that_key_in_the_file(feed):
    def get_overrides(**options):
        return get_policy_overrides(feed.log, get_policy_options(feed.dataset) | options)

    set_policy(feed, review_cost=2, threshold=0.3)
    set_policy(feed, threshold=None)

    assert get_overrides() == {"review_cost": 2, "threshold": None}
    assert get_overrides(review_cost=5) == {"threshold": None}
    for expected in ({"review_cost": 2, "threshold": 0.3}, {}):
        with feed.lock_model() as manager:
            manager.roll_back()
        assert get_overrides() == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threshold": "20"}, "`threshold`.*less than or equal to 1"),
        ({"review_cost": "nan"}, "`review_cost`"),
        ({"threshold": None}, "has this policy already"),
        ({"decline_cost": 5}, "no effect.*`review_cost`"),
        ({"threshold": 0.5, "reviews_per_day": 5}, "no effect.*`threshold`"),
    ],
)
def test_an_invalid_or_ineffective_option_changes_nothing(feed, options, cause):
    with pytest.raises(InputError, match=cause):
        set_policy(feed, **options)

    assert feed.log.champions == ["1"] and feed.registry.list_unaliased_versions() == []
