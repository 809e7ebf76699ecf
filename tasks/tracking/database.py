"""Creation and schema migration of MLflow's database."""

import contextlib
import functools
import logging
import shutil
import sqlite3
from pathlib import Path

import mlflow
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from fraud_core.errors import InputError, TransientError
from fraud_core.settings import MLFLOW_DATABASE_VARIABLE, get_settings
from fraud_core.utils.atomic import (
    write_atomically,
)
from fraud_core.utils.redaction import redact_url
from fraud_core.utils.subprocesses import run_module
from tasks.tracking.locations import get_database_file, get_database_url, to_sqlite_url

logger = logging.getLogger(__name__)


def prepare_database() -> None:
    """Make the database usable by the installed MLflow, or raise InputError.

    Call this before MLflow opens it: given an older schema, MLflow either raises or migrates in
    place with no backup. The home's SQLite file is created or migrated as a temporary file and then
    renamed, because MLflow cannot resume an interrupted migration.
    """
    if get_settings().mlflow_database_url:
        _require_current_schema(get_database_url())
        return
    if not get_database_file().exists():
        _prepare_sqlite_file.cache_clear()  # It may have been deleted since the last call.
    _prepare_sqlite_file(get_database_file())


@functools.cache  # Every use of MLflow's client gets here.
def _prepare_sqlite_file(file: Path) -> None:
    if file.exists() and not _read_outdated_revision(to_sqlite_url(file)):
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            with write_atomically(file) as temporary_file:
                mlflow.MlflowClient(to_sqlite_url(temporary_file))
        elif revision := _read_outdated_revision(to_sqlite_url(file)):
            with write_atomically(file) as temporary_file:
                _write_migrated_copy(file, temporary_file, revision)


def _write_migrated_copy(file: Path, temporary_file: Path, revision: str) -> None:
    with (
        contextlib.closing(sqlite3.connect(file)) as source,
        contextlib.closing(sqlite3.connect(temporary_file)) as destination,
    ):
        source.backup(destination)
    backup_file = shutil.copyfile(temporary_file, file.with_suffix(f".{revision}.backup.db"))
    logger.warning(
        f"Migrating {file} to the schema of MLflow {mlflow.__version__}. Backup: {backup_file}"
    )
    exit_code, error_output = run_module(["mlflow", "db", "upgrade", to_sqlite_url(temporary_file)])
    if exit_code:
        log_file = file.with_suffix(".migration.log")
        log_file.write_text(error_output, encoding="utf-8")
        raise InputError(
            f"MLflow {mlflow.__version__} cannot migrate {file}, which is unchanged: "
            f"see {log_file}, or reinstall the previous MLflow version"
        )


@functools.cache
def _require_current_schema(url: str) -> None:
    """Refuse an outdated database server: its backup and downtime are its operator's decision."""
    if _read_outdated_revision(url):
        parsed_url = sqlalchemy.make_url(url)
        public_url = sqlalchemy.URL.create(
            parsed_url.drivername,
            host=parsed_url.host,
            port=parsed_url.port,
            database=parsed_url.database,
        )
        raise InputError(
            f"The schema of {MLFLOW_DATABASE_VARIABLE} is too old for MLflow {mlflow.__version__}: "
            f"back it up, set PGUSER and PGPASSWORD, and run `mlflow db upgrade {public_url}`"
        )


def _read_outdated_revision(url: str) -> str | None:
    """Return the database's schema revision if it needs migration; None if current or empty."""
    try:
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
            revision = MigrationContext.configure(connection).get_current_revision()
    except (SQLAlchemyError, ImportError) as error:
        # A PostgreSQL server that refuses a password or a database name answers with FATAL.
        is_server_down = isinstance(error, OperationalError) and not (
            url.startswith("sqlite") or "FATAL" in str(error)
        )
        raise (TransientError if is_server_down else InputError)(
            f"Cannot open MLflow's database {redact_url(url)} ({type(error).__name__}): "
            f"check {MLFLOW_DATABASE_VARIABLE}, the server and its driver, or restore the file "
            "from a backup"
        ) from None
    latest_revision, *older_revisions = _list_revisions()
    if revision in (None, latest_revision):
        return None
    if revision not in older_revisions:
        raise InputError(
            f"MLflow's database {redact_url(url)} has schema revision {revision}, which is newer "
            f"than MLflow {mlflow.__version__}: upgrade MLflow, or restore the database's backup"
        )
    return revision


@functools.cache
def _list_revisions() -> list[str]:
    """Return the schema revisions that the installed MLflow knows, newest first."""
    scripts = ScriptDirectory(Path(mlflow.__file__).parent / "store" / "db_migrations")
    return [script.revision for script in scripts.walk_revisions()]
