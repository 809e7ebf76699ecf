import contextlib

import pytest
from starlette.testclient import TestClient

from fraud_core.errors import InputError
from fraud_core.serving.app import Runtime, create_app
from fraud_core.serving.model_source import ModelDirectory
from fraud_core.serving.openapi import MAX_BATCH_SIZE, MAX_BODY_BYTES
from fraud_core.serving.server import run_server
from fraud_core.serving.service import ScoringService, ServiceOptions
from tests.support.serving import EVENTS, LABELS, assert_probabilities


@pytest.fixture
def options(served_run):
    return ServiceOptions(ModelDirectory(served_run.models["logistic"]), history=served_run.history)


@pytest.fixture
def runtime(options):
    runtime = Runtime()
    runtime.service = ScoringService(options, runtime.metrics)
    with contextlib.closing(runtime.service):
        yield runtime


def create_client(runtime, token=None):
    return TestClient(create_app(runtime, token), base_url="http://127.0.0.1:8000")


def test_the_response_has_the_shape_of_the_request(runtime, served_run):
    client = create_client(runtime)
    counts = client.post("/v1/labels", json=LABELS).json()
    assert counts["matched"] > 0 and sum(counts.values()) == len(LABELS)
    first = client.post("/v1/score", json=EVENTS[0]).json()
    rest = client.post("/v1/score", json=EVENTS[30:0:-1]).json()
    assert_probabilities([first, *rest[::-1]], served_run.expected["logistic"][:31])
    assert first["payment"] == EVENTS[0]["payment"]
    assert client.post("/v1/score", json=[]).json() == []

    operation = client.get("/openapi.json").json()["paths"]["/v1/score"]["post"]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    assert {*schema["oneOf"][0]["properties"], "payment"} == set(first)
    assert "swagger" in client.get("/docs").text
    metrics = client.get("/metrics").text
    assert 'fraudflow_request_seconds_count{path="/v1/score",status="200"} 3.0' in metrics
    assert f'role="champion",version="{first["model_version"]}"' in metrics


def test_an_invalid_request_gets_a_4xx_and_logs_nothing(runtime):
    client = create_client(runtime)
    cases = [
        ({"json": EVENTS[0] | {"amount": "secret"}}, 422, "'amount'"),
        ({"json": [EVENTS[0], 5]}, 422, "array of objects"),
        ({"json": {}}, 422, "missing"),
        ({"content": b'{"amount": secret}'}, 400, "line 1"),
        ({"content": b"[" * 100_000}, 400, "recursion"),
        ({"content": b'{"shop": "\xff"}'}, 400, "JSON"),
        ({"json": [EVENTS[0]] * (MAX_BATCH_SIZE + 1)}, 413, "1,000 items"),
        ({"content": b" " * (MAX_BODY_BYTES + 1)}, 413, "bytes"),
        ({"content": iter([b" " * MAX_BODY_BYTES] * 2)}, 413, "bytes"),
        ({"json": EVENTS[0], "headers": {"Content-Type": "text/plain"}}, 415, "application/json"),
        ({"json": EVENTS[0], "headers": {"Origin": "https://shop.example"}}, 403, "origin"),
        ({"json": EVENTS[0], "headers": {"Origin": "http://127.0.0.1:3000"}}, 403, "origin"),
        ({"json": EVENTS[0], "headers": {"Host": "shop.example:8000"}}, 403, "Host"),
    ]
    for request, status, text in cases:
        response = client.post("/v1/score", **request)
        assert (response.status_code, text in response.text) == (status, True), response.text
        assert "secret" not in response.text
    assert runtime.service.log.get_last_position() == 0
    own_page = {"Origin": "http://127.0.0.1:8000"}
    assert client.post("/v1/score", json=EVENTS[0], headers=own_page).status_code == 200


def test_with_a_token_only_probes_and_the_api_page_are_public(runtime):
    client = create_client(runtime, "s3cret")
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic s3cret"}):
        assert client.post("/v1/score", json=EVENTS[0], headers=headers).status_code == 401
        assert client.get("/metrics", headers=headers).status_code == 401
    assert client.get("/health/ready").status_code == 200
    headers = {"Authorization": "Bearer s3cret", "Host": "scoring.example"}
    assert client.post("/v1/score", json=EVENTS[0], headers=headers).status_code == 200


def test_a_starting_service_is_live_but_not_ready():
    client = create_client(Runtime())
    assert [client.get(f"/health/{name}").status_code for name in ("live", "ready")] == [200, 503]
    assert client.post("/v1/score", json=EVENTS[0]).status_code == 503


def test_another_host_needs_a_token(options, monkeypatch):
    monkeypatch.setattr("socket.create_server", None)  # Nothing may listen, whatever happens.
    with pytest.raises(InputError, match="FRAUDFLOW_API_TOKEN"):
        run_server(options, "0.0.0.0", 0)
