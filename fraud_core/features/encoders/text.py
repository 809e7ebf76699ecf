"""A linear fraud score for text, from hashed word and character n-grams.

skrub's encoders and scikit-learn's fitted vectorisers can be saved only by pickle, and hold the
words themselves. Here the state is two arrays over hash buckets, and scikit-learn does the fit.
The n-grams are hashed in NumPy, because HashingVectorizer makes a Python string of each one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from fraud_core.features.encoders.cross_fitting import VALIDATION_FOLD, CrossFitter
from fraud_core.features.encoders.scalar_expression import ScalarExpression, is_supported_text
from fraud_core.features.hashing import compute_buckets, hash_values
from fraud_core.utils.parallel import map_in_parallel

_BITS = 18  # Buckets for words, and as many again for characters.
_MAX_WORD_TEXT_LENGTH = 4000  # Longer texts are truncated.
_MAX_CHARACTER_TEXT_LENGTH = 300
_MAX_NGRAM_LENGTH = 5
_MAX_FIT_CHARACTERS = 12_000_000
_CHARACTERS_PER_BATCH = 500_000
_MULTIPLIER = np.uint32(0x01000193)


@dataclass(frozen=True)
class TextClassifier:
    """TF-IDF and a linear support vector svm."""

    idf: np.ndarray  # (bucket_count,) inverse document frequency; 0 for n-grams seen under twice.
    weights: np.ndarray  # (bucket_count + 1,), the intercept last.

    @classmethod
    def fit(
        cls, texts: pl.Series, folds: CrossFitter
    ) -> "tuple[TextClassifier, np.ndarray] | None":
        """Return the classifier fitted on all rows, and their (1, row_count) out-of-fold scores.

        Return None if the scores are not predictive of the label.
        """
        sample = _sample_rows(texts, folds.labels)
        batch_counts = map_in_parallel(_count_ngrams, _iter_batches(texts.gather(sample)))
        counts = sparse.vstack(list(batch_counts), format="csr")
        sample_folds = folds[sample]
        scores = np.zeros(len(texts), dtype=np.float32)
        fold_classifiers = []
        for fold_id in range(VALIDATION_FOLD + 1):
            fold = sample_folds.get_fold(fold_id)
            train_mask, validation_mask = fold.train_mask, fold.validation_mask
            if len(np.unique(sample_folds.labels[train_mask])) < 2:
                return None
            fold_classifiers.append(
                cls._fit_counts(counts[train_mask], sample_folds.labels[train_mask])
            )
            scores[sample[validation_mask]] = fold_classifiers[fold_id]._score_counts(
                counts[validation_mask]
            )
        if not sample_folds.has_signal(scores[sample]):
            return None
        others = np.setdiff1d(np.arange(len(texts)), sample, assume_unique=True)
        for fold_id in np.unique(folds.fold_ids[others]):
            indices = others[folds.fold_ids[others] == fold_id]
            scores[indices] = fold_classifiers[fold_id].transform(texts.gather(indices))[0]
        return cls._fit_counts(counts, sample_folds.labels), scores[None]

    def transform(self, texts: pl.Series | str | None) -> np.ndarray:
        """Return the (1, text_count) scores of a Series, or of a single text."""
        if not isinstance(texts, pl.Series):
            text = texts or ""
            return self._score_texts(text if is_supported_text(text) else pl.Series([text]))[None]
        return np.concatenate(list(map_in_parallel(self._score_texts, _iter_batches(texts))))[None]

    def _score_texts(self, texts: pl.Series | str) -> np.ndarray:
        return self._score_counts(_count_ngrams(texts))

    @classmethod
    def _fit_counts(cls, counts: sparse.csr_array, labels: np.ndarray) -> "TextClassifier":
        from sklearn.svm import LinearSVC

        document_counts = np.bincount(counts.indices, minlength=counts.shape[1])
        idf = np.where(
            document_counts > 1, 1 + np.log(len(labels) / np.maximum(document_counts, 1)), 0
        )
        idf = idf.astype(np.float32)
        svm = LinearSVC(C=0.5, dual=True, tol=0.05, random_state=0)
        tf_idf = _compute_tf_idf(counts, idf).copy()
        tf_idf.eliminate_zeros()
        svm.fit(tf_idf, labels)
        return cls(idf, np.append(svm.coef_, svm.intercept_).astype(np.float32))

    def _score_counts(self, counts: sparse.csr_array) -> np.ndarray:
        return _compute_tf_idf(counts, self.idf) @ self.weights[:-1] + self.weights[-1]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by their keys in a saved model."""
        return {"rarity": self.idf, "weights": self.weights}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "TextClassifier":
        return TextClassifier(idf=arrays["rarity"], weights=arrays["weights"])


def _sample_rows(texts: pl.Series, labels: np.ndarray) -> np.ndarray:
    """Return all indices, or a sample within the character budget that is up to half frauds."""
    lengths = _get_lengths(texts)
    cost = np.minimum(lengths, _MAX_CHARACTER_TEXT_LENGTH) + lengths / 10  # Words are cheaper.
    max_row_count = int(_MAX_FIT_CHARACTERS / cost.mean())
    if len(texts) <= max_row_count:
        return np.arange(len(texts))
    frauds, others = np.flatnonzero(labels == 1), np.flatnonzero(labels == 0)
    random = np.random.default_rng(0)
    frauds = random.permutation(frauds)[: max_row_count // 2]
    return np.sort(np.append(frauds, random.permutation(others)[: max_row_count - len(frauds)]))


def _get_lengths(texts: pl.Series) -> np.ndarray:
    return np.minimum(texts.str.len_chars().fill_null(0).to_numpy(), _MAX_WORD_TEXT_LENGTH) + 2


def _compute_tf_idf(counts: sparse.csr_array, idf: np.ndarray) -> sparse.csr_array:
    """Return sublinear TF-IDF, with word and character n-grams L2-normalised separately."""
    values = (1 + np.log(counts.data)) * idf.take(counts.indices)
    # Every text has both n-gram types, so runs of word and character buckets alternate.
    starts = np.flatnonzero(np.diff(counts.indices >= 1 << _BITS, prepend=True))
    lengths = np.sqrt(np.add.reduceat(values * values, starts, dtype=np.float64) + 1e-12)
    values /= np.repeat(lengths.astype(np.float32), np.diff(starts, append=len(values)))
    return sparse.csr_array((values, counts.indices, counts.indptr), shape=counts.shape)


def _iter_batches(texts: pl.Series) -> Iterator[pl.Series]:
    size = max(1, int(_CHARACTERS_PER_BATCH * len(texts) / max(1, _get_lengths(texts).sum())))
    return (texts.slice(start, size) for start in range(0, max(1, len(texts)), size))


def _tokenize_text(text: Any) -> tuple[Any, Any]:
    """Return the words, and the padded characters, of a Series or a `ScalarExpression`."""
    text = text.str.slice(0, _MAX_WORD_TEXT_LENGTH).str.to_lowercase()
    # Mask card and phone numbers, so that no weight can reveal one.
    text = text.str.replace_all(r"\d(?:[ -]?\d){8,}", "000000000")
    words = (" ^ " + text).str.extract_all(r"\w+|[^\w\s]")  # With "^", no list is empty.
    return words, " " + text.str.slice(0, _MAX_CHARACTER_TEXT_LENGTH) + " "


_SCALAR_TOKENS = _tokenize_text(ScalarExpression.from_column("text"))


def _count_ngrams(texts: pl.Series | str) -> sparse.csr_array:
    """Return (text_count, bucket_count) counts. A single string must pass `is_supported_text`."""
    if isinstance(texts, str):
        words, padded = (tokens.evaluate({"text": texts}) for tokens in _SCALAR_TOKENS)
        word_counts, lengths = np.array([len(words)]), np.array([len(padded)])
    else:
        word_lists, padded_texts = _tokenize_text(texts.fill_null(""))
        words, word_counts = word_lists.explode(), word_lists.list.len().to_numpy()
        padded, lengths = "".join(padded_texts.to_list()), padded_texts.str.len_chars().to_numpy()
    characters = np.frombuffer(padded.encode("utf-32-le"), dtype=np.uint32)
    word_keys = _iter_ngram_keys(hash_values(words), word_counts, 1, 2, 0)
    character_keys = _iter_ngram_keys(characters, lengths, 2, _MAX_NGRAM_LENGTH, 1 << _BITS)
    keys = np.concatenate([*word_keys, *character_keys])
    keys, counts = np.unique(keys, return_counts=True)
    starts = np.searchsorted(keys >> (_BITS + 1), np.arange(len(lengths) + 1))
    buckets = keys & ((2 << _BITS) - 1)
    return sparse.csr_array(
        (counts.astype(np.float32), buckets.astype(np.int32), starts.astype(np.int32)),
        shape=(len(lengths), 2 << _BITS),
    )


def _iter_ngram_keys(
    tokens: np.ndarray,
    token_counts: np.ndarray,
    min_length: int,
    max_length: int,
    first_bucket: int,
) -> Iterator[np.ndarray]:
    """Yield a key for every n-gram: its text's index in the high bits, its bucket in the low."""
    text = np.repeat(np.arange(len(token_counts), dtype=np.int64), token_counts)
    hashes = tokens
    for n in range(1, max_length + 1):
        if n > 1:
            hashes = hashes[:-1] * _MULTIPLIER + tokens[n - 1 :]
        if n >= min_length:
            last = text[n - 1 :]
            keys = (last << (_BITS + 1)) + first_bucket + compute_buckets(hashes, _BITS, n)
            yield keys[text[: len(last)] == last]
