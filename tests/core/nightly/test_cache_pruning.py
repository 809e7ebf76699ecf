import os
import time

import pytest

from fraud_core.nightly.cache_pruning import prune_cache
from fraud_core.store import Store
from fraud_core.utils.cache_keys import compute_cache_key
from fraud_core.utils.manifest import write_manifest

KEY = "0123456789abcdef" * 2


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text)
    return directory


def prune_after_a_month(store, *directories):
    for directory in directories:
        os.utime(directory, (time.time() - 30 * 86_400,) * 2)
    return prune_cache(store)


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("prepared/2025-q1", {"x.csv": "a"}),
        ("prepared/2025.draft", {"x.csv": "a"}),
        (f"trained/{KEY}", {"x.csv": "a"}),
        (f"trained/{KEY}", {"manifest.json": '{"format": 1, "files": ["x.csv"]}', "x.csv": "a"}),
        (f"trained/{KEY}", {"manifest.json": "[]"}),
        (f"checkpoints/{KEY}", {"weights": "a"}),
    ],
)
def test_a_directory_that_fraudflow_did_not_write_is_kept(tmp_path, path, files):
    directory = write_files(tmp_path / path, files)
    before = sorted(tmp_path.rglob("*"))

    assert prune_after_a_month(Store(tmp_path), directory) == 0
    assert sorted(tmp_path.rglob("*")) == before


def test_only_unmodified_entries_and_unfinished_work_are_deleted(tmp_path, home):
    store = Store(tmp_path)
    entry, annotated = (
        store.get_or_create(
            compute_cache_key("prepared", n), lambda into: write_files(into, {"a": "1"})
        ).fetch()
        for n in range(2)
    )
    write_files(entry, {".DS_Store": ""})
    write_files(annotated, {"notes.txt": "mine"})
    saved_copy = write_files(tmp_path / "trained" / "best", {"a": "1"})
    write_manifest(saved_copy)
    unfinished = [
        write_files(tmp_path / "trained" / f"{KEY}.draft", {"a": "1"}),
        write_files(home / "cache" / "checkpoints" / KEY, {"a": "1"}),
    ]
    directories = [entry, annotated, saved_copy, *unfinished]

    assert prune_after_a_month(store, *directories) == 3
    assert [directory for directory in directories if directory.exists()] == [annotated, saved_copy]
