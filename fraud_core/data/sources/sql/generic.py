"""Streaming a query through a SQLAlchemy driver, with each batch converted to Arrow."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote

import polars as pl
import pyarrow
import sqlalchemy

from fraud_core.data.frames import convert_column
from fraud_core.data.parsing.layout import build_column_names
from fraud_core.data.sources.sql.errors import describe_connection_error, describe_query_error
from fraud_core.errors import InputError

BATCH_ROW_COUNT = 20_000


def stream_generic(
    url: sqlalchemy.URL, query: str, as_of: datetime | float
) -> Iterator[pl.DataFrame]:
    """Yield the result of `query` in batches, after an empty one. Nothing is committed."""
    statement, is_sqlite = sqlalchemy.text(query), url.get_backend_name() == "sqlite"
    parameters = statement.compile().params
    if unknown := sorted(parameters.keys() - {"as_of"}):
        raise InputError(
            f"The query has the parameter :{unknown[0]}, and only :as_of is bound: replace it, "
            "or write \\: for a colon inside text"
        )
    if parameters:
        bound = as_of.replace(tzinfo=None) if isinstance(as_of, datetime) else as_of
        is_text = is_sqlite and isinstance(bound, datetime)
        statement = statement.bindparams(as_of=str(bound) if is_text else bound)
    connection = _connect_database(url)
    try:
        with connection:
            result = connection.execution_options(stream_results=True).execute(statement)
            names = build_column_names(list(result.keys()), "The query's result")
            yield pl.DataFrame(schema=dict.fromkeys(names, pl.Null))
            for rows in result.partitions(BATCH_ROW_COUNT):
                columns = zip(names, zip(*rows, strict=True), strict=True)
                yield pl.DataFrame({name: _convert_values(values) for name, values in columns})
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise describe_query_error(url, getattr(error, "orig", None) or error) from None


def _connect_database(url: sqlalchemy.URL) -> sqlalchemy.Connection:
    target = url
    if url.get_backend_name() == "sqlite":  # By default, a mistyped path creates a database.
        uri = f"file:{quote(url.database or '')}"
        target = url.set(database=uri, query={"mode": "ro", "uri": "true"})
    try:
        return sqlalchemy.create_engine(target, poolclass=sqlalchemy.NullPool).connect()
    except (ImportError, sqlalchemy.exc.NoSuchModuleError):
        raise InputError(
            f"SQLAlchemy has no driver for {url.drivername}: install its package"
        ) from None
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise describe_connection_error(url, getattr(error, "orig", None) or error) from None


def _convert_values(values: tuple[Any, ...]) -> pl.Series:
    types = set(map(type, values)) - {type(None)}
    # A column of SQLite may mix types, and Arrow would fill in the keys that a JSON object lacks.
    if len(types) <= 1 and not types & {dict, list}:
        with contextlib.suppress(pyarrow.ArrowException, OverflowError):
            return convert_column(pyarrow.array(values))
    return convert_column(list(values))
