"""Generated tables whose fraud changes over time, or is scarce, each in a different way."""

from collections.abc import Callable
from datetime import datetime, timedelta

import numpy as np
import polars as pl
from scipy.special import expit

COLUMN_COUNT = 16

# Takes the (n_rows, COLUMN_COUNT) inputs, which it may change, each row's time in [0, 1] and a
# generator. Returns the log-odds of fraud.
Scenario = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]


def _simulate_stable(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    rule = (x[:, 2] > 0.8) & (x[:, 3] < 0)
    return -5.5 + x[:, 0] + 0.8 * np.abs(x[:, 1]) + 2.5 * rule


def _simulate_rotation(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The signal moves gradually from one column to another."""
    angle = time * np.pi * 0.6
    moving = np.cos(angle) * x[:, 4] + np.sin(angle) * x[:, 5]
    return _simulate_stable(x, time, random) - 1 + 1.5 * moving


def _simulate_switch(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One attack ends and another begins."""
    old, new = (x[:, 4] > 1) & (x[:, 5] > 0), (x[:, 6] < -1) & (x[:, 7] > 0)
    return _simulate_stable(x, time, random) - 1 + 4 * np.where(time < 0.55, old, new)


def _simulate_campaigns(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Short campaigns, each with a narrow signature that never recurs, over a linear signal."""
    log_odds = -5.5 + x[:, :6].sum(axis=1) * 0.7
    for start in np.arange(0, 1, 0.08):
        is_member = (time >= start) & (time < start + 0.08) & (random.random(len(x)) < 0.025)
        x[is_member, 8:11] = random.normal(size=3) + random.normal(0, 0.03, (is_member.sum(), 3))
        x[is_member, :6] += 0.6
        log_odds[is_member] = 3
    return log_odds


def _simulate_counters(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Cumulative columns grow with time, and fraud comes in waves that they can memorise."""
    x[:, 8:12] = 0.4 * x[:, 8:12] + 6 * time[:, None]
    return -5 + x[:, :6].sum(axis=1) * 0.7 + 1.5 * np.sin(time * 21)


def _simulate_fading(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The strongest column loses its signal as fraudsters adapt."""
    strength = 2.5 * np.clip((0.7 - time) / 0.3, 0, 1)
    return -5 - strength**2 / 4 + x[:, :4].sum(axis=1) * 0.8 + strength * x[:, 6]


def _simulate_reversal(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Two columns change their sign every few months."""
    unstable = np.sin(time * 13) * x[:, 6] + np.cos(time * 11) * x[:, 7]
    return _simulate_stable(x, time, random) - 0.7 + 1.5 * unstable


def _simulate_growth(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The fraud rate rises, and the pattern stays."""
    return _simulate_stable(x, time, random) - 1 + 2 * time


def _simulate_linear(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return -3.8 + x[:, :10].sum(axis=1) * 0.55


def _simulate_rules(x: np.ndarray, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return _simulate_stable(x, time, random) + 0.8


SCENARIOS: dict[str, tuple[Scenario, int]] = {  # With the row count.
    "stable": (_simulate_stable, 15_000),
    "rotation": (_simulate_rotation, 15_000),
    "switch": (_simulate_switch, 15_000),
    "campaigns": (_simulate_campaigns, 15_000),
    "counters": (_simulate_counters, 15_000),
    "fading": (_simulate_fading, 15_000),
    "reversal": (_simulate_reversal, 15_000),
    "growth": (_simulate_growth, 15_000),
    "small_linear": (_simulate_linear, 2_000),
    "small_rules": (_simulate_rules, 2_000),
}


def generate_table(name: str, seed: int = 0) -> pl.DataFrame:
    """Return a year of rows of the scenario `name`, with the columns `time`, `fraud` and inputs."""
    simulate, row_count = SCENARIOS[name]
    random = np.random.default_rng(seed)
    time = np.sort(random.random(row_count))
    inputs = random.normal(size=(row_count, COLUMN_COUNT))
    is_fraud = random.random(row_count) < expit(simulate(inputs, time, random))
    return pl.DataFrame(inputs.round(3)).with_columns(
        time=pl.Series([datetime(2025, 1, 1) + timedelta(days=365 * value) for value in time]),
        fraud=pl.Series(is_fraud.astype(np.int8)),
    )
