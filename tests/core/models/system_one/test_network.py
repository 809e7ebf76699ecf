"""The torch side of System One: Laya's format, truncation, the losses and the training loop."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModel, BertConfig, ModernBertConfig

from fraud_core.errors import InputError
from fraud_core.models.system_one.backend import EncoderBackend
from fraud_core.models.system_one.batches import BatchRunner, shuffle_batches
from fraud_core.models.system_one.messages import (
    CARD_QUESTION,
    Examples,
    FineTuningConfig,
    RunOptions,
    SerializedRows,
)
from fraud_core.models.system_one.network import DecisionNetwork, load_network
from fraud_core.models.system_one.objective import (
    compute_cross_entropy,
    compute_rlcd_loss,
    fit_temperature,
)
from fraud_core.models.system_one.prompts import allocate_token_budget
from tests.support.tiny_laya import write_tiny_checkpoint

pytestmark = pytest.mark.integration

TEST_CONFIG = FineTuningConfig(
    question="fraud?",
    evidence="compact",
    batch_size=8,
    learning_rate=1e-2,
    head_learning_rate=1e-2,
    readout_learning_rate=1e-2,
    start_at_tree=True,
    checkpoint_seconds=0,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("laya"))


def open_backend(base, config=TEST_CONFIG):
    backend = EncoderBackend()
    backend.open(base, config)
    return backend


def build_examples(row_count):
    labels = np.arange(row_count) % 2.0
    prompts = [
        f"tree {row} message:" + (" prize" if label else " lunch") * (3 + row % 3)
        for row, label in enumerate(labels)
    ]
    return Examples(prompts, labels, np.zeros(row_count), np.ones(row_count))


def run_fine_tuning(
    base,
    config=TEST_CONFIG,
    checkpoint_directory=None,
    progress=lambda fraction_done, message: None,
):
    backend = open_backend(base, config)
    run = RunOptions(checkpoint_directory=checkpoint_directory)
    result = backend.fine_tune(build_examples(24), build_examples(8), run, progress=progress)
    return result, backend.compute_corrections(build_examples(8).prompts)


def test_tokens_and_logits_match_the_laya_package(tmp_path):
    import laya
    from laya.calibrate import records_from_labeled
    from laya.common import build_sequence

    directory = write_tiny_checkpoint(tmp_path, width=128)  # Two attention heads in the head.
    prompts = ["tree 0.5", '{"amount": 3.5, "note": "é [MASK] x"}', "v1 -1.4 v2 0.3 " * 80]
    prompt_builder = open_backend(directory, FineTuningConfig()).prompt_builder
    sequences = prompt_builder.tokenize_prompts(prompts)
    with torch.no_grad():
        actual_logits = BatchRunner(
            load_network(directory, FineTuningConfig()).eval(), prompt_builder, 3
        ).compute_logits(sequences)

    reference = laya.load(str(directory), device="cpu")
    questions = {"fraud": {"type": "noul", "instructions": CARD_QUESTION}}
    question = reference._to_internal(questions["fraud"])
    assert len(sequences[0]) < len(sequences[1]) < len(sequences[2]) == 256
    for state, sequence, logits in zip(prompts, sequences, actual_logits, strict=True):
        assert build_sequence(reference.tok, state, question, 256) == (
            sequence,
            prompt_builder.markers,
        )
        record = records_from_labeled(reference, [(state, questions, {"fraud": [1, 0]})])[0]
        np.testing.assert_allclose(logits, record[1], atol=1e-5)


def test_card_preset_parameter_counts_match_the_model_card():
    config = ModernBertConfig(
        hidden_size=1024, intermediate_size=2624, num_hidden_layers=28, num_attention_heads=16
    )
    with torch.device("meta"):
        network = DecisionNetwork(AutoModel.from_config(config), head_layer_count=2)
        network.add_adapter(FineTuningConfig())
    trained = {
        name: weight.numel() for name, weight in network.named_parameters() if weight.requires_grad
    }
    adapter = sum(size for name, size in trained.items() if name.startswith("encoder."))
    assert (adapter, sum(trained.values()) - adapter) == (4_386_816, 26_248_193)


def test_a_checkpoint_with_parallel_options_is_refused(base, tmp_path):
    path = shutil.copytree(base, tmp_path / "copy") / "rl_agent_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"option_layout": "parallel"}))
    with pytest.raises(InputError, match="parallel options"):
        open_backend(path.parent)


def test_a_base_with_no_vocabulary_is_refused(tmp_path):
    BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no vocabulary"):
        open_backend(tmp_path)


def test_a_question_that_fills_max_tokens_is_rejected(base):
    with pytest.raises(InputError, match="raise `max_tokens`"):
        open_backend(base, FineTuningConfig(max_tokens=40))


def test_long_texts_are_truncated_equally_and_counted(base):
    backend = open_backend(base, replace(TEST_CONFIG, max_tokens=100))
    long = ["tree 0.5", " prize" * 200, " lunch" * 200, " amount 12"]
    short = ["tree 0.5", " prize", " lunch", " amount 12"]
    evidence = SerializedRows(
        ["tree", "title", "body", "amount"], [False, True, True, False], [long, short]
    )

    (truncated, untruncated), truncation_counts = backend.build_prompts(evidence)

    assert untruncated == "".join(short)
    assert truncated.startswith("tree 0.5") and truncated.endswith(" amount 12")
    assert abs(truncated.count("prize") - truncated.count("lunch")) <= 1
    assert backend.compute_mean_tokens([truncated]) == 100
    assert truncation_counts == {"title": 1, "body": 1}


@settings(deadline=None, derandomize=True, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 80), st.booleans()), max_size=12), st.integers(16, 200))
def test_allocations_fit_the_budget_and_never_truncate_a_number(fields, token_budget):
    token_counts, free_text = (
        [token_count for token_count, _ in fields],
        [is_text for _, is_text in fields],
    )
    allocations = allocate_token_budget(token_counts, free_text, token_budget, whole_fields=True)
    assert sum(allocations) <= token_budget
    assert allocations == token_counts or sum(token_counts) > token_budget
    for token_count, is_text, allocation in zip(token_counts, free_text, allocations, strict=True):
        assert (
            min(token_count, token_budget // 2 // sum(free_text)) <= allocation <= token_count
            if is_text
            else allocation in (0, token_count)
        )


def test_batches_partition_the_rows_with_little_padding():
    lengths = np.random.default_rng(0).integers(10, 200, 1000)
    batches = shuffle_batches(lengths, 16, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(1000))
    assert sum(len(batch) * lengths[batch].max() for batch in batches) < 1.15 * lengths.sum()


def test_rlcd_adds_a_gradient_that_vanishes_at_the_true_rate():
    torch.manual_seed(0)
    labels = (torch.arange(100_000) % 50 == 0).float()

    def compute_policy_gradient(log_odds):
        logits = torch.tensor([0.0, log_odds]).repeat(len(labels), 1).requires_grad_()
        (
            compute_rlcd_loss(logits, labels, 1.0) - compute_cross_entropy(logits, labels)
        ).mean().backward()
        return logits.grad[:, 1].sum().item()

    true_log_odds = np.log(1 / 49).item()
    assert (
        compute_policy_gradient(true_log_odds - 1) < -0.005
        and compute_policy_gradient(true_log_odds + 1) > 0.015
    )
    assert abs(compute_policy_gradient(true_log_odds)) < 0.002


@pytest.mark.parametrize(("true", "expected"), [(2.0, 2.0), (0.1, 0.5), (-1.0, 5.0)])
def test_the_temperature_is_recovered_within_layas_limits(true, expected):
    corrections = torch.linspace(-3, 3, 200, dtype=torch.float64)
    offsets, weights = torch.full_like(corrections, -1), torch.ones_like(corrections)
    soft_labels = torch.sigmoid(offsets + corrections / true)
    assert fit_temperature(corrections, offsets, soft_labels, weights) == pytest.approx(
        expected, 1e-3
    )


def test_the_initial_correction_is_zero(base):
    frozen_config = replace(
        TEST_CONFIG, learning_rate=0, head_learning_rate=0, readout_learning_rate=0
    )
    assert not run_fine_tuning(base, frozen_config)[1].any()
    assert run_fine_tuning(base, replace(frozen_config, start_at_tree=False))[1].all()


@pytest.mark.parametrize("interrupted_step", [2, 4])
def test_a_resumed_run_equals_an_uninterrupted_run(base, tmp_path, interrupted_step):
    def raise_interrupt(fraction_done, message):
        if message.startswith(f"step {interrupted_step} "):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_fine_tuning(base, checkpoint_directory=tmp_path, progress=raise_interrupt)
    result, corrections = run_fine_tuning(base, checkpoint_directory=tmp_path)

    expected_result, expected = run_fine_tuning(base)
    assert result == replace(expected_result, resumed_at_step=interrupted_step)
    assert expected.any()
    np.testing.assert_array_equal(corrections, expected)


def test_scores_after_bfloat16_training_are_independent_of_the_batch(base, monkeypatch):
    """Emulates a GPU's dtype and batching on any device."""
    expected = run_fine_tuning(base)[1]
    monkeypatch.setattr("fraud_core.models.system_one.batches.has_bfloat16", lambda device: True)
    backend, prompts = open_backend(base), build_examples(8).prompts
    backend.fine_tune(build_examples(24), build_examples(8), RunOptions(), progress=lambda *_: None)
    backend._runner.micro_batch_size = len(prompts)
    batched = backend.compute_corrections(prompts)
    alone = [backend.compute_corrections([state])[0] for state in prompts]
    np.testing.assert_allclose(batched, alone, atol=1e-5, rtol=0)
    assert batched.any() and np.abs(batched - expected).max() < 0.1


def limit_batch_size(row_count, monkeypatch):
    apply_head = DecisionNetwork.apply_head

    def apply_head_or_raise(self, hidden, *arguments):
        if len(hidden) > row_count:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return apply_head(self, hidden, *arguments)

    monkeypatch.setattr(DecisionNetwork, "apply_head", apply_head_or_raise)


def test_out_of_memory_halves_the_micro_batch_and_trains_the_same_model(base, monkeypatch):
    config = replace(TEST_CONFIG, dropout=False, rlcd_epochs=0)
    _, expected = run_fine_tuning(base, config)
    limit_batch_size(3, monkeypatch)
    result, corrections = run_fine_tuning(base, config)
    assert result.micro_batch_size == 2
    np.testing.assert_allclose(corrections, expected, atol=1e-3)


def test_out_of_memory_on_one_row_raises_input_error(base, monkeypatch):
    limit_batch_size(0, monkeypatch)
    with pytest.raises(InputError, match="smaller base"):
        run_fine_tuning(base)
