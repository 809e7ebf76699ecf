"""Real models, compared and reported on a table with a planted cause, card number and markup."""

import base64
import copy
import re
import shlex
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score

from fraud_core.compare import compare
from fraud_core.comparison import INCUMBENT, SkippedModel
from fraud_core.data.describe import load_dataset
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import InputError
from fraud_core.prepare import Prepared, prepare
from fraud_core.report import summary
from fraud_core.report.files import write_results
from fraud_core.report.formatting import sanitize_text
from fraud_core.report.html import render_report
from fraud_core.report.markdown import render_leaderboard_markdown
from fraud_core.report.model_cards import (
    MAX_CHARACTERS,
    _truncate_digest,
    format_repeat_command,
    render_model_card,
)
from fraud_core.store import Store
from tests.support.browser import DESKTOP, PHONE, assert_section_links_work, open_page
from tests.support.comparisons import (
    CARD_NUMBER,
    MARKUP_PAYLOAD,
    ROLES,
    SIGNAL_COLUMN,
    generate_payments,
    make_stub_model,
    render_leaderboard_text,
    run_comparison,
)

A4_PRINTABLE = {"width": 688, "height": 1016}


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    directory = tmp_path_factory.mktemp("payments")
    real = run_comparison(generate_payments(), directory, ["logistic", "xgboost"], **ROLES)
    skipped = [
        SkippedModel("gru", f"no such column {MARKUP_PAYLOAD} in {CARD_NUMBER}", failed=True)
    ]
    return compare(real.prepared, list(real.models.values()), skipped)


@pytest.fixture(scope="module")
def output_directory(comparison, tmp_path_factory):
    directory = tmp_path_factory.mktemp("out")
    write_results(comparison, directory)
    return directory


def compare_with_options(comparison, **keys):
    prepared = copy.copy(comparison.prepared)
    prepared.dataset = prepared.dataset.model_copy(update=keys)
    return compare(prepared, list(comparison.models.values()))


def join_warnings(comparison):
    return " ".join(
        note.text for note in summary.collect_diagnostics(comparison) if note.is_warning
    )


def test_the_leaderboard_can_be_recomputed_from_the_predictions_and_the_source(output_directory):
    leaderboard = pl.read_csv(output_directory / "leaderboard.csv")
    predictions = pl.read_parquet(output_directory / "predictions.parquet")
    source = generate_payments()[predictions["row"]]
    assert predictions.columns == ["row", "label", "logistic", "xgboost"]
    assert predictions["label"].to_list() == source["fraud"].to_list()
    assert leaderboard["model"].to_list() == ["logistic", "xgboost", INCUMBENT]
    assert leaderboard["recommended"].sum() == 1
    for line in leaderboard.iter_rows(named=True):
        scores = source["old_score"] if line["model"] == INCUMBENT else predictions[line["model"]]
        expected = average_precision_score(source["fraud"], scores)
        assert line["average_precision"] == pytest.approx(expected)
        assert line["average_precision_low"] < expected < line["average_precision_high"]
    metrics = (
        "auroc recall_at_1pct_fpr recall_at_01pct_fpr brier brier_skill log_loss ece mean_ratio"
    )
    columns = [metric + end for metric in metrics.split() for end in ("", "_low", "_high")]
    assert (
        not leaderboard[:2]
        .select(*columns, "fit_seconds", "score_seconds")
        .null_count()
        .sum_horizontal()[0]
    )


def test_the_incumbent_gets_as_many_alerts_as_the_policy(comparison):
    alert_count = np.count_nonzero(comparison.actions)
    baseline, labels = comparison.results[INCUMBENT], comparison.test_set.labels
    caught = labels[np.argsort(-baseline.scores)[:alert_count]].sum()
    assert baseline.metrics["recall_at_same_alerts"].value == pytest.approx(caught / labels.sum())
    recall = labels[comparison.actions > 0].sum() / labels.sum()
    assert (
        f"With the same {alert_count} alerts as the incumbent, the policy catches {recall:.1%} of "
        f"frauds against {caught / labels.sum():.1%} (a significant gain)"
    ) in render_leaderboard_text(comparison)
    assert "Recall at same alerts" not in render_report(comparison)


def test_an_incumbent_with_tied_scores_is_shown_with_its_own_alert_count(comparison):
    incumbent = comparison.results[INCUMBENT]
    is_flagged = incumbent.scores > np.quantile(incumbent.scores, 0.7)
    results = comparison.results | {INCUMBENT: replace(incumbent, scores=is_flagged * 1.0)}
    text = render_leaderboard_text(replace(comparison, results=results))
    assert f"alerts against the incumbent's {is_flagged.sum()}," in text
    assert "significant" not in text


def test_a_notebook_shows_the_leaderboard_with_text_escaped(comparison):
    html = comparison._repr_html_()
    for result in comparison.results.values():
        assert f"<td>{result.metrics['average_precision']}</td>" in html
        assert result.title in repr(comparison)
    assert "&lt;img src=x" in html
    assert "<img" not in html
    assert CARD_NUMBER not in html + repr(comparison)


def test_card_precision_follows_the_handbook_where_a_day_has_enough_accounts(comparison):
    rows = generate_payments()[comparison.predictions["row"]].with_columns(
        comparison.predictions["logistic"]
    )
    caught, daily = [], []
    for day in rows.with_columns(pl.col("time").dt.date()).sort("time").partition_by("time"):
        cards = day.filter(~pl.col("card").is_in(caught)).group_by("card").max()
        found = cards.top_k(100, by="logistic").filter(fraud=1)["card"].to_list()
        caught, daily = caught + found, [*daily, len(found) / 100]
    assert comparison.figures("logistic")["card_precision_at_100"] == pytest.approx(np.mean(daily))
    assert (
        comparison.test_set.compute_card_precision(
            [comparison.test_set.weights], "card", "UTC", k=200
        )
        == []
    )


def test_the_selection_does_not_use_the_test_rows(comparison):
    logistic, split = comparison.models["logistic"], comparison.prepared.split
    perfect_on_test = logistic.probabilities.copy()
    perfect_on_test[split.test] = np.where(comparison.test_set.labels, 0.9, 0.01)
    challenger = make_stub_model(logistic, "gru", perfect_on_test)
    both = compare(comparison.prepared, [challenger, logistic])
    assert both.recommended == "logistic"
    assert (
        "Ahead of it in average precision on the test rows: GRU by"
        in summary.describe_ranking(both)[1]
    )


@pytest.mark.parametrize(
    ("power", "words"), [(1.0, "did not measurably help"), (0.1, "helped"), (9.0, "did harm")]
)
def test_it_says_whether_system_one_helped_and_names_its_base(comparison, power, words):
    tree, frame = comparison.models["xgboost"], comparison.prepared.frame
    scores = tree.probabilities ** np.where(frame["fraud"] == 1, power, 1)
    stacked = make_stub_model(tree, "system_one", scores, base="makers/tiny-encoder")
    both = compare(comparison.prepared, [tree, stacked])
    assert f"System One, built on makers/tiny-encoder, {words}" in render_leaderboard_markdown(both)
    assert both.leaderboard["base"].to_list() == [None, "makers/tiny-encoder", None]


def test_failures_disparities_and_flawed_scores_are_warnings(comparison):
    assert "gru failed" in join_warnings(comparison)
    assert "whose region is north are flagged" in join_warnings(comparison)
    model, frame = comparison.models["logistic"], comparison.prepared.frame
    true_probabilities = 1 / (1 + np.exp(5.5 - 2 * frame[SIGNAL_COLUMN].to_numpy()))
    calibrated = compare(
        comparison.prepared, [make_stub_model(model, "logistic", true_probabilities)]
    )
    for scores, words in [
        (np.full(len(frame), 0.05), "not clearly better than chance"),
        (model.probabilities / 3, "miscalibrated"),
        (np.where(frame["fraud"] == 1, 0.99, 0.001), "rare without a leak"),
    ]:
        flawed = compare(comparison.prepared, [make_stub_model(model, "logistic", scores)])
        assert words in join_warnings(flawed)
        assert words not in join_warnings(calibrated)


def test_no_finished_model_is_one_line_with_the_causes(comparison):
    with pytest.raises(InputError, match=r"No model finished.*gru: no accounts"):
        compare(comparison.prepared, [], [SkippedModel("gru", "no accounts")])


def test_hindsight_is_marked_in_every_output(comparison, output_directory, tmp_path):
    with_lookahead = compare_with_options(comparison, hindsight=True)
    write_results(with_lookahead, tmp_path)
    for name in ("report.html", "leaderboard.md", "cards/xgboost.md"):
        assert "Hindsight data" in (tmp_path / name).read_text()
        assert "Hindsight data" not in (output_directory / name).read_text()
    for name in ("leaderboard.csv", "differences.csv"):
        assert pl.read_csv(tmp_path / name)["hindsight"].all()
    assert pl.read_parquet_metadata(tmp_path / "predictions.parquet")["hindsight"] == "true"
    assert "Hindsight data" in render_leaderboard_text(with_lookahead)


def test_the_card_number_is_in_no_result_and_no_model(comparison, output_directory):
    directories = [output_directory, *(model.bundle_folder for model in comparison.models.values())]
    files = [path.read_bytes() for f in directories for path in f.rglob("*") if path.is_file()]
    charts = re.findall(r'base64,([^"]+)', (output_directory / "report.html").read_text())
    assert len(charts) == 8
    for content in [
        *files,
        *map(base64.b64decode, charts),
        render_leaderboard_text(comparison).encode(),
    ]:
        assert CARD_NUMBER.encode() not in content


def test_markup_stays_text_in_the_terminal_and_in_markdown(comparison, output_directory):
    assert MARKUP_PAYLOAD in render_leaderboard_text(comparison)
    for name in ("leaderboard.md", "cards/logistic.md"):
        assert "onerror" in (output_directory / name).read_text()
        assert "<img" not in (output_directory / name).read_text()


def test_a_cards_command_describes_the_same_dataset(comparison):
    seeded = {name: copy.copy(model) for name, model in comparison.models.items()}
    seeded[comparison.recommended].seed = 7
    _, _, source, *options = shlex.split(format_repeat_command(replace(comparison, models=seeded)))
    keys = {k[2:].replace("-", "_"): v for k, v in zip(options[::2], options[1::2], strict=True)}
    assert keys.pop("seed") == "7"
    assert keys.pop("models") == "logistic,xgboost"
    assert load_dataset(source, **keys) == comparison.dataset


def test_a_card_prints_a_dataset_file_for_keys_that_have_no_option(comparison, tmp_path):
    changed = compare_with_options(comparison, derived={"double": "amount * 2"})
    *file_lines, command = format_repeat_command(changed).splitlines()
    (tmp_path / "dataset.toml").write_text("\n".join(file_lines))
    assert command == "fraudflow benchmark dataset.toml --models logistic,xgboost"
    assert load_dataset(tmp_path / "dataset.toml") == changed.dataset


def test_a_card_holds_no_password_and_fits_the_registry(comparison):
    remote = compare_with_options(comparison, source="https://ann:hunter2@host/p.csv?token=hunter2")
    remote.prepared.diagnostics = [
        Diagnostic(f"Column {n} is a leak. " * 9, is_warning=True) for n in range(99)
    ]
    card = render_model_card(remote, "xgboost")
    assert "@host/p.csv" in card
    assert "hunter2" not in card
    assert comparison.prepared.digest[:11] in card
    assert sanitize_text(_truncate_digest("1" * 64)) == "1" * 11
    assert len(card) <= MAX_CHARACTERS


def test_published_results_are_shown_only_for_a_complete_dataset(
    comparison, shared_data, monkeypatch
):
    monkeypatch.setenv("FRAUDFLOW_DATA", str(shared_data))
    store = Store()
    prepared = Prepared.open(prepare(load_dataset("fdb:ccfraud"), store))
    model = make_stub_model(
        comparison.models["logistic"], "logistic", np.full(len(prepared.frame), 0.01)
    )
    model.policy = model.policy.model_copy(update={"amount": None})
    whole = compare(prepared, [model])
    assert "| Published: H2O | \N{EN DASH} | 0.992 | 85.3% |" in render_leaderboard_markdown(whole)
    assert "Published: H2O" in render_report(whole)
    assert "H2O" in render_leaderboard_text(whole)
    assert format_repeat_command(whole) == "fraudflow benchmark fdb:ccfraud --models logistic"
    assert "H2O" not in render_leaderboard_text(
        compare_with_options(comparison, source="fdb:ccfraud")
    )


def test_a_plain_weighted_table_gets_a_report_with_its_costs_marked_as_assumed(tmp_path):
    table = generate_payments(2000).select(
        SIGNAL_COLUMN, "fraud", stands_for=10 - 9 * pl.col("fraud")
    )
    plain = run_comparison(table, tmp_path, ["logistic"], label="fraud", weight="stands_for")
    rows = table[plain.predictions["row"]]
    expected = average_precision_score(
        rows["fraud"], plain.predictions["logistic"], sample_weight=rows["stands_for"]
    )
    assert plain.figures("logistic")["average_precision"] == pytest.approx(expected)
    assert plain.differences.is_empty()
    page = render_report(plain)
    assert "after assumed costs" in page
    assert "The test rows hold only" in page
    assert not re.search(r"\b(nan|None|inf)\b", re.sub(r'base64,[^"]+', "", page))


@pytest.mark.integration
def test_the_report_fits_desktop_phone_and_print_viewports(comparison, output_directory):
    with open_page(output_directory / "report.html") as visit:
        page = visit.page
        answer = page.locator("#answer")
        assert comparison.results[comparison.recommended].title in page.inner_text("h1")
        assert "gru failed" in answer.inner_text()
        assert answer.bounding_box()["height"] < DESKTOP["height"]
        for text in ("Decision rule. Review when probability", "Test dates: 2025-04-0", "approval"):
            assert text in answer.inner_text()
        assert page.locator(".bars > span").first.inner_text() == SIGNAL_COLUMN
        assert MARKUP_PAYLOAD in page.inner_text("#segments")
        assert page.locator("script, img:not(.chart), .bars b").count() == 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

        assert_section_links_work(page)

        page.set_viewport_size(PHONE)
        assert not visit.has_horizontal_overflow()
        assert page.locator(".chart").first.bounding_box()["width"] > 0.85 * PHONE["width"]

        page.set_viewport_size(A4_PRINTABLE)
        page.emulate_media(media="print")
        assert not visit.has_horizontal_overflow()
        assert page.evaluate("[...document.querySelectorAll('dd')].every(d => d.checkVisibility())")
        assert 3 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 10
    assert visit.errors == []
    assert visit.requests == [(output_directory / "report.html").as_uri()]
