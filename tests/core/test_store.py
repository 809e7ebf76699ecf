import contextlib
import os
import subprocess
import sys
import threading
import traceback
from importlib.metadata import PackageNotFoundError

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

from fraud_core.errors import ChecksumError, InputError
from fraud_core.store import Store
from fraud_core.utils.cache_keys import compute_cache_key, get_code_version
from fraud_core.utils.manifest import MANIFEST_FILE

KEY = "kind/key"


def create_writer(text):
    def write_files(directory):
        (directory / "model").mkdir()
        (directory / "model" / "weights.txt").write_text(text)
        (directory / "result.txt").write_text(text)

    return write_files


def read_result(ref):
    return (ref.fetch() / "result.txt").read_text()


@pytest.fixture
def ftp_url(tmp_path):
    authorizer = DummyAuthorizer()
    authorizer.add_user("me", "hunter2", str(tmp_path), perm="elradfmw")
    handler = type("Handler", (FTPHandler,), {"authorizer": authorizer, "auth_failed_timeout": 0})
    server = FTPServer(("127.0.0.1", 0), handler, IOLoop())
    stopped = threading.Event()

    def serve_requests():
        while not stopped.is_set():
            server.ioloop.loop(timeout=0.01, blocking=False)

    thread = threading.Thread(target=serve_requests)
    thread.start()
    yield f"ftp://me:hunter2@127.0.0.1:{server.address[1]}/store"
    stopped.set()
    thread.join()
    server.close_all()


@pytest.fixture
def memory_url(tmp_path):
    return f"memory://{tmp_path.name}"


@pytest.fixture(params=["tmp_path", "memory_url", "ftp_url"])
def store(request):
    return Store(request.getfixturevalue(request.param))


@pytest.fixture
def switch_machine(tmp_path_factory, monkeypatch):
    """Return a function that switches to a home with nothing downloaded."""
    return lambda: monkeypatch.setenv("FRAUDFLOW_HOME", str(tmp_path_factory.mktemp("machine")))


def test_finished_work_is_reused_on_another_machine(store, switch_machine):
    first = store.get_or_create(KEY, create_writer("first"))
    switch_machine()
    assert store.get_or_create(KEY, create_writer("second")) == first
    assert (first.fetch() / "model" / "weights.txt").read_text() == "first"


def test_an_interrupted_write_leaves_no_entry(store):
    def write_and_fail(directory):
        create_writer("half")(directory)
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        store.get_or_create(KEY, write_and_fail)
    assert store.find(KEY) is None


@pytest.mark.parametrize("failing_name", ["result.txt", MANIFEST_FILE])
@pytest.mark.parametrize("error_type", [ConnectionError, ChecksumError], ids=["lost", "truncated"])
def test_an_incomplete_upload_is_not_found_and_is_rebuilt(
    memory_url, monkeypatch, failing_name, error_type
):
    store, put_file = Store(memory_url), MemoryFileSystem.put_file

    def put_file_or_fail(filesystem, local_path, remote_path):
        put_file(filesystem, local_path, remote_path)
        if remote_path.endswith(failing_name):
            if error_type is ConnectionError:
                raise ConnectionError("reset by peer")
            filesystem.pipe_file(remote_path, b"")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "put_file", put_file_or_fail)
        with pytest.raises((OSError, ChecksumError), match=f"reset by peer|{failing_name}"):
            store.get_or_create(KEY, create_writer("half"))

    assert fsspec.filesystem("memory").glob(f"{memory_url}/**/weights.txt")
    assert store.find(KEY) is None
    assert read_result(store.get_or_create(KEY, create_writer("whole"))) == "whole"


def test_a_worker_that_finishes_second_uses_the_first_result(memory_url, switch_machine):
    store, refs = Store(memory_url), []

    def write_slowly(directory):
        refs.append(store.get_or_create(KEY, create_writer("first")))
        create_writer("second")(directory)

    refs.append(store.get_or_create(KEY, write_slowly))
    switch_machine()
    assert list(map(read_result, refs)) == ["first", "first"]


def test_overlapping_uploads_of_one_key_both_stay_valid(memory_url, monkeypatch, switch_machine):
    store, refs, put_file = Store(memory_url), [], MemoryFileSystem.put_file

    def put_file_then_run_other_worker(filesystem, local_path, remote_path):
        put_file(filesystem, local_path, remote_path)
        monkeypatch.setattr(MemoryFileSystem, "put_file", put_file)
        refs.append(store.get_or_create(KEY, create_writer("inner")))

    monkeypatch.setattr(MemoryFileSystem, "put_file", put_file_then_run_other_worker)
    refs.append(store.get_or_create(KEY, create_writer("outer")))
    switch_machine()
    assert list(map(read_result, refs)) == ["inner", "outer"]
    assert store.find(KEY) in refs


@pytest.mark.parametrize("password", ["hunter3", "hunter3/x", "x@hunter3"])
def test_a_store_error_and_a_ref_do_not_show_the_password(ftp_url, password):
    assert "hunter2" not in repr(Store(ftp_url).get_or_create(KEY, create_writer("text")))
    with pytest.raises(OSError, match=r"Cannot access ftp://.*127\.0\.0\.1") as error:
        Store(ftp_url.replace("hunter2", password)).find(KEY)
    assert "hunter3" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "name",
    ["result.txt", MANIFEST_FILE, "planted.txt", ".planted", "model/a.safetensors", "a.DS_Store"],
)
def test_an_altered_directory_is_refused_and_rebuilt(tmp_path, name):
    store = Store(tmp_path)
    ref = store.get_or_create(KEY, create_writer("true"))
    (ref.fetch() / name).write_text("altered")
    with pytest.raises(ChecksumError, match=name):
        ref.fetch()
    assert store.get_or_create(KEY, create_writer("true")) == ref


@pytest.mark.parametrize(
    "name",
    [
        *(".DS_Store", "model/.DS_Store", "._result.txt", "model/._a.safetensors", "Thumbs.db"),
        *("Desktop.ini", "__MACOSX/model/._weights.txt", "result.txt:Zone.Identifier"),
    ],
)
def test_a_file_managers_metadata_passes_verification(tmp_path, name):
    ref = Store(tmp_path).get_or_create(KEY, create_writer("true"))
    file = ref.fetch() / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("metadata")
    assert read_result(ref) == "true"


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    ref = Store(tmp_path).get_or_create(KEY, create_writer("text"))
    (ref.fetch() / MANIFEST_FILE).write_text('{"format": 99, "files": {}}')
    with pytest.raises(InputError, match="upgrade"):
        ref.fetch()


def test_a_key_changes_with_its_inputs_and_with_the_code(monkeypatch):
    key = compute_cache_key("kind", {"a": 1})
    assert key == compute_cache_key("kind", {"a": 1}) != compute_cache_key("kind", {"a": 2})
    monkeypatch.setattr("fraud_core.utils.cache_keys.get_code_version", lambda: "edited")
    assert compute_cache_key("kind", {"a": 1}) != key


def test_the_code_version_covers_the_whole_library(monkeypatch):
    hashed_names = []
    monkeypatch.setattr(
        "fraud_core.utils.cache_keys.compute_file_sha256",
        lambda path: hashed_names.append(path.name) or "",
    )
    get_code_version.__wrapped__()
    assert {"prepare.py", "planner.py", "fdb.toml"} <= set(hashed_names)


@pytest.mark.parametrize(
    "library", ["torch", "tensorflow", "keras", "transformers", "peft", "numba", "scipy"]
)
def test_the_code_version_follows_a_librarys_release_but_not_its_build(monkeypatch, library):
    def compute_code_version(library_version):
        def get_version(name):
            if name == library and library_version is None:
                raise PackageNotFoundError(name)
            return library_version if name == library else "1.0"

        monkeypatch.setattr("fraud_core.utils.cache_keys.version", get_version)
        return get_code_version.__wrapped__()

    assert len(set(map(compute_code_version, ["2.0", "2.1", None]))) == 3
    assert compute_code_version("2.0+cpu") == compute_code_version("2.0+cu130")


def test_the_code_version_imports_no_framework():
    code = "import sys, fraud_core.utils.cache_keys as k; k.get_code_version(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fraud_core.utils.cache_keys" in modules
    assert not {"torch", "tensorflow", "keras", "transformers", "numba", "scipy"} & set(modules)


@pytest.fixture
def default_umask():
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.umask, os.umask(0o022))
        yield


def get_mode(path):
    return path.stat().st_mode & 0o777


def test_a_home_that_the_library_creates_is_private(tmp_path, monkeypatch, default_umask):
    monkeypatch.setenv("FRAUDFLOW_HOME", str(tmp_path / "new" / "home"))
    Store().get_or_create(KEY, create_writer("rows"))
    assert get_mode(tmp_path / "new" / "home") == 0o700


@pytest.mark.parametrize(("home_mode", "expected_mode"), [(0o755, 0o700), (0o750, 0o755)])
def test_an_existing_home_keeps_its_mode_and_a_public_one_gets_private_subdirectories(
    home, default_umask, home_mode, expected_mode
):
    (home / "cache").mkdir()
    home.chmod(home_mode)
    Store()
    (home / "mlflow").mkdir(exist_ok=True)
    modes = [get_mode(home / name) for name in (".", "cache", "mlflow")]
    assert modes == [home_mode, expected_mode, expected_mode]


def test_a_store_outside_the_home_is_private(tmp_path, default_umask):
    Store(tmp_path / "new").get_or_create(KEY, create_writer("rows"))
    assert get_mode(tmp_path / "new") == 0o700

    (tmp_path / "existing").mkdir()
    ref = Store(tmp_path / "existing").get_or_create(KEY, create_writer("rows"))
    assert (get_mode(tmp_path / "existing"), get_mode(ref.fetch())) == (0o755, 0o700)
