import pytest

from fraud_core.utils.atomic import (
    create_directory_atomically,
    write_atomically,
    write_text_atomically,
)


def test_a_failed_write_leaves_the_previous_file_and_nothing_else(tmp_path):
    path = tmp_path / ("x" * 255)
    write_text_atomically(path, "previous", mode=0o600)

    with pytest.raises(OSError, match="full"), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError("The disk is full")

    assert list(tmp_path.iterdir()) == [path]
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("previous", 0o600)


def test_a_directory_appears_complete_and_without_a_killed_attempts_files(tmp_path):
    (tmp_path / "entry.draft" / "stale").mkdir(parents=True)

    with create_directory_atomically(tmp_path / "entry") as temporary_directory:
        (temporary_directory / "file").touch()
        assert not (tmp_path / "entry").exists()

    assert sorted(path.name for path in tmp_path.rglob("*")) == ["entry", "file"]
