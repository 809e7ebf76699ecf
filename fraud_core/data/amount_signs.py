"""The sign convention of `amount`: bank exports write debits as negative, and others refunds."""

from typing import Literal

import numpy as np

from fraud_core.data.column_names import quote_text
from fraud_core.errors import InputError

PaymentSign = Literal["positive", "negative", "both"]

MIN_ROWS_TO_REFUSE = 20  # Fewer rows of the less frequent sign can be a run of refunds.
_MAX_MINORITY_FRACTION = 1 / 3  # Above it, negated rows cannot be told from a day's variation.


def compute_negative_fraction(amounts: np.ndarray) -> float:
    """Return the fraction of the nonzero amounts that are negative; 0 if there is none."""
    negative_count, positive_count = int((amounts < 0).sum()), int((amounts > 0).sum())
    return negative_count / max(negative_count + positive_count, 1)


def infer_payment_sign(amounts: np.ndarray, labels: np.ndarray) -> PaymentSign:
    """Return the sign of the training amounts that are payments.

    The less frequent sign marks refunds, unless a fraud has it. `amounts` are NaN where missing.
    """
    is_mostly_negative = compute_negative_fraction(amounts) > 0.5
    has_minority_sign = amounts > 0 if is_mostly_negative else amounts < 0
    if (has_minority_sign & (labels == 1)).any():
        return "both"
    return "negative" if is_mostly_negative else "positive"


def apply_payment_sign(amounts: np.ndarray, payment_sign: PaymentSign) -> np.ndarray:
    """Return the magnitude of each payment, 0 for a refund, and NaN for a missing amount."""
    if payment_sign == "both":
        return np.abs(amounts)
    return np.maximum(-amounts if payment_sign == "negative" else amounts, 0)


def get_unseen_sign_magnitudes(
    amounts: np.ndarray, training_negative_fraction: float | None
) -> np.ndarray:
    """Return the magnitude of each amount whose sign no training row had, and 0 for the others."""
    if training_negative_fraction not in (0, 1):
        return np.zeros(len(amounts))
    unseen_sign: PaymentSign = "positive" if training_negative_fraction else "negative"
    return np.fmax(apply_payment_sign(amounts, unseen_sign), 0)


def validate_amount_signs(
    amounts: np.ndarray, column: str, training_negative_fraction: float | None
) -> None:
    """Raise InputError if most `amounts` have the sign that was the less frequent in training.

    `training_negative_fraction` is None if training amounts are only known to be mostly positive.
    """
    negative_fraction = training_negative_fraction or 0.0
    minority_fraction = min(negative_fraction, 1 - negative_fraction)
    if minority_fraction > _MAX_MINORITY_FRACTION:
        return
    counts = {"positive": np.count_nonzero(amounts > 0), "negative": np.count_nonzero(amounts < 0)}
    expected, opposite = reversed(counts) if negative_fraction > 0.5 else counts
    nonzero_count = sum(counts.values())
    max_opposite_count = (1 + minority_fraction) / 2 * nonzero_count
    if counts[opposite] >= MIN_ROWS_TO_REFUSE and counts[opposite] > max_opposite_count:
        raise InputError(
            f"{quote_text(column)} is {opposite} in {counts[opposite]:,} of {nonzero_count:,} "
            f"rows, and the model was trained with {expected} payments in `amount`: negate the "
            "column if these rows are payments, or omit them if they are refunds, which have no "
            "exposure"
        )
