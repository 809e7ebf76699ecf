"""Costs as text with their currency, and the baseline rules that the policy is compared with."""

import numpy as np

from fraud_core.comparison import INCUMBENT, Comparison
from fraud_core.evaluation.costs import PolicyOutcome, evaluate_reviews, fit_amount_rule
from fraud_core.models.policy import Policy
from fraud_core.report.formatting import format_percent, format_significant

MAX_LISTED_CURRENCIES = 5  # In a sentence. The report's table has every currency.


def format_money_recall(outcome: PolicyOutcome, max_count: int = MAX_LISTED_CURRENCIES) -> str:
    """Return text such as "97.1% in USD, 88.0% in JPY", for the currencies with fraud money."""
    parts = [
        format_percent(totals.recall.value) + (f" in {code}" if code else "")
        for code, totals in outcome.costs.items()
        if totals.fraud_total.value > 0
    ]
    omitted_count = len(parts) - max_count
    return ", ".join(parts[:max_count]) + f" and {omitted_count} more" * (omitted_count > 0)


def format_currency_scales(policy: Policy) -> str:
    """Return one unit of the main currency in the others, such as "150 JPY, 0.920 EUR"."""
    others = list(policy.currency_scales.items())[1 : 1 + MAX_LISTED_CURRENCIES]
    return ", ".join(f"{format_significant(scale)} {code}" for code, scale in others)


def describe_units(policy: Policy) -> list[str]:
    """Return sentences on the sign convention and the currencies; none for plain amounts."""
    sentences = []
    if policy.payment_sign == "negative":
        sentences.append(
            f"Negative values of {policy.amount} are read as payments, and positive ones as "
            "refunds, which have no exposure."
        )
    elif policy.payment_sign == "both":
        sentences.append(
            f"Training frauds include the less frequent sign of {policy.amount}, so amounts of "
            "both signs count as exposure."
        )
    if rates := format_currency_scales(policy):
        sentences.append(
            f"Costs are in {policy.main_currency}, the most frequent currency, and are scaled to "
            f"the others by their median amounts: {policy.format_money(1)} counts as {rates}. For "
            "exact rates, name a converted column as `amount`."
        )
    return sentences


def evaluate_alternatives(comparison: Comparison) -> dict[str, PolicyOutcome]:
    """Return the outcomes of the baseline rules, at the recommended policy's costs."""
    test, split = comparison.test_set, comparison.prepared.split
    policy = comparison.policy
    review_masks = {"Do nothing": np.zeros(len(test), bool)}
    if policy.amount:
        training = comparison.prepared.read_columns(policy.amount, policy.currency)[split.train]
        threshold = fit_amount_rule(
            policy, split.labels[split.train], split.weights[split.train], training
        )
        rule = f"review from {format_significant(threshold)} {policy.main_currency}".strip()
        rule += " or its equivalent" * (len(policy.currency_scales) > 1)
        title = f"Best amount rule: {rule if np.isfinite(threshold) else 'none pays'}"
        review_masks[title] = policy.compute_exposures(test.frame) >= threshold
    outcomes = {title: evaluate_reviews(policy, mask, test) for title, mask in review_masks.items()}
    if INCUMBENT in comparison.outcomes:
        outcomes["Incumbent, at the nearest alert count"] = comparison.outcomes[INCUMBENT]
    return outcomes
