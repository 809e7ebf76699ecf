"""The dataset's configuration: every option of a dataset file, in one flat model."""

from fraud_core.config.columns import ColumnConfig
from fraud_core.config.costs import CostConfig
from fraud_core.config.enrichment import EnrichmentConfig
from fraud_core.config.file_format import FileFormatConfig
from fraud_core.config.labels import LabelConfig
from fraud_core.config.models import ModelsConfig
from fraud_core.config.retraining import RetrainingConfig
from fraud_core.config.source import SourceConfig
from fraud_core.config.split import SPLIT_BOUND_OPTIONS, SplitConfig

COLUMN_OPTIONS = (
    *("label", "id", "time", "amount", "declined", "weight", "baseline_score", "train_column"),
    "currency",
)
TIMESTAMP_OPTIONS = ("as_of", *SPLIT_BOUND_OPTIONS)


# pydantic lists fields from the last base to the first, and `--help` and `inspect` follow it.
class DatasetConfig(
    ModelsConfig,
    RetrainingConfig,
    CostConfig,
    SplitConfig,
    FileFormatConfig,
    EnrichmentConfig,
    ColumnConfig,
    LabelConfig,
    SourceConfig,
    frozen=True,
):
    """A table and its columns' roles. It is immutable, and holds no row.

    Each field is a key of a dataset file. `load_dataset` also resolves paths and derives `name`.

    Args:
        name: The name of the dataset, and of its registered model.
        source: The table's absolute path, URL or database URL.
        **options: Any other key of a dataset file.

    Raises:
        pydantic.ValidationError: A key is unknown or invalid.

    Example:
        >>> DatasetConfig(name="cards", source="/data/cards.csv", entities="card,shop").account
        'card'
    """
