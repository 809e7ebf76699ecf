"""Schema migration, on real SQLite databases that MLflow's own migrations built."""

import contextlib
import shutil
import sqlite3
import traceback

import pytest
import sqlalchemy
from alembic import command
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base

from fraud_core.errors import InputError, TransientError
from tasks.tracking.database import _list_revisions, prepare_database
from tasks.tracking.locations import get_database_file, to_sqlite_url
from tasks.tracking.runs import get_mlflow_client
from tests.support.stack import find_free_ports

pytestmark = pytest.mark.integration

OLD_REVISION = _list_revisions()[3]


def execute_sql(file, statement):
    with contextlib.closing(sqlite3.connect(file)) as connection, connection:
        return connection.execute(statement).fetchall()


def read_revision(file):
    return execute_sql(file, "SELECT version_num FROM alembic_version")[0][0]


@pytest.fixture(scope="module")
def old_database_template(tmp_path_factory):
    file = tmp_path_factory.mktemp("old") / "mlflow.db"
    engine = sqlalchemy.create_engine(to_sqlite_url(file), poolclass=sqlalchemy.NullPool)
    Base.metadata.create_all(engine)
    command.upgrade(_get_alembic_config(to_sqlite_url(file)), OLD_REVISION)
    columns = "name, artifact_location, lifecycle_stage"
    execute_sql(file, f"INSERT INTO experiments ({columns}) VALUES ('cards', '/x', 'active')")
    return file


@pytest.fixture
def old_database(old_database_template, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAUDFLOW_HOME", str(tmp_path / "my home 100%"))
    get_database_file().parent.mkdir()
    return shutil.copyfile(old_database_template, get_database_file())


def test_an_old_database_is_backed_up_and_migrated(old_database):
    assert get_mlflow_client().get_experiment_by_name("cards").artifact_location == "/x"

    (backup,) = old_database.parent.glob("*.backup.db")
    assert read_revision(backup) == OLD_REVISION
    assert execute_sql(backup, "SELECT name FROM experiments") == [("cards",)]
    assert read_revision(old_database) == _list_revisions()[0]


def test_a_failed_migration_leaves_the_database_unchanged(old_database):
    # The migrations after this revision create tables that exist already.
    execute_sql(old_database, f"UPDATE alembic_version SET version_num = '{_list_revisions()[-1]}'")
    content = old_database.read_bytes()

    with pytest.raises(InputError, match="cannot migrate"):
        prepare_database()

    assert old_database.read_bytes() == content
    assert not list(old_database.parent.glob("*.draft"))


def test_a_database_from_a_newer_mlflow_is_refused(old_database):
    execute_sql(old_database, "UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(InputError, match="upgrade MLflow"):
        prepare_database()


def test_an_old_external_database_is_refused_with_the_command(old_database, monkeypatch):
    monkeypatch.setenv("FRAUDFLOW_MLFLOW_DATABASE", to_sqlite_url(old_database))
    with pytest.raises(InputError, match=r"back it up.*`mlflow db upgrade sqlite:///"):
        get_mlflow_client()
    assert read_revision(old_database) == OLD_REVISION


def test_an_unreachable_database_is_reported_without_its_password(monkeypatch):
    (port,) = find_free_ports(1)
    url = f"postgresql://me:hunter2@127.0.0.1:{port}/mlflow?password=hunter2"
    monkeypatch.setenv("FRAUDFLOW_MLFLOW_DATABASE", url)
    with pytest.raises(TransientError, match=rf"Cannot open .*:{port}/mlflow") as error:
        get_mlflow_client()
    assert "hunter2" not in "".join(traceback.format_exception(error.value))
