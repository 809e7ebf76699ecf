"""Locations of tables (paths, URLs and SQLAlchemy URLs), and their stored form without secrets."""

import re
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, PlainSerializer

from fraud_core.utils.redaction import redact_url

if TYPE_CHECKING:
    from sqlalchemy import URL

# A scheme of another SQLAlchemy dialect is recognized by its driver, as in firebird+fdb://.
_SQL_URL = re.compile(
    r"(?:sqlite|postgres(?:ql)?|mysql|mariadb|mssql|oracle|snowflake|bigquery|redshift|databricks"
    r"|duckdb|trino|clickhouse|cockroachdb|\w+\+\w+)://"
)
# Connection parameters that locate a database. Any other may be a secret, and is not stored.
_PUBLIC_PARAMETERS = frozenset(
    {"host", "port", "user", "dbname", "database", "schema", "catalog", "service", "service_name"}
    | {"sslmode", "sslrootcert", "sslcert", "sslkey", "passfile", "channel_binding", "options"}
    | {"connect_timeout", "target_session_attrs", "application_name", "charset", "driver"}
    | {"ssl_ca", "ssl_verify_cert", "ssl_verify_identity", "encrypt", "trusted_connection"}
    | {"unix_socket", "read_default_file", "warehouse", "role", "http_path", "location"}
)


def is_sql_url(location: str) -> bool:
    return _SQL_URL.match(location) is not None


def parse_sql_url(location: str) -> "URL":
    """Return `location` parsed. Raises ValueError, whose message omits the URL."""
    import sqlalchemy

    # With a second "@", SQLAlchemy would take the end of the password for the host.
    if location.startswith("sqlite") or location.count("@") <= 1:
        try:
            return sqlalchemy.make_url(location)
        except (sqlalchemy.exc.ArgumentError, ValueError):
            pass
    raise ValueError(
        "the database URL is invalid: write its user, password, host, port and database in "
        "SQLAlchemy's format, with %40 for an @ inside them"
    )


def redact_location(location: str) -> str:
    """Return `location` without secrets. A database URL stays usable with an external password."""
    if not is_sql_url(location):
        return redact_url(location)
    url = parse_sql_url(location)
    public = {key: value for key, value in url.query.items() if key.lower() in _PUBLIC_PARAMETERS}
    if url.password is None and len(public) == len(url.query):
        return location
    return url._replace(password=None).set(query=public).render_as_string()


def validate_query(
    location: str | None, query: str | None, location_option: str, query_option: str
) -> None:
    """Raise ValueError unless `query` is given exactly when `location` is a database URL."""
    is_database = bool(location and is_sql_url(location))
    if is_database and not query:
        raise ValueError(
            f"`{location_option}` is a database, so it needs `{query_option}`, such as "
            '"select * from payments"'
        )
    if query and not is_database:
        raise ValueError(
            f"`{query_option}` needs a SQLAlchemy URL as `{location_option}`: name a PostgreSQL, "
            "SQLite or other database, or remove it"
        )


def _validate_location(location: str) -> str:
    if is_sql_url(location):
        parse_sql_url(location)
    return location


# JSON goes into models, reports and logs, so it holds no password and no signed query.
Location = Annotated[
    str,
    AfterValidator(_validate_location),
    PlainSerializer(redact_location, return_type=str, when_used="json"),
]
