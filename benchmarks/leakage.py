"""Error rates of the leakage screen, on generated columns that are known to leak or not.

A leak is missed if models can read the state that marks the frauds. A legitimate column is lost if
it is excluded entirely. Ambiguous columns are legitimate, but have the distribution of a leak.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from fraud_core.data.describe import load_dataset
from fraud_core.prepare import Prepared, prepare
from fraud_core.store import Store

FRAUD_RATES = (0.005, 0.02, 0.05, 0.15)
ROLES = {"label": "fraud", "time": "paid_at", "entities": ("account",), "amount": "amount"}
WORDS = np.array(["customer", "called", "about", "order", "delivery", "address", "card", "invoice"])


@dataclass(frozen=True)
class GeneratedTable:
    frame: pl.DataFrame
    leaking: list[str]
    legitimate: list[str]
    ambiguous: list[str]


def generate_table(row_count: int, fraud_rate: float, seed: int) -> GeneratedTable:
    """Return payments with one column for each kind of leak and of legitimate signal."""
    rng = np.random.default_rng(seed)
    is_fraud = rng.random(row_count) < fraud_rate
    seconds = np.sort(rng.integers(0, 90 * 86_400, row_count))
    amounts = rng.lognormal(3.5 + 0.7 * is_fraud, 0.8).round(2)
    accounts = rng.integers(0, row_count // 10, row_count)
    serials = np.arange(row_count).astype(str)

    def draw_mask(on_frauds: float, on_others: float) -> np.ndarray:
        return rng.random(row_count) < np.where(is_fraud, on_frauds, on_others)

    def choose_values(*options: object) -> np.ndarray:
        return rng.choice(np.array(options), row_count)

    def fill_where(mask: np.ndarray, values: object) -> pl.Series:
        return pl.Series(values).set(pl.Series(~mask), None)

    def add_days(days: object) -> pl.Series:
        offsets = (seconds + np.multiply(days, 86_400)).astype("timedelta64[s]")
        return pl.Series(np.datetime64(datetime(2026, 1, 1), "us") + offsets)

    def draw_digits(count: int) -> np.ndarray:
        return np.char.zfill(rng.integers(0, 10**count, row_count).astype(str), count)

    def draw_sentences() -> np.ndarray:
        return np.array([" ".join(words) for words in rng.choice(WORDS, (row_count, 6))])

    def draw_score(shift: float) -> np.ndarray:
        return rng.normal(shift * is_fraud, 1).round(4)

    countries = [f"C{letter}{other}" for letter in "ABCDEF" for other in "GHIJK"]
    statuses = ("settled", "captured", "authorised")
    leaking = {
        "disputed_amount": fill_where(draw_mask(1, 0.02), amounts),
        "dispute_status": fill_where(draw_mask(0.6, 0.02), choose_values("open", "won", "lost")),
        "dispute_date": fill_where(draw_mask(0.4, 0.01), add_days(rng.uniform(2, 40, row_count))),
        "refund_amount": np.where(draw_mask(0.35, 0.04), amounts, 0),
        "is_chargeback": draw_mask(0.5, 0.01),
        "analyst_note": fill_where(draw_mask(0.3, 0.01), draw_sentences()),
        "case_id": fill_where(draw_mask(0.5, 0.005), "K" + serials),
        "analyst_score": np.where(draw_mask(0.5, 0), 90, 0) + rng.integers(0, 60, row_count),
        "payment_status": np.where(draw_mask(0.5, 0.01), "charged_back", choose_values(*statuses)),
        "comment": draw_sentences() + np.where(draw_mask(0.5, 0.002), " holder denies it", ""),
        # The names and values of the rest give no hint.
        "field_a": fill_where(draw_mask(1, 0.02), amounts),
        "field_b": fill_where(draw_mask(0.5, 0.02), choose_values("a", "b", "c")),
        "field_c": fill_where(draw_mask(0.2, 0.002), draw_sentences()),
        "credited": np.where(draw_mask(0.35, 0), amounts, 0),
        "adjustment": np.where(draw_mask(0.6, 0.02), amounts, 0),
        "net_amount": np.where(draw_mask(0.4, 0.01), 0, amounts),
        "stage": np.where(draw_mask(0.9, 0.001), "s9", "s1"),
        "queue": np.where(draw_mask(0.3, 0), "q7", choose_values("q1", "q2", "q3")),
        "locked": draw_mask(0.7, 0.01),
        "handler": np.where(draw_mask(0.5, 0.01), "user" + draw_digits(3), "system"),
        "summary": np.where(draw_mask(0.6, 0.001), "card was blocked ref ", "no issue raised ref ")
        + serials,
        "updated_at": add_days(rng.random(row_count) + 20 * draw_mask(0.5, 0.01)),
        "delivered_at": fill_where(draw_mask(0.1, 0.97), add_days(rng.uniform(1, 5, row_count))),
        "credit_left": np.where(draw_mask(0.4, 0), 0, rng.uniform(1, 5000, row_count).round(2)),
        "phone_age": fill_where(~draw_mask(0.5, 0), draw_score(0)),
        "standing": np.where(np.isin(accounts, accounts[draw_mask(0.8, 0)]), "closed", "open"),
        "card_reissued": draw_mask(0.6, 0.01),
        "last_modified": add_days(np.where(draw_mask(0.6, 0.03), 20, 0.02) * rng.random(row_count)),
        "loss_category": np.where(
            draw_mask(0.4, 0.003), choose_values("issuer", "merchant"), "none"
        ),
        "product": np.where(draw_mask(0.4, 0.01), "chargeback fee", choose_values("loan", "card")),
        "inbound_channel": fill_where(draw_mask(0.6, 0.02), choose_values("phone", "mail")),
        "support_contacts": rng.poisson(0.5 + 2 * is_fraud),
    }
    legitimate = {
        "device_score": fill_where(~draw_mask(0.12, 0), draw_score(2.5)),
        "email_score": fill_where(~draw_mask(0.3, 0.1), draw_score(1.5)),
        "vendor_score": draw_score(3),
        "card_number": np.where(
            draw_mask(0.7, 0.02), "537001", choose_values("411111", "424242", "550000")
        )
        + draw_digits(10),
        "iban": np.where(draw_mask(0.5, 0.05), "LT", choose_values("DE", "FR", "NL"))
        + draw_digits(18),
        "browser": fill_where(
            ~draw_mask(0.15, 0),
            np.where(draw_mask(0.5, 0.1), "old", choose_values("b1", "b2", "b3", "b4")),
        ),
        "email": fill_where(
            ~draw_mask(0.1, 0),
            "u" + serials + np.where(draw_mask(0.4, 0.03), "@temp.example", "@a.example"),
        ),
        "cvv_mismatch": draw_mask(0.3, 0.03),
        "new_device": draw_mask(0.7, 0.05),
        "proxy_type": fill_where(draw_mask(0.3, 0.05), choose_values("vpn", "hosting")),
        "coupon": fill_where(draw_mask(0.03, 0.03), choose_values("spring", "welcome")),
        "tip": np.where(draw_mask(0.02, 0.2), (amounts / 10).round(2), 0),
        "country": np.where(draw_mask(0.2, 0), "XX", choose_values(*countries)),
        "category": np.where(
            draw_mask(0.6, 0.03), "gift cards", choose_values("food", "fuel", "travel")
        ),
        "avs_status": np.where(draw_mask(0.4, 0.08), "mismatch", choose_values("match", "partial")),
        "merchant": np.where(
            draw_mask(0.2, 0), "m0001", "m" + np.char.zfill(draw_digits(2), 4) + "x"
        ),
        "failed_logins": rng.poisson(0.2 + 2 * is_fraud),
        "prior_chargebacks": draw_mask(0.3, 0.01) * rng.integers(1, 4, row_count),
        "merchant_refund_rate": rng.beta(1 + 3 * is_fraud, 20).round(4),
        "is_refundable": draw_mask(0.6, 0.1),
        "account_age_days": rng.exponential(np.where(draw_mask(0.5, 0.02), 3, 700)).round(),
        "signed_up_at": add_days(-rng.exponential(np.where(draw_mask(0.5, 0), 0.001, 300))),
        "travel_date": add_days(rng.exponential(np.where(is_fraud, 5, 40))),
        "message": draw_sentences() + np.where(draw_mask(0.5, 0.01), " urgent prize", ""),
        "channel": np.where(
            draw_mask(0.5, 0) & (seconds // 86_400 // 15 == 3), "api", choose_values("w", "p")
        ),
        "noise": draw_score(0),
        # As strong as a leak. Only the name tells.
        "three_ds_status": np.where(draw_mask(0.3, 0.015), "N", choose_values("Y", "A", "U")),
        "avs_mismatch": draw_mask(0.45, 0.015),
        "rule_id": fill_where(draw_mask(0.5, 0.02), choose_values("R12", "R31", "R44")),
        "is_emulator": draw_mask(0.3, 0.001),
        "product_type": np.where(
            draw_mask(0.2, 0.001), "gift card", choose_values("food", "home", "toys")
        ),
        "email_age_days": np.where(draw_mask(0.35, 0.003), 0, rng.integers(1, 4000, row_count)),
    }
    ambiguous = {
        "signal_7": draw_mask(0.3, 0.001),
        "blocklist": fill_where(draw_mask(0.2, 0.002), choose_values("l1", "l2")),
    }
    roles = {
        "paid_at": add_days(0),
        "account": accounts,
        "amount": amounts,
        "fraud": is_fraud,
    }
    frame = pl.DataFrame(roles | leaking | legitimate | ambiguous)
    return GeneratedTable(frame, list(leaking), list(legitimate), list(ambiguous))


def find_errors(table: GeneratedTable) -> tuple[list[str], list[str]]:
    """Return the leaking columns that models read whole, and the others that they cannot read."""
    with tempfile.TemporaryDirectory() as directory:
        table.frame.write_parquet(path := Path(directory) / "payments.parquet")
        prepared = Prepared.open(prepare(load_dataset(path, **ROLES), Store(directory)))
        inputs, model_table = prepared.plan.inputs, prepared.rows.frame
        missed = [
            n for n in table.leaking if n in inputs and model_table[n].equals(prepared.frame[n])
        ]
    return missed, [name for name in table.legitimate + table.ambiguous if name not in inputs]


def print_error_rates(row_count: int, seed_count: int) -> None:
    """Print a Markdown table with a row for each fraud rate, then each column's error count."""

    def print_row(title: str, errors: Counter[str], table_count: int) -> None:
        entries = []
        for names in (table.leaking, table.legitimate, table.ambiguous):
            count, total = sum(errors[name] for name in names), len(names) * table_count
            entries.append(f"{count} of {total} ({count / total:.1%})")
        print(f"| {title} | {' | '.join(entries)} |")

    print("| Fraud rate | Leaks missed | Legitimate columns lost | Ambiguous columns lost |")
    print("|---|---|---|---|")
    all_errors: Counter[str] = Counter()
    for fraud_rate in FRAUD_RATES:
        errors: Counter[str] = Counter()
        for seed in range(seed_count):
            table = generate_table(row_count, fraud_rate, seed)
            missed, lost = find_errors(table)
            errors.update(missed + lost)
        print_row(f"{fraud_rate:.1%}", errors, seed_count)
        all_errors += errors
    print_row("All", all_errors, seed_count * len(FRAUD_RATES))
    print("\nErrors by column:", dict(all_errors.most_common()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=5, help="tables for each fraud rate")
    arguments = parser.parse_args()
    print_error_rates(arguments.rows, arguments.seeds)
