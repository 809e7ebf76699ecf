"""A backtest as sentences and tables, shared by the terminal, Markdown and the page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fraud_core.backtest_result import Backtest, PeriodResult
from fraud_core.comparison import LeaderboardEntry
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.periods import to_local_time
from fraud_core.diagnostics import Diagnostic
from fraud_core.evaluation.estimate import Estimate
from fraud_core.report.costs import describe_units
from fraud_core.report.formatting import (
    METRICS,
    UNDEFINED,
    Formatter,
    format_date,
    format_date_range,
    format_estimate,
    format_integer,
    format_signed,
)
from fraud_core.report.summary import LOOKAHEAD_WARNING, MIN_TEST_FRAUDS, describe_skipped

MIN_PERIOD_FRAUDS = 20
_POOLED_METRICS = ("average_precision", "auroc", "policy_recall", "saved")
_DIFFERENCE_METRICS = ("average_precision", "auroc", "saved")
_DECAY_METRICS = (
    *("frozen_average_precision", "retraining_gain", "decay_per_period", "retraining_saved"),
)
_PERIOD_METRICS = (
    *("average_precision", "auroc", "mean_ratio", "reviews", "declines", "policy_recall"),
    *("saved", "retraining_gain"),
)
DISPLAYED_METRICS = tuple(dict.fromkeys((*_POOLED_METRICS, *_PERIOD_METRICS, *_DECAY_METRICS)))

Cell = str | tuple[Estimate | None, Formatter]


@dataclass(frozen=True)
class ResultTable:
    title: str
    headings: list[str]
    rows: list[list[Cell]]  # The first cell of a row is its label.


def describe_periods(backtest: Backtest) -> str:
    periods, test_set = backtest.periods, backtest.test_set
    dates = format_date_range(periods[0].period.start, periods[-1].period.end - 1, backtest.dataset)
    return (
        f"{len(periods)} period{'s' * (len(periods) > 1)} of {backtest.period_length}, {dates}: "
        f"{len(test_set):,} test rows with {test_set.fraud_count:,} frauds"
    )


def describe_selection(backtest: Backtest) -> str:
    name = backtest.recommended
    numbers = [n for n, result in enumerate(backtest.periods, 1) if result.recommended == name]
    return (
        f"{backtest.results[name].title} was selected before period {numbers[0]}, on validation "
        f"rows. It was the selection in {len(numbers)} of the {len(backtest.periods)} periods."
    )


def format_period(backtest: Backtest, result: PeriodResult) -> str:
    start, end, dataset = result.period.start, result.period.end, backtest.dataset
    first = backtest.periods[0].period
    if first.end - first.start < 23 * MICROSECONDS["h"]:  # A day can have 23 hours.
        return f"{format_date(start, dataset)} {to_local_time(start, dataset):%H:%M}"
    return format_date_range(start, end - 1, dataset)


def describe_findings(backtest: Backtest) -> Iterator[str]:
    """Yield how the recommended model compares with the others and with its frozen version."""
    name = backtest.recommended
    result = backtest.results[name]
    relations = {1: "ahead of", 0: "tied with", -1: "behind"}
    for other in backtest.results.values():
        if other is not result:
            difference = backtest.difference(name, other.name)
            win_count = sum(
                period.results[name].metrics["average_precision"].value
                > period.results[other.name].metrics["average_precision"].value
                for period in backtest.periods
            )
            yield (
                f"{result.title} is {relations[difference.significant_sign]} {other.title} in "
                f"pooled average precision: {format_estimate(difference, format_signed)}. It leads "
                f"in {win_count} of {len(backtest.periods)} periods."
            )
    if decay := result.metrics.get("decay_per_period"):
        change = {1: "decays", 0: "does not measurably decay", -1: "does better than retrained"}
        yield (
            f"Without retraining, {result.title} {change[decay.significant_sign]}: it loses "
            f"{format_estimate(decay, METRICS['decay_per_period'].formatter)} of average precision "
            f"every {backtest.period_length}."
        )


def collect_diagnostics(backtest: Backtest) -> list[Diagnostic]:
    """Return the backtest's distinct diagnostics, warnings first."""
    dataset, periods, policy = backtest.dataset, backtest.periods, backtest.policy
    diagnostics = [Diagnostic(LOOKAHEAD_WARNING, is_warning=True)] if dataset.hindsight else []
    diagnostics += [*map(describe_skipped, backtest.skipped), *backtest.prepared.diagnostics]
    # Later periods would repeat each with other numbers.
    diagnostics += periods[0].diagnostics
    if (fraud_count := backtest.test_set.fraud_count) < MIN_TEST_FRAUDS:
        text = f"All periods together hold only {fraud_count} frauds: read the intervals."
        diagnostics.append(Diagnostic(text, is_warning=True))
    if count := sum(period.fraud_count < MIN_PERIOD_FRAUDS for period in periods):
        text = (
            f"{count} of the {len(periods)} periods have under {MIN_PERIOD_FRAUDS} frauds, so "
            "their own metrics are noisy: read the pooled ones, or set a longer `period`."
        )
        diagnostics.append(Diagnostic(text))
    if len(periods) == 1:
        text = "One period cannot show decay: set a shorter `period` or an earlier `test_from`."
        diagnostics.append(Diagnostic(text, is_warning=True))
    if dataset.label_delay is None:
        text = (
            "With no `label_delay`, each model trains on labels up to the start of its period. If "
            "labels arrive later than that, the backtest is optimistic."
        )
        diagnostics.append(Diagnostic(text, is_warning=True))
    diagnostics += map(Diagnostic, [*describe_units(policy), *policy.assumptions])
    if len(policy.currency_scales) > 1:
        text = f"Money covers the rows in {policy.main_currency}. backtest_costs.csv has all."
        diagnostics.append(Diagnostic(text))
    return sorted(dict.fromkeys(diagnostics), key=lambda diagnostic: not diagnostic.is_warning)


def build_tables(backtest: Backtest) -> dict[str, ResultTable]:
    """Return the summary tables that have rows, by key."""
    recommended = backtest.results[backtest.recommended]
    results = sorted(
        backtest.results.values(), key=lambda entry: -entry.metrics["average_precision"].value
    )
    differences = [
        LeaderboardEntry(
            entry.name,
            entry.title,
            entry.scores,
            {
                key: backtest.difference(entry.name, recommended.name, key)
                for key in _DIFFERENCE_METRICS
                if key in entry.metrics
            },
        )
        for entry in results
        if entry is not recommended
    ]
    decaying = [entry for entry in results if "decay_per_period" in entry.metrics]
    tables = {
        "pooled": _build_model_table("All periods pooled", results, _POOLED_METRICS),
        "differences": _build_model_table(
            f"Paired differences: each model minus {recommended.title}",
            differences,
            _DIFFERENCE_METRICS,
        ),
        "average_precision": _build_period_table(backtest, "average_precision"),
        "saved": _build_period_table(backtest, "saved"),
        "decay": _build_model_table("Without retraining", decaying, _DECAY_METRICS),
    }
    return {key: table for key, table in tables.items() if table.rows}


def build_detail_table(backtest: Backtest, name: str) -> ResultTable:
    """Return one entry's metrics in each period that it has."""
    rows = [
        [format_period(backtest, result), *_get_cells(result.results[name], _PERIOD_METRICS)]
        for result in backtest.periods
        if name in result.results
    ]
    headings = ["Period", *(METRICS[key].title for key in _PERIOD_METRICS)]
    return ResultTable(backtest.periods[0].results[name].title, headings, rows)


def _build_model_table(
    title: str, entries: Sequence[LeaderboardEntry], keys: Sequence[str]
) -> ResultTable:
    rows = [[entry.title, *_get_cells(entry, keys)] for entry in entries]
    return ResultTable(title, ["Model", *(METRICS[key].title for key in keys)], rows)


def _build_period_table(backtest: Backtest, key: str) -> ResultTable:
    entries = backtest.periods[0].results
    rows = [
        [
            format_period(backtest, result),
            format_integer(result.fraud_count),
            *(
                _get_cells(result.results[name], [key])[0] if name in result.results else UNDEFINED
                for name in entries
            ),
        ]
        for result in backtest.periods
    ]
    headings = ["Period", "Frauds", *(entry.title for entry in entries.values())]
    return ResultTable(f"{METRICS[key].title} by period", headings, rows)


def _get_cells(entry: LeaderboardEntry, keys: Sequence[str]) -> list[Cell]:
    return [(entry.metrics.get(key), METRICS[key].formatter) for key in keys]
