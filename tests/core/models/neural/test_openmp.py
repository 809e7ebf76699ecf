import os

import pytest

from fraud_core.models.neural.openmp import limit_openmp_spinning


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_the_spin_count_is_temporary_and_never_overrides_the_user(
    monkeypatch, environment, expected
):
    monkeypatch.setattr(os, "environ", dict(environment))
    with limit_openmp_spinning():
        assert os.environ.get("GOMP_SPINCOUNT") == expected
    assert os.environ == environment
