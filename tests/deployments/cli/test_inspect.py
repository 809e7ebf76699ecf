import re

import pytest
from typer.testing import CliRunner

from deployments.cli import app
from fraud_core.data.dataset_file import format_dataset_file
from fraud_core.data.describe import load_dataset
from fraud_core.data.table import read_table
from tests.support.saved_tables import format_csv, generate_payments, write_file


@pytest.fixture
def inspect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def inspect(*arguments):
        result = CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0
        return result.output

    return inspect


def test_it_shows_types_roles_and_leaks_and_writes_a_valid_dataset_file(inspect, tmp_path):
    rows = [
        row | {"[b]reason": "stolen" if row["fraud"] else None} for row in generate_payments(900)
    ]
    output = inspect(
        write_file(tmp_path, format_csv(rows), "data/pay.csv"), "--out", "sets/pay.toml"
    )
    assert "900 rows, 100 frauds, fraud rate 11.11%" in output
    for line in (
        "paid_at date time",
        "card code entity",
        "note text feature",
        "fraud number label",
    ):
        assert line in " ".join(output.split())
    assert re.search(r"\[b\]reason +category +left out", output)
    assert re.search(r"Warning: .*reason.* gives the label away.*keep", output)
    assert "111111" not in output

    assert 'source = "../data/pay.csv"' in (tmp_path / "sets/pay.toml").read_text()
    table = read_table(load_dataset("sets/pay.toml"))
    dataset = table.dataset
    assert (dataset.id, dataset.entities, dataset.amount) == ("txn_id", ("card",), "amount")
    assert table.diagnostics == []


def test_it_guesses_the_rarer_word_as_fraud_and_keeps_options(inspect, tmp_path):
    rows = [{"kind": "ham" if n % 5 else "spam", 'the "size"': n % 7} for n in range(200)]
    inspect(write_file(tmp_path, format_csv(rows), "sms.csv"), "--keep", 'the "size"')
    dataset = load_dataset("sms.toml")
    assert (dataset.label, dataset.positive, dataset.keep) == ("kind", "spam", ('the "size"',))


def test_it_never_overwrites_a_dataset_file(inspect, tmp_path):
    existing = write_file(tmp_path, "# edited by hand", "payments.toml")
    assert "not overwritten" in inspect(write_file(tmp_path, format_csv(generate_payments())))
    assert existing.read_text() == "# edited by hand"


def test_a_table_with_no_label_is_still_shown(inspect, tmp_path):
    output = inspect(write_file(tmp_path, "a,b\n1,x\n2,y\n3,z\n"))
    assert "3 rows" in output and "name it with --label" in output


def test_real_claims_have_no_false_alarm(inspect, shared_data):
    output = inspect(shared_data / "own" / "fraud_oracle.csv.gz")
    assert "15,420 rows, 923 frauds" in output and "Warning" not in output
    assert load_dataset("fraud_oracle.toml").label == "FraudFound_P"


def test_it_joins_a_date_a_time_and_a_zone(inspect, tmp_path):
    rows = [
        {
            "Date": f"{time:%m/%d/%Y}",
            "Time": f"{time:%T}",
            "TimeZone": "PST",
            "Gross": row["amount"],
        }
        | {"fraud": row["fraud"]}
        for row in generate_payments(200)
        for time in [row["paid_at"]]
    ]
    inspect(path := write_file(tmp_path, format_csv(rows)))
    assert 'time = ["Date", "Time", "TimeZone"]' in (tmp_path / "payments.toml").read_text()
    table = read_table(load_dataset("payments.toml"))
    assert f"{table.frame[table.dataset.time][1]:%F %T}" == "2026-01-01 16:20:11"
    assert table.dataset.amount == "Gross"
    assert "Use --time 'Date,Time,TimeZone'" in inspect(path, "--time", "Date")


def test_a_status_is_no_label_and_an_incumbent_score_no_feature(inspect, tmp_path):
    rows = [
        {
            "ip": f"10.0.0.{index % 40}",
            "amount": (10 + index % 9) * (150 if index % 3 == 0 else 1),
            "currency": "JPY" if index % 3 == 0 else "USD",
            "amount_usd": 10 + index % 9,
            "incumbent_score": index % 97,
            "status": "approved" if index % 10 else "declined",
        }
        for index in range(300)
    ]
    inspect(write_file(tmp_path, format_csv(rows)))
    dataset = load_dataset("payments.toml")
    assert (dataset.label, dataset.declined, dataset.entities) == (None, "status", ("ip",))
    assert (dataset.amount, dataset.baseline_score) == ("amount_usd", "incumbent_score")

    unconverted = [{key: row[key] for key in ("amount", "currency")} for row in rows]
    inspect(write_file(tmp_path, format_csv(unconverted), "local.csv"))
    assert 'currency = "currency"  # A guess' in (tmp_path / "local.toml").read_text()


def test_a_refusal_that_is_due_to_a_guess_is_a_warning(inspect, tmp_path):
    reasons = ("fraudulent", "fraudulent", "late", *[None] * 7)
    rows = [
        {"amount": f"{n}.50 {'USD' if n % 2 else 'JPY'}", "reason": reasons[n % 10]}
        for n in range(99)
    ]
    output = inspect(write_file(tmp_path, format_csv(rows)))
    assert "99 rows" in output and "missing_label" in output and "several currencies" in output


def test_it_keeps_the_tables_of_a_dataset_file(inspect, tmp_path):
    write_file(tmp_path, format_csv(generate_payments()))
    write_file(tmp_path, "country,region\nUS,America\n", "countries.csv")
    text = """
        source = "payments.csv"
        label = "is fraud"
        derived = { "is fraud" = "fraud = 1", unit = '"amount" / items' }
        lookups = [{ source = "countries.csv", on = "country" }]
        aggregates = [{ name = "n", function = "count", by = "card", where = "items > 1" }]
        model_settings.xgboost.learning_rate = 0.05
    """
    original = load_dataset(write_file(tmp_path, text, "given.toml"))

    output = inspect("given.toml", "--out", "new/written.toml")

    assert "region" in output and "_where" not in output
    copies = ["new/written.toml", write_file(tmp_path, format_dataset_file(original), "b.toml")]
    for copy in map(load_dataset, copies):
        for key in ("source", "derived", "lookups", "aggregates", "model_settings"):
            assert getattr(copy, key) == getattr(original, key)


def test_options_that_need_the_time_apply_to_the_guessed_one(inspect, tmp_path):
    write_file(tmp_path, format_csv(generate_payments()))

    output = inspect("payments.csv", "--label-delay", "1d", "--as-of", "2026-02-01")

    written = load_dataset(tmp_path / "payments.toml")
    assert (written.time, written.label_delay) == ("paid_at", "1d")
    assert "payments: 90 rows" in output
