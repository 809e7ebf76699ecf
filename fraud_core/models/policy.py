"""The decision policy: the action with the least expected loss, or a probability threshold."""

from functools import lru_cache
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import BaseModel, Field

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.amount_signs import (
    PaymentSign,
    apply_payment_sign,
    compute_negative_fraction,
    get_unseen_sign_magnitudes,
    infer_payment_sign,
    validate_amount_signs,
)
from fraud_core.data.column_types import TIME, WEIGHT
from fraud_core.data.currency import estimate_currency_scales, normalize_currencies
from fraud_core.errors import InputError
from fraud_core.features.model_input import FrameOrRecord
from fraud_core.models.loss_histogram import LossHistogram

DECISIONS = ("approve", "review", "decline")
APPROVE, REVIEW, DECLINE = range(len(DECISIONS))
ASSUMED_FRAUD_LOSS = 100.0
ASSUMED_REVIEW_FRACTION = 0.05  # Of the mean fraud, so that it suits any currency.
_ASSUMED_LOSS_PREFIX = "A fraud is assumed to cost"  # Saved models identify the assumption by it.


class Policy(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """An approved fraud costs its amount. A review costs `review_cost` and is always correct.

    Costs are in the main currency. The fields with a default are absent from format 1.
    """

    amount: str | None
    typical_loss: float  # What a fraud costs where its amount is unknown.
    review_cost: float
    decline_cost: float | None  # None: never decline.
    # The review capacity, as a fraction of all rows.
    review_fraction: Annotated[float | None, Field(alias="review_share")]
    min_review_gain: float  # The minimum expected saving of a review, set by that capacity.
    assumptions: tuple[str, ...]
    payment_sign: PaymentSign = "positive"
    negative_fraction: float | None = None  # Of the nonzero training amounts.
    currency: str | None = None  # The column with the currency of `amount`.
    currency_scales: dict[str, float] = {}  # Units per unit of the main currency, which is first.
    threshold: float | None = None  # If set, review above this probability and approve the rest.
    # What `refit_policy` needs to set another review capacity.
    daily_rows: float | None = None
    loss_histogram: LossHistogram | None = Field(default=None, repr=False)

    @property
    def main_currency(self) -> str:
        """The code of the most frequent training currency, or "" if there is no `currency`."""
        return next(iter(self.currency_scales), "")

    def format_money(self, value: float) -> str:
        """Return a value in the main currency as text, with the currency's code if it is known."""
        return f"{value:,.12g} {self.main_currency}".strip()

    def choose_actions(
        self, probabilities: np.ndarray, frame: FrameOrRecord, *, validate_signs: bool = True
    ) -> np.ndarray:
        """Return each row's decision as APPROVE, REVIEW or DECLINE.

        With `validate_signs`, raises InputError if the rows have another sign convention than
        training had, since they would all be approved as refunds. An evaluation passes False.
        """
        # A format 1 policy has the assumed loss if it was itself trained on negative debits.
        knows_sign = self.negative_fraction is not None or self.typical_loss != ASSUMED_FRAUD_LOSS
        amounts = _get_signed_amounts(frame, self.amount)
        if validate_signs and knows_sign and self.amount and len(amounts) > 1:
            validate_amount_signs(amounts, self.amount, self.negative_fraction)
        if self.threshold is not None:
            return np.where(probabilities > self.threshold, REVIEW, APPROVE)
        without_review, gains = self.compute_review_gains(probabilities, frame)
        if (magnitudes := get_unseen_sign_magnitudes(amounts, self.negative_fraction)).any():
            # A refund or a negated payment: its probability is unreliable, so assume the worst.
            exposures = np.nan_to_num(magnitudes / self.get_scales(frame), nan=self.typical_loss)
            gains = np.where(magnitudes > 0, exposures - self.review_cost, gains)
        return np.where(gains > self.min_review_gain, REVIEW, without_review)

    def compute_review_gains(
        self, probabilities: np.ndarray, frame: FrameOrRecord
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's best action short of a review, and what a review would save."""
        approving = probabilities * self.compute_exposures(frame)
        declining = np.inf if self.decline_cost is None else (1 - probabilities) * self.decline_cost
        gain = np.minimum(approving, declining) - self.review_cost
        return np.where(declining < approving, DECLINE, APPROVE), gain

    def compute_exposures(self, frame: FrameOrRecord) -> np.ndarray:
        """Return what each row would cost as an approved fraud, scaled to the main currency.

        It is `typical_loss` if the amount is missing, or is nonzero in a currency with no scale.
        """
        amounts = self.get_amounts(frame)
        scaled = np.where(amounts == 0, 0, amounts / self.get_scales(frame))
        return np.where(np.isnan(scaled), self.typical_loss, scaled)

    def get_amounts(self, frame: FrameOrRecord) -> np.ndarray:
        """Return each row's payment amount in its own currency: 0 for a refund, NaN if missing."""
        return apply_payment_sign(_get_signed_amounts(frame, self.amount), self.payment_sign)

    def get_currencies(self, frame: pl.DataFrame) -> pl.Series:
        """Return each row's currency code. All are null if a later export has lost the column."""
        if self.currency is None or self.currency not in frame:
            return pl.Series(dtype=pl.String).clear(len(frame))
        return normalize_currencies(frame[self.currency])

    def get_scales(self, frame: FrameOrRecord) -> np.ndarray:
        """Return the scale of each row's currency, NaN if it is blank or not in the policy."""
        if self.currency is None:
            return np.ones(len(frame) if isinstance(frame, pl.DataFrame) else 1)
        if not isinstance(frame, pl.DataFrame):
            code = _normalize_currency(frame.get(self.currency))
            return np.array([self.currency_scales.get(code or "", np.nan)])
        codes, scales = self.get_currencies(frame), self.currency_scales
        return codes.replace_strict(scales, default=None, return_dtype=pl.Float64).to_numpy()


def fit_policy(
    probabilities: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    frame: pl.DataFrame,
    dataset: DatasetConfig,
    daily_rows: float | None = None,
) -> Policy:
    """Fit the policy on the training rows, which `frame` holds.

    `probabilities` are NaN for rows with no out-of-fold score; those rows still set the sign
    convention and the costs, so every model of a run has the same. `daily_rows` is
    `estimate_daily_rows` of the whole table. Pass it unless `frame` is all the traffic of its days.
    """
    policy, is_scored = _fit_units(labels, weights, frame, dataset), ~np.isnan(probabilities)
    exposures = policy.compute_exposures(frame)[is_scored] / policy.typical_loss
    statistics = {
        "daily_rows": daily_rows or estimate_daily_rows(frame),
        "loss_histogram": LossHistogram.from_rows(
            probabilities[is_scored], exposures, weights[is_scored]
        ),
    }
    policy = _apply_options(policy.model_copy(update=statistics), dataset)
    if policy.review_fraction is None:
        return policy
    _, gains = policy.compute_review_gains(probabilities, frame)
    return _limit_reviews(policy, gains[is_scored], weights[is_scored])


def refit_policy(policy: Policy, dataset: DatasetConfig) -> Policy:
    """Return `policy` with the `threshold`, costs and capacity of `dataset`. It reads no rows.

    Raises InputError if `reviews_per_day` applies and `policy` lacks the statistics for it.
    """
    policy = _apply_options(policy, dataset)
    if dataset.reviews_per_day is None or dataset.threshold is not None:
        return policy
    if not (policy.loss_histogram and policy.daily_rows):
        cause = "was saved by an earlier release" if dataset.time else "has no `time` column"
        raise InputError(
            f"Cannot fit reviews_per_day={dataset.reviews_per_day} without retraining, because the "
            f"model {cause}: change the dataset file and retrain, or set `threshold`"
        )
    relative_losses, legitimate_probabilities, fractions = policy.loss_histogram.get_bins()
    losses = relative_losses * policy.typical_loss
    if policy.decline_cost is not None:
        losses = np.minimum(losses, legitimate_probabilities * policy.decline_cost)
    return _limit_reviews(policy, losses - policy.review_cost, fractions)


def _fit_units(
    labels: np.ndarray, weights: np.ndarray, frame: pl.DataFrame, dataset: DatasetConfig
) -> Policy:
    """Return a policy with its sign convention, currency scales and `typical_loss` set."""
    signed_amounts = _get_signed_amounts(frame, dataset.amount)
    # Legitimate rows only, so that an attack in a small currency does not set its scale.
    scales = estimate_currency_scales(frame.filter(labels == 0), dataset)
    policy = Policy(
        amount=dataset.amount,
        typical_loss=ASSUMED_FRAUD_LOSS,
        review_cost=0,
        decline_cost=None,
        review_fraction=None,
        min_review_gain=0,
        assumptions=(),
        payment_sign=infer_payment_sign(signed_amounts, labels),
        negative_fraction=compute_negative_fraction(signed_amounts),
        currency=dataset.currency if scales else None,
        currency_scales=scales,
    )
    scaled_amounts = policy.get_amounts(frame) / policy.get_scales(frame)
    is_priced = (labels == 1) & (scaled_amounts > 0)
    if is_priced.any():
        mean_loss = np.average(scaled_amounts[is_priced], weights=weights[is_priced])
        return policy.model_copy(update={"typical_loss": _round_cost(mean_loss)})
    cause = "no training fraud has an amount" if dataset.amount else "set `amount`"
    assumption = f"{_ASSUMED_LOSS_PREFIX} {policy.format_money(ASSUMED_FRAUD_LOSS)}: {cause}."
    return policy.model_copy(update={"assumptions": (assumption,)})


def _apply_options(policy: Policy, dataset: DatasetConfig) -> Policy:
    """Return `policy` with the options of `dataset`, and with `min_review_gain` reset to 0."""
    assumptions = [text for text in policy.assumptions if text.startswith(_ASSUMED_LOSS_PREFIX)]
    if (review_cost := dataset.review_cost) is None:
        review_cost = _round_cost(ASSUMED_REVIEW_FRACTION * policy.typical_loss)
        assumptions.append(
            f"A review is assumed to cost {policy.format_money(review_cost)}, "
            f"{ASSUMED_REVIEW_FRACTION:.0%} of the mean fraud: set `review_cost`."
        )
    decline_cost = review_fraction = None
    if dataset.threshold is not None:
        assumptions += [
            f"`{key}` has no effect, because `threshold` is set."
            for key in ("decline_cost", "reviews_per_day")
            if getattr(dataset, key) is not None
        ]
    else:
        if (decline_cost := None if assumptions else dataset.decline_cost) is None:
            assumptions.append(
                "Nothing is declined until `amount`, `review_cost` and `decline_cost` are all set."
            )
        if policy.currency_scales:
            assumptions.append(
                "A payment whose currency is blank, or was rare or absent in training, is decided "
                f"as if it were the mean fraud, {policy.format_money(policy.typical_loss)}."
            )
        if dataset.reviews_per_day is None:
            assumptions.append("The team is assumed to review every alert: set `reviews_per_day`.")
        elif not policy.daily_rows:
            assumptions.append("`reviews_per_day` has no effect without days: set `time`.")
        else:
            review_fraction = dataset.reviews_per_day / policy.daily_rows
    return policy.model_copy(
        update={
            "threshold": dataset.threshold,
            "review_cost": review_cost,
            "decline_cost": decline_cost,
            "review_fraction": review_fraction,
            "min_review_gain": 0.0,
            "assumptions": tuple(assumptions),
        }
    )


def _limit_reviews(policy: Policy, gains: np.ndarray, weights: np.ndarray) -> Policy:
    """Return `policy` with the `min_review_gain` that `review_fraction` of `gains` exceed."""
    assert policy.review_fraction is not None
    min_gain = max(find_threshold(gains, weights, policy.review_fraction), 0.0)
    return policy.model_copy(update={"min_review_gain": min_gain})


def find_threshold(values: np.ndarray, weights: np.ndarray, fraction: float) -> float:
    """Return the lowest threshold that at most `fraction` of the weight exceeds; no row's if 0."""
    if fraction <= 0:
        return float(np.finfo(np.float64).max)
    order = np.argsort(-values)
    within_count = np.searchsorted(np.cumsum(weights[order]), fraction * weights.sum(), "right")
    return float(values[order[within_count]]) if within_count < len(values) else -np.inf


def estimate_daily_rows(frame: pl.DataFrame) -> float | None:
    """Return the weighted number of rows per day, or None if `frame` spans no time."""
    if TIME not in frame.columns:
        return None
    # The middle 98% of the rows, so that a few stray dates do not stretch the span.
    first, last = np.quantile(frame[TIME].drop_nulls().to_numpy(), [0.01, 0.99])
    row_count = float(frame[WEIGHT].sum()) if WEIGHT in frame.columns else len(frame)
    return float(0.98 * row_count * MICROSECONDS["d"] / (last - first)) if last > first else None


@lru_cache(maxsize=1024)
def _normalize_currency(value: str | float | None) -> str | None:
    return normalize_currencies(pl.Series([value])).item() if value is not None else None


def _get_signed_amounts(frame: FrameOrRecord, column: str | None) -> np.ndarray:
    if not isinstance(frame, pl.DataFrame):
        return np.array([frame[column] if column else None], np.float64)
    if column is None:
        return np.full(len(frame), np.nan)
    return frame[column].cast(pl.Float64).to_numpy()


def _round_cost(value: float) -> float:
    return float(f"{value:.2g}")
