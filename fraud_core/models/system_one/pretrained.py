"""Finds the pretrained base, and pins it by revision and sha256."""

from pathlib import Path

from pydantic import BaseModel

from fraud_core.errors import InputError, TransientError, classify_remote_error
from fraud_core.models.system_one.messages import LAYA_CONFIG_FILE
from fraud_core.settings import SYSTEM_ONE_BASE_VARIABLE, get_settings
from fraud_core.utils.manifest import compute_file_sha256

_HASHED_PATTERNS = (
    "model*.safetensors",
    "config.json",
    "tokenizer.json",
    LAYA_CONFIG_FILE,
    "encoder/config.json",
)
_TOKENIZER_PATTERNS = ("tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt")
_DOWNLOAD_PATTERNS = (*_HASHED_PATTERNS, *_TOKENIZER_PATTERNS, "model.safetensors.index.json")


class PretrainedBase(BaseModel, frozen=True):
    name: str  # On the hub, or an absolute path.
    revision: str | None  # None for a local directory.
    files: dict[str, str]  # sha256 by path.

    @classmethod
    def resolve(cls, requested: str) -> tuple["PretrainedBase", Path]:
        """Return the base and directory of `requested`, a directory or `name[@revision]`."""
        directory = Path(requested).expanduser()
        if directory.is_dir() or directory.is_absolute() or requested.startswith("."):
            directory = directory.resolve()
            name, revision = str(directory), None
        else:
            name, _, requested_revision = requested.partition("@")
            directory = _download_snapshot(name, requested_revision or None)
            revision = directory.name
        files = _compute_checksums(directory)
        if not any(path.endswith(".safetensors") for path in files):
            raise InputError(
                f"System One's base {requested} has no model.safetensors: "
                f"set {SYSTEM_ONE_BASE_VARIABLE} to a hub name or a directory that has one"
            )
        return cls(name=name, revision=revision, files=files), directory

    def fetch(self) -> Path:
        """Return a directory with exactly this base. `Settings.system_one_base` may name a copy."""
        if (override := get_settings().system_one_base) and _compute_checksums(
            Path(override)
        ) == self.files:
            return Path(override)
        directory = (
            _download_snapshot(self.name, self.revision) if self.revision else Path(self.name)
        )
        if _compute_checksums(directory) != self.files:
            raise InputError(
                f"{directory} is missing, or is not the base that System One was trained on: "
                f"restore it, or set {SYSTEM_ONE_BASE_VARIABLE} to a copy"
            )
        return directory

    @property
    def weights_sha256(self) -> str:
        return " ".join(sha for path, sha in self.files.items() if path.endswith(".safetensors"))

    def __str__(self) -> str:
        return f"{self.name}@{self.revision[:12]}" if self.revision else self.name


def _compute_checksums(directory: Path) -> dict[str, str]:
    patterns = (*_HASHED_PATTERNS, "tokenizer/tokenizer.json")
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
    return {path.relative_to(directory).as_posix(): compute_file_sha256(path) for path in paths}


def _download_snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(
                snapshot_download(name, revision=revision, allow_patterns=[*_DOWNLOAD_PATTERNS])
            )
    except Exception as error:  # A dropped connection raises the HTTP or Xet client's own type.
        # The Xet client reports every failed transfer as a plain RuntimeError.
        error_type = TransientError if type(error) is RuntimeError else classify_remote_error(error)
        raise error_type(
            f"System One's base {name} could not be downloaded ({type(error).__name__}): "
            f"check the name and the network, or set {SYSTEM_ONE_BASE_VARIABLE} to a directory "
            "that contains it"
        ) from None  # The cause may quote a signed URL.
