"""What a committee approves: the decision rule, its currency and the dates of its evidence."""

import numpy as np

from fraud_core.comparison import Comparison
from fraud_core.data.column_types import TIME
from fraud_core.data.currency import find_stated_currency
from fraud_core.models.policy import Policy
from fraud_core.prepare import Prepared
from fraud_core.report.costs import format_currency_scales
from fraud_core.report.formatting import format_date_range, format_exact

_RULE_DIGITS = 6


def describe_rule(policy: Policy) -> str:
    """Return the rule of `Policy.choose_actions` with its numbers, in the main currency."""
    if policy.threshold is not None:
        return f"Review when probability > {format_exact(policy.threshold)}. Approve the rest."
    min_loss = policy.review_cost + policy.min_review_gain
    decline_cost = policy.decline_cost
    has_reviews = policy.review_fraction != 0 and (decline_cost is None or decline_cost > min_loss)
    if policy.amount is None:  # Every row has the same exposure, and nothing is declined.
        threshold = min_loss / policy.typical_loss
        if has_reviews and threshold < 1:
            return f"Review when probability > {_format_number(threshold)}. Approve the rest."
        return "Approve every transaction."

    amount = policy.amount if policy.payment_sign == "positive" else f"|{policy.amount}|"
    approval_loss = f"probability \N{MULTIPLICATION SIGN} {amount}"
    review = f"Review when {approval_loss} > {_format_number(min_loss)}"
    if decline_cost is None:
        return f"{review}. Approve the rest." if has_reviews else "Approve every transaction."
    decline_loss = (
        f"(1 \N{MINUS SIGN} probability) \N{MULTIPLICATION SIGN} {format_exact(decline_cost)}"
    )
    decline = f"when {approval_loss} > {decline_loss}. Approve the rest."
    if not has_reviews:
        return f"Decline {decline}"
    max_probability = _format_number(1 - min_loss / decline_cost)
    return f"{review} and probability < {max_probability}. Otherwise decline {decline}"


def describe_currency(policy: Policy, prepared: Prepared) -> str:
    """Return the unit of the rule's numbers and of the costs."""
    if policy.amount is None:
        return f"Not set: with no `amount`, each fraud counts as {policy.typical_loss:g}"
    if scales := format_currency_scales(policy):
        return f"{policy.main_currency}; {policy.format_money(1)} counts as {scales}"
    if code := policy.main_currency or find_stated_currency(
        prepared.frame, prepared.schema, policy.amount
    ):
        return f"{code}, the unit of {policy.amount}"
    return f"The unit of {policy.amount}, which the table does not state"


def describe_dates(comparison: Comparison) -> dict[str, str]:
    """Return the first and last date of the training rows and of the test rows."""
    prepared, split = comparison.prepared, comparison.prepared.split
    if TIME not in comparison.test_set.frame:
        return {"Dates": "Unknown: the table has no `time`"}
    times = prepared.read_columns(TIME)[TIME].to_numpy()
    return {
        title: format_date_range(times[indices[0]], times[indices[-1]], prepared.dataset)
        for title, indices in (("Training dates", split.train), ("Test dates", split.test))
    }


def _format_number(value: float) -> str:
    return np.format_float_positional(value, _RULE_DIGITS, fractional=False, trim="-")
