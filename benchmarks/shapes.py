"""Tables of extreme shapes, each with a known fraud signal."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit

START = np.datetime64("2026-01-01", "us")
N_DAYS = 90
ROLES = {"label": "fraud", "id": "payment", "time": "paid_at", "entities": ["account"]}
ROLES |= {"amount": "amount", "label_delay": "1d"}


def generate_payments(n_rows: int, n_accounts: int | None = None) -> pl.DataFrame:
    """Payments in time order. By default an account has about 100."""
    random = np.random.default_rng(0)
    offsets = np.sort(random.integers(N_DAYS * 86_400 * 10**6, size=n_rows))
    accounts = random.permutation(n_rows) % (n_accounts or n_rows // 100)
    size, channel = random.normal(size=n_rows), random.integers(4, size=n_rows)
    return pl.DataFrame(
        {
            "payment": np.arange(n_rows),
            "paid_at": START + offsets.astype("timedelta64[us]"),
            "account": accounts,
            "amount": np.exp(4 + size).round(2),
            "channel": pl.Series(["web", "app", "shop", "phone"]).gather(channel),
            "merchant": "m" + pl.Series(random.zipf(1.3, n_rows) % 20_000).cast(pl.String),
            "fraud": random.random(n_rows) < expit(1.5 * size + (channel == 0) - 5.5),
        }
    )


def generate_wide_table(n_rows: int) -> pl.DataFrame:
    """Add 400 numeric columns, of which every fortieth has a weak signal."""
    table, random = generate_payments(n_rows), np.random.default_rng(1)
    numbers = random.normal(size=(400, n_rows))
    numbers[::40] += 0.3 * table["fraud"].to_numpy()
    return table.hstack([pl.Series(f"x{n}", column.round(3)) for n, column in enumerate(numbers)])


def generate_text_table(n_rows: int) -> pl.DataFrame:
    """Add two text columns of 60 words. Some words are more frequent in frauds."""
    table, random = generate_payments(n_rows), np.random.default_rng(1)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = pl.Series(["".join(random.choice(letters, 2 + n % 7)) for n in range(20_000)])
    for name in ("memo", "description"):
        picks = random.zipf(1.2, (n_rows, 60)) % len(words)
        picks[table["fraud"].to_numpy(), 0] %= 5
        texts = words.gather(picks.ravel()).reshape(picks.shape).arr.join(" ")
        table = table.with_columns(texts.alias(name))
    return table


@dataclass(frozen=True)
class Shape:
    generate: Callable[[int], pl.DataFrame]
    row_count: int


SHAPES = {
    "small": Shape(generate_payments, 10_000),
    "large": Shape(generate_payments, 1_000_000),
    "wide": Shape(generate_wide_table, 100_000),
    "text": Shape(generate_text_table, 100_000),
    "one-account": Shape(lambda n_rows: generate_payments(n_rows, 1), 1_000_000),
    "one-row-accounts": Shape(lambda n_rows: generate_payments(n_rows, n_rows), 2_000_000),
}
