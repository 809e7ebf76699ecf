"""Checks on the deployments that a user's Prefect server already has."""

from types import SimpleNamespace
from unittest import mock

import pytest
from prefect.client.orchestration import SyncPrefectClient

from deployments import definitions
from fraud_core.errors import InputError


def test_a_pool_with_another_projects_deployment_is_refused(monkeypatch):
    client = mock.create_autospec(SyncPrefectClient, instance=True)
    client.__enter__.return_value, client.__exit__.return_value = client, None
    client.read_deployments.return_value = [
        SimpleNamespace(work_pool_name="cpu", entrypoint="flows.benchmark.benchmark"),
        SimpleNamespace(work_pool_name="gpu", entrypoint="etl.py:main"),
    ]
    monkeypatch.setattr(definitions, "get_client", lambda sync_client: client)

    definitions.require_unshared_pools(["cpu"])
    with pytest.raises(InputError, match="pool gpu has another project's deployment"):
        definitions.require_unshared_pools(["cpu", "gpu"])
