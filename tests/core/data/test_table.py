"""Dataset descriptions, labels, reports and what reading tells the user."""

from datetime import UTC, date, datetime
from pathlib import Path

import pytest

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.describe import BUILT_IN_DATASETS, load_dataset
from fraud_core.data.sources.factory import compute_source_digest
from fraud_core.data.splitter import build_split
from fraud_core.data.table import read_table
from fraud_core.errors import InputError
from tests.support.saved_tables import (
    format_csv,
    generate_payments,
    read_columns,
    read_payments,
    write_file,
)

DAYS = [f"2026-01-0{day} 12:00" for day in (1, 2, 3, 4)]


def test_a_dataset_file_has_paths_of_its_own_and_options_override_it(tmp_path, monkeypatch):
    text = 'source = "days/*.csv"\nlabel = "y"\npositive = 2\ntest_from = 2026-03-01\ntime = "t"'
    write_file(tmp_path, "\N{BYTE ORDER MARK}" + text, "team/cards.toml")
    monkeypatch.chdir(tmp_path)
    options = {"entities": "a, b", "as_of": "2026-04-01T06:00Z", "train_from": "12.5", "id": None}
    dataset = load_dataset("team/cards.toml", label="z", reports="r.csv", **options)
    assert (dataset.name, dataset.label, dataset.positive) == ("cards", "z", "2")
    assert dataset.source == str(tmp_path / "team/days/*.csv")
    assert dataset.reports == str(tmp_path / "r.csv")
    assert (dataset.entities, dataset.train_from) == (("a", "b"), 12.5)
    assert dataset.test_from == date(2026, 3, 1)
    assert dataset.as_of == datetime(2026, 4, 1, 6, tzinfo=UTC)
    assert DatasetConfig.model_validate_json(dataset.model_dump_json()) == dataset


@pytest.mark.parametrize(
    ("source", "name"),
    [("a/Claims (2).csv.gz", "Claims-2"), ("days/*.parquet", "days"), ("s3://b/c.csv", "c")],
)
def test_a_table_is_named_after_its_file(source, name):
    assert load_dataset(source).name == name


def test_built_ins_are_plain_valid_datasets():
    for name, dataset in BUILT_IN_DATASETS.items():
        assert load_dataset(name) == dataset
    resplit = load_dataset("fdb:ccfraud", test_fraction="0.3")
    assert (resplit.train_column, resplit.ignore) == (None, ("is_train",))


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ("atoo", {}, "nor a built-in dataset.*ato-small"),
        ("fdb:cc", {}, "nor a built-in dataset.*fdb:ccfraud"),
        ("absent.toml", {}, "cannot be opened"),
        ("absent.csv", {"label": "y"}, "There is no file"),
        ("ato", {"lable": "y"}, "did you mean `label`"),
        ("ato", {"label_delay": "a week"}, "`label_delay`.*7d"),
        ("ato", {"test_from": "01/02/2026"}, "`test_from`.*2026-01-31"),
        ("ato", {"time_zone": "Paris"}, "`time_zone`.*Europe/Paris"),
        ("ato", {"lookups": {"on": "card"}}, "double brackets"),
        ("ato", {"name": "../up"}, "`name`"),
        ("generated:ato?rows=many", {}, "invalid setting"),
        ("generated:ato?rows=0", {}, "at least 1"),
        ("generated:ato?row=5", {}, "no setting 'row'"),
    ],
)
def test_a_bad_description_gets_one_line(data, keys, message):
    with pytest.raises(InputError, match=message) as error:
        read_table(load_dataset(data, **keys))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label": "is_fraud"}, "no column 'is_fraud', which `label` names: did you mean 'fraud'"),
        ({"ignore": "zzz"}, "no column 'zzz', which `ignore` names: use one of 'txn_id'"),
        ({"label": None}, "No `label`.*likely 'fraud'"),
        ({"amount": "fraud"}, "both `label` and `amount`"),
        ({"entities": "fraud"}, "both `label` and in `entities`"),
        ({"time": None, "label_delay": "1d"}, "`label_delay` needs the time"),
        ({"label": "card", "entities": ()}, "holds 25 values: name a column with two values"),
        ({"amount": "country"}, "'country', row .*: text"),
        ({"weight": "balance"}, "'balance', row 1: `weight` must be positive"),
        ({"declined": "country"}, "row 1: `declined` names this column.*true and false"),
        ({"as_of": "2025-01-01"}, "no row before"),
    ],
)
def test_a_role_that_does_not_fit_the_table(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        read_payments(write_file(tmp_path, format_csv(generate_payments())), **keys)


@pytest.mark.parametrize(
    ("values", "positive"),
    [
        (["1", "0", None, "0.0"], None),
        (["TRUE", "false", "NA", " False "], None),
        (["Yes", "NO", "pending", "no"], None),
        (["y", "N", "?", "n"], None),
        (["Spam", "ham", None, "HAM"], "spam"),
        (["-1", "1", None, "1"], "-1"),
        (["no", "yes", None, "Y"], "no"),
        (["phishing", "benign", "pending", "benign"], "malware,phishing"),
    ],
)
def test_labels(tmp_path, values, positive):
    table = read_columns(tmp_path, {"positive": positive}, x=[1, 2, 3, 4], fraud=values)
    assert table.frame["_label"].to_list() == [1, 0, None, 0]
    assert "1 rows have no label" in table.diagnostics[0].text


@pytest.mark.parametrize(
    ("values", "positive", "message"),
    [
        (["spam", "ham"], None, "row 1: .*positive = "),
        (["1", "2"], None, "positive = "),
        (["spam", "ham"], "spamm", "No row .* has the value that `positive` names"),
        (["fraud", "ok", "stolen"], "fraud", "row 3: .*may mean fraud.*`negative`"),
        (["fraud", "ok", "frad"], "fraud", "row 3: .*may mean fraud"),
        (["1", "0", "2"], "1", "row 3: .*may mean fraud"),
        (["fraud", "legit", "not legit"], "fraud", "row 3: .*may mean fraud"),
    ],
)
def test_other_labels_need_positive(tmp_path, values, positive, message):
    with pytest.raises(InputError, match=message) as error:
        read_columns(tmp_path, {"positive": positive}, x=range(len(values)), fraud=values)
    assert f"'{values[-1]}'" not in str(error.value)


def test_declined_rows_lose_their_label_and_weights_are_kept(tmp_path):
    keys = {"declined": "stopped", "weight": "w", "baseline_score": "old"}
    table = read_columns(
        tmp_path, keys, stopped=["no", "yes", None], w=[10, 1, 2.5], old=[3, 9, 1], x=[1, 2, 3]
    )
    assert table.frame["_label"].to_list() == [0, None, 0]
    assert table.frame["_weight"].to_list() == [10, 1, 2.5]
    assert list(table.candidate_columns) == ["x"]
    assert "1 rows were declined" in table.diagnostics[0].text


def load_with_reports(directory, reports, **keys):
    write_file(
        directory, format_csv([{"id": n + 1, "t": day} for n, day in enumerate(DAYS)]), "rows.csv"
    )
    keys = {"id": "id", "time": "t", "label_delay": "5d"} | keys
    return load_dataset(
        directory, name="cards", reports=write_file(directory, reports, "reports.csv"), **keys
    )


def read_labels_and_times(dataset):
    frame = read_table(dataset).frame
    times = (datetime.fromtimestamp(us / 1e6, UTC) for us in frame["_known_at"])
    return list(zip(frame["_label"], (f"{time:%d %H}" for time in times), strict=True))


def test_a_fraud_is_known_from_its_first_report(tmp_path):
    reports = "ID,reported\n1.0,2026-01-09 08:00\n1,2026-01-03 08:00\n3,2026-01-01 00:00\n"
    dataset = load_with_reports(tmp_path, reports + "9,2026-01-09 08:00\n")
    assert read_labels_and_times(dataset) == [
        (1, "03 08"),
        (0, "07 12"),
        (1, "03 12"),
        (0, "09 12"),
    ]
    assert "1 of the 3 reports name no row" in read_table(dataset).diagnostics[0].text


def test_as_of_hides_later_rows_and_later_reports(tmp_path):
    reports = "id,reported\n1,2026-01-02 08:00\n2,2026-01-04 08:00\n"
    dataset = load_with_reports(tmp_path, reports, as_of="2026-01-04")
    assert read_labels_and_times(dataset) == [(1, "02 08"), (0, "07 12"), (0, "08 12")]


@pytest.mark.parametrize("day", ["2026-01-02", "20260102", "46024"])
def test_a_date_only_report_is_known_from_the_end_of_its_day(tmp_path, day):
    dataset = load_with_reports(tmp_path, f"id,reason,report_date\n1,stolen,{day}\n")
    assert read_labels_and_times(dataset)[0] == (1, "03 00")


def test_the_time_reported_may_be_in_two_columns(tmp_path):
    dataset = load_with_reports(
        tmp_path, "id,Date,Time\n1,20260102,80000\n", report_time=["Date", "Time"]
    )
    assert read_labels_and_times(dataset)[0] == (1, "02 08")


def test_no_reports_yet_and_a_new_one_changes_the_digest(tmp_path):
    dataset = load_with_reports(tmp_path, "id,reported\n")
    before = compute_source_digest(dataset)
    assert read_table(dataset).frame["_label"].to_list() == [0] * 4
    assert (
        compute_source_digest(load_with_reports(tmp_path, "id,reported\n1,2026-01-02\n")) != before
    )


@pytest.mark.parametrize(
    ("reports", "keys", "message"),
    [
        ("id,reported\nA1,2026-01-02\n", {}, "None of the 1 reports"),
        ("id,a,b\n1,2026-01-02,2026-01-03\n", {}, "`report_time`"),
        ("id,reported\n1,\n", {}, "In `reports`: Column 'reported', row 1"),
        ("id,reported\n1,2026-01-02\n", {"id": None}, "needs the keys"),
    ],
)
def test_bad_reports(tmp_path, reports, keys, message):
    with pytest.raises(InputError, match=message):
        read_table(load_with_reports(tmp_path, reports, **keys))


def test_an_unnamed_time_or_account_is_the_first_warning(tmp_path):
    path = write_file(tmp_path, format_csv(generate_payments()))
    (note,) = read_table(load_dataset(path, label="fraud")).diagnostics
    assert note.is_warning and "likely optimistic" in note.text
    assert "--time 'paid_at' and --entities 'card'" in note.text
    assert read_table(load_dataset(path, label="fraud", ignore="paid_at,card")).diagnostics == []


def test_a_merchant_or_a_birth_date_raises_no_such_warning(tmp_path):
    births = [f"19{50 + n % 50}-01-15" for n in range(99)]
    assert (
        read_columns(tmp_path, merchant_id=[n % 30 for n in range(99)], dob=births).diagnostics
        == []
    )


def test_repeated_ids_are_kept_with_a_warning(tmp_path):
    table = read_payments(
        write_file(tmp_path, format_csv(generate_payments() + generate_payments(7)))
    )
    assert table.frame.height == 127
    assert (
        table.diagnostics[0].is_warning
        and "7 rows repeat an earlier 'txn_id'" in table.diagnostics[0].text
    )


def test_the_handbook_example_gives_the_book_its_test_rows(shared_data):
    example = Path(__file__).parents[3] / "examples" / "handbook.toml"
    table = read_table(load_dataset(example, source=shared_data / "handbook/transactions.parquet"))
    frame = table.frame.sort("_time", maintain_order=True)
    labels = frame["_label"].gather(build_split(frame, table.dataset).test)
    assert (len(labels), labels.sum()) == (58_264, 385)
