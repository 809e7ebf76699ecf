import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from fraud_core.models.system_one.evidence import EvidenceFormat
from tests.support.messages import generate_messages

CARD_NUMBER = "4111 1111 1111 1111"


@pytest.fixture(scope="module")
def informative_data():
    return generate_messages(is_text_informative=True)


def serialize_evidence(rows, split, style):
    tree = rows.parent_scores["xgboost"]
    evidence_format = EvidenceFormat.fit(rows, split, tree, style, 1, np.random.default_rng(0))
    return evidence_format.serialize_rows(rows, np.arange(len(rows)), tree)


def test_compact_evidence_orders_fields_by_relevance(informative_data):
    evidence = serialize_evidence(*informative_data[:2], "compact")
    assert evidence.names == ["the tree's score", "message", "amount", "amount_twice", "hour"]
    assert evidence.rows[0][0].startswith("tree 0.15 rank 5")
    assert evidence.rows[0][2:4] == [" amount 0.1", " amount twice 0.3"]


def test_the_cards_evidence_is_json_with_sorted_keys_and_four_digits(informative_data):
    state = json.loads("".join(serialize_evidence(*informative_data[:2], "json").rows[0]))
    context_and_tree = ["Context_amount_twice", "Tree_fraud_score", "Tree_percentile"]
    assert list(state) == [*context_and_tree, "amount", "hour", "message"]
    assert state["amount"] == 0.1257


@pytest.mark.parametrize("style", ["compact", "json"])
def test_the_encoder_never_reads_a_card_number(informative_data, style):
    rows, split, _ = informative_data
    table = rows.frame.with_columns(
        message=pl.lit(f"pay {CARD_NUMBER} now"), amount=pl.lit(4111111111111111.0), hour=None
    )
    state = "".join(serialize_evidence(replace(rows, frame=table), split, style).rows[0])
    assert "pay # now" in state and "1111" not in state
