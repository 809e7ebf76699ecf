"""A comparison as sentences, shared by the terminal, Markdown and the report."""

import math
from collections.abc import Iterator

from fraud_core.comparison import INCUMBENT, Comparison, SkippedModel
from fraud_core.diagnostics import Diagnostic
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.resamples import MIN_GROUPS
from fraud_core.models.catalog import FAMILIES, select_parents
from fraud_core.report import costs, no_prior_fraud
from fraud_core.report.formatting import (
    format_estimate,
    format_integer,
    format_interval,
    format_percent,
    format_signed,
    format_significant,
    make_decimal_formatter,
)

MIN_TEST_FRAUDS = 100
MIN_VALIDATION_FRAUDS = 20
MEAN_RATIO_TOLERANCE = 0.15
SUSPICIOUS_PRECISION = 0.999
_CONCLUSIONS = {1: "a significant gain", 0: "no significant difference", -1: "a significant loss"}
LOOKAHEAD_WARNING = (
    "Hindsight data: some columns could not be known at payment time, so every metric is "
    "inflated by look-ahead leakage and no model trained here can be promoted."
)


def describe_selection(comparison: Comparison) -> str:
    """Return how the recommended model was selected."""
    selection = comparison.selection
    if len(comparison.models) == 1:
        return "It is the only model of this run."
    rows = f"{selection.row_count:,} validation rows ({selection.fraud_count:,} frauds)"
    best = comparison.results[selection.best].title
    simpler = " and ".join(comparison.results[name].title for name in selection.rejected_ties)
    if selection.model == selection.best:
        reason = f"It has the best average precision on {rows}."
    elif simpler:
        reason = f"It is within one standard error of the best, {best}, on {rows}."
    else:
        reason = f"It is the simplest within one standard error of the best, {best}, on {rows}."
    if simpler:
        reason += f" The simpler {simpler} tied there, but lost on all the training rows."
    if unstable := " and ".join(comparison.results[name].title for name in selection.unstable):
        reason += (
            f" That leaves out {unstable}, which led there but clearly lost on all the training "
            "rows."
        )
    return f"{reason} The selection did not use the test rows."


def describe_ranking(comparison: Comparison) -> list[str]:
    """Return sentences that compare the recommended model with the others on the test rows."""
    titles_by_sign: dict[int, list[str]] = {0: [], 1: [], -1: []}
    for name in comparison.models:
        if name != comparison.recommended:
            difference = comparison.difference(name, comparison.recommended)
            size = (
                f" by {format_significant(abs(difference.value), 2)}"
                if difference.significant_sign
                else ""
            )
            titles_by_sign[difference.significant_sign].append(
                comparison.results[name].title + size
            )
    prefixes = {0: "Tied with it, within noise,", 1: "Ahead of it", -1: "Clearly behind"}
    sentences = [
        f"{prefixes[sign]} in average precision on the test rows: {', '.join(titles)}."
        for sign, titles in titles_by_sign.items()
        if titles
    ]
    return [
        *no_prior_fraud.describe_performance(comparison),
        *sentences,
        *_compare_with_incumbent(comparison),
        *_compare_with_parents(comparison),
    ]


def collect_diagnostics(comparison: Comparison) -> list[Diagnostic]:
    """Return the comparison's distinct diagnostics, warnings first."""
    diagnostics = (
        [Diagnostic(LOOKAHEAD_WARNING, is_warning=True)] if comparison.dataset.hindsight else []
    )
    diagnostics += map(describe_skipped, comparison.skipped)
    diagnostics += [*_check_model(comparison), *no_prior_fraud.detect_memorization(comparison)]
    diagnostics += [
        *comparison.diagnostics,
        *_check_test_set(comparison),
        *_describe_money(comparison),
    ]
    return sorted(dict.fromkeys(diagnostics), key=lambda diagnostic: not diagnostic.is_warning)


def describe_skipped(model: SkippedModel) -> Diagnostic:
    status = "failed" if model.failed else "does not apply"
    return Diagnostic(f"{model.name} {status}: {model.reason}", model.failed)


def describe_test_set(comparison: Comparison) -> str:
    test, split = comparison.test_set, comparison.prepared.split
    relations = {"time": "later than", "entity": "of other accounts than", "random": "apart from"}
    return (
        f"{len(test):,} test rows with {test.fraud_count:,} frauds, "
        f"{relations[split.strategy]} the {len(split.train):,} training rows"
    )


def _compare_with_incumbent(comparison: Comparison) -> Iterator[str]:
    """Yield what the policy and the incumbent catch. Both equal their rows in the cost table."""
    if not (incumbent := comparison.outcomes.get(INCUMBENT)):
        return
    policy = comparison.outcomes[comparison.recommended]
    counts = [format_integer(outcome.alert_count) for outcome in (policy, incumbent)]
    is_comparable = math.isclose(policy.alert_count, incumbent.alert_count, rel_tol=0.02)

    def compare_recalls(recall: Estimate, incumbent_recall: Estimate, subject: str) -> str:
        conclusion = _CONCLUSIONS[(recall - incumbent_recall).significant_sign]
        return (
            f"{format_percent(recall.value)} of {subject} against "
            f"{format_percent(incumbent_recall.value)}" + f" ({conclusion})" * is_comparable
        )

    parts = [compare_recalls(policy.recall, incumbent.recall, "frauds")]
    for code, totals in list(policy.costs.items())[:1]:
        if comparison.policy.amount and totals.fraud_total.value:
            subject = "fraud money" + f" in {code}" * bool(code)
            parts.append(compare_recalls(totals.recall, incumbent.costs[code].recall, subject))
    alerts = (
        f"the same {counts[0]} alerts as the incumbent"
        if counts[0] == counts[1]
        else f"{counts[0]} alerts against the incumbent's {counts[1]}"
    )
    yield f"With {alerts}, the policy catches {', and '.join(parts)}."


def _compare_with_parents(comparison: Comparison) -> Iterator[str]:
    """Yield whether each stacked model, such as System One, improved on its base model."""
    specs = [model.spec for model in comparison.models.values()]
    for name, model in comparison.models.items():
        family = FAMILIES[model.spec.family]
        if not family.parents or not set(family.parents) <= {spec.family for spec in specs}:
            continue
        parent = select_parents(model.spec, specs)[0].name
        difference = comparison.difference(name, parent)
        if len(family.parents) > 1 and not difference.replicates.any():
            continue  # The blend equals its base model.
        conclusions = {1: "helped", 0: "did not measurably help", -1: "did harm"}
        conclusion = conclusions[difference.significant_sign]
        base = f", built on {model.facts['base']}," if "base" in model.facts else ""
        yield (
            f"{family.title}{base} {conclusion}: average precision "
            f"{format_estimate(difference, format_signed)} against "
            f"{comparison.results[parent].title} alone."
        )


def _check_model(comparison: Comparison) -> Iterator[Diagnostic]:
    result = comparison.results[comparison.recommended]
    auroc, ratio = result.metrics["auroc"], result.metrics["mean_ratio"]
    if not auroc.low > 0.5:
        yield Diagnostic(
            f"{result.title} is not clearly better than chance: its AUROC is "
            f"{format_estimate(auroc, make_decimal_formatter(3))}. Do not deploy it.",
            is_warning=True,
        )
    if result.metrics["average_precision"].value >= SUSPICIOUS_PRECISION:
        yield Diagnostic(
            "The test rows are separated almost perfectly, which is rare without a leak: check "
            "that every column is known at payment time, and `ignore` those that are not.",
            is_warning=True,
        )
    if abs(ratio.value - 1) > MEAN_RATIO_TOLERANCE and (ratio.low > 1 or ratio.high < 1):
        yield Diagnostic(
            f"{result.title} predicts {ratio.value:.2f} times the frauds that the test rows hold "
            f"({format_interval(ratio, make_decimal_formatter(2))}): its probabilities are "
            "miscalibrated.",
            is_warning=True,
        )
    for column in comparison.dataset.protected:
        for group in comparison.segments[column]:
            if group.has_fpr_disparity:
                yield Diagnostic(
                    f"Legitimate rows whose {column} is {group.name} are flagged "
                    f"{format_estimate(group.fpr_ratio, make_decimal_formatter(1))} times as often "
                    "as others.",
                    is_warning=True,
                )


def _describe_money(comparison: Comparison) -> Iterator[Diagnostic]:
    policy = comparison.policy
    yield from map(Diagnostic, costs.describe_units(policy))
    if not policy.currency:
        return
    if recalls := costs.format_money_recall(comparison.outcomes[comparison.recommended]):
        yield Diagnostic(f"Fraud money caught by the recommended policy: {recalls}.")
    if null_count := policy.get_currencies(comparison.test_set.frame).null_count():
        yield Diagnostic(f"{null_count:,} test rows have no currency, and are in no money figure.")


def _check_test_set(comparison: Comparison) -> Iterator[Diagnostic]:
    test, selection = comparison.test_set, comparison.selection
    if 0 < test.fraud_count < MIN_TEST_FRAUDS:
        yield Diagnostic(
            f"The test rows hold only {test.fraud_count} frauds. Each is worth "
            f"{100 / test.fraud_count:.1f} points of recall, so read the intervals, not the ranks.",
            is_warning=True,
        )
    if selection.fraud_count < MIN_VALIDATION_FRAUDS and len(comparison.models) > 1:
        yield Diagnostic(
            f"The recommendation rests on only {selection.fraud_count} validation frauds.",
            is_warning=True,
        )
    if comparison.dataset.account and not test.resamples.is_clustered:
        yield Diagnostic(
            f"The test rows have fewer than {MIN_GROUPS} accounts, so intervals resample rows and "
            "may be too narrow."
        )
    if comparison.dataset.weight:
        yield Diagnostic(f"Metrics and money weigh each row by {comparison.dataset.weight}.")
