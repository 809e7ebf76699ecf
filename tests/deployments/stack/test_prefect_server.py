from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

pytestmark = pytest.mark.integration


def test_concurrent_submissions_need_no_retry_by_the_client(stack):
    deployment_id = stack.call_api("GET", "/deployments/name/benchmark/quick")["id"]
    token = stack.call_api("GET", "/csrf-token?client=browser")["token"]
    headers = {"Prefect-Csrf-Client": "browser", "Prefect-Csrf-Token": token}
    state = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2099-01-01T00:00:00Z"}}
    url = f"{stack.prefect_url}/api/deployments/{deployment_id}/create_flow_run"
    auth = tuple((stack.home / "secret").read_text().strip().split(":"))

    with (
        httpx.Client(auth=auth, headers=headers, timeout=120) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        responses = list(pool.map(lambda _: client.post(url, json={"state": state}), range(8)))

    run_ids = {response.json()["id"] for response in responses if response.is_success}
    for run_id in run_ids:
        stack.call_api("DELETE", f"/flow_runs/{run_id}")
    assert [response.status_code for response in responses] == [201] * 8
    assert len(run_ids) == 8
