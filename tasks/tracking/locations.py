"""The URLs of MLflow's server, database and artifacts. Importing this does not load MLflow."""

import functools
import logging
import os
import re
from pathlib import Path
from urllib.parse import quote

from fraud_core.errors import InputError
from fraud_core.settings import MLFLOW_DATABASE_VARIABLE, get_settings
from fraud_core.utils.redaction import redact_url, split_credentials

logger = logging.getLogger(__name__)

TRACKING_URI_VARIABLE = "MLFLOW_TRACKING_URI"
# Set on deployments, for workers that have no MLFLOW_TRACKING_URI of their own.
DEFAULT_TRACKING_URI_VARIABLE = "FRAUDFLOW_DEFAULT_TRACKING_URI"
# These protocols log in by a user name that is no secret. Elsewhere it may be a token.
_LOGIN_NAME = re.compile(r"\b((?:s?ftp|ssh|smb|hdfs|webhdfs)://)[\w.-]+@")


# `mlflow.set_tracking_uri` copies its argument to MLFLOW_TRACKING_URI, where it is not the user's.
_embedded_uris: set[str] = set()


def get_external_tracking_uri() -> str | None:
    """Return the URI of the user's own MLflow, or None if the embedded one is to be used.

    An HTTP URI's user and password move to MLflow's variables, so that no message can quote them.
    """
    uri = os.environ.get(TRACKING_URI_VARIABLE) or os.environ.get(DEFAULT_TRACKING_URI_VARIABLE)
    if not uri or uri in _embedded_uris:
        return None
    uri, credentials = split_credentials(uri.strip())
    if credentials:
        os.environ["MLFLOW_TRACKING_USERNAME"], os.environ["MLFLOW_TRACKING_PASSWORD"] = credentials
    uri = uri.rstrip("/") if is_http_url(uri) else uri
    return None if uri == get_settings().mlflow_server_url else uri


def get_tracking_uri() -> str:
    """Return the URI of the user's MLflow, else of the stack's server, else of its database."""
    if uri := get_external_tracking_uri():
        return uri
    _embedded_uris.add(uri := get_settings().mlflow_server_url or get_database_url())
    return uri


def get_mlflow_ui_url() -> str | None:
    """Return the URL of MLflow's UI, without credentials, or None if no server is in use."""
    uri = get_external_tracking_uri() or get_settings().mlflow_server_url
    return split_credentials(uri)[0] if uri and is_http_url(uri) else None


def is_http_url(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def log_tracking_location() -> None:
    """Tell the user which MLflow is in use, once for each process."""
    if uri := get_external_tracking_uri():
        _log_once(f"MLflow: {redact_url(uri)} (from {TRACKING_URI_VARIABLE})")
    else:
        settings = get_settings()
        location = settings.mlflow_server_url or settings.mlflow_database_url or get_database_file()
        _log_once(f"MLflow: {redact_url(str(location))} (embedded)")


@functools.cache
def _log_once(message: str) -> None:
    logger.info(message)


def get_database_file() -> Path:
    return get_settings().home / "mlflow" / "mlflow.db"


def to_sqlite_url(file: Path) -> str:
    return f"sqlite:///{quote(str(file))}"


def get_database_url() -> str:
    if url := get_settings().mlflow_database_url:
        return normalize_database_url(url, MLFLOW_DATABASE_VARIABLE, "psycopg2")
    return to_sqlite_url(get_database_file())


def normalize_database_url(text: str, variable: str, postgresql_driver: str) -> str:
    """Return `text` as a SQLAlchemy URL with a driver. Errors name `variable`, never `text`."""
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    # SQLAlchemy ends a password at its first "@". The rest would appear in errors as the host.
    if re.search("://[^:/]*:[^@]*@.*@", text):
        raise InputError(f"{variable} has an @ in its password or query: write it as %40")
    try:
        url = make_url(re.sub("^postgresql:", f"postgresql+{postgresql_driver}:", text))
    except (ArgumentError, ValueError):
        raise InputError(
            f"{variable} is not a database URL: use the form postgresql://HOST:PORT/DATABASE"
        ) from None
    return url.render_as_string(hide_password=False)


def require_public_url(url: str, variable: str) -> None:
    """Refuse a location with credentials: Prefect and MLflow store it, and workers read it back."""
    without_login_name = _LOGIN_NAME.sub(r"\1", url)
    if redact_url(without_login_name) != without_login_name:
        raise InputError(
            f"{variable} contains credentials or a query, and Prefect and MLflow store it: "
            "set credentials in the environment, such as AWS_ACCESS_KEY_ID or FSSPEC_FTP_PASSWORD"
        )


def get_experiment_artifacts_url(name: str) -> str | None:
    """Return the artifact location of a new experiment, or None to let the server choose.

    The default of a bare database is the working directory, which a worker deletes after each run.
    """
    uri = get_external_tracking_uri()
    is_server = uri and (is_http_url(uri) or uri.startswith("databricks"))
    if is_server and not get_settings().artifacts_url:
        return None
    return f"{get_artifacts_url()}/{re.sub(r'[^A-Za-z0-9_-]', '-', name)}"


def get_artifacts_url() -> str:
    settings = get_settings()
    location = settings.artifacts_url or str(settings.home / "mlflow" / "artifacts")
    require_public_url(location, "FRAUDFLOW_ARTIFACTS")
    return location.rstrip("/") if "://" in location else Path(location).resolve().as_uri()
