"""Parsing labels and other Boolean columns. Errors name rows, never values."""

import difflib
import functools
import re
from collections.abc import Collection, Mapping

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_format import DEFAULT_FORMAT, ColumnFormat, compute_word_digest
from fraud_core.data.column_names import quote_text
from fraud_core.data.parsing.identifiers import to_text
from fraud_core.data.parsing.values import (
    BOOLEAN_TOKENS,
    ParseError,
    map_tokens,
    normalize_missing_values,
    normalize_text,
)
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import InputError

_UNDECIDED = (
    *("pending", "open", "unlabelled", "unlabeled", "tbd", "undecided", "unreviewed"),
    *("review", "in review", "in_review", "under review", "under_review", "investigating"),
)
_EXPLICITLY_UNKNOWN = ("unknown", "?")  # Unlabelled even with missing_label="legitimate".
_TRAINING_WORDS = {**BOOLEAN_TOKENS, "train": 1, "training": 1, "test": 0}
_DECLINED_WORDS = {**BOOLEAN_TOKENS, "declined": 1, "approved": 0}
FLAG_WORDS = _TRAINING_WORDS | _DECLINED_WORDS  # Every text that a Boolean column may hold.
_MAX_LABEL_VALUES = 20
_FRAUD_WORD = re.compile(
    r"fraud|frode|betrug|estafa|scam|spam|phish|malware|malicious|abus|stole|theft|\blost\b"
    r"|charge ?back|\bcbk?\b|take ?over|\bato\b|unauthori[sz]ed|unrecogni[sz]ed|counterfeit|fake"
    r"|forge|launder|\bmule|\bbot\b|suspi|suspect|compromis|hack|attack|skim|carding|card test"
    r"|synthetic|illegit|illicit|illegal|\bbad\b|risky|high risk|blacklist|blocklist|^confirmed$"
    r"|^positive$|\b(not|non) ?(legit|genuine|safe|valid|ok|good|authori|recogni)|unsafe|anomal"
)
_NEGATED_FRAUD_WORD = re.compile(
    r"\b(no|non|not|kein) ?(an? )?(fraud|betrug|scam|spam|abus|charge ?back|suspi)|false positive"
)
_LEGITIMATE_WORD = re.compile(
    r"^(\w+ )?(legit\w*|genuine|safe|ok|okay|good|benign|ham|normal|valid|clean|clear(ed)?|human"
    r"|licit|negative|approved|accepted|honest|trusted|verified)( \w+)?$"
)

Words = dict[object, str]  # Each distinct value that is not null, with its text in lower case.


def to_labels(values: pl.Series, column_format: ColumnFormat, dataset: DatasetConfig) -> pl.Series:
    """Return Int8 labels: 1 for fraud, 0 for legitimate, null for a row with no label."""
    words = _get_words(values)
    frauds, stated = _parse_stated_values(dataset.positive, dataset.negative)
    meanings: dict[str, int | None] = {}
    for word in set(words.values()):
        if _normalize_boolean(word) in frauds:
            meanings[word] = 1
        elif _normalize_boolean(word) in stated or (
            compute_word_digest(word) in column_format.legitimate_values
        ):
            meanings[word] = 0
        elif word in _UNDECIDED:
            meanings[word] = None
        elif dataset.positive and (
            column_format.is_legacy or not (dataset.negative or can_mean_fraud(word, frauds))
        ):
            meanings[word] = 0
    if invalid := set(words.values()) - set(meanings):
        if dataset.positive is None:
            problem = (
                "the label is not 0 or 1, true or false, yes or no: say which value means fraud "
                'with positive = "..." (the option --positive)'
            )
        else:
            problem = (
                "this label value is not in `positive`, and may mean fraud: add it to `positive`, "
                "or list the legitimate values in `negative`, with commas"
            )
        raise ParseError(values.name, _find_first_rows(values, words, invalid)[0], problem)
    labels = _translate_words(values, words, meanings)
    if dataset.missing_label != "legitimate":
        return labels
    is_unknown = (
        normalize_text(values).str.to_lowercase().is_in(_EXPLICITLY_UNKNOWN).fill_null(False)
    )
    return labels.set(normalize_missing_values(values).is_null() & ~is_unknown, 0)


def infer_label_format(
    values: pl.Series, dataset: DatasetConfig
) -> tuple[ColumnFormat, Diagnostic | None]:
    """Decide which values are legitimate. Raises InputError if that is ambiguous."""
    words = _get_words(values)
    distinct = set(words.values())
    if len(distinct) > _MAX_LABEL_VALUES and not dataset.negative:
        raise InputError(
            f"The label {quote_text(values.name)} holds {len(distinct):,} values: name a column "
            "with two values as the `label`, or list them in `positive` and `negative`"
        )
    frauds, _ = _parse_stated_values(dataset.positive, dataset.negative)
    others = {word for word in distinct if _normalize_boolean(word) not in frauds}
    decided = others - set(_UNDECIDED)
    decided_count = len(set(map(_normalize_boolean, decided)))
    if dataset.positive and others == distinct and decided_count > 1:
        raise InputError(
            f"No row of the label {quote_text(values.name)} has the value that `positive` names: "
            "spell it as in the table"
        )

    column_format, diagnostic = ColumnFormat(is_flag=True), None
    if dataset.positive and not dataset.negative and dataset.missing_label != "legitimate":
        # A label with two values needs no interpretation: the other one is legitimate.
        sole = decided or others
        if len(set(map(_normalize_boolean, sole))) == 1:
            digests = tuple(sorted(map(compute_word_digest, sole)))
            column_format = column_format.replace(legitimate_values=digests)
    labels = to_labels(values, column_format, dataset)
    if dataset.positive and not dataset.negative and decided_count > 1:
        rows = ", ".join(f"{row + 1:,}" for row in _find_first_rows(values, words, decided))
        diagnostic = Diagnostic(
            f"{decided_count} values of the label {quote_text(values.name)} count as legitimate, "
            f"first in rows {rows}: add any that means fraud to `positive`."
        )
    if not (dataset.missing_label or dataset.negative or dataset.reports):
        _require_legitimate_rows(values, labels, decided)
    return column_format, diagnostic


def can_mean_fraud(word: str, frauds: Collection[str] = ()) -> bool:
    """Return whether a value is a fraud term, a code with no known meaning, or a typo."""
    if is_legitimate_word(word):
        return False
    is_code = not re.search(r"[^\W\d_]{3}|[^\x00-\x7f]", word)
    is_similar = bool(difflib.get_close_matches(word, frauds, n=1, cutoff=0.8))
    return is_code or is_similar or word in BOOLEAN_TOKENS or is_fraud_word(word)


def is_fraud_word(word: str) -> bool:
    spaced = _normalize_separators(word)
    return bool(_FRAUD_WORD.search(spaced)) and not _NEGATED_FRAUD_WORD.search(spaced)


def is_legitimate_word(word: str) -> bool:
    spaced = _normalize_separators(word)
    if BOOLEAN_TOKENS.get(word) == 0 or _NEGATED_FRAUD_WORD.search(spaced):
        return True
    return bool(_LEGITIMATE_WORD.search(spaced)) and not _FRAUD_WORD.search(spaced)


def to_flags(values: pl.Series, key: str) -> pl.Series:
    """Return the Boolean column that the option `declined` or `train_column` names."""
    meanings = _TRAINING_WORDS if key == "train_column" else _DECLINED_WORDS
    words = _get_words(values)
    if invalid := set(words.values()) - set(meanings):
        problem = f"`{key}` names this column: use true and false, 1 and 0, or yes and no"
        raise ParseError(values.name, _find_first_rows(values, words, invalid)[0], problem)
    return _translate_words(values, words, meanings).cast(pl.Boolean)


def _require_legitimate_rows(values: pl.Series, labels: pl.Series, others: set[str]) -> None:
    """Refuse a column of dispute reasons, whose nulls are the undisputed rows."""
    null_count = labels.null_count()
    if not null_count or not labels.count() or any(map(is_legitimate_word, others)):
        return
    if not others or null_count > labels.count():
        raise InputError(
            f"The label {quote_text(values.name)} is blank in {null_count:,} of {len(labels):,} "
            'rows, and none of its values says legitimate: set missing_label = "legitimate" if '
            'blank rows are, or missing_label = "unknown" to train on the labelled rows alone'
        )


@functools.lru_cache
def _parse_stated_values(positive: str | None, negative: str | None) -> tuple[set[str], set[str]]:
    """Return the values that mean fraud, and those that are stated to be legitimate."""

    def parse_option(key: str | None) -> set[str]:
        listed = pl.Series([key, *key.split(",")] if key else [], dtype=pl.String)
        return set(map(_normalize_boolean, _get_words(listed).values()))

    if positive is None:
        return {"1"}, {"0"} | parse_option(negative)
    return parse_option(positive), parse_option(negative)


def _normalize_separators(word: str) -> str:
    return re.sub(r"[\W_]+", " ", word)


def _normalize_boolean(word: str) -> str:
    return str(BOOLEAN_TOKENS.get(word, word))


def _get_words(values: pl.Series) -> Words:
    if values.dtype.is_nested():
        raise InputError(
            f"Column {quote_text(values.name)} holds lists or objects: give it one value per row"
        )
    distinct = values.unique()
    text = to_text(distinct, DEFAULT_FORMAT, is_entity=True)
    pairs = zip(distinct.to_list(), text.to_list(), strict=True)
    return {value: word.casefold() for value, word in pairs if word is not None}


def _translate_words(
    values: pl.Series, words: Words, meanings: Mapping[str, int | None]
) -> pl.Series:
    return map_tokens(values, {value: meanings.get(word) for value, word in words.items()})


def _find_first_rows(values: pl.Series, words: Words, selected: set[str]) -> list[int]:
    """Return the index of the first row with each selected word, in ascending order."""
    first_rows: dict[str, int] = {}
    indices = values.arg_unique()
    for index, value in zip(indices, values.gather(indices).to_list(), strict=True):
        if (word := words.get(value)) in selected:
            first_rows.setdefault(word, index)
    return sorted(first_rows.values())
