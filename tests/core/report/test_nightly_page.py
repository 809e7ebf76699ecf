import polars as pl

from benchmarks.bad_days import inject_fault
from fraud_core.nightly.status import ModelStatus
from fraud_core.report.nightly import render_history_page, render_run_markdown
from tests.support.browser import PHONE, open_page
from tests.support.streams import Feed, generate_payments, get_date

MARKUP = "<script>alert(1)</script> [x](y)"
CARD = "4111111111111111"


def test_the_history_page_shows_each_run_and_keeps_text_as_text(tmp_path, home):
    card = pl.col("card").replace("c1", CARD)
    rows = generate_payments().with_columns(card).rename({"shop": MARKUP})
    feed = Feed(tmp_path, rows, entities=["card", MARKUP])
    feed.run_retraining(24)
    assert "Version 1 is the champion" in render_history_page(ModelStatus.load("cards"))
    feed.run_retraining(25)
    feed.rows = inject_fault(rows, feed.dataset, "a column gone empty", get_date(25))
    invalid = feed.run_retraining(26)
    (file := tmp_path / "nightly.html").write_text(render_history_page(ModelStatus.load("cards")))

    with open_page(file, PHONE) as visit:
        text = visit.page.inner_text("main")
        assert visit.page.locator("img.chart").count() == 4
        assert (visit.errors, visit.external_requests, visit.has_horizontal_overflow()) == (
            [],
            [],
            False,
        )

    assert f"{MARKUP} is 100% empty" in text
    assert all(str(get_date(number)) in text for number in (24, 25, 26))
    assert "<script" not in render_run_markdown(invalid) and "[x]" not in render_run_markdown(
        invalid
    )
    state = [path for path in (home / "nightly").rglob("*") if path.is_file()]
    assert not any(CARD.encode() in path.read_bytes() for path in [file, *state])


def test_the_page_has_the_current_champions_metrics_after_a_promotion_and_a_rollback(tmp_path):
    feed = Feed(tmp_path, generate_payments(new_pattern_from=22), entities=None)
    feed.run_retraining(24)
    record = feed.run_retraining(38)
    old, new = (
        f"<strong>{metrics['average_precision'].value:.3f}</strong>"
        for metrics in (record.performance, record.gate.challenger)
    )

    page, markdown = render_history_page(ModelStatus.load("cards")), render_run_markdown(record)
    assert new in page and old not in page and "Version 2 on the" in page
    assert "Previous champion, version 1" in markdown and "New champion, version 2" in markdown

    with feed.lock_model() as manager:
        manager.roll_back("Too many alerts")
    page = render_history_page(ModelStatus.load("cards"))
    assert old in page and new not in page and "Version 1 is the champion" in page
    assert "Rolled back from version 2 to version 1. Reason: Too many alerts" in page
