"""Streaming a PostgreSQL query as Arrow batches, with the ADBC driver's binary COPY."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote

import polars as pl
import pyarrow
from adbc_driver_postgresql import dbapi
from sqlalchemy import URL

from fraud_core.data.parsing.layout import build_column_names
from fraud_core.data.sources.parquet import convert_arrow_array
from fraud_core.data.sources.remote import CONNECT_TIMEOUT_SECONDS
from fraud_core.data.sources.sql.errors import describe_connection_error, describe_query_error

MAX_EXACT_DECIMAL = 10**15  # A larger decimal may be an identifier, so it is read as text.
_CASTS = {
    **dict.fromkeys(
        ("boolean", "smallint", "integer", "bigint", "double precision", "time without time zone"),
        "{0}",
    ),
    **dict.fromkeys(
        ("date", "timestamp without time zone", "timestamp with time zone"),
        "case when isfinite({0}) then {0} end",
    ),
    "real": "{0}::text::float8",  # 0.1, as an export writes it, and not 0.10000000149.
    "money": "{0}::numeric::float8",
    "interval": "extract(epoch from {0})::float8",
    "inet": "abbrev({0})",  # A cast to text appends /32.
}


def stream_postgresql(
    url: URL, query: str, as_of: datetime | float, time_zone: str
) -> Iterator[pl.DataFrame]:
    """Yield the result of `query` in batches, after an empty one, in a read-only transaction."""
    try:
        connection = dbapi.connect(_format_libpq_parameters(url))
    except dbapi.Error as error:
        raise describe_connection_error(url, error) from None
    # COPY takes no parameters, so `as_of` is bound to a setting, which the query reads.
    bound_type = "timestamptz" if isinstance(as_of, datetime) else "float8"
    setting = f"(current_setting('fraudflow.as_of')::{bound_type})"
    query = re.sub(r"(?<![:\w\\]):as_of\b", setting, query).replace("\\:", ":")
    try:
        with connection, connection.cursor() as cursor:
            cursor.execute("set transaction read only")
            # With TimeZone, a timestamp that has no zone is compared in the dataset's zone.
            settings = "set_config('fraudflow.as_of', $1, true), set_config('TimeZone', $2, true)"
            cursor.execute(f"select {settings}", (str(as_of), time_zone))
            cursor.fetchall()
            yield from _read_batches(connection, query)
    except (dbapi.Error, pyarrow.ArrowException, OSError) as error:
        raise describe_query_error(url, error) from None


def _read_batches(connection: Any, query: str) -> Iterator[pl.DataFrame]:
    with connection.cursor() as cursor:
        fields = cursor.adbc_execute_schema(f"select * from (\n{query}\n) as result")
        names = build_column_names(fields.names, "The query's result")
        aliases = [f"c{index}" for index in range(len(names))]
        result = f"(\n{query}\n) as result ({', '.join(aliases)})"
        # The Arrow schema does not distinguish `money` from `bigint`. No row is read here.
        types = ", ".join(f"pg_typeof({alias})::text" for alias in aliases)
        no_rows = f"(select * from {result} limit 0) as no_rows"
        cursor.execute(f"select {types} from (select) as one_row left join {no_rows} on true")
        (type_names,) = cursor.fetchall()
        cursor.execute(f"select {', '.join(map(_build_cast, aliases, type_names))} from {result}")
        reader = cursor.fetch_record_batch()
        is_decimal = [name == "numeric" for name in type_names]
        yield _convert_batch(reader.schema.empty_table(), names, is_decimal)
        for batch in reader:
            yield _convert_batch(batch, names, is_decimal)


def _build_cast(column: str, type_name: str) -> str:
    """Return SQL for a column in a type that Arrow has. Others would arrive as wire bytes."""
    default = "to_json({0})::text" if type_name.endswith("[]") else "{0}::text"
    return _CASTS.get(type_name, default).format(column)


def _convert_batch(batch: Any, names: list[str], is_decimal: list[bool]) -> pl.DataFrame:
    columns = {}
    for name, array, is_numeric_text in zip(names, batch.columns, is_decimal, strict=True):
        columns[name] = convert_arrow_array(array)
        if is_numeric_text:
            numbers = columns[name].cast(pl.Float64).fill_nan(None)
            if (numbers.abs() < MAX_EXACT_DECIMAL).all():
                columns[name] = numbers
    return pl.DataFrame(columns)


def _format_libpq_parameters(url: URL) -> str:
    """Return a URI with every parameter in its query. libpq adds PG* variables and .pgpass."""
    parameters = url.translate_connect_args(username="user", database="dbname")
    parameters |= {"connect_timeout": CONNECT_TIMEOUT_SECONDS, "client_encoding": "UTF8"}
    parameters |= {key: ",".join(values) for key, values in url.normalized_query.items()}
    pairs = (f"{quote(key)}={quote(str(value), safe='')}" for key, value in parameters.items())
    return f"postgresql://?{'&'.join(pairs)}"
