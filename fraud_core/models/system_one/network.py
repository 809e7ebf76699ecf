"""An encoder under Laya's decision head, with the same tensor names as Laya's checkpoints."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from fraud_core.errors import InputError
from fraud_core.models.system_one.messages import LAYA_CONFIG_FILE, FineTuningConfig

_YES_NO_QUESTION_TYPE = 2  # The row of `type_emb` for Laya's "noul" questions.
_RESIDUAL_BRANCH_OUTPUTS = ("type_emb", "out_proj", "linear2")  # Added to the residual stream.


class DecisionNetwork(nn.Module):
    """Maps token ids (batch, token_count) to the logits of false and true, (batch, 2).

    Laya scores each option at its marker token. Without markers, true is scored at the mean of the
    tokens and false is 0: an encoder that was not trained on markers gives nearly equal states at
    both, so their difference would give almost no gradient.
    """

    def __init__(self, encoder: Any, *, head_layer_count: int, action_count: int = 2) -> None:
        super().__init__()
        self.encoder = encoder
        width = self.encoder.config.hidden_size
        layer = nn.TransformerEncoderLayer(
            width, max(1, width // 64), 4 * width, dropout=0.1, batch_first=True, norm_first=True
        )
        self.head = nn.TransformerEncoder(layer, head_layer_count, enable_nested_tensor=False)
        self.type_emb = nn.Embedding(3, width)
        self.scorer = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1)
        )
        # `act_head` and `temperature` are unused, but a strict load of Laya requires them.
        self.act_head = nn.Sequential(
            nn.Linear(width + 4, 256), nn.GELU(), nn.Linear(256, action_count)
        )
        self.act_head.requires_grad_(False)
        self.register_buffer("temperature", torch.ones(3))

    def forward(self, token_ids: Tensor, is_token: Tensor, markers: list[int]) -> Tensor:
        hidden = self.encoder(input_ids=token_ids, attention_mask=is_token.long()).last_hidden_state
        return self.apply_head(hidden, is_token, markers)

    def apply_head(self, hidden: Tensor, is_token: Tensor, markers: list[int]) -> Tensor:
        """Map the encoder's (batch, token_count, width) states to (batch, 2) logits."""
        hidden = hidden + self.type_emb.weight[_YES_NO_QUESTION_TYPE]
        *first_layers, last_layer = self.head.layers
        for layer in first_layers:
            hidden = layer(hidden, src_key_padding_mask=~is_token)
        if markers:
            # Indexing by a list would copy it from the host, which a CUDA graph cannot capture.
            queries = torch.stack([hidden[:, marker] for marker in markers], dim=1)  # (batch, 2, d)
        else:
            pooling_weights = is_token / is_token.sum(1, keepdim=True)
            queries = (hidden * pooling_weights[..., None]).sum(1, keepdim=True)  # (batch, 1, d)
        # Only these queries are scored, so the last layer skips the other tokens.
        keys = last_layer.norm1(hidden)
        attended, _ = last_layer.self_attn(
            last_layer.norm1(queries), keys, keys, key_padding_mask=~is_token, need_weights=False
        )
        queries = queries + last_layer.dropout1(attended)
        expanded = last_layer.dropout(last_layer.linear1(last_layer.norm2(queries)).relu())
        queries = queries + last_layer.dropout2(last_layer.linear2(expanded))
        # bfloat16 has under three significant digits, too few for a difference of two logits.
        with torch.autocast(hidden.device.type, enabled=False):
            logits = self.scorer(queries.float()).squeeze(-1)
        return logits if markers else nn.functional.pad(logits, (1, 0))

    def add_adapter(self, fine_tuning: FineTuningConfig) -> None:
        """Freeze the encoder and give it a LoRA adapter."""
        from peft import LoraConfig, get_peft_model

        layer_count = self.encoder.config.num_hidden_layers
        adapted_layers = {
            str(layer) for layer in range(layer_count)[-(fine_tuning.lora_layers or layer_count) :]
        }
        targets = [
            name
            for name, module in self.encoder.named_modules()
            if isinstance(module, nn.Linear)
            and next(filter(str.isdigit, name.split(".")), "") in adapted_layers
            and not name.endswith("mlp.Wi")  # As in the model card.
        ]
        config = LoraConfig(
            r=fine_tuning.lora_rank,
            lora_alpha=fine_tuning.lora_alpha,
            lora_dropout=fine_tuning.lora_dropout,
            target_modules=targets,
        )
        self.encoder = get_peft_model(self.encoder, config)

    def merge_adapter(self) -> None:
        """Merge the adapter into the encoder's weights, so that it adds no scoring cost."""
        self.encoder = self.encoder.merge_and_unload()

    def zero_output_layer(self) -> None:
        """Make both logits zero on every row, so that the first correction is zero."""
        for weight in self.scorer[-1].parameters():
            nn.init.zeros_(weight)


def read_laya_config(directory: Path) -> dict[str, Any] | None:
    """Return a Laya checkpoint's settings, or None for a plain encoder."""
    if not (directory / LAYA_CONFIG_FILE).is_file():
        return None
    config = json.loads((directory / LAYA_CONFIG_FILE).read_bytes())
    if config.get("option_layout", "sequential") != "sequential" or not config.get("head_layers"):
        raise InputError(
            f"{directory} has parallel options or no head layers: use a published Laya checkpoint"
        )
    return config


def load_network(directory: Path, config: FineTuningConfig) -> DecisionNetwork:
    """Return a Laya checkpoint's network, or a plain encoder under a new head, in float32."""
    if laya_config := read_laya_config(directory):
        encoder = AutoModel.from_config(
            AutoConfig.from_pretrained(directory / "encoder"), dtype=torch.float32
        )
        action_count = len(laya_config.get("act_costs", {})) + 1
        network = DecisionNetwork(
            encoder, head_layer_count=laya_config["head_layers"], action_count=action_count
        )
        network.load_state_dict(load_file(directory / "model.safetensors"))
        return network
    encoder = AutoModel.from_pretrained(directory, dtype=torch.float32, use_safetensors=True)
    if hasattr(encoder, "pooler"):
        encoder.pooler = None
    network = DecisionNetwork(encoder, head_layer_count=config.head_layers)
    # Initialise a new head as the identity function of the encoder's output.
    for name, weight in network.named_parameters():
        if name.startswith(("head.", "type_emb.")) and any(
            part in name for part in _RESIDUAL_BRANCH_OUTPUTS
        ):
            nn.init.zeros_(weight)
    return network
