"""A small table with many column types, and ways to save and read it."""

import csv
import io
import random
from datetime import date, datetime, timedelta

from fraud_core.data.describe import load_dataset
from fraud_core.data.table import read_table

ROLES = {
    "label": "fraud",
    "id": "txn_id",
    "time": "paid_at",
    "entities": "card",
    "amount": "amount",
}
FIRST_CARD = 9_111_111_111_111_110_001  # A float cannot tell it from the next.


def generate_payments(n_rows=120):
    """Return rows as dictionaries of Python values."""
    rng = random.Random(1)
    words = ["late", "gift,", "café", "big", "order", '"rush"']
    return [
        {
            "txn_id": 1000 + row,
            "paid_at": datetime(2026, 1, 1) + timedelta(seconds=30_011 * row),
            "card": str(FIRST_CARD + row % 25),
            "amount": round(rng.lognormvariate(6, 1.5), 2),
            "born": date(1960, 1, 1) + timedelta(days=rng.randrange(12_000)),
            "country": rng.choice(["US", "Côte d'Ivoire", "NA"]),
            "note": " ".join(rng.choices(words, k=6)),
            "balance": None if row % 11 == 0 else round(rng.gauss(0, 900), 2),
            "items": rng.randrange(3000),
            "is_new": rng.random() < 0.5,
            "fraud": int(row % 9 == 0),
        }
        for row in range(n_rows)
    ]


def format_csv(rows, formatters=None, **dialect):
    """`formatters` maps a column to a function that writes its values."""
    formatters, text = formatters or {}, io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow("" if v is None else formatters.get(k, str)(v) for k, v in row.items())
    return text.getvalue()


def write_file(directory, text, name="payments.csv"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def read_payments(path, **keys):
    return read_table(load_dataset(path, **ROLES | keys))


def read_columns(directory, options=None, **columns):
    """Read a CSV file with these columns, and with a label unless they hold one."""
    n_rows = len(next(iter(columns.values())))
    columns.setdefault("fraud", [row % 2 for row in range(n_rows)])
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    path = write_file(directory, format_csv(rows), "columns.csv")
    return read_table(load_dataset(path, **{"label": "fraud"} | (options or {})))
