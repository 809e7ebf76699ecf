"""`[[lookups]]` are joined by key, and as of each transaction where they have a time."""

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import LABEL, ColumnType
from fraud_core.data.describe import load_dataset
from fraud_core.data.enrichment.lookup_index import LookupIndex
from fraud_core.data.sources.factory import compute_source_digest, list_sources
from fraud_core.data.table import read_table
from fraud_core.errors import InputError
from tests.support.saved_tables import write_file

PAYMENTS = """id,paid_at,customer,shop,amount,fraud
p1,2026-03-01 10:00,007,1,10,0
p2,2026-03-02 10:00,007,2,20,1
p3,2026-03-03 10:00,012,1,30,0
p4,2026-03-04 10:00,,2,40,0
"""
ROLES = {"label": "fraud", "id": "id", "time": "paid_at", "entities": "customer"}


def load_with_lookup(directory, text, options=None, **lookup):
    lookup = {"source": write_file(directory, text, "lookup.csv"), "on": "customer"} | lookup
    return load_dataset(
        write_file(directory, PAYMENTS), lookups=[lookup], **ROLES | (options or {})
    )


def test_keys_match_as_ids_do_and_values_are_typed(tmp_path):
    text = 'Customer;Limit;Signup\n7.0;"1.200,50";31/01/2026\n 12 ;3;01/02/2026\n;9;\n;8;\n'

    table = read_table(load_with_lookup(tmp_path, text))

    assert table.frame["Limit"].to_list() == [1200.5, 1200.5, 3, None]
    assert table.frame["Signup"].dt.month().to_list() == [1, 1, 2, None]
    assert table.candidate_columns["Signup"] == ColumnType.DATE
    assert any("1 of 4 rows have no match" in each.text for each in table.diagnostics)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["2026-03-01 10:00:00", "2026-03-02 10:00:01", "2026-03-04 00:00:00"], ["a", "a"]),
        (["2026-03-01 10:00:01", "2026-03-02 00:00:00", "2026-03-04 00:00:00"], [None, "b"]),
        (["2026-02-28", "2026-03-02", "2026-03-03"], ["a", "a"]),  # A date ends at midnight.
    ],
)
def test_a_lookup_with_a_time_never_gives_a_later_row(tmp_path, times, expected):
    text = f"customer,paid_at,tier\n7,{times[1]},b\n12,{times[2]},c\n7,{times[0]},a\n"
    table = read_table(load_with_lookup(tmp_path, text, time="paid_at"))
    assert table.frame["tier"].to_list() == [*expected, None, None]


def test_the_index_agrees_with_an_as_of_join():
    rng = np.random.default_rng(0)

    def draw_rows(row_count):
        columns = {name: rng.integers(0, 9, row_count) for name in ("a", "b", "time")}
        return pl.DataFrame(columns).with_columns(pl.col("a").replace(0, None).cast(pl.String))

    lookup, events = draw_rows(150).unique(maintain_order=True).with_row_index(), draw_rows(500)
    events = events.sort("time")
    index = LookupIndex([lookup["a"], lookup["b"]], lookup[["index"]], lookup["time"])

    found = index.find_rows([events["a"], events["b"]], events["time"])

    joined = events.join_asof(lookup.sort("time"), on="time", by=["a", "b"], check_sortedness=False)
    singles = [index.find_row([e["a"], e["b"]], e["time"][0]) for e in events.iter_slices(1)]
    assert found.to_list() == singles == joined["index"].to_list() and 0 < found.count() < len(
        events
    )


def test_lookups_and_derived_columns_feed_one_another_and_take_roles(tmp_path):
    text = "store,day,rate,owner,other\n1,1,2,x,0\n2,2,3,y,0\n1,3,4,x,0\n2,3,5,y,0\n"
    options = {
        "derived": {"converted": "amount * fx_rate", "day": "extract(day from paid_at)"},
        "amount": "converted",
        "entities": "fx_owner",
    }
    lookup = {"on": ["shop", "day"], "key": ["store", "day"], "columns": ["rate", "owner"]}

    table = read_table(load_with_lookup(tmp_path, text, options, prefix="fx_", **lookup))

    assert table.frame["converted"].to_list() == [20, 60, 120, None]
    assert table.schema.column_types["fx_owner"] == ColumnType.HIGH_CARDINALITY
    assert "fx_other" not in table.frame


def test_a_lookup_that_holds_the_label_gives_no_features(tmp_path):
    options = {"label": "disputed", "missing_label": "legitimate"}
    dataset = load_with_lookup(tmp_path, "id,disputed,reason\np3,1,lost\n", options, on="id")

    table = read_table(dataset)

    assert table.frame[LABEL].to_list() == [0, 0, 1, 0]
    assert "reason" not in table.candidate_columns


@pytest.mark.parametrize(
    ("text", "lookup", "message"),
    [
        ("customer,x\n007,secret\n12,b\n7,c\n", {}, "rows 1 and 3 have the same key.*`time`"),
        ("customer,t,x\n7,2026-01-01,secret\n7,2026-01-01,b\n", {"time": "t"}, "other values"),
        ("customer,t,x\n7,2026-01-01,secret\n7,,b\n", {"time": "t"}, "row 2: `time` is missing"),
        ("customer,t,x\n7,2027-01-01,secret\n", {"time": "t"}, "no row matches.*at or before"),
        ("customer,x\nsecret,1\n", {}, "no row matches 'customer'"),
        ("customer,x\n", {}, "no rows"),
        ("customer,Amount\n7,secret\n", {}, "already has a column 'amount'.*`prefix`"),
        ("client,x\n7,secret\n", {}, "no column 'customer', which `key` names"),
        ("client,x\n7,secret\n", {"on": "client"}, "no column 'client', which `on` names"),
        ("fraud,x\n1,secret\n", {"on": "fraud"}, "reads 'fraud', the `label`"),
        ("customer,x\n7,secret\n", {"tim": "t"}, r"no key `lookups\[0\].tim`"),
    ],
)
def test_an_invalid_lookup_is_refused_without_a_value(tmp_path, text, lookup, message):
    with pytest.raises(InputError, match=message) as error:
        read_table(load_with_lookup(tmp_path, text, **lookup))
    assert "lookups[0]" in str(error.value) and "secret" not in str(error.value)


def test_a_changed_lookup_changes_the_digest_and_the_fingerprint(tmp_path):
    versions = []
    for text in ("customer,x\n7,1\n", "customer,x\n7,22\n"):
        dataset = load_with_lookup(tmp_path, text)
        versions += [compute_source_digest(dataset), list_sources(dataset)[-1].get_fingerprint()]
    assert len(set(versions)) == 4


def test_a_dataset_file_locates_its_lookup_and_stores_no_secret(tmp_path):
    write_file(tmp_path, PAYMENTS, "data/payments.csv")
    write_file(tmp_path, "customer,x\n7,1\n", "data/customers.csv")
    text = 'source = "data"\nlabel = "fraud"\n[[lookups]]\nsource = "{}"\non = "customer"\n'

    local = load_dataset(write_file(tmp_path, text.format("data/customers.csv"), "a.toml"))
    remote = load_dataset(write_file(tmp_path, text.format("s3://b/c.csv?key=hunter2"), "b.toml"))

    assert read_table(local).frame["x"].to_list() == [1, 1, None, None]
    assert "hunter2" not in remote.model_dump_json() + repr(remote)
