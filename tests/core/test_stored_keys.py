"""The keys of stored files. Renaming a class or field must not change one: give it an alias."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from fraud_core.data.column_format import ColumnFormat
from fraud_core.evaluation.estimate import Estimate
from fraud_core.features.encoders.ordinal import OrdinalEncoder
from fraud_core.features.encoders.target import TargetEncoder
from fraud_core.features.encoders.text import TextClassifier
from fraud_core.features.expression import format_expression, parse_expression
from fraud_core.models.bundle import BundleMetadata, ModelBundle
from fraud_core.models.catalog import FAMILIES
from fraud_core.models.ensemble import StackingWeights
from fraud_core.models.neural.gru.steps import StepColumns
from fraud_core.models.system_one.model import SystemOneState
from fraud_core.nightly.audit_log import AliasChange, AliasMoved, IssueAcceptance, RetrainRecord
from fraud_core.nightly.gate import GateResult
from fraud_core.nightly.monitoring import ReferenceProfile
from fraud_core.nightly.schedules import ScheduleRecord
from fraud_core.score.quarantine import QuarantinedDates
from fraud_core.utils.manifest import FORMAT_VERSION

ARCHIVE = Path(__file__).parents[1] / "saved_models" / f"format-{FORMAT_VERSION}.zip"
DOCUMENT_TYPES = (
    *(BundleMetadata, StackingWeights, StepColumns, SystemOneState, RetrainRecord, AliasChange),
    *(AliasMoved, IssueAcceptance, ScheduleRecord, QuarantinedDates, ReferenceProfile),
)
# A key may be added. Renaming or removing one needs a new format version and a migration.
JSON_KEYS = {
    "BundleMetadata": (
        "calibration code_version data_digest dataset history_summary parents plan policy "
        "settings spec table_schema trained_until"
    ),
    "ModelSpec": "family preset",
    "Schema": "formats kinds time_columns",
    "FeaturePlan": (
        "amount baseline_columns currency entities inputs masks negates_amount specs time_zone "
        "timed"
    ),
    "FeatureSpec": "description expression id name subject",
    "ColumnMask": "allowed_buckets max_null_bucket null_ranges prefix_length",
    "HistorySummary": "covered_days first_day row_counts",
    "Calibration": "knots_in knots_out method slope",
    "Policy": (
        "amount assumptions currency currency_scales decline_cost min_review_gain "
        "negative_fraction payment_sign review_cost review_share typical_loss"
    ),
    "StackingWeights": "intercept weights",
    "StepColumns": "categories numbers",
    "SystemOneState": "base counts evidence gate outcome",
    "PretrainedBase": "files name revision",
    "EvidenceFormat": "fields style tree_quantiles",
    "EvidenceField": "decimals engineered free_text name",
    "FineTuningResult": (
        "device kept_epoch n_steps n_tokens resumed_at_step rows_at_once temperature "
        "validation_losses"
    ),
    "RetrainRecord": (
        "accept_source alarms as_of at champion code_version column_drift data_digest day "
        "faults feature_drift feed_lag_us format fraud_waves gate inputs judged_on kind "
        "learned_from max_champion_age model name outcome performance promoted reason rows "
        "schedule score_drift seconds source time_zone trained_on version"
    ),
    "AliasChange": "at champion format kind version",
    "AliasMoved": "at format kind version",
    "IssueAcceptance": "at faults format kind",
    "DataQualityIssue": "check column day evidence text",
    "GateResult": "challenger difference only_alerts reason result",
    "InputChanges": "added changed dropped reformatted",
    "PeriodSummary": "first frauds last rows",
    "ScheduleRecord": "at format schedule time_zone",
    "QuarantinedDates": "columns labels repeats sources",
    "ReferenceProfile": "columns days last_training_day scores",
    "DailyStatistics": (
        "account_checksum amounts columns day frauds labelled mature mature_frauds "
        "negative_fraction repeats rows"
    ),
    "ColumnStatistics": "distinct filled magnitude spread",
    "Histogram": "edges shares",
}
COLUMN_FORMAT_KEYS = (
    "currencies date_order decimal group_separator is_clock is_duration is_flag is_legacy "
    "is_nested is_serial_date is_uppercase legitimate_values lossy_type na_values "
    "negative_marker placeholders unit uuid_style width"
)


def test_json_documents_keep_their_keys():
    schemas = {}
    for document_type in DOCUMENT_TYPES:
        schema = document_type.model_json_schema(mode="serialization")
        schemas |= {schema["title"]: schema, **schema.get("$defs", {})}
    missing = {
        name: set(keys.split()) - set(schemas[name]["properties"])
        for name, keys in JSON_KEYS.items()
    }
    assert {name: keys for name, keys in missing.items() if keys} == {}


def test_a_column_format_keeps_its_keys_and_omits_defaults():
    keys = {field.alias or name for name, field in ColumnFormat.model_fields.items()}
    assert keys >= set(COLUMN_FORMAT_KEYS.split())
    assert ColumnFormat(is_time_of_day=True).model_dump_json() == '{"is_clock":true}'


def test_an_estimate_is_stored_as_its_value_and_bounds():
    estimate = Estimate(np.array([0.5, 0.25, 0.25]))
    result = GateResult(result="tie", reason="", challenger={"auroc": estimate})

    stored = result.model_dump_json()

    assert json.loads(stored)["challenger"] == {"auroc": {"value": 0.5, "low": 0.25, "high": 0.25}}
    assert GateResult.model_validate_json(stored) == result


def test_an_aggregate_keeps_its_keys():
    stored = (
        "aggregate(aggregator='window', output='sum', by=[['a', 'exact']], value=column('b'), "
        "parameter=2.0, where=column('c'), item=[['d', 'folded']], lookup=[['e', 'exact']], "
        "source='label')"
    )
    assert format_expression(parse_expression(stored)) == stored


@pytest.mark.parametrize(
    ("encoder_type", "keys"),
    [
        (OrdinalEncoder, "buckets numbers salt"),
        (TargetEncoder, "buckets bits figures"),
        (TextClassifier, "rarity weights"),
    ],
)
def test_an_encoder_keeps_its_array_keys(encoder_type, keys):
    arrays = {key: np.array([index]) for index, key in enumerate(keys.split())}
    assert encoder_type.from_arrays(arrays).to_arrays() == arrays


def flatten_document(document, path):
    if not isinstance(document, dict):
        return {path: document}
    children = (flatten_document(value, f"{path}/{key}") for key, value in document.items())
    return {key: value for child in children for key, value in child.items()}


def read_stored_values(directory):
    """Return each value of the JSON and safetensors files, by its file and its path of keys."""
    documents = {path: json.loads(path.read_bytes()) for path in directory.rglob("*.json")}
    for path in directory.rglob("*.safetensors"):
        documents[path] = {key: array.tobytes() for key, array in load_file(path).items()}
    return flatten_document(
        {path.relative_to(directory): documents[path] for path in documents}, ""
    )


def test_every_model_family_saves_the_values_that_it_loaded(tmp_path, monkeypatch):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.setenv("FRAUDFLOW_SYSTEM_ONE_BASE", str(tmp_path / "base"))
    root = tmp_path / "ensemble"
    for family in FAMILIES:
        original = root if family == "ensemble" else root / "parents" / family
        (tmp_path / f"{family}-copy").mkdir()
        ModelBundle.load(original).model.save(tmp_path / f"{family}-copy")
        saved = read_stored_values(tmp_path / f"{family}-copy")
        expected = read_stored_values(original / "model")
        assert expected and [key for key in expected if saved[key] != expected[key]] == []
