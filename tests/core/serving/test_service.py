import shutil
import time

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fraud_core.data.column_types import LABEL
from fraud_core.errors import InputError, TransientError
from fraud_core.models.bundle import ModelBundle
from fraud_core.score import Scorer
from fraud_core.serving import follower
from fraud_core.serving.log_reader import read_answers, read_logged_labels
from fraud_core.serving.maintenance import Maintenance
from fraud_core.serving.model_source import ModelDirectory
from fraud_core.serving.requests import FieldError
from fraud_core.serving.service import IdConflictError, ScoringService, ServiceOptions
from tasks.scoring import score_file_with_model
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally
from tests.support.serving import (
    EVENTS,
    LABELS,
    LIVE,
    PAST,
    TABLE,
    TEST_FROM,
    assert_probabilities,
    to_events,
)

COUNT = 160  # Four days, which is twice the label delay.


@pytest.fixture
def start_service(served_run, monkeypatch):
    """A service that is started again without being closed stands for one that was killed."""
    monkeypatch.setattr(follower, "SOURCE_POLL_SECONDS", 0)
    monkeypatch.setattr(follower, "MAX_REBUILD_DUTY", float("inf"))
    services = []

    def start(model=served_run.models["xgboost"], history=served_run.history, **options):
        options = ServiceOptions(ModelDirectory(model), history=history and str(history), **options)
        services.append(ScoringService(options))
        return services[-1]

    yield start
    for service in services:
        service.log.close()


@pytest.fixture
def expected(served_run):
    return served_run.expected["xgboost"]


def replay_events(service, start, end, batch_size=1):
    """Send EVENTS[start:end], each after the chargebacks that were known by its time."""
    results = []
    for index in range(start, end, batch_size):
        batch = EVENTS[index : min(index + batch_size, end)]
        since = EVENTS[index - 1]["paid_at"] if index else ""
        service.add_labels(
            [item for item in LABELS if since < item["time"] <= batch[-1]["paid_at"]]
        )
        results += service.score_events(batch)
    return results


def get_metric(service, name, **labels):
    return service.metrics.registry.get_sample_value(f"fraudflow_{name}_total", labels) or 0


def test_events_one_at_a_time_get_the_benchmarks_results(start_service, served_run, expected):
    results = replay_events(start_service(), 0, len(EVENTS))
    assert_probabilities(results, expected)
    scorer = Scorer.load(served_run.models["xgboost"])
    batch = scorer.score(LIVE.head(20)).drop("fraud_probability").to_dicts()
    assert any(row["reason_1"] for row in batch)
    for row, result in zip(batch, results, strict=False):
        assert result.items() >= (row | {"model_version": scorer.version}).items()


def test_the_benchmarks_results_need_the_posted_labels(start_service, served_run):
    expected = served_run.expected["logistic"][:COUNT]
    results = start_service(served_run.models["logistic"]).score_events(EVENTS[:COUNT])
    with pytest.raises(AssertionError):
        assert_probabilities(results, expected)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(0, COUNT), min_size=3, max_size=3), st.sampled_from([1, 7, 50]))
def test_a_snapshot_a_new_export_and_a_kill_at_any_points_change_no_score(
    start_service, served_run, tmp_path_factory, points, batch_size
):
    directory = tmp_path_factory.mktemp("case")
    PAST.write_parquet(history := directory / "history.parquet")
    options = {"history": history, "event_log_url": str(directory / "events.db")}
    service = start_service(served_run.models["logistic"], **options)
    results = []
    for end in [*sorted(set(points)), COUNT]:
        results += replay_events(service, len(results), end, batch_size)
        if end == points[0]:
            service.champion.save_snapshot()
        if end == points[1]:  # The export lacks every fifth of the logged events.
            pl.concat([PAST, LIVE.head(end).filter(pl.col("payment") % 5 > 0)]).write_parquet(
                history
            )
            service.champion.refresh_history()
        if end == points[2]:
            service = start_service(served_run.models["logistic"], **options)
    assert_probabilities(results, served_run.expected["logistic"][:COUNT])


@pytest.mark.parametrize("has_ids", [True, False])
def test_events_that_the_source_holds_count_once(start_service, expected, tmp_path, has_ids):
    TABLE.head(len(PAST) + 6).write_parquet(history := tmp_path / "history.parquet")
    service = start_service(history=history)
    service.add_labels(LABELS)
    events = EVENTS[:12] if has_ids else to_events(LIVE.head(12).drop("payment"))
    results = [service.score_events([event])[0] for event in events[:9]]
    TABLE.head(len(PAST) + 8).write_parquet(history)
    service.champion.refresh_history()
    assert len(service.champion.state.history) == len(PAST) + 8
    results += service.score_events(events[9:])
    assert_probabilities(results[6:], expected[6:12])
    assert get_metric(service, "late_events") == 0


def test_the_training_source_gives_its_own_rows_their_point_in_time_scores(start_service, expected):
    assert_probabilities(start_service(history=None).score_events(EVENTS[:3]), expected[:3])


def test_a_restart_needs_no_source_unless_the_snapshot_is_damaged(
    start_service, expected, tmp_path, home
):
    PAST.write_parquet(history := tmp_path / "history.parquet")
    service = start_service(history=history)
    service.champion.save_snapshot()
    results = replay_events(service, 0, 20)
    history.unlink()
    service = start_service(history=history)
    with pytest.raises(InputError):
        service.champion.refresh_history()
    results += replay_events(service, 20, 40)
    next(home.glob("serving/*/snapshots/*/history.arrow")).write_bytes(b"")
    with pytest.raises(InputError, match="--history"):
        start_service(history=history)
    PAST.write_parquet(history)
    results += replay_events(start_service(history=history), 40, 60)
    assert_probabilities(results, expected[:60])


def test_a_half_written_export_is_not_used(start_service, expected, tmp_path):
    PAST.write_parquet(history := tmp_path / "history.parquet")
    service = start_service(history=history)
    PAST.head(len(PAST) // 2).write_parquet(history)
    with pytest.raises(InputError, match="incomplete"):
        service.champion.refresh_history()
    assert_probabilities(replay_events(service, 0, 20), expected[:20])


def test_a_retry_returns_the_first_answer_and_counts_once(start_service, expected):
    service = start_service()
    results = replay_events(service, 0, 30)
    retries = [event | {"payment": str(event["payment"]), "amount": 1} for event in EVENTS[:30]]
    assert start_service().score_events(retries * 2) == results * 2
    with pytest.raises(IdConflictError, match="'payment'"):
        service.score_events([EVENTS[0] | {"card": 1}])
    last_position = service.log.get_last_position()
    for conflicting in (EVENTS[0], EVENTS[30]):
        with pytest.raises(IdConflictError, match="'payment' of item 1"):
            service.score_events([EVENTS[30], conflicting | {"card": 1}])
    assert service.log.get_last_position() == last_position
    assert_probabilities(replay_events(service, 30, 60), expected[30:60])


@pytest.mark.parametrize("is_restarted", [True, False])
def test_an_event_that_was_logged_but_not_answered_counts_once(
    start_service, expected, monkeypatch, is_restarted
):
    def fail(answers):
        raise TransientError("disk full")

    service = start_service()
    service.add_labels(LABELS)
    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(service.log, "save_answers", fail)
        service.score_events(EVENTS[:1])
    service = start_service() if is_restarted else service
    assert_probabilities(service.score_events(EVENTS[:40]), expected[:40])


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"amount": "a lot"}, "amount"),
        ({"amount": 1e20}, "amount"),
        ({"amount": [1, 2]}, "amount"),
        ({"card": {"number": 1}}, "card"),
        ({"paid_at": "yesterday"}, "paid_at"),
        ({"paid_at": None}, "paid_at"),
        ({"payment": "x" * 300}, "payment"),
        ({"shop": ...}, "shop"),
    ],
)
def test_an_invalid_event_names_its_field_and_logs_nothing(start_service, changes, field):
    service = start_service()
    event = {name: value for name, value in (EVENTS[1] | changes).items() if value is not ...}
    with pytest.raises(FieldError, match=f"'{field}' of item 1"):
        service.score_events([EVENTS[0], event])
    assert service.log.get_last_position() == 0


def test_labels_are_counted_validated_and_logged(start_service):
    service = start_service()
    service.score_events(EVENTS[:1])
    time = EVENTS[0]["paid_at"]
    ids = [EVENTS[0]["payment"], "0007", "unknown-id"]
    labels = [{"id": value, "label": True, "time": time} for value in ids]
    assert service.add_labels(labels) == {"matched": 2, "unmatched": 1}
    for field, value in [
        ("id", None),
        ("id", "x" * 300),
        ("label", "maybe"),
        ("label", ""),
        ("time", "soon"),
    ]:
        with pytest.raises(FieldError, match=f"'{field}' of item 1"):
            service.add_labels([labels[0], labels[0] | {field: value}])
    assert read_logged_labels(service.log)["id"].to_list() == [str(ids[0]), "7", "unknown-id"]


def test_an_own_label_waits_for_its_delay_and_a_chargeback_does_not(start_service, tmp_path):
    table = generate_payments()
    prepared = prepare_frame(table, tmp_path)
    model = train_models_locally(prepared, tmp_path / "store", ["logistic"])["logistic"]
    table.filter(pl.col("paid_at") < TEST_FROM).write_parquet(history := tmp_path / "past.parquet")
    live = table.filter(pl.col("paid_at") >= TEST_FROM).head(COUNT)
    service, scorer = start_service(model.bundle_folder, history), Scorer.load(model.bundle_folder)
    expected = scorer.score(live)["fraud_probability"]
    assert_probabilities(service.score_events(to_events(live)), expected)

    event = to_events(live)[-1] | {"payment": "own", "fraud": 1, "paid_at": "2026-03-01T10:00:00"}
    probe = event | {"fraud": None, "paid_at": "2026-03-01T11:00:00"}
    service.score_events([event])
    [before] = service.score_events([probe | {"payment": "before"}])
    service.add_labels([{"id": "own", "label": 1, "time": "2026-03-01T10:30:00"}])
    [after] = service.score_events([probe | {"payment": "after"}])
    assert after["fraud_probability"] != before["fraud_probability"]


def test_chargebacks_outlast_an_export_that_has_no_id_column(start_service, tmp_path):
    table = generate_payments().drop("payment")
    options = {key: value for key, value in ROLES.items() if key != "id"}
    prepared = prepare_frame(table, tmp_path, **options, core_features_only=True)
    model = train_models_locally(prepared, tmp_path / "store", ["logistic"])["logistic"]
    live = table[len(PAST) : len(PAST) + 30].with_columns(fraud=pl.lit(0, pl.Int64))
    events = to_events(live.with_row_index("id"))
    labels = [{"id": e["id"], "label": 1, "time": e["paid_at"]} for e in events[:10]]
    probes = [event | {"id": None, "paid_at": "2026-02-21T12:00:00"} for event in events[:10]]
    results = []
    for is_exported in (False, True):
        table.head(len(PAST)).write_parquet(history := tmp_path / f"{is_exported}.parquet")
        log_path = str(tmp_path / f"{is_exported}.db")
        service = start_service(model.bundle_folder, history, event_log_url=log_path)
        service.score_events(events)
        service.add_labels(labels)
        if is_exported:  # With every second labelled event.
            pl.concat([table.head(len(PAST)), live[1::2]]).write_parquet(history)
            service.champion.refresh_history()
            assert service.champion.state.history.frame.tail(30)[LABEL].sum() == 10
        results.append(service.score_events(probes))
    assert_probabilities(results[1], [result["fraud_probability"] for result in results[0]])


def test_a_lookup_key_named_id_does_not_identify_an_event(start_service, tmp_path):
    table = generate_payments().drop("payment").rename({"shop": "id"})
    shops = table.select("id").unique().sort("id").with_columns(floor_area=pl.int_range(30) % 7)
    shops.write_csv(tmp_path / "shops.csv")
    lookups = [{"source": tmp_path / "shops.csv", "on": "id"}]
    prepared = prepare_frame(table, tmp_path, label="fraud", lookups=lookups, ignore=("id",))
    model = train_models_locally(prepared, tmp_path / "store", ["logistic"])["logistic"]
    rows = table.filter(id="shop-1").head(5)
    expected = Scorer.load(model.bundle_folder).score(rows)["fraud_probability"]
    results = start_service(model.bundle_folder, None).score_events(to_events(rows))
    assert_probabilities(results, expected)


def test_a_late_event_is_counted_and_a_mistyped_year_expires_nothing(
    start_service, expected, tmp_path
):
    mistyped = PAST.head(30).with_columns(
        pl.col("paid_at").dt.replace(year=2062), payment=-1 - pl.col("payment")
    )
    pl.concat([PAST, mistyped]).write_parquet(history := tmp_path / "history.parquet")
    service = start_service(history=history)
    results = replay_events(service, 0, 20)
    service.score_events([EVENTS[20] | {"payment": "typo", "paid_at": "2062-02-20T10:00:00"}])
    results += replay_events(service, 20, 60)
    assert_probabilities(results, expected[:60])
    assert get_metric(service, "late_events") == 0
    service.score_events([EVENTS[0] | {"payment": "late"}])
    assert get_metric(service, "late_events") == 1


def test_a_stale_history_refuses_no_event(start_service):
    assert len(start_service().score_events(EVENTS[-20:])) == 20


def test_a_promotion_and_a_rollback_keep_every_event(start_service, served_run, tmp_path):
    link, start = tmp_path / "champion", 0
    link.symlink_to(served_run.models["xgboost"])
    service = start_service(link)
    for name in ("xgboost", "logistic", "xgboost"):
        link.unlink()
        link.symlink_to(served_run.models[name])
        service.champion.refresh_model()
        results = replay_events(service, start, start + 50)
        assert_probabilities(results, served_run.expected[name][start : start + 50])
        assert name in results[0]["model_version"]
        start += 50


def test_a_model_that_cannot_serve_the_requests_is_not_swapped_in(
    start_service, served_run, tmp_path
):
    options = ROLES | {"entities": (), "name": "payments"}
    prepared = prepare_frame(
        generate_payments().with_columns(age=pl.col("card") % 9), tmp_path, **options
    )
    other = train_models_locally(prepared, tmp_path / "store", ["logistic"])["logistic"]
    model = shutil.copytree(served_run.models["xgboost"], tmp_path / "champion")
    service = start_service(model)
    service.score_events(EVENTS[:1])
    shutil.rmtree(model)
    shutil.copytree(other.bundle_folder, model)
    with pytest.raises(InputError, match="'age'"):
        service.champion.refresh_model()
    assert "xgboost" in service.score_events([EVENTS[1] | {"age": 3}])[0]["model_version"]
    service.champion.refresh_model()
    [result] = service.score_events([EVENTS[2] | {"age": 3}])
    expected = Scorer(ModelBundle.load(model)).score(EVENTS[2] | {"age": 3})
    assert_probabilities([result], expected["fraud_probability"])


def test_the_shadow_models_scores_are_logged_beside_the_answers(
    start_service, served_run, monkeypatch
):
    service = start_service(shadow=ModelDirectory(served_run.models["logistic"]))
    replay_events(service, 0, 40)
    assert read_answers(service.log)["shadow_probability"].null_count() == 40
    with monkeypatch.context() as patch:
        patch.setattr("fraud_core.serving.service.READ_BATCH_SIZE", 10)
        service.run_shadow()
    assert 30 <= read_answers(service.log)["shadow_probability"].null_count() < 40
    service.run_shadow()
    answers = read_answers(service.log)
    for column, name in (("fraud_probability", "xgboost"), ("shadow_probability", "logistic")):
        np.testing.assert_allclose(answers[column], served_run.expected[name][:40], atol=1e-6)


def test_expired_events_stay_in_the_snapshot(start_service, expected):
    service = start_service(retention="0.01s")
    results = replay_events(service, 0, 20)
    time.sleep(0.02)
    Maintenance(service).expire_log()
    assert len(read_answers(service.log)) == 20
    service.champion.save_snapshot()
    Maintenance(service).expire_log()
    assert read_answers(service.log).is_empty()
    assert_probabilities(results + replay_events(start_service(), 20, 30), expected[:30])


@pytest.fixture
def score_rows(served_run, tmp_path):
    def score(rows, **options):
        rows.write_csv(tmp_path / "in.csv")
        model, output_path = str(served_run.models["xgboost"]), str(tmp_path / "out.parquet")
        summary = score_file_with_model(
            model, str(tmp_path / "in.csv"), output_path, history=served_run.history, **options
        )
        return summary, pl.read_parquet(output_path).to_dicts()

    return score


def test_a_file_after_a_gap_is_refused_until_the_log_fills_it(start_service, score_rows, expected):
    rows = LIVE[30:60]  # Less than a day after the history.
    with pytest.raises(InputError, match=r"missing from 2026-02-19.*--allow-stale"):
        score_rows(rows)
    assert len(score_rows(rows, allow_stale=True)[1]) == 30
    service = start_service()
    service.add_labels(LABELS)
    service.score_events(EVENTS[:40])
    summary, results = score_rows(rows)
    assert summary.logged_row_count == 40
    assert_probabilities(results, expected[30:60])


def test_a_log_that_starts_after_a_gap_does_not_hide_it(start_service, score_rows):
    start_service().score_events(EVENTS[90:100])
    with pytest.raises(InputError, match=r"missing from 2026-02-19.*--allow-stale"):
        score_rows(LIVE[100:110])


def test_the_log_fills_a_short_gap_whatever_the_files_format(start_service, score_rows, expected):
    service = start_service()
    service.add_labels(LABELS)
    service.score_events([event | {"amount": f"{event['amount']:.3f}"} for event in EVENTS[:4]])
    decimal_commas = (
        pl.col("amount", "distance").cast(pl.String).str.replace(".", ",", literal=True)
    )
    summary, results = score_rows(LIVE[4:60].with_columns(decimal_commas), decimal=",")
    assert summary.logged_row_count == 4
    assert_probabilities(results, expected[4:60])
