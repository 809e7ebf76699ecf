"""A small table with no time and no accounts, on which any model trains in a second or two."""

import numpy as np
import polars as pl


def write_plain_table(path, seed=0, n_rows=2000):
    random = np.random.default_rng(seed)
    amount, distance = random.lognormal(3, 1, n_rows), random.normal(size=n_rows)
    log_odds = np.log(amount) + distance - 6
    columns = {
        "amount": amount.round(2),
        "distance": distance.round(3),
        "channel": random.choice(["web", "shop", "phone"], n_rows),
        "fraud": (random.logistic(size=n_rows) < log_odds).astype(int),
    }
    pl.DataFrame(columns).write_csv(path)
    return path


def write_plain_dataset(directory, name, seed=0):
    """Write the table and a dataset file for it, and return the file's path as text."""
    write_plain_table(directory / f"{name}.csv", seed)
    (directory / f"{name}.toml").write_text(f'source = "{name}.csv"\nlabel = "fraud"\n')
    return str(directory / f"{name}.toml")
