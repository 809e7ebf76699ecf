"""Detection of a source that changes while it is read."""

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.sources.base import SourceKind
from fraud_core.data.sources.discovery import list_files
from fraud_core.data.sources.factory import list_sources
from fraud_core.data.sources.file_source import FileSource
from fraud_core.data.sources.remote import get_file_version


def get_source_versions(dataset: DatasetConfig) -> list[str]:
    """Return metadata that differs after any change to the fetched sources of `dataset`.

    Nothing is downloaded. A SQL query, or a server that reports no version, needs none:
    `read_table` hashes and parses the same local copy of the response.
    """
    versions = []
    for source in list_sources(dataset):
        if isinstance(source, FileSource):
            files = list_files(source.location, dataset)
            versions += [f"{f.path} {get_file_version(f.filesystem, f.path)}" for f in files]
        elif source.kind in (SourceKind.FDB, SourceKind.GENERATED):
            versions.append(source.compute_digest())
    return versions
