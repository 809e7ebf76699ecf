from dataclasses import replace

import numpy as np
import pytest

from fraud_core.models.base import FitContext
from fraud_core.models.system_one.blend import SystemOneBlend
from tests.support.messages import generate_messages


@pytest.mark.parametrize(
    ("signal", "noise", "expected_messages"),
    [(3, 1, ["It helped"]), (0, 3, ["It did not help, so it is the tree alone"]), (0, 0, [])],
)
def test_the_blend_is_the_tree_unless_system_one_helps(signal, noise, expected_messages):
    rows, split, labels = generate_messages(is_text_informative=True)
    tree, rng = rows.parent_scores["xgboost"], np.random.default_rng(1)  # Seed 0 drew amounts.
    corrected = 0.9 * tree + signal * (labels - 0.5) + noise * rng.normal(size=len(rows))
    rows = replace(rows, parent_scores={"xgboost": tree, "system_one": corrected})
    blend, context = SystemOneBlend(SystemOneBlend.presets["default"]), FitContext()
    out_of_fold_logits = blend.fit(rows, split, context)
    assert [
        diagnostic.text.partition(":")[0] for diagnostic in context.diagnostics
    ] == expected_messages
    assert np.array_equal(blend.score(rows, split.test), tree[split.test]) == (not signal)
    assert np.array_equal(out_of_fold_logits[split.held], tree[split.held]) == (not signal)
