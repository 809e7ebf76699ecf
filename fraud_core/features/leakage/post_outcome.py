"""Detects values that were written after the outcome was known, for only part of the frauds.

Such a column has a state (filled, null, a non-default value, a late date) that many frauds and
almost no legitimate rows are in. A very strong legitimate signal looks the same, so the likelihood
ratio that makes a state suspect depends on its shape, and on the words of the name and the values.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fraud_core.data.column_types import ColumnType
from fraud_core.features.leakage.association import compute_negative_log_p_value

# A rule is met by any one of its (minimum fraction of the frauds, minimum likelihood ratio) pairs.
# The first pair has the highest ratio.
Rule = tuple[tuple[float, float], ...]
_EXCLUSIVE_MAJORITY: Rule = ((0.5, 200),)
_EXCLUSIVE: Rule = ((0.05, 100),)
_FLAG: Rule = (*_EXCLUSIVE, (0.25, 25))
_NULL: Rule = (*_FLAG, (0.8, 12))
_SPARSE: Rule = (*_EXCLUSIVE, (0.1, 12))
_NAMED_OUTCOME: Rule = ((0.05, 4),)

_MIN_FRAUDS = 8  # Among many columns, fewer may be in a rare state by chance.
_MIN_NEGATIVE_LOG_P_VALUE = 10  # A p-value below e**-10.
_MIN_FRAUD_GROUPS = 5
_MIN_EXCLUSIVE_FRAUDS = 20  # For a state that no legitimate row is in.
_MIN_PERIOD_FRACTION = 0.5
_MIN_DEFAULT_FRACTION = 0.75
_MAX_STATUS_VALUES = 8
_MAX_TEMPLATES = 64
_MIN_CONTINUOUS_VALUES = 50
_MIN_SENTINEL_RATIO = 5  # Of its count on frauds to that of the next commonest value.
_MAX_ROWS_PER_CLASS = 20_000
_MAX_TEXT_LENGTH = 500
_TAIL_LEVELS = (1.0, 0.999, 0.99, 0.97, 0.9)

_OUTCOME_NAME = re.compile(
    r"disput|charge[ds]? ?back|refund(?!able)|revers(al|ed)|analyst|investigat|recovered"
    r"|writ(e|ten) ?off|\b(cb|cbk|case|resolved|reviewed)\b"
)
# Earlier outcomes are known at transaction time. An aggregate may be of earlier ones.
_HISTORY_NAME = re.compile(r"\b(prior|prev|previous|past|recent|hist\w*|lifetime|\d+ ?[hdmy])\b")
_AGGREGATE_NAME = re.compile(r"\b(last|rate|ratio|pct|count|num|n|avg|mean)\b")
# Checks that run when a payment is authorised. A failed one can be as strong as a leak.
_CHECK_NAME = re.compile(
    r"\b(3 ?d ?s\w*|three ?d\w*|tds|sca|eci|avs|cv[vcn]?2?|pin|otp|[m2] ?fa|captcha|kyc|rules?|tor"
    r"|vpn|proxy|bot|attempts?|logins?"
    r"|new (device|ip|payee|beneficiary|recipient|address|merchant|customer|account|user))\b"
    r"|authenticat|mismatch|velocity|emulat|rooted|jailbr|headless|spoof|sim swap|watch ?list"
    r"|sanction|impossible travel|fallback|disposable"
)
# Attributes of a payment, which may have a rare and risky value.
_ATTRIBUTE_NAME = re.compile(
    r"\b(mcc|merchant|category|product|channel|method|entry mode|country|fx|age)\b"
    r"|foreign|international|cross border|prepaid"
)
# Words that put a check or an attribute after the payment, as in `loss_category` and `ticket_age`.
_LATER_NAME = re.compile(
    r"fraud(?! rule)|loss|liab|claim|complain|contact\b|support|ticket|clos(ed|ure)|report|confirm"
    r"|review|block|blacklist|terminat|cancel|return|reissue|\b(final|post|after|now|updated)\b"
)
_STATUS_NAME = re.compile(r"status|outcome|resolution|disposition|verdict")
_NOTE_NAME = re.compile(r"\b(notes?|comments?|remarks?)\b")
_OUTCOME_PHRASE = r"(?i)charge[ds]?.?back|disputed|confirmed.?fraud|fraud.?confirmed|written.?off"
_OUTCOME_VALUE = rf"{_OUTCOME_PHRASE}|disput|refunded|revers(al|ed)|fraud"


@dataclass(frozen=True)
class PostOutcomeFinding:
    """A suspect state of a column."""

    description: str  # With counts, and without any value.
    # The sampled rows in that state, or None if the rest of the column holds no other information.
    is_suspect: np.ndarray | None


@dataclass(frozen=True)
class _State:
    description: str
    mask: np.ndarray  # Over the sampled rows.
    rule: Rule
    is_partial: bool = False  # The column's other values may be legitimate.
    may_be_attack: bool = True  # A new attack brings values that only frauds have, for a time.
    is_outcome: bool = False  # The values themselves say so, whatever the column's name.


def _select_rule(state: _State, name: str) -> Rule:
    """Return the rule for `state`: a stricter one if `name` is of a value known at payment time."""
    if not (state.is_outcome or _LATER_NAME.search(name)):
        # Being null or non-null is no value of an attribute, so it keeps its rule.
        is_attribute = state.may_be_attack and _ATTRIBUTE_NAME.search(name)
        if is_attribute or _CHECK_NAME.search(name):
            return _EXCLUSIVE_MAJORITY
    return state.rule[:1] if _HISTORY_NAME.search(name) else state.rule


class PostOutcomeDetector:
    """Tests columns that hold the rows `indices`: a sample of each class."""

    def __init__(
        self,
        rows: np.ndarray,
        is_fraud: np.ndarray,
        groups: np.ndarray,
        class_name: str,
        has_time: bool,
    ) -> None:
        """`is_fraud` and `groups` run along `rows`, which are in time order if `has_time`."""
        classes = (np.flatnonzero(is_fraud), np.flatnonzero(~is_fraud))
        samples = [members[:: len(members) // _MAX_ROWS_PER_CLASS + 1] for members in classes]
        sample = np.sort(np.concatenate(samples))
        self.indices, self.is_fraud, self._groups = rows[sample], is_fraud[sample], groups[sample]
        self._fraud_count, self._legitimate_count = map(len, samples)
        self._class_name, self._has_time = class_name, has_time
        group_count = len(np.unique(self._groups[self.is_fraud]))
        self._min_group_count = min(_MIN_FRAUD_GROUPS, math.ceil(group_count / 2))

    def detect_leakage(
        self,
        values: pl.Series,
        column_type: ColumnType,
        reference_times: Sequence[pl.Series],
        amounts: pl.Series | None,
    ) -> PostOutcomeFinding | None:
        """Return the column's suspect state, or None.

        `reference_times` are the times, in microseconds, that a date is compared with.
        """
        if min(self._fraud_count, self._legitimate_count) < _MIN_FRAUDS:
            return None
        name = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", values.name).lower()
        is_outcome = bool(_OUTCOME_NAME.search(name)) and not (
            _HISTORY_NAME.search(name) or _AGGREGATE_NAME.search(name)
        )
        states = [
            *self._list_null_states(values),
            *self._list_default_states(values),
            *self._list_type_specific_states(
                values, column_type, name, is_outcome, reference_times, amounts
            ),
        ]
        if is_outcome:
            states = [
                replace(state, rule=_NAMED_OUTCOME, is_partial=False, may_be_attack=False)
                for state in states
            ]
        else:
            states = [replace(state, rule=_select_rule(state, name)) for state in states]
        if not (suspects := list(filter(self._is_suspect, states))):
            return None
        if column_wide := [state for state in suspects if not state.is_partial]:
            return PostOutcomeFinding(self._describe_state(column_wide[0]), None)
        return PostOutcomeFinding(
            self._describe_state(suspects[0]), np.any([s.mask for s in suspects], axis=0)
        )

    def _is_suspect(self, state: _State) -> bool:
        frauds = np.flatnonzero(state.mask & self.is_fraud)
        legitimate_count = np.count_nonzero(state.mask) - len(frauds)
        fraction = len(frauds) / self._fraud_count
        ratio = fraction * self._legitimate_count / (legitimate_count + 1)
        meets_rule = any(
            fraction >= min_fraction and ratio >= limit for min_fraction, limit in state.rule
        )
        if len(frauds) >= _MIN_EXCLUSIVE_FRAUDS and not legitimate_count:
            # A small table cannot reach a high ratio, and a rare outcome not a high fraction.
            meets_rule |= fraction >= state.rule[0][0] or not state.may_be_attack
        if len(frauds) < _MIN_FRAUDS or not meets_rule:
            return False
        row_count, fraud_rate = len(frauds) + legitimate_count, float(self.is_fraud.mean())
        if (
            compute_negative_log_p_value(row_count, len(frauds), fraud_rate)
            < _MIN_NEGATIVE_LOG_P_VALUE
        ):
            return False
        if len(np.unique(self._groups[frauds])) < self._min_group_count:
            return False
        if not (self._has_time and state.may_be_attack):
            return True
        # Outcomes are recorded for as long as there are frauds.
        period, fraud_period = (
            np.ptp(np.quantile(self.indices[rows], [0.05, 0.95]))
            for rows in (frauds, self.is_fraud)
        )
        return bool(period >= _MIN_PERIOD_FRACTION * fraud_period)

    def _describe_state(self, state: _State) -> str:
        on_frauds, on_others = (state.mask[rows].mean() for rows in (self.is_fraud, ~self.is_fraud))
        return (
            f"{state.description} on {on_frauds:.0%} of the {self._class_name} in training and "
            f"{on_others:.2%} of the others"
        )

    def _list_null_states(self, values: pl.Series) -> Iterator[_State]:
        if values.has_nulls():
            is_null = values.is_null().to_numpy()
            yield _State("it is filled", ~is_null, _SPARSE, may_be_attack=False)
            yield _State("it is blank", is_null, _NULL, is_partial=True, may_be_attack=False)

    def _list_default_states(self, values: pl.Series) -> Iterator[_State]:
        """Yield the departure from a value, such as 0 or "settled", that most other rows have."""
        legitimate = values.filter(~self.is_fraud)
        # The median of a column is its majority value, if it has one.
        default = legitimate.gather_every(len(legitimate) // 200 + 1).sort()
        default = default.slice(len(default) // 2, 1)
        if default.has_nulls() or (legitimate == default).sum() < (
            _MIN_DEFAULT_FRACTION * len(legitimate)
        ):
            return
        differs = (values != default).fill_null(False).to_numpy()
        # A flag or a count may be legitimate. A refund or a note has a new value each time.
        is_varied = values.filter(differs).n_unique() > min(differs.sum() / 2, _MAX_TEMPLATES)
        yield _State("it differs from its default", differs, _SPARSE if is_varied else _FLAG)

    def _list_type_specific_states(
        self,
        values: pl.Series,
        column_type: ColumnType,
        name: str,
        is_outcome: bool,
        reference_times: Sequence[pl.Series],
        amounts: pl.Series | None,
    ) -> Iterator[_State]:
        is_status = is_outcome or bool(_STATUS_NAME.search(name))
        if column_type == ColumnType.CATEGORY:
            yield from self._list_category_states(values, is_status)
            yield from self._list_phrase_states(values, _OUTCOME_VALUE, is_partial=True)
        elif column_type in (ColumnType.TEXT, ColumnType.HIGH_CARDINALITY):
            text = values.str.slice(0, _MAX_TEXT_LENGTH).str.to_lowercase()
            templates = text.str.replace_all(r"\d+", "")
            for state in self._list_default_states(templates):
                # A few merchants or devices with a format of their own may be entirely fraudulent.
                yield (
                    state
                    if column_type == ColumnType.TEXT
                    else replace(state, rule=_EXCLUSIVE_MAJORITY)
                )
            yield from self._list_phrase_states(text, _OUTCOME_PHRASE, is_partial=False)
            if column_type == ColumnType.TEXT:
                for state in self._list_category_states(templates, is_status):
                    yield replace(state, is_partial=False)
            if is_outcome or _NOTE_NAME.search(name):
                yield from self._list_word_states(templates)
        elif column_type == ColumnType.NUMBER:
            yield from self._list_sentinel_states(values)
            if is_status:
                yield from self._list_category_states(values, is_status)
            if is_outcome:
                yield from self._list_tail_states(values, "it is unusually high", _FLAG)
                yield from self._list_tail_states(-values, "it is unusually low", _FLAG)
            if amounts is not None:
                differs = (values != amounts).fill_null(False).to_numpy()
                if (values == amounts).sum() >= _MIN_DEFAULT_FRACTION * (~self.is_fraud).sum():
                    yield _State("it differs from the amount", differs, _SPARSE)
        elif column_type == ColumnType.DATE:
            # A reference time with nulls may itself be an outcome, and would implicate this column.
            for times in (times for times in reference_times if not times.has_nulls()):
                delays = (values.dt.epoch("us") - times).clip(lower_bound=0)
                yield from self._list_tail_states(delays, "it is long after the row", _SPARSE)

    def _list_category_states(self, values: pl.Series, is_status: bool) -> Iterator[_State]:
        """Yield the sets of values that legitimate rows rarely have."""
        codes = values.rank("dense").fill_null(0).to_numpy()
        fraud_fractions = np.bincount(codes, self.is_fraud) / self._fraud_count
        legitimate_fractions = np.bincount(codes, ~self.is_fraud) / self._legitimate_count
        cumulative = np.cumsum(np.sort(legitimate_fractions)[::-1])
        common_count = np.searchsorted(cumulative, 0.95) + 1
        if common_count > min(_MAX_TEMPLATES, self._legitimate_count / 20):
            return  # Any rare value may then occur on frauds alone.
        # Among many countries or merchants, one may be entirely fraudulent.
        rule = _EXCLUSIVE if common_count <= _MAX_STATUS_VALUES else _EXCLUSIVE_MAJORITY
        rule = _SPARSE if is_status else rule
        for _, min_ratio in sorted(rule):
            is_rare = fraud_fractions >= min_ratio * legitimate_fractions
            mask = is_rare[codes] & (codes > 0)
            yield _State("it has an otherwise rare value", mask, rule, is_partial=True)

    def _list_phrase_states(
        self, text: pl.Series, pattern: str, is_partial: bool
    ) -> Iterator[_State]:
        mask = text.str.contains(pattern).fill_null(False).to_numpy()
        yield _State(
            "it names an outcome", mask, _SPARSE, is_partial, may_be_attack=False, is_outcome=True
        )

    def _list_word_states(self, text: pl.Series) -> Iterator[_State]:
        """Yield the presence of any word that is common on frauds and rare otherwise."""
        rows = pl.DataFrame({"word": text.str.extract_all(r"\w+").list.unique()})
        words = rows.with_columns(is_fraud=self.is_fraud).with_row_index().explode("word")
        fraud_count = pl.col("is_fraud").sum().over("word")
        legitimate_fraction = (~pl.col("is_fraud")).sum().over("word") / self._legitimate_count
        min_ratio = _FLAG[-1][1]
        is_rare = fraud_count / self._fraud_count >= min_ratio * legitimate_fraction
        mask = np.zeros(len(text), bool)
        mask[words.drop_nulls().filter(is_rare, fraud_count >= _MIN_FRAUDS)["index"]] = True
        yield _State("it has an otherwise rare word", mask, _FLAG)

    def _list_sentinel_states(self, values: pl.Series) -> Iterator[_State]:
        """Yield a single value, such as 0 or -1, that overwrites a continuous number on frauds."""
        numbers = values.to_numpy()
        distinct, counts = np.unique(
            numbers[self.is_fraud & ~np.isnan(numbers)], return_counts=True
        )
        if not len(counts):
            return
        top_count, *other_counts = np.sort(counts)[::-1][:2]
        if (
            top_count >= max(_MIN_FRAUDS, _MIN_SENTINEL_RATIO * sum(other_counts))
            and values.n_unique() >= _MIN_CONTINUOUS_VALUES
        ):
            mask = numbers == distinct[counts.argmax()]
            yield _State("it has one otherwise rare value", mask, _EXCLUSIVE, is_partial=True)

    def _list_tail_states(
        self, values: pl.Series, description: str, rule: Rule
    ) -> Iterator[_State]:
        legitimate = values.filter(~self.is_fraud).drop_nulls().to_numpy()
        if len(legitimate):
            for limit in np.quantile(legitimate, _TAIL_LEVELS):
                yield _State(description, values.to_numpy() > limit, rule)
