"""`load_dataset` takes data frames, and `read_raw` reads any dataset."""

import stat
from pathlib import Path

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from fraud_core.data.describe import load_dataset
from fraud_core.data.files import read_raw
from fraud_core.data.frames import convert_column
from fraud_core.data.table import read_table
from tests.support.payments import ROLES, generate_payments

PAYMENTS = generate_payments(200)
SHOPS = PAYMENTS.select("shop", region="shop").unique(maintain_order=True)


def convert_to_mixed_pandas(frame):
    rows = frame.to_pandas().astype({"shop": "category"})
    return rows.astype({"card": object}).set_index("payment") if "card" in rows else rows


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows,
        lambda rows: rows.lazy(),
        lambda rows: rows.to_arrow(),
        convert_to_mixed_pandas,
    ],
)
def test_a_frame_gives_the_table_that_its_file_gives(tmp_path, convert):
    def read_frame(rows, shops):
        return read_table(load_dataset(rows, lookups=[{"source": shops, "on": "shop"}], **ROLES))

    PAYMENTS.write_csv(tmp_path / "payments.csv")
    SHOPS.write_csv(tmp_path / "shops.csv")

    table = read_frame(convert(PAYMENTS), convert(SHOPS))

    expected = read_frame(tmp_path / "payments.csv", tmp_path / "shops.csv")
    assert_frame_equal(table.frame, expected.frame, check_column_order=False)


def test_a_frame_is_stored_once_and_privately():
    first, again, other = (load_dataset(rows) for rows in (PAYMENTS, PAYMENTS.clone(), SHOPS))

    assert first == again and first.source != other.source and first.name == "table"
    assert stat.S_IMODE(Path(first.source).stat().st_mode) == 0o600
    assert_frame_equal(read_raw(first), PAYMENTS)


def test_numpy_times_and_durations_are_converted():
    times = np.array(["2026-01-31T14:30", "NaT"], "datetime64[ns]")

    assert convert_column(times).to_list() == ["2026-01-31 14:30:00", None]
    assert convert_column(times - times[0]).dt.total_seconds().to_list() == [0, None]
