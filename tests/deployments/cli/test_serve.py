import contextlib
import signal

import httpx
import numpy as np
import pytest

from benchmarks.serving_client import Client, run_service
from fraud_core.serving.event_log import open_log
from fraud_core.serving.log_reader import read_answers
from tasks.tracking.model_format import save_mlflow_model
from tasks.tracking.runs import get_mlflow_client
from tests.support.serving import EVENTS, LABELS, assert_probabilities
from tests.support.stack import Terminal, wait_until

pytestmark = pytest.mark.integration


def post_events(port, events):
    with contextlib.closing(Client(port)) as client:
        return [client.post_json("/v1/score", event) for event in events]


def test_scores_equal_the_benchmarks_through_a_kill_a_promotion_and_a_rollback(
    served_run, tmp_path
):
    registry = get_mlflow_client()
    registry.create_registered_model("payments")
    for name in ("xgboost", "logistic"):
        save_mlflow_model(served_run.models[name], tmp_path / name)
        registry.create_model_version("payments", (tmp_path / name).as_uri())
    registry.set_registered_model_alias("payments", "champion", "1")
    arguments = ["models:/payments@champion", "--history", served_run.history]
    arguments += ["--shadow", served_run.models["logistic"]]

    with run_service(*arguments) as (process, port):
        httpx.post(f"http://127.0.0.1:{port}/v1/labels", json=LABELS).raise_for_status()
        results = post_events(port, EVENTS[:100])
        process.kill()
    with run_service(*arguments) as (process, port):
        assert post_events(port, EVENTS[95:100]) == results[95:]
        for version in "21":
            registry.set_registered_model_alias("payments", "champion", version)

            def score_next_event(uri=f"models:/payments/{version} "):
                # Past this limit it retries the last event, so that some are left for the swap.
                if len(results) < len(EVENTS) - 60 * int(uri[-2]):
                    results.extend(post_events(port, EVENTS[len(results) :][:1]))
                else:
                    assert post_events(port, EVENTS[len(results) - 1 :][:1]) == results[-1:]
                return uri in httpx.get(f"http://127.0.0.1:{port}/metrics").text

            wait_until(score_next_event, 120, interval=0.02)
            results.extend(post_events(port, EVENTS[len(results) :][:30]))
            assert results[-1]["model_version"].startswith(f"models:/payments/{version} ")
        with contextlib.closing(open_log("payments")) as log:
            wait_until(lambda: read_answers(log)["shadow_probability"][-1], 120)
            shadow = read_answers(log)["shadow_probability"][100:]
    assert process.returncode == 0
    names = [
        "xgboost" if "xgboost" in result["model_version"] else "logistic" for result in results
    ]
    assert_probabilities(results, [served_run.expected[name][i] for i, name in enumerate(names)])
    np.testing.assert_allclose(
        shadow, served_run.expected["logistic"][100 : len(results)], atol=1e-6
    )


def test_replicas_agree_when_one_is_killed_and_the_server_restarts(served_run, redis_server):
    arguments = [served_run.models["xgboost"], "--history", served_run.history]
    arguments += ["--event-log", redis_server.url]
    results = []

    def post_in_turn(ports, count):
        for index in range(len(results), len(results) + count):
            results.extend(post_events(ports[index % len(ports)], EVENTS[index : index + 1]))

    with run_service(*arguments) as (_, port):
        url = f"http://127.0.0.1:{port}"
        httpx.post(f"{url}/v1/labels", json=LABELS).raise_for_status()
        with run_service(*arguments) as (process, other_port):
            post_in_turn([port, other_port], 60)
            assert post_events(other_port, EVENTS[:60]) == results
            process.send_signal(signal.SIGKILL)
        post_in_turn([port], 30)

        redis_server.kill()
        assert httpx.post(f"{url}/v1/score", json=EVENTS[90]).status_code == 503
        assert httpx.get(f"{url}/health/ready").status_code == 503
        redis_server.start()
        with run_service(*arguments) as (_, other_port):
            post_in_turn([port, other_port], 70)
    assert_probabilities(results, served_run.expected["xgboost"][:160])


def test_a_failed_start_ends_with_one_line(served_run, tmp_path):
    model = served_run.models["logistic"]
    failed = Terminal(tmp_path).run_fraudflow("serve", model, "--port", 0, "--history", "gone.csv")
    assert failed.returncode == 1
    assert "gone.csv" in failed.stderr and len(failed.stderr.splitlines()) == 1
