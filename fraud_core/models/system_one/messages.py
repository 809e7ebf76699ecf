"""Picklable values exchanged by `SystemOne` and `EncoderBackend`, which may be a subprocess."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

LAYA_CONFIG_FILE = "rl_agent_config.json"
CARD_QUESTION = (
    "Is this card transaction fraudulent, meaning it was not made by the legitimate cardholder?"
)

ScoringDtype = Literal["float32", "float16"]


@dataclass(frozen=True)
class FineTuningConfig:
    """Prompt format and fine-tuning hyperparameters. The defaults are the model card's."""

    question: str = CARD_QUESTION  # Used only with a Laya checkpoint.
    evidence: Literal["json", "compact"] = "json"
    max_tokens: int = 256
    head_layers: int = 2  # Ignored for a Laya checkpoint, which includes its head.
    lora_layers: int | None = None  # Adapt only this many top layers, which saves backward time.
    lora_rank: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.05
    dropout: bool = True
    learning_rate: float = 1e-4
    head_learning_rate: float = 5e-5
    readout_learning_rate: float = 5e-5  # For the head's output layer.
    weight_decay: float = 0.01
    warmup: float = 0.05
    batch_size: int = 32
    supervised_epochs: int = 1
    rlcd_epochs: int = 1
    start_at_tree: bool = False
    keep_only_gains: bool = False
    checkpoint_seconds: float = 60.0
    pack_rows: bool = False  # Use PackedRunner for a ModernBERT base on a GPU.
    compile_layers: bool = False  # This and the next apply only with `pack_rows`.
    float16_tolerance: float = 0.04  # In log-odds, against float32. 0 always scores in float32.


@dataclass(frozen=True)
class SerializedRows:
    """Rows as text, before truncation. Concatenating a row's fields gives its prompt."""

    names: list[str]
    free_text: list[bool]  # Per field: whether it may be truncated instead of dropped.
    rows: list[list[str]]


@dataclass(frozen=True)
class Examples:
    """Training or validation rows. The arrays are (len(prompts),)."""

    prompts: list[str]  # Already truncated to `max_tokens`.
    labels: np.ndarray
    offsets: np.ndarray  # The tree's log-odds, shifted to this sample's fraud rate.
    weights: np.ndarray


@dataclass(frozen=True)
class RunOptions:
    seed: int = 0
    threads: int = 1
    checkpoint_directory: Path | None = None


# The fields of `FineTuningResult` whose key in a saved model differs from their name.
_STORED_KEYS = {
    "best_epoch": "kept_epoch",
    "step_count": "n_steps",
    "token_count": "n_tokens",
    "micro_batch_size": "rows_at_once",
}


@dataclass
class FineTuningResult:
    """The validation results and counters of a fine-tuning run."""

    # A plain dict, because fine-tuning also runs where pydantic is not installed.
    __pydantic_config__: ClassVar = {
        "alias_generator": lambda name: _STORED_KEYS.get(name, name),
        "validate_by_name": True,
        "serialize_by_alias": True,
    }

    device: str
    validation_losses: list[float] = field(default_factory=list)  # The tree's, then each epoch's.
    best_epoch: int = 0  # 0 is the tree alone.
    temperature: float = 1.0
    step_count: int = 0
    token_count: int = 0
    # Less than `batch_size` after an out-of-memory error.
    micro_batch_size: int = 0
    resumed_at_step: int = 0
    gpu_scoring_dtype: ScoringDtype = "float32"  # A CPU always scores in float32.
