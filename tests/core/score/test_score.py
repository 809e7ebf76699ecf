import csv
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fraud_core.data.column_types import ROW
from fraud_core.errors import InputError
from fraud_core.models.bundle import ModelBundle
from fraud_core.score import (
    PROBABILITY,
    Scorer,
    history_loader,
    partitions,
    score_file,
    spool,
)
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally

TEST_FROM = datetime(2026, 2, 20)
TABLE = generate_payments()
PAST, LATEST = (
    TABLE.filter(pl.col("paid_at") < TEST_FROM),
    TABLE.filter(pl.col("paid_at") >= TEST_FROM),
)
MISTYPED = PAST.head(1).with_columns(pl.col("paid_at").dt.replace(year=2062))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    prepared = prepare_frame(TABLE, directory, **ROLES, core_features_only=True)
    return prepared, train_models_locally(
        prepared, directory / "store", ["logistic", "xgboost", "ensemble"]
    )


@pytest.fixture(scope="module")
def bundle(run):
    return ModelBundle.load(run[1]["xgboost"].bundle_folder)


@pytest.fixture(scope="module")
def expected(run):
    """The benchmark's predictions for LATEST."""
    return get_benchmark_scores(run, "xgboost")


def get_benchmark_scores(run, name):
    prepared, test = run[0], run[0].split.test
    return run[1][name].probabilities[test][np.argsort(prepared.frame[ROW].gather(test))]


def assert_scores(scores, expected):
    np.testing.assert_allclose(scores[PROBABILITY], expected, rtol=1e-6)


def replace_source(bundle, source):
    return replace(bundle, dataset=bundle.dataset.model_copy(update={"source": str(source)}))


@pytest.mark.parametrize("name", ["logistic", "xgboost", "ensemble"])
def test_a_row_scores_as_in_the_benchmark_alone_and_shuffled(run, name):
    scorer, expected = Scorer.load(run[1][name].bundle_folder), get_benchmark_scores(run, name)
    order = np.random.default_rng(0).permutation(len(LATEST))
    batch = scorer.score(LATEST[order].drop("fraud"))
    assert_scores(batch, expected[order])
    for index in [*range(5), *np.flatnonzero(batch["decision"] == "review")[:5].tolist()]:
        assert_frame_equal(scorer.score(LATEST[order[index : index + 1]]), batch[index])


@pytest.mark.parametrize("with_id", [True, False])
@pytest.mark.parametrize("history", [PAST, TABLE, TABLE.head(len(PAST) + 99).reverse()])
def test_no_row_counts_twice_however_the_history_overlaps(bundle, expected, history, with_id):
    rows = LATEST if with_id else LATEST.drop("payment")
    assert_scores(Scorer(bundle, history).score(rows), expected)


def test_a_row_sent_twice_counts_once(bundle, expected):
    assert_scores(Scorer(bundle, PAST).score(pl.concat([LATEST] * 2)), np.tile(expected, 2))


def test_a_history_loaded_twice_counts_once_and_keeps_its_frauds(bundle, expected):
    twice = pl.concat([PAST.with_columns(fraud=0 * pl.col("fraud")), PAST, PAST.tail(99)])
    assert_scores(Scorer(bundle, twice).score(LATEST), expected)


def test_an_amended_row_replaces_its_older_self(bundle):
    amended = LATEST.with_columns(pl.col("amount") + 1)
    assert_frame_equal(Scorer(bundle, TABLE).score(amended), Scorer(bundle, PAST).score(amended))


def test_ids_that_restart_in_the_new_file_remove_no_history(bundle, expected):
    renumbered = LATEST.with_columns(payment=pl.int_range(pl.len()))
    assert_scores(Scorer(bundle, PAST).score(renumbered), expected)


def test_labels_in_the_scored_rows_count_only_after_their_delay(bundle, expected):
    scores = Scorer(bundle, PAST).score(LATEST.with_columns(fraud=1))[PROBABILITY].to_numpy()
    early = (LATEST["paid_at"] < TEST_FROM + timedelta(days=2)).to_numpy()
    np.testing.assert_allclose(scores[early], expected[early], rtol=1e-6)
    assert not np.allclose(scores[~early], expected[~early])


def test_with_no_history_it_refuses_unless_the_rows_are_all_there_is(bundle, expected, tmp_path):
    moved = replace_source(bundle, tmp_path / "gone.parquet")
    with pytest.raises(InputError, match=r"gone\.parquet.*--history.*--no-history"):
        Scorer(moved).score(LATEST)
    assert_scores(Scorer(moved, no_history=True).score(TABLE).tail(len(LATEST)), expected)


@pytest.mark.parametrize(
    ("history", "rows", "message"),
    [
        (PAST, LATEST.tail(50), r"stale: it ends at 2026-02-19.*--allow-stale"),
        (PAST, pl.concat([LATEST.head(9), LATEST.tail(9)]), "stale"),
        (pl.concat([PAST, MISTYPED]), LATEST.tail(50), "stale: it ends at 2026-02-19"),
        (LATEST, PAST.head(50), "begins after"),
        (PAST.clear(), LATEST, "no rows"),
        (PAST.drop("fraud"), LATEST, "'fraud' has no values"),
        (PAST.drop("shop"), LATEST, "no column 'shop'"),
        (PAST, LATEST.head(120).with_columns(card=pl.format("c{}", "card")), "none of the"),
    ],
)
def test_a_history_that_cannot_serve_the_rows_is_refused(bundle, history, rows, message):
    with pytest.raises(InputError, match=message):
        Scorer(bundle, history).score(rows)


def test_a_stale_history_can_be_allowed(bundle):
    assert len(Scorer(bundle, PAST, allow_stale=True).score(LATEST.tail(50))) == 50


def test_a_long_lived_scorer_picks_up_a_newer_export(bundle, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(history_loader, "RECHECK_SECONDS", 0)
    source = tmp_path / "history.parquet"
    pl.concat([PAST, MISTYPED]).write_parquet(source)
    scorer = Scorer(bundle, source)
    assert_scores(scorer.score(LATEST.head(1)), expected[:1])
    source.write_bytes(b"half written")
    assert_scores(scorer.score(LATEST.head(1)), expected[:1])
    TABLE.head(-1).write_parquet(source)
    assert_scores(scorer.score(LATEST.tail(1)), expected[-1:])


def test_pandas_rows_score_the_same_in_any_types_and_order(bundle, expected):
    rows = LATEST.to_pandas().astype({"card": "Int64", "shop": "category", "channel": object})
    rows = rows.assign(paid_at=rows["paid_at"].astype(str), extra=object(), weight="n/a")
    rows["distance"] = rows["distance"].astype(object).where(rows["distance"].notna(), pd.NA)
    assert_scores(Scorer(bundle).score(rows.rename(columns=str.upper).iloc[:, ::-1]), expected)


def test_new_accounts_and_values_and_no_rows_at_all_are_fine(bundle):
    scorer = Scorer(bundle)
    odd = LATEST.head(2).with_columns(
        card=pl.Series([None, 7]), channel=pl.lit("pigeon"), amount=None
    )
    assert scorer.score(odd)[PROBABILITY].is_between(0, 1, closed="none").all()
    assert scorer.score(LATEST.clear()).schema == scorer.score(odd).schema


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_scored_in_small_parts_equals_one_call(bundle, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(spool, "VALUES_PER_BATCH", 2800)
    monkeypatch.setattr(partitions, "VALUES_PER_PARTITION", 12_000)
    rows, scorer = LATEST.sample(fraction=1, shuffle=True, seed=0), Scorer(bundle, PAST)
    getattr(rows, f"write_{suffix}")(tmp_path / f"in.{suffix}")
    out, steps = tmp_path / f"out.{suffix}", []
    scored = score_file(scorer, tmp_path / f"in.{suffix}", out, progress=lambda *s: steps.append(s))

    written, single_call = getattr(pl, f"read_{suffix}")(out), scorer.score(rows)
    assert written.columns == [*rows.columns, *single_call.columns, "model_version"]
    assert written["payment"].equals(rows["payment"])
    assert_frame_equal(written[single_call.columns], single_call)
    assert set(written["model_version"]) == {f"payments/xgboost@{bundle.sha256[:12]}"}
    assert sum(scored.decision_counts.values()) == len(rows)
    assert [message for _, message in steps].count("scoring by shop") > 1
    assert [fraction for fraction, _ in steps] == sorted(fraction for fraction, _ in steps)


def test_a_bad_cell_names_its_row_and_leaves_the_old_output(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "VALUES_PER_BATCH", 2800)
    amounts = LATEST["amount"].cast(pl.String).scatter(299, "a lot")
    LATEST.with_columns(amounts).write_csv(tmp_path / "in.csv")
    (tmp_path / "out.csv").write_text("yesterday")
    with pytest.raises(InputError, match="'amount', row 300"):
        score_file(Scorer(bundle), tmp_path / "in.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "yesterday"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(("out", "message"), [("in.csv", "another name"), ("out.txt", r"\.csv or")])
def test_an_output_that_cannot_be_right_is_refused(bundle, tmp_path, out, message):
    LATEST.write_csv(tmp_path / "in.csv")
    with pytest.raises(InputError, match=message):
        score_file(Scorer(bundle), tmp_path / "in.csv", tmp_path / out)


@pytest.mark.parametrize("source", ["table", "table/*.csv", "**/day-*.csv"])
def test_an_output_may_not_join_the_table_that_nights_learn_from(bundle, tmp_path, source):
    LATEST.write_csv(tmp_path / "in.csv")
    scorer = Scorer(replace_source(bundle, tmp_path / source), PAST)
    with pytest.raises(InputError, match="another name or directory"):
        score_file(scorer, tmp_path / "in.csv", tmp_path / "table" / "day-scores.csv")
    score_file(scorer, tmp_path / "in.csv", tmp_path / "table-scores" / "out.csv")


def test_csv_keeps_formulas_as_text_and_the_users_own_columns(bundle, tmp_path):
    values = ["=1+1", "@SUM(A1)", "+1+cmd", " -2-3", "\t=x", "-12.5", "-1,5", "a=b"]
    rows = LATEST.head(len(values)).with_columns(pl.Series("=note", values), decision=pl.lit("own"))
    rows.write_csv(tmp_path / "in.csv")
    score_file(Scorer(bundle), tmp_path / "in.csv", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        written = list(csv.DictReader(file))
    assert [row["'=note"] for row in written] == [f"'{cell}" for cell in values[:5]] + values[5:]
    assert {row["input_decision"] for row in written} == {"own"}


def test_a_file_saved_another_way_is_read_by_the_keys_given_for_it(bundle, expected, tmp_path):
    rows = LATEST.with_columns(note=pl.lit("café"))
    text = rows.write_csv(separator=";", decimal_comma=True, datetime_format="%d/%m/%Y %H:%M")
    (tmp_path / "in.csv").write_text(text, encoding="cp1252")
    score_file(Scorer(bundle, encoding="cp1252"), tmp_path / "in.csv", tmp_path / "out.csv")
    assert_scores(pl.read_csv(tmp_path / "out.csv"), expected)


def test_a_file_with_a_header_alone_gives_one_too(bundle, tmp_path):
    LATEST.clear().write_csv(tmp_path / "in.csv")
    score_file(Scorer(bundle), tmp_path / "in.csv", tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv")[PROBABILITY].is_empty()


def test_reported_frauds_count_from_their_report(tmp_path):
    reported = pl.col("paid_at") + pl.duration(hours=pl.col("payment") % 90)
    TABLE.filter(fraud=1).select("payment", reported=reported).write_csv(tmp_path / "reports.csv")
    keys = ROLES | {"label": None, "reports": str(tmp_path / "reports.csv")}
    prepared = prepare_frame(TABLE.drop("fraud"), tmp_path, **keys)
    run = prepared, train_models_locally(prepared, tmp_path / "store", ["logistic"])
    scorer = Scorer.load(run[1]["logistic"].bundle_folder)
    assert_scores(scorer.score(LATEST.drop("fraud")), get_benchmark_scores(run, "logistic"))


def test_a_model_with_no_accounts_needs_neither_source_nor_label(tmp_path):
    prepared = prepare_frame(TABLE, tmp_path, **ROLES | {"entities": ()})
    run = prepared, train_models_locally(prepared, tmp_path / "store", ["logistic"])
    (tmp_path / "payments.parquet").unlink()
    LATEST.with_columns(fraud=pl.lit("pending")).write_csv(tmp_path / "in.csv")
    scorer = Scorer.load(run[1]["logistic"].bundle_folder)
    score_file(scorer, tmp_path / "in.csv", tmp_path / "out.parquet")
    assert_scores(pl.read_parquet(tmp_path / "out.parquet"), get_benchmark_scores(run, "logistic"))
