from datetime import UTC, datetime
from functools import partial

import numpy as np
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from fraud_core.data.column_types import TIME, ColumnType
from fraud_core.features.encoders.derived_columns import (
    ColumnReader,
    derive_categorical_columns,
    derive_numeric_columns,
)

TEXT_TYPES = [ColumnType(name) for name in ("category", "code", "text", "url", "email", "ip")]
INPUTS = {name.value: name for name in TEXT_TYPES} | dict.fromkeys("ab", ColumnType.DATE)
SCHEMA = dict.fromkeys(INPUTS, pl.String) | dict.fromkeys("ab", pl.Datetime("us", "UTC"))
FRAGMENTS = [
    *(chr(code) for code in range(32, 127)),
    *["http://", "WWW.", ".co.uk", ".com", "+tag@", "10.", "172.16.", "192.168.", "::1", "1234"]
    * 6,
    *"\n\x1céİ²٣\u0301",
]
TEXTS = st.none() | st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
DATES = st.none() | st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC))


def create_reader(derive):
    return ColumnReader([], list(derive(pl.col)), derive)


NUMBER_READERS = [create_reader(partial(derive_numeric_columns, INPUTS, t)) for t in (True, False)]
KEY_READER = create_reader(partial(derive_categorical_columns, INPUTS))


@settings(max_examples=25)
@given(st.lists(st.tuples(TEXTS, DATES, DATES), min_size=20, max_size=20))
def test_a_supported_record_gives_the_values_of_its_frame(rows):
    rows = [(*[text] * len(TEXT_TYPES), *dates) for text, *dates in rows]
    frame = pl.DataFrame(rows, SCHEMA, orient="row").with_columns(pl.lit(10**15).alias(TIME))
    numbers = [reader.read_numbers(frame) for reader in NUMBER_READERS]
    hashes = KEY_READER.read_hashes(frame)
    for index, record in enumerate(frame.to_dicts()):
        if KEY_READER.can_read_record(record):
            np.testing.assert_array_equal(KEY_READER.read_hashes(record)[:, 0], hashes[:, index])
            for reader, expected in zip(NUMBER_READERS, numbers, strict=True):
                np.testing.assert_allclose(
                    reader.read_numbers(record)[:, 0], expected[:, index], 1e-14
                )


def test_only_short_ascii_text_is_supported_in_a_record():
    texts = ["a.b@example.com", "é", "a\n", "a" * 1000]
    is_supported = [KEY_READER.can_read_record(dict.fromkeys(INPUTS, text)) for text in texts]
    assert is_supported == [True, False, False, False]
