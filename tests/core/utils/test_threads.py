import os

import pytest

from fraud_core.utils import threads


@pytest.mark.parametrize(
    ("files", "user_variables", "expected_count"),
    [
        ({"cpu.max": "250000 100000\n"}, {}, "2"),
        ({"cpu.max": "50000 100000\n"}, {}, "1"),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, {}, "4"),
        ({"cpu.max": "400000 100000\n"}, {"OMP_NUM_THREADS": "3"}, "3"),
        ({"cpu.max": "max 100000\n"}, {}, None),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, {}, None),
    ],
)
def test_thread_counts_follow_the_quota(
    tmp_path, monkeypatch, files, user_variables, expected_count
):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(os, "environ", dict(user_variables))

    threads.configure_thread_defaults()

    assert set(map(os.environ.get, threads.THREAD_COUNT_VARIABLES)) == {expected_count}
    assert os.environ["OMP_WAIT_POLICY"] == "passive"


def test_the_users_wait_policy_is_kept(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    assert set(threads.get_wait_policy_variables()) == {"OPENBLAS_THREAD_TIMEOUT"}
