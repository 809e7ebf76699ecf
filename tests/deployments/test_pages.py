"""The pages that a run links to, in a real browser at 1280 px."""

import re

import polars as pl
import pytest
from playwright.sync_api import expect

from tests.support import streams
from tests.support.browser import DESKTOP, assert_section_links_work, open_page

pytestmark = pytest.mark.integration

TIMEOUT_MS = 120_000
TITLES = ("Logistic regression", "XGBoost")
CHART_TEST_ID = "experiment-view-compare-runs-card"

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def page():
    with open_page("about:blank") as visit:
        visit.page.set_default_timeout(TIMEOUT_MS)
        yield visit.page
    assert not visit.external_requests
    # MLflow's UI detects a server's optional features from requests that fail.
    # Prefect's run graph throws if its page is left before it is drawn.
    ignored = ("Failed to load resource", "ResizeObserver loop", "assets/flow-run-graph")
    ignored += ("Blocked script execution",)  # Playwright's own, in the sandboxed report.
    assert not [error for error in visit.errors if not any(part in error for part in ignored)]


def read_printed_links(stack, run_id):
    return dict(re.findall(r"^([\w ]+): (http\S+)$", stack.read_run_log(run_id), re.MULTILINE))


def list_child_runs(stack, experiment_name):
    experiment_id = stack.mlflow.get_experiment_by_name(experiment_name).experiment_id
    runs = stack.mlflow.search_runs([experiment_id])
    return [run for run in runs if "mlflow.parentRunId" in run.data.tags]


@pytest.fixture(scope="module")
def links(stack, watched_run):
    return read_printed_links(stack, watched_run)


def test_the_models_link_shows_the_recommendation_and_the_intervals(page, stack, links):
    page.goto(links["Models in MLflow"])

    runs = list_child_runs(stack, "watched")
    assert sorted(run.data.tags["recommended"] for run in runs) == ["no", "yes"]
    for run in runs:
        metrics = run.data.metrics
        low, high = (metrics[f"with_interval/average_precision_{end}"] for end in ("low", "high"))
        interval = f"{metrics['average_precision']:.3f} ({low:.3f} to {high:.3f})"
        for text in (run.info.run_name, run.data.tags["recommended"], interval):
            expect(page.get_by_text(text, exact=True).first).to_be_in_viewport(ratio=0.7)

    page.get_by_role("checkbox", name="Select all runs").check()
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
    for run in runs:
        auroc = str(round(run.data.metrics["auroc"], 3))
        expect(page.get_by_text(auroc, exact=True).first).to_be_visible()


def test_the_charts_link_shows_the_calibration_maps_side_by_side(page, links):
    page.goto(links["Charts in MLflow"])

    images = page.get_by_test_id(CHART_TEST_ID).first.locator("img")
    expect(images).to_have_count(2)
    for image in images.all():
        expect(image).to_be_in_viewport(ratio=0.9)
    first, second = (image.bounding_box() for image in images.all())
    assert first["y"] == second["y"]
    assert first["width"] == pytest.approx(second["width"], abs=2)
    assert first["width"] > 180

    page.get_by_text(re.compile(r"^watched, \d")).first.click()  # The Views menu.
    page.get_by_text(re.compile(": training/")).click()
    expect(page).to_have_url(re.compile("searchFilter=.*training"))
    page.goto(f"{page.url}&compareRunsMode=CHART")
    chart = page.get_by_test_id(CHART_TEST_ID).filter(has_text="training/").first
    expect(chart).to_contain_text("XGBoost")
    expect(chart).not_to_contain_text("Logistic")  # It has no training curve.


def test_the_calibration_link_shows_every_models_map(page, links):
    page.goto(links["Calibration maps"])
    for title in TITLES:
        image = page.get_by_alt_text(f"predicted fraud rate for {title}")
        expect(image).to_be_in_viewport(ratio=1)
        assert image.bounding_box()["width"] > DESKTOP["width"] / 3


def test_after_signing_in_the_prefect_run_leads_to_the_report(page, stack, watched_run):
    page.goto(f"{stack.prefect_url}/runs/flow-run/{watched_run}")
    page.get_by_placeholder("admin:pass").fill((stack.home / "secret").read_text())
    page.get_by_role("button", name="Login").click()

    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="leaderboard-watched").click()
    for title in TITLES:
        expect(page.get_by_role("table")).to_contain_text(title)
    response = page.goto(page.get_by_role("link", name="Report", exact=True).get_attribute("href"))

    assert response.headers["content-security-policy"].startswith("sandbox;")
    expect(page.get_by_role("heading", level=1)).to_contain_text("recommended")
    expect(page.get_by_text("Decision rule.").first).to_be_in_viewport()
    assert page.locator("main").bounding_box()["width"] > 1000
    assert_section_links_work(page)


def test_the_backtest_deployment_writes_its_files_and_links_to_its_pages(page, stack, tmp_path):
    options = {"name": "walked", "entities": None, "test_from": "2025-03-13"}
    dataset = streams.write_dataset(tmp_path, streams.generate_payments(20, 150), **options)
    parameters = {"data": str(dataset), "period": "4d", "models": ["logistic"]}
    run_id = stack.start_run("backtest/walk-forward", **parameters, out=str(tmp_path / "out"))
    stack.wait_for_state(run_id, "COMPLETED")

    table = pl.read_csv(tmp_path / "out" / "backtest.csv")
    (run,) = list_child_runs(stack, "walked")
    curve = stack.mlflow.get_metric_history(run.info.run_id, "period/average_precision")
    assert [point.step for point in curve] == table["period"].to_list() == [1, 2]
    assert [point.value for point in curve] == pytest.approx(table["average_precision"].to_list())

    links = read_printed_links(stack, run_id)
    page.goto(links["Report"])
    expect(page.get_by_role("heading", level=1)).to_contain_text("retrained every 4d")
    page.goto(links["Charts in MLflow"])
    expect(page.get_by_test_id(CHART_TEST_ID).first).to_contain_text("period/average_precision")
