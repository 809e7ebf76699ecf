"""Resolving a source (file, directory, glob or URL) to its files."""

import re
from collections.abc import Iterable
from contextlib import suppress
from glob import has_magic
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import fsspec
from fsspec.utils import glob_translate

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.sources import remote
from fraud_core.data.sources.json_lines import JSON_LINES_SUFFIXES
from fraud_core.data.sources.location import SourceFile, is_hidden
from fraud_core.data.sources.readers import (
    DELIMITED_SUFFIXES,
    EXCEL_SUFFIXES,
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    translate_read_errors,
)
from fraud_core.errors import InputError, classify_remote_error
from fraud_core.utils.manifest import compute_file_sha256
from fraud_core.utils.redaction import REDACTED, redact_url

_TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *PARQUET_SUFFIXES, *EXCEL_SUFFIXES, *JSON_LINES_SUFFIXES)
# Exports also come with no suffix (Athena, Hive), a generic one, or the number of a part.
_GENERIC_SUFFIX = re.compile(r"|\.(?:txt|dat|json|snappy|c?\d[\d_-]*)")
_DOCUMENT_SUFFIXES = (
    *(".md", ".rst", ".pdf", ".doc", ".docx", ".ppt", ".pptx", ".html", ".png", ".jpg", ".svg"),
    *(".toml", ".yaml", ".yml", ".ini", ".cfg", ".py", ".ipynb", ".r", ".sh", ".sql"),
    *(".crc", ".md5", ".sha1", ".sha256", ".sig", ".metadata", ".lock", ".done", ".ok"),
)
_DOCUMENT_NAME = re.compile(
    r"(?i)(?:readme.*|licen[cs]e|notes?|changelog|makefile|thumbs|datapackage|(?:md5|sha\d+)sums"
    r"|(?:.*[._-])?(?:manifest|schema|metadata))(?:\.\w+)?"
)
_TABULAR_LINE = re.compile(rb"\s*\{|.*([,;\t|]).*\1")
_MAX_PROSE_BYTES = 2**14
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def list_files(source: str, dataset: DatasetConfig) -> list[SourceFile]:
    """Return the source's files in the order of their paths."""
    if REDACTED in source:
        raise InputError(
            f"The password or query of {source} was not saved: give the whole URL again, "
            "with --history when scoring"
        )
    try:
        filesystem, path = remote.resolve_url(source)
    except (ImportError, ValueError):
        scheme = source.partition("://")[0]
        raise InputError(
            f"URLs that start with {scheme}:// cannot be read here: "
            "install fsspec's package for them, or download the table"
        ) from None
    except Exception as error:  # FTP and chained URLs connect here, and their errors quote the URL.
        raise classify_remote_error(error)(
            f"Cannot open {redact_url(source)} ({type(error).__name__}): "
            "check the URL and your access to it"
        ) from None
    is_source = source == dataset.source
    given = SourceFile(filesystem, path, is_source)
    filesystem.invalidate_cache()
    with translate_read_errors(given):
        if "http" in filesystem.protocol or filesystem.isfile(path):
            return [given]
        if filesystem.isdir(path):
            root, paths = path, _list_directory(filesystem, path)
        elif has_magic(path):
            root = "/".join(takewhile(lambda part: not has_magic(part), path.split("/")))
            paths = _expand_glob(filesystem, path)
        else:
            raise InputError(f"There is no file {redact_url(source)}: check the path")
        _reject_table_formats(filesystem, paths)
        for other in (dataset.reports, *(lookup.source for lookup in dataset.lookups)):
            if other and other != source:
                paths = _remove_other_table(paths, filesystem._strip_protocol(other), root)
        files = [SourceFile(filesystem, found, is_source) for found in sorted(paths)]
        # A glob that spells out the end of the names has chosen its files.
        is_chosen = root != path and not path.endswith(("*", "/"))
        has_named_tables = any(file.suffix in _TABLE_SUFFIXES for file in files)
        files = [file for file in files if _is_table_part(file, root, is_chosen, has_named_tables)]
    if not files:
        raise InputError(
            f"{redact_url(source)} holds no CSV, Parquet, JSON Lines or Excel file: check the path"
        )
    return files


def _list_directory(filesystem: fsspec.AbstractFileSystem, path: str) -> list[str]:
    if not SourceFile(filesystem, path).is_local:
        return filesystem.find(path)
    # By default, `find` omits a directory that cannot be read, and lists a link to one as a file.
    paths = []
    for found in filesystem.find(path, on_error="raise"):
        if not Path(found).is_dir():
            paths.append(found)
        elif not Path(found).parent.resolve().is_relative_to(Path(found).resolve()):
            paths += _list_directory(filesystem, found)
    return paths


def _expand_glob(filesystem: fsspec.AbstractFileSystem, pattern: str) -> list[str]:
    """Return the files that match, and those in matching directories if these hold the table."""
    matches = [found for found in filesystem.glob(pattern) if not is_hidden(Path(found).name)]
    directories = {found for found in matches if filesystem.isdir(found)}
    paths = set(matches) - directories
    is_table_elsewhere = not paths
    for directory in directories:
        if is_table_elsewhere or "=" in Path(directory).name:
            paths.update(_list_directory(filesystem, directory))
    return list(paths)


def _remove_other_table(paths: list[str], other: str, root: str) -> list[str]:
    """Return `paths` without the files of the reports or lookup at the path or glob `other`."""
    if f"{root}/".startswith(f"{other}/"):
        return paths
    pattern = re.compile(glob_translate(other))
    return [p for p in paths if not (f"{p}/".startswith(f"{other}/") or pattern.match(p))]


def _is_table_part(file: SourceFile, root: str, is_chosen: bool, has_named_tables: bool) -> bool:
    """Return whether to read a file. Raise if it may hold rows, yet may not be meant as a part."""
    relative_path = file.path.removeprefix(root).lstrip("/")
    if is_hidden(relative_path) or file.path.endswith("/"):
        return False
    if is_chosen:
        return True
    is_table = file.suffix in _TABLE_SUFFIXES
    if not is_table and (file.suffix in _DOCUMENT_SUFFIXES or _DOCUMENT_NAME.fullmatch(file.name)):
        return False
    if not is_table and has_named_tables and _is_short_prose(file):
        return False
    is_set_aside = any(part[:1] == "_" and "=" not in part for part in relative_path.split("/"))
    if not is_set_aside and (is_table or _GENERIC_SUFFIX.fullmatch(file.suffix)):
        return True
    head = file.filesystem.cat_file(file.path, 0, 4096) if file.filesystem.size(file.path) else b""
    if not head or (file.name.endswith(".log") and not _TABULAR_LINE.match(head)):
        return False
    raise InputError(
        f"{relative_path} may hold rows, but is not named like a part of the table: rename it, "
        "move it away, or select the table's files with a glob such as *.csv"
    )


def _is_short_prose(file: SourceFile) -> bool:
    """Return whether a file is short text with no separator in most lines, and no JSON rows."""
    if file.filesystem.size(file.path) > _MAX_PROSE_BYTES:
        return False
    content = file.filesystem.cat_file(file.path)
    if re.search(rb"\0|\[\s*[\[{]", content):
        return False
    lines = [line for line in content.splitlines() if line.strip()]
    return 2 * sum(bool(re.search(rb"[,;\t|].", line)) for line in lines) < len(lines)


def _reject_table_formats(filesystem: fsspec.AbstractFileSystem, paths: Iterable[str]) -> None:
    """Raise if a file is inside a table whose log says which of its Parquet files are current."""
    directories = {
        parent
        for path in paths
        if SourceFile(filesystem, path).suffix
        not in (*DELIMITED_SUFFIXES, *EXCEL_SUFFIXES, *JSON_SUFFIXES)
        for parent in PurePosixPath(path).parents
        if parent.name and "=" not in parent.name
    }
    for directory in sorted(directories):
        with suppress(OSError):  # Access may end at the source's own prefix.
            if name := _detect_table_format(filesystem, str(directory)):
                raise InputError(
                    f"{directory.name} is a table in the {name} format, whose files include "
                    "deleted and replaced rows: export its current rows to Parquet with "
                    f"{name}'s own library"
                )


def _detect_table_format(filesystem: fsspec.AbstractFileSystem, directory: str) -> str | None:
    if filesystem.exists(f"{directory}/_delta_log"):
        return "Delta Lake"
    if filesystem.exists(f"{directory}/.hoodie"):
        return "Hudi"
    if filesystem.isdir(metadata := f"{directory}/metadata"):
        names = filesystem.ls(metadata, detail=False)
        if any(name.endswith((".metadata.json", ".metadata.json.gz")) for name in names):
            return "Iceberg"
    return None


def get_partition_columns(file: SourceFile, source: str) -> dict[str, str]:
    """Return the columns that a table keeps in directory names, as in day=2026-01-31."""
    if "http" in file.filesystem.protocol:
        return {}
    stated = set(source.split("/"))
    directories = (part for part in PurePosixPath(file.path).parts[:-1] if part not in stated)
    pairs = (part.split("=", 1) for part in directories if "=" in part[1:])
    return {unquote(key): "" if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def compute_file_digest(file: SourceFile) -> str:
    """Return the sha256 of a file's bytes. A following `read_file` reuses the download."""
    with translate_read_errors(file), file.ensure_local(is_last_use=False) as local:
        return compute_file_sha256(Path(local.path))


def get_file_fingerprint(file: SourceFile) -> str:
    """Return a value that changes when the file does: its size, with its ETag or mtime.

    The file is read only if its server reports neither.
    """
    return remote.get_file_version(file.filesystem, file.path) or compute_file_digest(file)
