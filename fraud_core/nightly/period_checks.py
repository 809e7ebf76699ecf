"""Checks of consecutive days: gaps in the feed, and periods with no fraud labels."""

import math
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from itertools import groupby
from statistics import median

import numpy as np
from scipy import special

from fraud_core.nightly.baseline import REFERENCE_DAYS
from fraud_core.nightly.daily_statistics import DailyStatistics
from fraud_core.nightly.day_checks import MIN_ROWS, SIGNIFICANCE, ValidationConfig
from fraud_core.nightly.issues import DataQualityIssue

WARM_UP = timedelta(days=7)  # A new portfolio has no compromised accounts in its first days.


def find_periods_without_fraud(
    days: Sequence[DailyStatistics], config: ValidationConfig
) -> Iterator[DataQualityIssue]:
    """Yield the labelled days on which nearly all frauds are labelled legitimate.

    One such day is not significant where fraud is rare, so consecutive days are tested together.
    """
    labelled_days = [day for day in config.reference_days if day.labelled_count][-REFERENCE_DAYS:]
    if not labelled_days:
        return
    rate, dispersion = _estimate_low_fraud_rate(labelled_days)
    validated_days = config.reference_days if config.is_validated else ()
    validated_by_date = {
        day.day: day.mature_fraud_count
        for day in validated_days
        if day.mature_count == day.row_count
    }

    # A flood of legitimate or undisputed rows does not raise the number of frauds to expect.
    max_row_count = 2 * median(day.labelled_count for day in labelled_days)

    def estimate_fraud_count(day: DailyStatistics) -> float:
        return rate * min(day.labelled_count, max_row_count)

    def is_suspect(day: DailyStatistics) -> bool:
        unchanged = day.mature_fraud_count >= validated_by_date.get(day.day, math.inf)
        return not unchanged and day.mature_fraud_count <= 0.1 * estimate_fraud_count(day)

    complete_days = (day for day in days if day.day <= (config.due_until or date.max))
    matured = (
        day for day in complete_days if day.labelled_count and day.mature_count == day.row_count
    )
    for is_suspect_period, group in groupby(matured, is_suspect):
        period = list(group)
        # Frauds come in bursts: counting bursts rather than rows makes the counts about Poisson.
        observed = sum(day.mature_fraud_count for day in period) / dispersion
        expected = sum(map(estimate_fraud_count, period)) / dispersion
        accepted = any((day.day, "no_frauds", None) in config.accepted for day in period)
        is_exempt = accepted or period[-1].day < days[0].day + WARM_UP
        if (
            is_suspect_period
            and not is_exempt
            and special.gammaincc(observed + 1, expected) < SIGNIFICANCE
        ):
            for day in period:
                text = f"{day.mature_fraud_count} of {day.labelled_count:,} labels say fraud"
                yield DataQualityIssue(day=day.day, check="no_frauds", text=text)


def _estimate_low_fraud_rate(days: Sequence[DailyStatistics]) -> tuple[float, float]:
    """Return the lower quartile of the weekly fraud rate, and the daily index of dispersion."""
    fraud_counts = np.array([day.mature_fraud_count for day in days])
    row_counts = np.array([day.labelled_count for day in days])
    week = np.ones(min(7, len(days)))
    rate = np.quantile(
        np.convolve(fraud_counts, week, "valid") / np.convolve(row_counts, week, "valid"), 0.25
    )
    if len(days) < 3:
        return float(rate), 2.0
    # The median daily difference is robust to an attack, and to the issue that is tested for.
    steps = np.diff(2 * np.sqrt(fraud_counts * row_counts.mean() / row_counts + 0.375))
    return float(rate), max(1.0, float(np.median(np.abs(steps)) / 0.954) ** 2)


def find_periods_without_rows(
    days: Sequence[DailyStatistics], config: ValidationConfig
) -> Iterator[DataQualityIssue]:
    """Yield an issue for each gap in the feed, dated at its end: it is new on each day it lasts."""
    if config.due_until is None:
        return
    row_counts = {day.day: day.row_count for day in config.reference_days}
    recent = _list_dates(min(row_counts), max(row_counts))[-REFERENCE_DAYS:]
    weekday_counts = [
        median(
            [row_counts.get(day, 0) for day in recent if day.weekday() == weekday]
            or row_counts.values()
        )
        for weekday in range(7)
    ]
    present_dates = {day.day for day in days}
    # A reference day may disappear too, except at the table's start, where old rows expire.
    first = min(max(recent[0], days[0].day), recent[-1])
    for has_rows, group in groupby(
        _list_dates(first, config.due_until), present_dates.__contains__
    ):
        gap = list(group)
        expected = (
            weekday_counts[day.weekday()] if day > recent[-1] else row_counts.get(day, 0)
            for day in gap
        )
        if not has_rows and sum(expected) >= MIN_ROWS:
            text = "no rows came" + (f" from {gap[0]} on" if len(gap) > 1 else "")
            yield DataQualityIssue(day=gap[-1], check="feed_stopped", text=text)


def _list_dates(first: date, last: date) -> list[date]:
    return [first + timedelta(offset) for offset in range((last - first).days + 1)]
