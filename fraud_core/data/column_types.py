"""Column types, and the reserved columns that parsing adds to every table."""

from enum import StrEnum

ROW = "_row"  # Int64: index in the source, from 0.
TIME = "_time"  # Int64: microseconds since 1970 in UTC. Absent from a table with no time.
LABEL = "_label"  # Int8: 1 is fraud. Null for a row with no label, or a declined one.
KNOWN_AT = "_known_at"  # Int64, like TIME: when LABEL became known. Absent with no `label_delay`.
WEIGHT = "_weight"  # Float64: the sampling weight. Absent with no `weight`.
RESERVED_COLUMNS = (ROW, TIME, LABEL, KNOWN_AT, WEIGHT)
# String: a column of `reports` that `segments` names. It is in no schema, so it is never a feature.
REPORT_COLUMN_PREFIX = "_report:"


class ColumnType(StrEnum):
    """What a column holds. Numbers are Float64, dates Datetime("us", "UTC"), the rest String."""

    NUMBER = "number"  # Booleans too, as 0 and 1. Infinities are null.
    CATEGORY = "category"  # Few distinct values.
    # Many distinct values with no order: postcodes, devices, card numbers.
    HIGH_CARDINALITY = "code"
    DATE = "date"
    TEXT = "text"
    URL = "url"
    EMAIL = "email"
    IP = "ip"
    EMPTY = "empty"
