"""The `system_one_blend` family: a logistic blend of the tree and System One."""

from typing import ClassVar

import numpy as np
from scipy.special import expit

from fraud_core.data.split import Split
from fraud_core.diagnostics import Diagnostic
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.metrics import compute_row_log_loss
from fraud_core.evaluation.resamples import Resamples
from fraud_core.features.model_input import ModelInput
from fraud_core.models.base import FitContext
from fraud_core.models.ensemble import Ensemble, EnsembleSettings, StackingWeights
from fraud_core.models.system_one.model import get_tree_name


class SystemOneBlend(Ensemble):
    """Stage 3 of the model card. It equals the tree unless blending lowers validation loss."""

    # System One already includes the tree, so the prior towards their mean is weak.
    presets: ClassVar = {"default": EnsembleSettings(prior_spread=1.0)}

    def fit(self, rows: ModelInput, split: Split, context: FitContext) -> np.ndarray:
        out_of_fold_logits, tree_name = super().fit(rows, split, context), get_tree_name(rows)
        # If System One made no correction, its own diagnostic reports that.
        if not _has_same_ranking(rows, split.held):
            reduction = _estimate_loss_reduction(
                rows.parent_scores[tree_name], out_of_fold_logits, split, context.seed
            )
            summary = (
                f"on validation rows, blending saves {reduction.value:.1%} of the tree's log loss "
                f"(95% interval {reduction.low:.1%} to {reduction.high:.1%})"
            )
            if reduction.value > reduction.standard_error:
                conclusion = "helped" if reduction.low > 0 else "may have helped"
                context.diagnostics.append(Diagnostic(f"It {conclusion}: {summary}."))
                return out_of_fold_logits
            context.diagnostics.append(
                Diagnostic(f"It did not help, so it is the tree alone: {summary}.")
            )
        self.stacking_weights = StackingWeights(
            intercept=0, weights={name: name == tree_name for name in rows.parent_scores}
        )
        # The tree alone is calibrated on the same rows as the tree.
        out_of_fold_logits[split.train] = rows.parent_scores[tree_name][split.train]
        return out_of_fold_logits


def _estimate_loss_reduction(
    tree_logits: np.ndarray, blend_logits: np.ndarray, split: Split, seed: int
) -> Estimate:
    """Return the blend's relative reduction of the tree's log loss on validation rows."""
    indices = split.held
    is_fraud, weights = split.labels[indices] == 1, split.weights[indices]
    tree_loss, blend_loss = (
        compute_row_log_loss(is_fraud, expit(scores[indices].astype(np.float64)))
        for scores in (tree_logits, blend_logits)
    )
    estimate_total = Resamples.draw(split.groups[indices], seed=seed).estimate_total
    return estimate_total(weights * (tree_loss - blend_loss)) / estimate_total(weights * tree_loss)


def _has_same_ranking(rows: ModelInput, row_indices: np.ndarray) -> bool:
    """Return whether the two base models rank the rows identically."""
    first, second = (scores[row_indices] for scores in rows.parent_scores.values())
    return bool((np.diff(second[np.lexsort((second, first))]) >= 0).all())
