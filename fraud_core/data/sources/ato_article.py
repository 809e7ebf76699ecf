"""The article's exact table: its rows, its account split and its look-ahead columns."""

import numpy as np
import polars as pl

from fraud_core.data import ato

NUMERIC_COLUMNS = (
    "txn_amount",
    "hour_of_day",
    "days_since_last",
    "velocity_1h",
    "account_age",
    "amount_acct_ratio",
    "amount_z_score",
    "hour_deviation",
    "is_unusual_merchant",
    "is_foreign",
)
CATEGORICAL_COLUMNS = ("merchant_cat", "channel", "country")
_SEED, _N_ACCOUNTS, _N_FRAUDS, _N_LEGITIMATE, _TRAIN_FRACTION = 42, 5_200, 5_000, 495_000, 0.8


def generate_article_rows() -> pl.DataFrame:
    """Return the exact rows of the article's listing, with its split as `is_train`.

    Random draws must follow the listing's order, so unlike `ato.generate` this is not vectorized.
    """
    rng = np.random.RandomState(_SEED)
    accounts = ato.Accounts.sample(_N_ACCOUNTS, rng)
    uniform, normal, exponential = rng.random_sample, rng.standard_normal, rng.standard_exponential
    by_account = []
    for account_index, risk in enumerate(accounts.risk.tolist()):
        leave_chance = list(ato.ARTICLE_CONSTANTS.leave_chance)
        leave_chance[ato.NORMAL] *= 1 + risk
        state, day, draws = ato.NORMAL, 0.0, []
        for _ in range(max(rng.poisson(ato.ARTICLE_CONSTANTS.rows_per_account), 1)):
            state = (state + (uniform() < leave_chance[state])) % 4
            day += ato.ARTICLE_CONSTANTS.mean_gap_days * exponential()
            noise = normal(), normal(), normal(), uniform(), uniform(), uniform()
            draws.append((account_index, state, day, *noise))
        by_account.append(np.array(draws))
    table = np.concatenate(by_account)  # (n_rows, 9)

    is_fraud = table[:, 1] == ato.FRAUD
    frauds = rng.choice(np.flatnonzero(is_fraud), _N_FRAUDS, replace=False)
    legitimate = rng.choice(np.flatnonzero(~is_fraud), _N_LEGITIMATE, replace=False)
    selected = table[np.concatenate([frauds, legitimate])].T
    account_indices, states = selected[:2].astype(np.int64)
    rows = ato.build_transactions(
        accounts,
        account_indices,
        states,
        selected[2],
        selected[3:6],
        selected[6:],
        ato.ARTICLE_CONSTANTS,
    )
    rows = rows.sort("account_id", "timestamp", maintain_order=True)

    present = np.unique(account_indices)
    training = rng.choice(present, int(_TRAIN_FRACTION * len(present)), replace=False)
    return rows.with_columns(is_train=pl.col("account_id").is_in(training))


def add_lookahead_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the article's derived columns. Account statistics include later rows."""
    amount, hour = pl.col("txn_amount"), pl.col("hour_of_day")
    merchant = pl.col("merchant_cat").cast(pl.String)
    mean_amount = amount.mean().over("account_id")
    spread = amount.std().over("account_id").fill_null(1).clip(lower_bound=1)
    gap = pl.col("timestamp").diff().over("account_id", order_by="timestamp").fill_null(2.0)
    return rows.with_columns(
        days_since_last=gap,
        velocity_1h=1 / gap.clip(lower_bound=0.001),
        amount_acct_ratio=(amount / mean_amount.clip(lower_bound=1)).clip(upper_bound=20),
        amount_z_score=(amount - mean_amount) / spread,
        hour_deviation=(hour - hour.mean().over("account_id")).abs(),
        is_unusual_merchant=(merchant != merchant.mode().min().over("account_id")).cast(pl.Float64),
        is_foreign=(pl.col("country").cast(pl.String) != ato.COUNTRIES[0]).cast(pl.Float64),
    )
