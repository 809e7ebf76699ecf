"""Strictly increasing maps from a model's log-odds to calibrated probabilities."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from fraud_core.errors import InputError
from fraud_core.evaluation.metrics import validate_arrays

CalibrationMethod = Literal["platt", "isotonic"]

N_FOLDS = 10
MIN_FRAUDS_FOR_ISOTONIC = 100
MIN_RISE = 0.1  # Log-odds over the score range, so that an uninformative model keeps its ranking.
# Prior standard deviations of the change in intercept and relative slope in the latest period.
_DRIFT_PRIOR = np.array([0.3, 0.15])
_DISPERSION_BLOCK_COUNT = 6
_N_BINS = 512  # For each class.
_MAX_ABS_SCORE = 1e6
# Outside these log-odds the map is logarithmic, so that float64 probabilities stay distinct.
_LOG_TAIL_LOW, _LOG_TAIL_HIGH = -20.0, 10.0


class Calibration(BaseModel, frozen=True):
    """A piecewise-linear map of log-odds. Platt scaling has one knot, at its intercept."""

    method: CalibrationMethod
    knots_in: tuple[float, ...]
    knots_out: tuple[float, ...]
    slope: float  # Outside the knots.

    def to_log_odds(self, log_odds: np.ndarray) -> np.ndarray:
        """Return calibrated log-odds as float64. NaN stays NaN."""
        scores = np.asarray(log_odds, np.float64).clip(-_MAX_ABS_SCORE, _MAX_ABS_SCORE)
        inside = scores.clip(self.knots_in[0], self.knots_in[-1])
        mapped = np.interp(inside, self.knots_in, self.knots_out) + self.slope * (scores - inside)
        clipped = mapped.clip(_LOG_TAIL_LOW, _LOG_TAIL_HIGH)
        excess = mapped - clipped
        return clipped + np.copysign(np.log1p(np.abs(excess)), excess)

    def to_probabilities(self, log_odds: np.ndarray) -> np.ndarray:
        """Return float64 probabilities, never 0 or 1. Rounding them to float32 would tie rows."""
        return _compute_sigmoid(self.to_log_odds(log_odds))


def fit_calibration(
    log_odds: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    method: CalibrationMethod | None = None,
) -> Calibration:
    """Fit a calibration map on out-of-fold `log_odds`.

    With no `method`, Platt's is used unless the isotonic map has the lower log loss by more than
    a standard error, over folds that keep each of `groups` together.
    """
    is_fraud, scores, weights = validate_arrays(labels, log_odds, weights)
    if not (weights[is_fraud].sum() > 0 and weights[~is_fraud].sum() > 0):
        raise InputError("The validation rows contain one class only: add rows with frauds")
    folds = (np.arange(len(scores)) if groups is None else groups) % N_FOLDS
    bins = _Bins.from_scores(
        scores, is_fraud, weights / weights[is_fraud].mean(), folds.astype(np.int64)
    )
    if method is None:
        has_enough_frauds = np.count_nonzero(is_fraud) >= MIN_FRAUDS_FOR_ISOTONIC
        method = "isotonic" if has_enough_frauds and _is_isotonic_better(bins) else "platt"
    platt = _fit_platt(bins)
    return platt if method == "platt" else _fit_isotonic(bins, platt)


def adapt_calibration(
    calibration: Calibration, log_odds: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> Calibration:
    """Shift and scale `calibration` towards the latest period, whose rows are in time order.

    Those rows were scored by a model that had seen only earlier ones, as in production. The change
    is shrunk towards none, and more so if the period has few frauds or they come in bursts.
    """
    labels, weights = labels.astype(np.float64), weights / weights[labels == 1].mean()
    logits = calibration.to_log_odds(log_odds)
    probabilities = _compute_sigmoid(logits)
    centre = np.average(logits, weights=weights * probabilities * (1 - probabilities))
    design = np.column_stack([np.ones(len(logits)), logits - centre])

    def fit_change(prior_spread: np.ndarray, dispersion: float) -> np.ndarray:
        scaled, zeros = weights / dispersion, np.zeros(2)
        return _fit_logistic(design, labels, scaled, zeros, zeros, prior_spread**-2, logits)

    # Quasi-likelihood: the chi-square of consecutive blocks, once the overall level is fitted.
    probabilities = _compute_sigmoid(logits + design @ fit_change(_DRIFT_PRIOR * [10, 1], 1))
    blocks = np.arange(len(logits)) * _DISPERSION_BLOCK_COUNT // len(logits)
    residuals = np.bincount(blocks, weights * (labels - probabilities))
    variances = np.bincount(blocks, weights * probabilities * (1 - probabilities))
    chi_square = np.sum(residuals**2 / np.maximum(variances, 1))
    shift, slope_change = fit_change(_DRIFT_PRIOR, max(chi_square / (len(residuals) - 1), 1))
    scale = max(1 + slope_change, 0.1)  # The map must stay increasing.
    knots_out = centre + shift + scale * (np.array(calibration.knots_out) - centre)
    return calibration.model_copy(
        update={"knots_out": tuple(knots_out.tolist()), "slope": float(scale * calibration.slope)}
    )


@dataclass(frozen=True)
class _Bins:
    """Rows binned by fold, class and score rank, so that fit time is independent of row count."""

    weights: np.ndarray  # (n_folds, 2, n_bins), in units of one fraud; class 1 is fraud.
    score_sums: np.ndarray

    @classmethod
    def from_scores(
        cls, scores: np.ndarray, is_fraud: np.ndarray, weights: np.ndarray, folds: np.ndarray
    ) -> Self:
        scores = scores.clip(-_MAX_ABS_SCORE, _MAX_ABS_SCORE)
        by_class = (np.sort(scores[is_fraud]), np.sort(scores[~is_fraud]))
        edges = np.unique(np.concatenate([s[:: len(s) // _N_BINS + 1] for s in by_class]))
        shape = (N_FOLDS, 2, len(edges))
        bin_indices = (
            (folds * 2 + is_fraud) * len(edges) + np.searchsorted(edges, scores, "right") - 1
        )
        sums = (
            np.bincount(bin_indices, w, int(np.prod(shape))) for w in (weights, weights * scores)
        )
        return cls(*(total.reshape(shape) for total in sums))

    def select_folds(self, folds: np.ndarray) -> "_Bins":
        return _Bins(self.weights[folds], self.score_sums[folds])

    def get_points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean score, the label and the weight of each bin of each class."""
        weights = self.weights.sum(axis=0)
        used = weights > 0
        return self.score_sums.sum(axis=0)[used] / weights[used], used.nonzero()[0], weights[used]

    def compute_loss(self, calibration: Calibration) -> float:
        scores, labels, weights = self.get_points()
        return _compute_log_loss(calibration.to_log_odds(scores), labels, weights)


def _is_isotonic_better(bins: _Bins) -> bool:
    gains = np.zeros(N_FOLDS)
    for fold in range(N_FOLDS):
        is_validation = np.arange(N_FOLDS) == fold
        train_bins, validation_bins = (
            bins.select_folds(~is_validation),
            bins.select_folds(is_validation),
        )
        if not train_bins.weights.sum(axis=(0, 2)).all():
            return False
        platt = _fit_platt(train_bins)
        gains[fold] = validation_bins.compute_loss(platt) - validation_bins.compute_loss(
            _fit_isotonic(train_bins, platt)
        )
    return bool(gains.mean() > gains.std(ddof=1) / np.sqrt(N_FOLDS))


def _fit_platt(bins: _Bins) -> Calibration:
    scores, labels, weights = bins.get_points()
    n_legitimate, n_frauds = np.bincount(labels, weights)
    # Platt (1999), section 2.2: soft targets keep the slope finite when the classes separate.
    targets = np.where(labels, (n_frauds + 1) / (n_frauds + 2), 1 / (n_legitimate + 2))
    design = np.column_stack([scores, np.ones_like(scores)])
    # Models already give log-odds, so a few frauds should not move the slope far from 1.
    prior, penalty = np.array([1.0, 0.0]), np.array([1.0, 1e-9])
    start = np.array([0.0, np.log(n_frauds / n_legitimate)])
    coefficients = _fit_logistic(design, targets, weights, start, prior, penalty)
    slope = float(max(coefficients[0], MIN_RISE / max(np.ptp(scores), 1)))
    return _match_fraud_rate(bins, "platt", np.zeros(1), coefficients[1:], slope)


def _fit_logistic(
    design: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    start: np.ndarray,
    prior: np.ndarray,
    penalty: np.ndarray,
    offset: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Return logistic coefficients with an L2 `penalty` around `prior`, by Newton's method.

    scikit-learn has no soft targets, offset or prior mean.
    """

    def compute_objective(coefficients: np.ndarray) -> float:
        loss = _compute_log_loss(design @ coefficients + offset, targets, weights)
        return loss + penalty @ (coefficients - prior) ** 2 / 2

    coefficients = start.copy()
    for _ in range(100):
        fitted = _compute_sigmoid(design @ coefficients + offset)
        gradient = design.T @ (weights * (fitted - targets)) + penalty * (coefficients - prior)
        hessian = (design.T * weights * fitted * (1 - fitted)) @ design + np.diag(penalty)
        step, current_loss = np.linalg.solve(hessian, gradient), compute_objective(coefficients)
        while compute_objective(coefficients - step) > current_loss:
            step /= 2
        coefficients -= step
        if np.abs(step).max() < 1e-7:
            break
    return coefficients


def _fit_isotonic(bins: _Bins, platt: Calibration) -> Calibration:
    """Fit the model card's map: an isotonic regression of the label on the score's rank.

    Unlike the card's, it joins the centres of its steps, so it ties no rows, and it keeps those
    few knots in place of every training score.
    """
    # Slow to import, and scoring has no use for it.
    from scipy.optimize import isotonic_regression

    legitimate, frauds = bins.weights.sum(axis=0)
    steps = np.array([frauds, frauds + legitimate, bins.score_sums.sum(axis=(0, 1))])
    steps = steps[:, steps[1] > 0]
    # The second pass adds half a row of each class, so that no step has a rate of 0 or 1.
    for pseudocount in (0.0, 0.5):
        fit = isotonic_regression(
            (steps[0] + pseudocount) / (steps[1] + 2 * pseudocount), weights=steps[1]
        )
        steps = np.add.reduceat(steps, fit.blocks[:-1], axis=1)
    rates = fit.x[fit.blocks[:-1]]
    knots_in, knots_out = steps[2] / steps[1], np.log(rates / (1 - rates))
    knots_out += 1e-3 * platt.slope * knots_in.clip(-50, 50)  # Keeps nearly equal steps apart.
    return _match_fraud_rate(bins, "isotonic", knots_in, knots_out, platt.slope)


def _match_fraud_rate(
    bins: _Bins,
    method: CalibrationMethod,
    knots_in: np.ndarray,
    knots_out: np.ndarray,
    slope: float,
) -> Calibration:
    """Return the map, shifted so that its mean probability is the fraud rate."""
    scores, labels, weights = bins.get_points()

    def shift_map(offset: float) -> Calibration:
        return Calibration(
            method=method,
            knots_in=tuple(knots_in),
            knots_out=tuple(knots_out + offset),
            slope=slope,
        )

    log_odds, n_frauds = shift_map(0).to_log_odds(scores), weights @ labels
    low, high = -40.0, 40.0
    while high - low > 1e-6:
        middle = (low + high) / 2
        too_high = weights @ _compute_sigmoid(log_odds + middle) > n_frauds
        low, high = (low, middle) if too_high else (middle, high)
    return shift_map(low)


def _compute_log_loss(log_odds: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ (np.logaddexp(0, log_odds) - targets * log_odds))


def _compute_sigmoid(log_odds: np.ndarray) -> np.ndarray:
    # Not SciPy's `expit`: importing it would slow the start of every scoring process.
    return 1 / (1 + np.exp(-log_odds.clip(-700, 700)))
