"""A point estimate with its 95% confidence interval."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema


@dataclass(frozen=True, eq=False)
class Estimate:
    """A statistic with its 95% bootstrap interval: `value`, `low` and `high`.

    `-` and `/` between estimates from the same `Resamples` give paired intervals. JSON holds only
    the three numbers, so arithmetic on a deserialised estimate has a NaN interval.

    Args:
        replicates: The statistic on the original rows, then on each resample. NaN if undefined.

    Example:
        >>> print(Estimate(np.array([0.5, 0.4, 0.5, 0.6])))
        0.500 [0.405, 0.595]
    """

    replicates: np.ndarray  # (1 + resample_count,)
    _stored_bounds: tuple[float, float] | None = None

    @property
    def value(self) -> float:
        return float(self.replicates[0])

    @property
    def low(self) -> float:
        """The lower end of the 95% percentile interval."""
        return self._interval[0]

    @property
    def high(self) -> float:
        return self._interval[1]

    @property
    def standard_error(self) -> float:
        return (
            float(self._finite_replicates.std(ddof=1))
            if len(self._finite_replicates) > 1
            else np.nan
        )

    @property
    def significant_sign(self) -> int:
        """1 if the whole interval is above 0, -1 if it is below, and otherwise 0."""
        return (self.low > 0) - (self.high < 0)

    def __str__(self) -> str:
        return f"{self.value:.3f} [{self.low:.3f}, {self.high:.3f}]"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Estimate) and self._to_stored() == other._to_stored()

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the paired difference. Both must come from the same resamples."""
        return Estimate(self.replicates - other.replicates)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        undefined = np.full(len(self.replicates), np.nan)
        return Estimate(
            np.divide(self.replicates, other.replicates, out=undefined, where=other.replicates != 0)
        )

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: GetCoreSchemaHandler) -> Any:
        stored = handler.generate_schema(dict[Literal["value", "low", "high"], float])
        parsed = core_schema.no_info_after_validator_function(cls._from_stored, stored)
        return core_schema.json_or_python_schema(
            parsed,
            core_schema.union_schema([core_schema.is_instance_schema(cls), parsed]),
            serialization=core_schema.plain_serializer_function_ser_schema(cls._to_stored),
        )

    @classmethod
    def _from_stored(cls, stored: dict[str, float]) -> "Estimate":
        if len(stored) < 3:
            raise ValueError("An estimate needs `value`, `low` and `high`")
        return Estimate(np.array([stored["value"]]), (stored["low"], stored["high"]))

    def _to_stored(self) -> dict[str, float]:
        return {"value": self.value, "low": self.low, "high": self.high}

    @cached_property
    def _finite_replicates(self) -> np.ndarray:
        return self.replicates[1:][np.isfinite(self.replicates[1:])]

    @cached_property
    def _interval(self) -> list[float]:
        if not len(self._finite_replicates):
            return list(self._stored_bounds or (np.nan, np.nan))
        return np.quantile(self._finite_replicates, [0.025, 0.975]).tolist()


def flatten_estimates(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Return each estimate as NAME, NAME_low and NAME_high, omitting values that are not finite."""
    return {
        name + suffix: value
        for name, estimate in estimates.items()
        for suffix, value in (
            ("", estimate.value),
            ("_low", estimate.low),
            ("_high", estimate.high),
        )
        if np.isfinite(value)
    }
