"""Simulated account takeover: the state machine of "Can Attention Beat XGBoost on Fraud Detection?"

An account moves normal -> probing -> fraud -> dormant -> normal, with one draw per transaction.
"""

from dataclasses import dataclass
from datetime import date
from typing import Self

import numpy as np
import polars as pl

from fraud_core.config.times import MICROSECONDS
from fraud_core.errors import InputError

NORMAL, PROBING, FRAUD, DORMANT = range(4)
MERCHANTS = ("grocery", "electronics", "travel", "food", "entertainment", "gas", "retail", "online")
CHANNELS = ("web", "mobile", "pos", "atm")
COUNTRIES = ("US", "CA", "GB", "DE", "FR", "MX", "CN", "BR")
OVERSAMPLING_FACTOR = 1.04  # Rows simulated for each one kept, as in the article.
_STREAM_BLOCK_DAYS = 30

ByState = tuple[float, float, float, float]


@dataclass(frozen=True)
class Constants:
    """Simulation parameters. The defaults are the article's; a tuple has one entry per state."""

    rows_per_account: float = 100
    mean_gap_days: float = 2.0
    fraud_rate: float | None = 0.01  # Rows are thinned to this rate. None keeps the natural one.
    leave_chance: ByState = (0.006, 0.18, 0.45, 0.04)
    amount_factor: ByState = (1.0, 0.7, 1.9, 0.3)
    amount_floor: ByState = (0.0, 2.0, 0.0, 1.0)
    amount_spread: ByState = (0.8, 0.8, 0.8, 0.6)
    amount_noise: float = 0.1
    hour_shift: ByState = (0.0, 0.0, 2.0, 0.0)
    hour_spread: float = 4.5
    usual_merchant_share: ByState = (0.6, 0.45, 0.3, 0.8)
    home_country_share: ByState = (0.92, 0.92, 0.8, 0.97)
    channel_shares: tuple[float, ...] = (0.22, 0.46, 0.20, 0.12)
    fraud_channel_shares: tuple[float, ...] = (0.18, 0.42, 0.25, 0.15)


ARTICLE_CONSTANTS = Constants()


@dataclass(frozen=True)
class Accounts:
    """Each account's behavioural baselines; every array is (n_accounts,)."""

    amount: np.ndarray
    hour: np.ndarray
    merchant: np.ndarray
    risk: np.ndarray

    @classmethod
    def sample(cls, n_accounts: int, rng: np.random.RandomState) -> Self:
        return cls(
            amount=rng.lognormal(4.0, 0.8, n_accounts),
            hour=rng.uniform(8, 21, n_accounts),
            merchant=rng.randint(0, len(MERCHANTS), n_accounts),
            risk=rng.beta(2, 10, n_accounts),
        )


def generate(
    n_rows: int = 500_000,
    seed: int = 42,
    constants: Constants = ARTICLE_CONSTANTS,
    with_state: bool = False,
) -> pl.DataFrame:
    """Return `n_rows` transactions, account by account in time order; `timestamp` is in days.

    `with_state` adds the hidden `state`, which determines the label.
    """
    if n_rows < 1:
        raise InputError(f"The generator needs `rows` of at least 1, not {n_rows}")
    rng = np.random.default_rng(seed)
    n_accounts = int(np.ceil(n_rows * OVERSAMPLING_FACTOR / constants.rows_per_account))
    max_account_count = 20 * n_accounts + 100
    while n_accounts <= max_account_count:
        accounts = Accounts.sample(n_accounts, np.random.RandomState(seed))
        counts = np.maximum(rng.poisson(constants.rows_per_account, n_accounts), 1)
        states = _simulate_states(np.zeros(n_accounts, np.int8), counts, accounts, constants, rng)
        if (
            is_selected := _sample_rows(states == FRAUD, n_rows, constants.fraud_rate, rng)
        ) is not None:
            break
        n_accounts += n_accounts // 10 + 1
    else:
        raise InputError(f"These constants cannot give a fraud rate of {constants.fraud_rate}")

    elapsed = rng.exponential(constants.mean_gap_days, len(states)).cumsum()
    opened = np.concatenate([[0], elapsed[counts.cumsum()[:-1] - 1]])
    account_indices = np.repeat(np.arange(n_accounts), counts)[is_selected]
    days, states = elapsed[is_selected] - opened[account_indices], states[is_selected]
    rows = build_transactions(
        accounts, account_indices, states, days, *_draw_noise(n_rows, rng), constants
    )
    return rows.with_columns(state=states) if with_state else rows


def generate_stream(
    start: date,
    until: date,
    n_accounts: int,
    seed: int = 42,
    constants: Constants = ARTICLE_CONSTANTS,
) -> pl.DataFrame:
    """Return the dated transactions from `start` to the day before `until`, in time order.

    Days are simulated in whole blocks with a seed each, so a later `until` only adds rows.
    """
    accounts = Accounts.sample(n_accounts, np.random.RandomState(seed))
    current = np.zeros(n_accounts, np.int8)
    blocks = []
    for first_day in range(0, max((until - start).days, 1), _STREAM_BLOCK_DAYS):
        rng = np.random.default_rng([seed, first_day])
        counts = rng.poisson(_STREAM_BLOCK_DAYS / constants.mean_gap_days, n_accounts)
        states = _simulate_states(current, counts, accounts, constants, rng)
        account_indices = np.repeat(np.arange(n_accounts), counts)
        slots = account_indices * _STREAM_BLOCK_DAYS + rng.integers(
            _STREAM_BLOCK_DAYS, size=len(account_indices)
        )
        days = np.sort(slots) % _STREAM_BLOCK_DAYS + first_day + (start - date(1970, 1, 1)).days
        rows = build_transactions(
            accounts,
            account_indices,
            states,
            days,
            *_draw_noise(len(account_indices), rng),
            constants,
        )
        seconds = (rows["hour_of_day"].to_numpy() * 3600).round() + rng.integers(
            360, size=len(rows)
        )
        times = days * MICROSECONDS["d"] + seconds.astype(np.int64) * MICROSECONDS["s"]
        rows = rows.with_columns(timestamp=pl.Series(times).cast(pl.Datetime("us")))
        blocks.append(
            rows.drop("hour_of_day", "account_age").sort("timestamp", maintain_order=True)
        )
    stream = pl.concat(blocks).filter(pl.col("timestamp").dt.date() < until)
    return stream.select(pl.int_range(pl.len()).alias("txn_id"), pl.all())


def build_transactions(
    accounts: Accounts,
    account_indices: np.ndarray,
    states: np.ndarray,
    days: np.ndarray,
    normals: np.ndarray,
    uniforms: np.ndarray,
    constants: Constants,
) -> pl.DataFrame:
    """Sample transactions given hidden states. `normals` and `uniforms` are (3, n_rows)."""
    states = states.astype(np.intp)

    def get_by_state(values: ByState) -> np.ndarray:
        return np.asarray(values)[states]

    typical_amounts = accounts.amount[account_indices] * get_by_state(constants.amount_factor)
    spread = (
        normals[0] * get_by_state(constants.amount_spread) + normals[1] * constants.amount_noise
    )
    amounts = np.maximum(typical_amounts, get_by_state(constants.amount_floor)) * np.exp(spread)
    hours = accounts.hour[account_indices] + get_by_state(constants.hour_shift)
    hours += normals[2] * constants.hour_spread

    merchant_probabilities = [
        _build_probabilities(merchant, probability, len(MERCHANTS))
        for probability in constants.usual_merchant_share
        for merchant in range(len(MERCHANTS))
    ]
    merchant_cases = states * len(MERCHANTS) + accounts.merchant[account_indices]
    country_probabilities = [
        _build_probabilities(0, home, len(COUNTRIES)) for home in constants.home_country_share
    ]
    channel_shares = [constants.channel_shares, constants.fraud_channel_shares]
    is_fraud = (states == FRAUD).astype(np.int64)
    return pl.DataFrame(
        {
            "account_id": account_indices,
            "timestamp": days.round(4),
            "txn_amount": amounts.round(2),
            "hour_of_day": hours.clip(0, 23).round(1),
            "merchant_cat": _draw_categories(
                MERCHANTS, merchant_probabilities, merchant_cases, uniforms[0]
            ),
            "channel": _draw_categories(CHANNELS, channel_shares, is_fraud, uniforms[2]),
            "country": _draw_categories(COUNTRIES, country_probabilities, states, uniforms[1]),
            "account_age": days.round(2),
            "fraud": is_fraud,
        }
    )


def _simulate_states(
    current: np.ndarray,
    counts: np.ndarray,
    accounts: Accounts,
    constants: Constants,
    rng: np.random.Generator,
) -> np.ndarray:
    """Advance `current` in place by `counts` steps, and return the states account by account."""
    leave_chance = np.asarray(constants.leave_chance)
    states = np.empty((counts.max(), len(counts)), np.int8)
    for step in range(len(states)):
        probability = leave_chance[current] * (1 + accounts.risk * (current == NORMAL))
        current += (rng.random(len(counts)) < probability) & (step < counts)
        current &= 3  # After dormant comes normal.
        states[step] = current
    return states.T[np.arange(len(states)) < counts[:, None]]


def _sample_rows(
    is_fraud: np.ndarray, n_rows: int, fraud_rate: float | None, rng: np.random.Generator
) -> np.ndarray | None:
    """Return a mask of `n_rows` rows with the given fraud rate, or None if there are too few."""
    fraud_count = round(n_rows * (is_fraud.mean() if fraud_rate is None else fraud_rate))
    is_selected = np.ones(len(is_fraud), bool)
    for members, required_count in ((is_fraud, fraud_count), (~is_fraud, n_rows - fraud_count)):
        indices = np.flatnonzero(members)
        if len(indices) < required_count:
            return None
        is_selected[rng.choice(indices, len(indices) - required_count, replace=False)] = False
    return is_selected


def _draw_noise(n_rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return rng.standard_normal((3, n_rows), np.float32), rng.random((3, n_rows), np.float32)


def _build_probabilities(
    preferred: int, probability: float, choice_count: int
) -> tuple[float, ...]:
    rest = (1 - probability) / (choice_count - 1)
    return tuple(probability if choice == preferred else rest for choice in range(choice_count))


def _draw_categories(
    names: tuple[str, ...],
    probabilities: list[tuple[float, ...]],
    cases: np.ndarray,
    uniforms: np.ndarray,
) -> pl.Series:
    """Draw a name for each row, with the probabilities `shares[case]`."""
    codes = np.zeros(len(cases), np.uint8)
    for bounds in np.cumsum(probabilities, axis=1).T[:-1].astype(uniforms.dtype):
        codes += uniforms >= bounds[cases]
    return pl.Series(names).gather(codes)
