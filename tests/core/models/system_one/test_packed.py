"""The packed runner against the padded one, which runs transformers' own ModernBERT.

Without a GPU, the two CUDA-only parts are replaced: the attention kernel by a reference
implementation of its documented behaviour, and CUDA graphs by direct calls.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers import BertConfig, ModernBertConfig

from fraud_core.models.neural.torch_training import choose_device
from fraud_core.models.system_one import packed_encoder, packed_runner
from fraud_core.models.system_one.batches import BatchRunner
from fraud_core.models.system_one.messages import RunOptions
from fraud_core.models.system_one.network import load_network
from fraud_core.models.system_one.packed_runner import PackedRunner, pack_sequences
from tests.core.models.system_one.test_network import TEST_CONFIG, build_examples, open_backend
from tests.support.tiny_laya import write_tiny_checkpoint

DEVICE = choose_device().type
# FlashAttention has no float32 kernel.
DTYPE, TOLERANCE = (torch.float16, 2e-2) if DEVICE == "cuda" else (torch.float32, 1e-4)
PROMPTS = ["", "tree 0.5", "prize lunch 12 " * 20, "v1 -1.4 " * 200, "amount 7 country"]

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(
        DEVICE == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False),
        reason="FlashAttention needs NVIDIA Ampere or later",
    ),
]


def compute_reference_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, window_size):
    outputs = []
    for start, end in pairwise(cu_seq_q.tolist()):
        assert end - start <= min(max_q, max_k)
        distances = torch.arange(end - start) - torch.arange(end - start)[:, None]
        left, right = (size if size >= 0 else max_k for size in window_size)
        row = (tensor[start:end].transpose(0, 1) for tensor in (query, key, value))
        mask = (distances >= -left) & (distances <= right)
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*row, mask).transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture(autouse=True)
def _replace_cuda_kernels(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(packed_encoder, "varlen_attn", compute_reference_attention)
        monkeypatch.setattr(packed_runner, "GraphedForward", lambda forward, parameters: forward)
        monkeypatch.setattr(packed_runner, "has_bfloat16", lambda device: True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Two heads, global and sliding layers, and a sliding window shorter than every row."""
    return write_tiny_checkpoint(
        tmp_path_factory.mktemp("laya"),
        width=128,
        num_hidden_layers=4,
        local_attention=16,
        attention_bias=True,
    )


def load_adapted_network(base, config=TEST_CONFIG):
    torch.manual_seed(0)
    network = load_network(base, config).to(DEVICE)
    network.add_adapter(config)
    for name, parameter in network.named_parameters():
        if "lora_B" in name:  # It starts at zero, which would hide the adapter.
            torch.nn.init.normal_(parameter, std=0.05)
    return network.eval()


def compute_logits_and_gradients(runner, sequences):
    runner.network.zero_grad()
    logits = runner.compute_logits(sequences)
    (logits[:, 1] - 2 * logits[:, 0]).sum().backward()
    parameters = [parameter for parameter in runner.network.parameters() if parameter.requires_grad]
    return logits.detach(), [parameter.grad.clone() for parameter in parameters]


@pytest.mark.parametrize(("lora_layers", "has_markers"), [(None, True), (1, False)])
def test_logits_and_gradients_match_the_padded_runner(base, lora_layers, has_markers, monkeypatch):
    monkeypatch.setattr("fraud_core.models.system_one.batches.has_bfloat16", lambda device: False)
    network = load_adapted_network(base, replace(TEST_CONFIG, lora_layers=lora_layers))
    prompt_builder = open_backend(base).prompt_builder
    prompt_builder.markers = prompt_builder.markers if has_markers else []
    runners = (
        BatchRunner(network, prompt_builder, 8),
        PackedRunner(network, prompt_builder, 8, DTYPE),
    )
    # The second batch is exactly 256 tokens, so its padding row is empty.
    for prompts in (PROMPTS, PROMPTS[3:4]):
        (expected_logits, expected_gradients), (logits, gradients) = (
            compute_logits_and_gradients(runner, prompt_builder.tokenize_prompts(prompts))
            for runner in runners
        )
        torch.testing.assert_close(logits, expected_logits, atol=TOLERANCE, rtol=0)
        for gradient, expected in zip(gradients, expected_gradients, strict=True):
            assert (gradient - expected).norm() <= 5 * TOLERANCE * expected.norm()


def test_a_correction_does_not_depend_on_its_batch(base):
    network, prompt_builder = load_adapted_network(base), open_backend(base).prompt_builder
    runner, sequences = (
        PackedRunner(network, prompt_builder, 3, DTYPE),
        prompt_builder.tokenize_prompts(PROMPTS),
    )
    alone = np.concatenate([runner.compute_corrections([sequence]) for sequence in sequences])
    assert np.ptp(alone) > 5 * TOLERANCE
    np.testing.assert_allclose(runner.compute_corrections(sequences), alone, atol=TOLERANCE, rtol=0)
    assert runner.compute_corrections([]).shape == (0,)


def test_rows_that_overflow_float16_are_scored_in_float32(base):
    network, prompt_builder = (
        load_network(base, TEST_CONFIG).to(DEVICE),
        open_backend(base).prompt_builder,
    )
    network.encoder.layers[1].mlp.Wi.weight.data *= 1000
    runner, sequences = (
        PackedRunner(network, prompt_builder, 8, torch.float16),
        prompt_builder.tokenize_prompts(PROMPTS),
    )
    with torch.no_grad():
        assert not runner.compute_logits(sequences).isfinite().any()
    expected = BatchRunner(network, prompt_builder, 8).compute_corrections(sequences)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(runner.compute_corrections(sequences), expected)


@pytest.mark.parametrize(("tolerance", "dtype"), [(0.1, "float16"), (1e-7, "float32")])
def test_float16_is_selected_only_within_its_tolerance(
    tmp_path_factory, tmp_path, tolerance, dtype
):
    base = write_tiny_checkpoint(tmp_path_factory.mktemp("narrow"))  # CPUs emulate half precision.
    config = replace(
        TEST_CONFIG,
        pack_rows=True,
        float16_tolerance=tolerance,
        learning_rate=1e-3,
        head_learning_rate=0,
    )
    backend, prompts = open_backend(base, config), build_examples(8).prompts
    result = backend.fine_tune(
        build_examples(16), build_examples(8), RunOptions(), progress=lambda *_: None
    )
    assert result.gpu_scoring_dtype == dtype

    backend.save(tmp_path)
    corrections = {}
    for restored_dtype in ("float16", "float32"):
        restored = open_backend(base, config)
        restored.restore(sorted(tmp_path.iterdir()), restored_dtype)
        corrections[restored_dtype] = restored.compute_corrections(prompts)
    np.testing.assert_array_equal(backend.compute_corrections(prompts), corrections[dtype])
    assert 0 < np.abs(corrections["float16"] - corrections["float32"]).max() < 0.1


def test_rows_are_not_packed_by_default(base, monkeypatch):
    monkeypatch.setattr(packed_encoder, "varlen_attn", None)
    result = open_backend(base).fine_tune(
        build_examples(8), build_examples(8), RunOptions(), progress=lambda *_: None
    )
    assert (result.best_epoch, result.gpu_scoring_dtype) == (2, "float32")


def test_random_batches_need_few_graphs_and_little_padding(base):
    rng = np.random.default_rng(0)
    lengths = rng.integers(60, 257, 3200)
    runner = PackedRunner(
        load_network(base, TEST_CONFIG).to(DEVICE), open_backend(base).prompt_builder, 32, DTYPE
    )
    batches = runner.plan_batches(lengths, 32, rng)
    assert sorted(np.concatenate(batches)) == list(range(3200))
    packed = [pack_sequences([[1] * n for n in lengths[batch]], 0, 256) for batch in batches]
    assert len({tuple(tensor.shape for tensor in inputs) for inputs in packed}) <= 8
    assert sum(len(inputs[0]) for inputs in packed) < 1.04 * lengths.sum()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (ModernBertConfig(), True),
        (ModernBertConfig(attention_dropout=0.1), False),
        (ModernBertConfig(hidden_size=240, num_attention_heads=12), False),
        (BertConfig(), False),
    ],
)
def test_only_supported_encoders_are_packed(config, expected):
    assert packed_encoder.supports_packing(config) == expected
