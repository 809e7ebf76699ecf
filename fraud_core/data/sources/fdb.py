"""The nine sets of Amazon's Fraud Dataset Benchmark (FDB), with its exact rows and splits.

`fdb.toml` describes them. FDB's synthetic times, ids and entities are not generated.
"""

import shutil
import tempfile
import tomllib
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import polars as pl
from pydantic import BaseModel

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data import column_names
from fraud_core.data.column_types import LABEL
from fraud_core.data.parsing.numbers import to_numbers
from fraud_core.data.parsing.times import to_times
from fraud_core.data.sources.base import SourceKind, combine_digests
from fraud_core.data.sources.discovery import compute_file_digest
from fraud_core.data.sources.location import SourceFile
from fraud_core.data.sources.readers import read_file
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import InputError, classify_remote_error
from fraud_core.settings import get_settings

PREFIX = "fdb:"
IS_TRAIN = "is_train"  # Null for the rows that FDB leaves out of both parts.
SAMPLE_SUFFIX = "-sample"
_SEED = 1


class _DatasetSpec(BaseModel, frozen=True, extra="forbid"):
    files: list[str]
    counts: list[int]
    dataset: dict[str, Any]
    published: dict[str, tuple[float, float]]
    kaggle: str | None = None
    competition: str | None = None
    origin: str | None = None
    train_fraction: float | None = None  # None where the files are the split.
    row_count: int | None = None  # Where there are more than the training and test rows.
    columns: list[str] | None = None  # The only ones to read.
    drop: list[str] = []


@dataclass(frozen=True)
class PublishedResult:
    """A result that FDB's authors report."""

    system: str
    auroc: float
    recall_at_1pct_fpr: float


_DESCRIPTIONS = tomllib.loads((Path(__file__).parents[1] / "fdb.toml").read_text(encoding="utf-8"))
_SPECS = {PREFIX + key: _DatasetSpec(**keys) for key, keys in _DESCRIPTIONS.items()}
DATASETS = {
    source: DatasetConfig(
        name=source.replace(":", "-"), source=source, train_column=IS_TRAIN, **spec.dataset
    )
    for source, spec in _SPECS.items()
}


def list_local_fdb_datasets() -> list[str]:
    """Return the names, such as "fdb:ccfraud", of the sets whose files need no download."""
    return [
        s for s, spec in _SPECS.items() if all(_find_local_path(s, name) for name in spec.files)
    ]


def get_published_results(dataset: DatasetConfig, test_row_count: int) -> list[PublishedResult]:
    """Return FDB's results for a table's `.dataset`, if it is a whole set under FDB's split."""
    spec = _SPECS.get(dataset.source)
    if spec is None or dataset.name.endswith(SAMPLE_SUFFIX):
        return []
    if dataset.train_column != IS_TRAIN or test_row_count != spec.counts[2]:
        return []
    return [PublishedResult(system, *figures) for system, figures in spec.published.items()]


def detect_sample(source: str, frame: pl.DataFrame) -> Diagnostic | None:
    """Return a warning if typed rows do not have the row and fraud counts of the whole set."""
    if (spec := _SPECS.get(source)) is None or IS_TRAIN not in frame.columns:
        return None
    is_train = frame[IS_TRAIN].cast(pl.Boolean)
    train, test = frame[LABEL].filter(is_train), frame[LABEL].filter(~is_train)
    counts = [len(train), train.sum(), len(test), test.sum()]
    if counts[: len(spec.counts)] == spec.counts and spec.row_count in (None, len(frame)):
        return None
    return Diagnostic(
        f"This is a sample of {source}, or an altered copy: it has {counts[0]:,} training rows "
        f"with {counts[1]:,} frauds and {counts[2]:,} test rows, where FDB has {spec.counts[0]:,} "
        f"with {spec.counts[1]:,} and {spec.counts[2]:,}. Published results do not compare.",
        is_warning=True,
    )


@dataclass
class FdbSource:
    location: str
    kind = SourceKind.FDB

    def fetch(self) -> None:
        _find_files(self.location, download=True)

    def get_fingerprint(self) -> str:
        return self.location  # The published sets never change.

    def compute_digest(self) -> str:
        files = _find_files(self.location, download=False)
        return combine_digests([self.location, *map(compute_file_digest, files)])

    def read_chunks(self, chunk_size: int | None = None) -> Iterator[tuple[int, pl.DataFrame]]:
        yield 0, _read_rows(self.location)


def _find_files(source: str, download: bool) -> list[SourceFile]:
    """Return a set's local files. With `download`, fetch the missing ones from Kaggle."""
    if source not in _SPECS:
        raise InputError(f"FDB has no set {source!r}: use one of {', '.join(_SPECS)}")
    files = []
    for name in _SPECS[source].files:
        path = _find_local_path(source, name)
        if not (path or download):
            raise InputError(f"{source} needs {name}: {_describe_manual_download(source)}")
        files.append(
            SourceFile(fsspec.filesystem("file"), str(path or _download_file(source, name)))
        )
    return files


def _read_rows(source: str) -> pl.DataFrame:
    """Return a set's raw rows in file order, with FDB's split as the column `is_train`."""
    files = _find_files(source, download=True)
    spec, dataset = _SPECS[source], DATASETS[source]
    parts = [_read_part(file, spec, dataset) for file in files]
    try:
        rows = _ASSEMBLERS.get(source, lambda only: only)(*parts)
    except pl.exceptions.ColumnNotFoundError:
        raise InputError(
            f"The files of {source} lack a column: {_describe_manual_download(source)}"
        ) from None
    if spec.train_fraction is not None:
        rows = rows.with_columns(
            pl.Series(IS_TRAIN, _build_train_mask(rows, spec.train_fraction, dataset))
        )
    return rows.drop(
        filter(None, (column_names.find_column(name, rows.columns) for name in spec.drop))
    )


def _read_part(file: SourceFile, spec: _DatasetSpec, dataset: DatasetConfig) -> pl.DataFrame:
    chunks = []
    for chunk in read_file(file, dataset):
        found = {name: column_names.find_column(name, chunk.columns) for name in spec.columns or ()}
        selected = {name: chunk[column] for name, column in found.items() if column}
        chunks.append(pl.DataFrame(selected) if spec.columns else chunk)
    if not sum(map(len, chunks)):
        raise InputError(f"{file.path} has no rows: {_describe_manual_download(dataset.source)}")
    return pl.concat(chunks)


def _build_train_mask(
    rows: pl.DataFrame, train_fraction: float, dataset: DatasetConfig
) -> np.ndarray:
    if dataset.time is None:
        chosen = np.random.RandomState(_SEED).permutation(len(rows))[
            : round(train_fraction * len(rows))
        ]
    else:
        times = to_times(
            rows[column_names.require_column(dataset.time, rows.columns, "time")], dataset
        )
        chosen = _compute_time_order(times)[: int(train_fraction * len(rows))]
    return np.isin(np.arange(len(rows)), chosen)


def _compute_time_order(times: pl.Series) -> np.ndarray:
    """Sort as FDB does: NumPy's unstable quicksort of Python objects, which sets the order of ties.

    It only compares, so whole numbers sort just as FDB's texts do.
    """
    return np.argsort(times.to_physical().to_numpy().astype(object), kind="quicksort")


def _assemble_fraudecom(rows: pl.DataFrame) -> pl.DataFrame:
    address = to_numbers(rows["ip_address"])[0].cast(pl.Int64)
    octets = [(address // 256**index % 256).cast(pl.String) for index in (3, 2, 1, 0)]
    return rows.with_columns(ip_address=pl.concat_str(octets, separator="."))


def _assemble_ieeecis(transactions: pl.DataFrame, identities: pl.DataFrame) -> pl.DataFrame:
    def cast_to_float(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Float64, strict=False)

    first_day = (cast_to_float("TransactionDT") / 86_400 - cast_to_float("D1")).floor()
    parts = (cast_to_float("card1"), cast_to_float("addr1"), first_day)
    customer = pl.concat_str([p.cast(pl.String).fill_null("nan") for p in parts], separator="_")
    rows = transactions.join(identities, on="TransactionID", how="left", maintain_order="left")
    return rows.with_columns(customer=customer)


def _assemble_ipblock(
    train: pl.DataFrame, test: pl.DataFrame, labels: pl.DataFrame
) -> pl.DataFrame:
    test = test.join(labels, on="EVENT_ID", how="left", maintain_order="left")
    parts = [train.with_columns(is_train=True), test.with_columns(is_train=False)]
    return pl.concat(parts, how="diagonal")


def _assemble_sparknov(train: pl.DataFrame, test: pl.DataFrame) -> pl.DataFrame:
    rows = pl.concat([train, test], how="diagonal")
    # FDB draws its test rows after a shift that merges days. The rows keep their real times.
    times = to_times(rows["trans_date_trans_time"], DATASETS["fdb:sparknov"])
    order = _compute_time_order(times.dt.offset_by("20mo"))
    draw = np.random.RandomState(_SEED).permutation(len(test))[: _SPECS["fdb:sparknov"].counts[2]]
    is_train = pl.Series(IS_TRAIN, [True] * len(train) + [None] * len(test), pl.Boolean)
    return rows.with_columns(is_train.scatter(np.sort(order[order >= len(train)][draw]), False))


def _assemble_vehicleloan(rows: pl.DataFrame) -> pl.DataFrame:
    """Read durations such as "1yrs 4mon" as months."""

    def parse_months(name: str) -> pl.Expr:
        years, rest = (pl.col(name).str.extract(r"(\d+)yrs (\d+)mon", group) for group in (1, 2))
        return years.cast(pl.Int64) * 12 + rest.cast(pl.Int64)

    found = (
        column_names.find_column(n, rows.columns)
        for n in ("AVERAGE_ACCT_AGE", "CREDIT_HISTORY_LENGTH")
    )
    return rows.with_columns(parse_months(name) for name in found if name)


_ASSEMBLERS: dict[str, Callable[..., pl.DataFrame]] = {
    "fdb:fraudecom": _assemble_fraudecom,
    "fdb:ieeecis": _assemble_ieeecis,
    "fdb:ipblock": _assemble_ipblock,
    "fdb:sparknov": _assemble_sparknov,
    "fdb:vehicleloan": _assemble_vehicleloan,
}


def _list_directories(source: str) -> list[Path]:
    """Return the directories to search: FRAUDFLOW_DATA first, then the download directory."""
    given = get_settings().data_location
    roots = [Path(given).expanduser().resolve()] if given else []
    return [
        root / "fdb" / source.removeprefix(PREFIX)
        for root in (*roots, get_settings().home / "data")
    ]


def _find_local_path(source: str, name: str) -> Path | None:
    suffixes = ("", ".gz", ".zip")
    paths = (
        directory / f"{name}{suffix}"
        for directory in _list_directories(source)
        for suffix in suffixes
    )
    return next((path for path in paths if path.is_file()), None)


def _describe_manual_download(source: str) -> str:
    spec = _SPECS[source]
    origin = spec.origin or f"https://www.kaggle.com/datasets/{spec.kaggle}"
    if spec.competition:
        origin = f"https://www.kaggle.com/competitions/{spec.competition} (join it first)"
    return f"get {', '.join(spec.files)} from {origin} and put into {_list_directories(source)[0]}"


def _download_file(source: str, name: str) -> Path:
    """Download one file into the home directory, atomically."""
    spec, directory = _SPECS[source], _list_directories(source)[-1]
    if not (handle := spec.kaggle or spec.competition):
        raise InputError(f"{source} needs {name}: {_describe_manual_download(source)}")
    import kagglehub

    fetch = kagglehub.dataset_download if spec.kaggle else kagglehub.competition_download
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        try:
            fetched = Path(fetch(handle, path=name, output_dir=temporary_directory))
        except Exception as error:  # kagglehub's errors share no base class.
            cause = type(error).__name__
            raise classify_remote_error(error)(
                f"{source} needs {name}, and the Kaggle download failed ({cause}): "
                f"{_describe_manual_download(source)}"
            ) from None
        if not fetched.is_relative_to(temporary_directory):
            # On Kaggle and Colab, kagglehub ignores `output_dir` and returns a read-only mount.
            fetched = Path(shutil.copyfile(fetched, Path(temporary_directory, fetched.name)))
        return fetched.replace(directory / (f"{name}.zip" if zipfile.is_zipfile(fetched) else name))
