import numpy as np
import polars as pl
import pytest

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.currency import (
    estimate_currency_scales,
    normalize_currencies,
    resolve_currency,
)
from fraud_core.data.schema import parse_rows
from fraud_core.data.schema_inference import infer_schema
from fraud_core.errors import InputError

ROW_COUNT = 900
IS_FOREIGN = np.arange(ROW_COUNT) % 3 == 0
DOLLARS = np.random.default_rng(0).lognormal(3.3, 0.8, ROW_COUNT).round(2)
DOLLARS_AND_YEN = np.where(IS_FOREIGN, 150 * DOLLARS, DOLLARS)


def make_codes(main, foreign):
    return np.where(IS_FOREIGN, foreign, main)


USD_JPY, USD_EUR = make_codes("USD", "JPY"), make_codes("USD", "EUR")


def resolve_columns(columns, **options):
    """Resolve the currency of a table whose first column is the amount."""
    raw = pl.DataFrame(columns)
    dataset = DatasetConfig(name="x", source="x", amount=raw.columns[0], **options)
    schema = infer_schema([raw], dataset).schema
    return resolve_currency(parse_rows(raw, schema, dataset), schema, dataset)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"amount": DOLLARS_AND_YEN, "currency": USD_JPY}, "currency"),
        ({"amount": -DOLLARS_AND_YEN, "unit": USD_JPY}, "unit"),
        ({"TxnAmt": DOLLARS, "CCY": USD_EUR}, "CCY"),
        ({"Betrag": DOLLARS, "Währung": make_codes("Euro", "Franken")}, "Währung"),
        ({"amount": DOLLARS, "birim": make_codes("TRY", "EUR")}, "birim"),
        ({"amount": DOLLARS, "sign": make_codes("$", "€")}, "sign"),
        ({"amount": DOLLARS, "CurrencyCode": make_codes(840, 978)}, "CurrencyCode"),
        ({"amount": DOLLARS, "currency": make_codes(840, 978)}, "currency"),
        ({"amount": DOLLARS_AND_YEN, "currency": USD_JPY, "amount_usd": DOLLARS}, "currency"),
        ({"amount": DOLLARS_AND_YEN, "card_ccy": np.sort(USD_EUR), "pos_ccy": USD_JPY}, "pos_ccy"),
        ({"sent_amount": DOLLARS, "card_ccy": USD_JPY, "sent_ccy": USD_EUR}, "sent_ccy"),
    ],
)
def test_the_evident_currency_column_is_adopted(columns, expected):
    dataset, diagnostics = resolve_columns(columns)
    assert dataset.currency == expected
    assert expected in diagnostics[0].text


def test_an_ignored_column_still_gives_the_currency():
    dataset, _ = resolve_columns({"amount": DOLLARS_AND_YEN, "ccy": USD_JPY}, ignore=["ccy"])
    assert dataset.currency == "ccy"


@pytest.mark.parametrize(
    "columns",
    [
        {"amount_usd": DOLLARS, "currency": USD_EUR},
        {"USDAmount": DOLLARS, "currency": USD_EUR},
        {"AMOUNTGBP": DOLLARS, "currency": USD_EUR},
        {"Amount (€)": DOLLARS, "currency": USD_EUR},
        {"converted_amount": DOLLARS, "currency": USD_EUR},
        {"amount": DOLLARS, "currency": USD_JPY, "local_amount": DOLLARS_AND_YEN},
        {"amount": DOLLARS, "currency": make_codes("USD", "usd ")},
        {"billing_amount": DOLLARS, "billing_currency": ["GBP"] * ROW_COUNT, "currency": USD_EUR},
        {"amount": DOLLARS_AND_YEN, "is_foreign_currency": IS_FOREIGN},
        {"amount": DOLLARS_AND_YEN, "currency_rate": make_codes(1, 150)},
        {"amount": DOLLARS_AND_YEN, "country": make_codes("USA", "JPN")},
        {"amount": DOLLARS, "concurrency": make_codes(2, 5)},
    ],
)
def test_an_amount_of_one_unit_gets_no_currency(columns):
    dataset, diagnostics = resolve_columns(columns)
    assert (dataset.currency, diagnostics) == (None, [])


@pytest.mark.parametrize(
    "columns",
    [
        {"amount": DOLLARS, "card_currency": USD_EUR},
        {"base_amount": DOLLARS, "amount": DOLLARS * 1.1, "currency": USD_EUR},
        {"amount": DOLLARS_AND_YEN, "payer_ccy": USD_JPY, "payee_ccy": USD_JPY},
    ],
)
def test_an_ambiguous_unit_is_refused_until_the_key_is_set(columns):
    with pytest.raises(InputError, match=r'set `currency` to the column .* `currency = ""`'):
        resolve_columns(columns)
    for currency in ("", list(columns)[-1]):
        assert resolve_columns(columns, currency=currency)[0].currency == currency


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"c{index}" for index in range(ROW_COUNT)], "more than 500 distinct values"),
        (pl.Series([None] * ROW_COUNT, dtype=pl.String), "is blank: fill in"),
    ],
)
def test_a_currency_column_without_currencies_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        resolve_columns({"amount": DOLLARS, "unit": values}, currency="unit")


def test_a_blank_domestic_currency_beside_a_foreign_one_is_refused():
    codes = pl.Series(USD_JPY).replace("USD", None)
    with pytest.raises(InputError, match="is blank: fill in 'currency'"):
        resolve_columns({"amount": DOLLARS_AND_YEN, "currency": codes})
    assert resolve_columns({"amount": DOLLARS, "currency": codes})[0].currency is None


@pytest.mark.parametrize(
    ("yen_fraction", "review_cost", "is_ambiguous"),
    [(0.3, 5, False), (0.3, 750, True), (0.5, 5, True), (0.7, 5, True), (0.7, 750, False)],
)
def test_a_stated_cost_must_suit_the_main_currency(yen_fraction, review_cost, is_ambiguous):
    is_yen = np.arange(ROW_COUNT) < yen_fraction * ROW_COUNT
    columns = {"amount": DOLLARS * np.where(is_yen, 150, 1), "ccy": np.where(is_yen, "JPY", "USD")}
    if is_ambiguous:
        with pytest.raises(InputError, match=r"`review_cost` = \d+ is ambiguous.*`amount`"):
            resolve_columns(columns, review_cost=review_cost)
    else:
        assert resolve_columns(columns, review_cost=review_cost)[0].currency == "ccy"


def test_scales_are_relative_to_the_most_frequent_currency():
    codes = pl.Series(USD_JPY).scatter([1, 2], "CHF")
    frame = pl.DataFrame({"amount": DOLLARS_AND_YEN, "ccy": codes})
    dataset = DatasetConfig(name="x", source="x", amount="amount", currency="ccy")
    scales = estimate_currency_scales(frame, dataset)
    assert list(scales.items()) == [("USD", 1), ("JPY", pytest.approx(150, rel=0.15))]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([" usd", "USD", "", None], ["USD", "USD", None, None]),
        (["036", "36", "36.0"], ["36"] * 3),
        ([840.0, None], ["840", None]),
        (pl.Series([None], dtype=pl.String), [None]),
    ],
)
def test_spellings_of_one_currency_are_equal(values, expected):
    assert normalize_currencies(pl.Series(values)).to_list() == expected
