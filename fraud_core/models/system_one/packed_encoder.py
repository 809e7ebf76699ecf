"""ModernBERT's forward pass over concatenated rows, with no padding and no host synchronisation.

It reads the modules of a transformers `ModernBertModel`, with or without a peft adapter, and
shares the adapter's parameters. Matrix products use a half-precision copy of the frozen weights.
The residual stream and the layer norms stay in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

_PEFT_ADAPTER_NAME = "default"
_MAX_HEAD_DIMENSION = 128  # With more, FlashAttention's backward pass fails on some GPUs.


def supports_packing(config: Any) -> bool:
    """Return whether `PackedEncoder` computes the same function as the encoder of `config`."""
    if config.model_type != "modernbert" or config.attention_dropout:
        return False
    head_dimension = config.hidden_size // config.num_attention_heads
    return head_dimension % 8 == 0 and head_dimension <= _MAX_HEAD_DIMENSION


class _Projection(nn.Module):
    """A frozen linear layer in `dtype`, plus its LoRA update if it has one."""

    def __init__(self, linear: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(linear.weight.detach().to(dtype))
        self.bias = None if linear.bias is None else nn.Buffer(linear.bias.detach().to(dtype))
        self.has_adapter = hasattr(linear, "lora_A")
        if self.has_adapter:
            self.lora_a = linear.lora_A[_PEFT_ADAPTER_NAME].weight
            self.lora_b = linear.lora_B[_PEFT_ADAPTER_NAME].weight
            self.lora_dropout = linear.lora_dropout[_PEFT_ADAPTER_NAME]
            self.lora_scale = linear.scaling[_PEFT_ADAPTER_NAME]

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = self.weight.dtype
        inputs = inputs.to(dtype)
        outputs = functional.linear(inputs, self.weight, self.bias)
        if self.has_adapter:
            low_rank = functional.linear(self.lora_dropout(inputs), self.lora_a.to(dtype))
            outputs.addmm_(low_rank, self.lora_b.to(dtype).T, alpha=self.lora_scale)
        return outputs


class _Layer(nn.Module):
    """One encoder layer, as its parts before and after the attention kernel."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = layer.attn_norm, layer.mlp_norm
        self.activation, self.mlp_dropout = layer.mlp.act, layer.mlp.drop
        self.qkv = _Projection(layer.attn.Wqkv, dtype)
        self.attention_output = _Projection(layer.attn.Wo, dtype)
        self.mlp_input = _Projection(layer.mlp.Wi, dtype)
        self.mlp_output = _Projection(layer.mlp.Wo, dtype)

    def project_qkv(self, hidden: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the query, key and value, each (token_count, head_count, head_dimension)."""
        cosine, signed_sine = rotation.unbind(1)  # (token_count, 1, 2, head_dimension / 2)
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(1, (3, -1, *cosine.shape[2:]))
        query, key, value = qkv.unbind(1)
        query = torch.addcmul(query * cosine, query.flip(2), signed_sine)
        key = torch.addcmul(key * cosine, key.flip(2), signed_sine)
        return query.flatten(2), key.flatten(2), value.flatten(2)

    def update_residual(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.attention_output(attended.flatten(1))
        inputs, gate = self.mlp_input(self.mlp_norm(hidden)).chunk(2, dim=1)
        return hidden + self.mlp_output(self.mlp_dropout(self.activation(inputs) * gate))


def _run_block(
    layer: _Layer, next_layer: _Layer, hidden: Tensor, attended: Tensor, rotation: Tensor
) -> tuple[Tensor, ...]:
    """Compute everything between two attention kernels.

    This is the unit of compilation: it is identical for global and sliding-window layers, and
    each residual addition can be fused with the norm that follows it.
    """
    hidden = layer.update_residual(hidden, attended)
    return hidden, *next_layer.project_qkv(hidden, rotation)


class PackedEncoder(nn.Module):
    """Maps (token_count,) ids of concatenated rows to (token_count, hidden_size) float32 states."""

    def __init__(self, encoder: Any, dtype: torch.dtype, max_length: int) -> None:
        super().__init__()
        config = encoder.config
        self.max_length = max_length
        self.embeddings, self.final_norm = encoder.embeddings, encoder.final_norm
        self.layers = nn.ModuleList(_Layer(layer, dtype) for layer in encoder.layers)
        self.layer_types: list[str] = config.layer_types
        self.window_sizes = {
            "full_attention": (-1, -1),
            "sliding_attention": (config.sliding_window, config.sliding_window),
        }
        self.rotation_tables = {
            layer_type: _build_rotation_table(encoder, layer_type, max_length).to(dtype)
            for layer_type in set(self.layer_types)
        }
        self._compiled_block: Callable[..., tuple[Tensor, ...]] | None = None

    def set_compilation(self, enabled: bool) -> None:
        """Compile the passes that need gradients, at their next call. Scoring is never compiled."""
        # Without `deterministic`, Inductor selects reduction kernels by timing them.
        self._compiled_block = (
            torch.compile(_run_block, dynamic=False, options={"deterministic": True})
            if enabled
            else None
        )

    def forward(self, token_ids: Tensor, positions: Tensor, row_offsets: Tensor) -> Tensor:
        """`positions` restart at 0 in each row. `row_offsets` is (row_count + 1,), in int32."""
        rotations = {name: table[positions] for name, table in self.rotation_tables.items()}
        layers: list[Any] = list(self.layers)
        hidden = self.embeddings(token_ids)
        qkv = layers[0].project_qkv(hidden, rotations[self.layer_types[0]])
        for index in range(len(layers) - 1):
            attended = self._apply_attention(qkv, row_offsets, self.layer_types[index])
            tensors = (hidden, attended, rotations[self.layer_types[index + 1]])
            run_block: Callable[..., tuple[Tensor, ...]] = _run_block
            # Blocks whose input needs no gradient would each cost a further compilation.
            if self._compiled_block and hidden.requires_grad:
                run_block = self._compiled_block
                for tensor in tensors:  # One compilation serves every token count.
                    torch._dynamo.mark_dynamic(tensor, 0)
            hidden, *qkv = run_block(layers[index], layers[index + 1], *tensors)
        attended = self._apply_attention(qkv, row_offsets, self.layer_types[-1])
        return self.final_norm(layers[-1].update_residual(hidden, attended))

    def _apply_attention(self, qkv: list[Tensor], row_offsets: Tensor, layer_type: str) -> Any:
        query, key, value = qkv
        return varlen_attn(
            query,
            key,
            value,
            cu_seq_q=row_offsets,
            cu_seq_k=row_offsets,
            max_q=self.max_length,
            max_k=self.max_length,
            window_size=self.window_sizes[layer_type],
        )


def _build_rotation_table(encoder: Any, layer_type: str, max_length: int) -> Tensor:
    """Return rotary cosines and signed sines, (max_length, 2, 1, 2, head_dimension / 2)."""
    reference = encoder.final_norm.weight  # `rotary_emb` reads only its dtype and device.
    positions = torch.arange(max_length, device=reference.device)[None]
    cosine, sine = encoder.rotary_emb(reference, positions, layer_type)
    table = torch.stack([cosine[0], sine[0]], dim=1).view(max_length, 2, 1, 2, -1)
    table[:, 1, :, 0] *= -1
    return table
