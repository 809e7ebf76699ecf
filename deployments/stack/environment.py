"""The environment through which commands, servers and workers find each other."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

from dotenv import dotenv_values
from filelock import FileLock, Timeout

from fraud_core.errors import InputError, TransientError
from fraud_core.settings import get_settings
from fraud_core.utils.atomic import write_text_atomically
from fraud_core.utils.redaction import split_credentials
from tasks import RUN_HEARTBEAT_SECONDS, TELEMETRY_OFF
from tasks.tracking.locations import TRACKING_URI_VARIABLE, is_http_url, require_public_url

LOOPBACK = "127.0.0.1"
SHARED_STORAGE_VARIABLES = ("FRAUDFLOW_STORE", "FRAUDFLOW_ARTIFACTS")
_PREFECT_VARIABLES = ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING")
_MLFLOW_VARIABLE = "FRAUDFLOW_MLFLOW_URL"
_PREFECT_ORIGIN_VARIABLE = "FRAUDFLOW_PREFECT_IS_EXTERNAL"
_CLIENT_SETTINGS = TELEMETRY_OFF | {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "false",
    "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(RUN_HEARTBEAT_SECONDS),
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # Flows print their own progress.
}
_BEGIN = "# Written by `fraudflow up`, which removes these lines when it stops.\n"
_END = "# End of fraudflow's lines.\n"


def configure_environment() -> None:
    """Point this process and its children at FRAUDFLOW_HOME and at the servers to use.

    PREFECT_API_URL and MLFLOW_TRACKING_URI each replace one embedded server. The user's other
    settings for a product are kept only if its variable is set: they belong to that server.
    """
    # Each run starts in a new temporary directory, where a relative path would not resolve.
    for name in ("FRAUDFLOW_DATA", *SHARED_STORAGE_VARIABLES):
        if (location := os.environ.get(name)) and "://" not in location:
            os.environ[name] = str(Path(location).expanduser().resolve())
        elif location:
            require_public_url(location, name)
    home, connection = get_settings().home, read_stack_connection()
    api_url = os.environ.get("PREFECT_API_URL", "").strip().rstrip("/")
    if api_url and api_url != connection.get("PREFECT_API_URL"):
        _use_external_prefect(api_url)
        connection = {k: v for k, v in connection.items() if k not in _PREFECT_VARIABLES}
    else:
        use_embedded_prefect()
    if not os.environ.get(TRACKING_URI_VARIABLE):
        os.environ.pop("MLFLOW_REGISTRY_URI", None)
    elif match := re.fullmatch(r"sqlite:///([^/].*)", os.environ[TRACKING_URI_VARIABLE]):
        os.environ[TRACKING_URI_VARIABLE] = f"sqlite:///{quote(str(Path.cwd()))}/{match[1]}"
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ.update(
        _CLIENT_SETTINGS | connection,
        FRAUDFLOW_HOME=str(home),
        MLFLOW_LOGGING_LEVEL="WARNING",
        MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
        PYTHONSAFEPATH="1",  # A user's own flows/ or tasks.py must not shadow these packages.
        no_proxy=",".join(filter(None, [no_proxy, LOOPBACK])),
    )


def get_external_prefect_url() -> str | None:
    """Return the user's PREFECT_API_URL, as `configure_environment` left it, or None."""
    return os.environ["PREFECT_API_URL"] if _PREFECT_ORIGIN_VARIABLE in os.environ else None


def use_embedded_prefect() -> None:
    """Drop the user's Prefect variables and profiles, which are meant for another server."""
    for name in list(os.environ):
        if name.startswith("PREFECT_") and name not in _CLIENT_SETTINGS:
            del os.environ[name]
    os.environ.pop(_PREFECT_ORIGIN_VARIABLE, None)
    os.environ["PREFECT_HOME"] = str(get_settings().home / "prefect")


def _use_external_prefect(api_url: str) -> None:
    api_url, credentials = split_credentials(api_url)  # Prefect's errors and links quote the URL.
    if not is_http_url(api_url):
        raise InputError("PREFECT_API_URL is not an HTTP URL: use the form https://HOST/api")
    os.environ.update({"PREFECT_API_URL": api_url, _PREFECT_ORIGIN_VARIABLE: "1"})
    if credentials:
        os.environ["PREFECT_API_AUTH_STRING"] = ":".join(credentials)


def read_stack_connection() -> dict[str, str]:
    """Return the settings that reach this home's stack, or none if it is not up."""
    if not (file := get_settings().home / "stack.env").exists():
        return {}
    try:
        with FileLock(get_settings().home / "stack.lock", timeout=0):
            return {}  # The file outlived a stack that was killed.
    except Timeout:
        return read_connection(file)


@contextlib.contextmanager
def lock_stack() -> Iterator[None]:
    """Hold the lock that tells other commands that this home's stack is up."""
    home = prepare_home()
    try:
        lock = FileLock(home / "stack.lock").acquire(timeout=1)
    except Timeout:
        message = f"A stack is already up for {home}: stop it, or set another FRAUDFLOW_HOME"
        raise TransientError(message) from None
    with lock:
        (home / "stack.env").unlink(missing_ok=True)
        yield


def prepare_home() -> Path:
    """Return the home, with Prefect's directory in it. Raises OSError if it is not writable."""
    home = get_settings().home
    (home / "prefect").mkdir(parents=True, exist_ok=True)
    return home


def ensure_prefect_secret() -> str:
    """Return Prefect's `user:password`, which persists so that workers survive a restart."""
    if not (file := get_settings().home / "secret").exists():
        _write_private_file(file, f"fraudflow:{secrets.token_urlsafe(24)}")
    return file.read_text("utf-8").strip()


def read_connection(file: Path) -> dict[str, str]:
    """Return fraudflow's settings from a file that `fraudflow up` wrote."""
    values = dotenv_values(file, interpolate=False)
    names = (*_PREFECT_VARIABLES, _MLFLOW_VARIABLE, *SHARED_STORAGE_VARIABLES)
    return {name: value for name in names if (value := values.get(name))}


@contextlib.contextmanager
def publish_connection(settings: Mapping[str, str], file: Path) -> Iterator[None]:
    """Append `settings` to the env `file` for the duration of the block. Other lines are kept."""
    lines = "".join(f"{key}={_quote_value(value)}\n" for key, value in settings.items())
    block = f"{_BEGIN}{lines}{_END}"
    user_text = file.read_text("utf-8") if file.exists() else ""
    user_text = re.sub(f"{re.escape(_BEGIN)}.*?{re.escape(_END)}", "", user_text, flags=re.DOTALL)
    _write_private_file(file, user_text + ("" if user_text[-1:] in "\n" else "\n") + block)
    try:
        yield
    finally:
        if file.exists() and (remainder := file.read_text("utf-8").replace(block, "")):
            _write_private_file(file, remainder)
        else:
            file.unlink(missing_ok=True)


def _quote_value(value: str) -> str:
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _write_private_file(file: Path, text: str) -> None:
    """Replace `file` atomically, with mode 0600."""
    write_text_atomically(file.resolve(), text, mode=0o600)
