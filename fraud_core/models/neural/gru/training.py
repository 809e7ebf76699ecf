"""Training the GRU with TensorFlow. Importing this module takes seconds."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fraud_core.models.base import FitContext
from fraud_core.models.neural.gru.network import Array, Weights, cast_arrays, forward, predict
from fraud_core.models.neural.inputs import BatchLoader
from fraud_core.models.neural.training_loop import Batch, TrainingLoop


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """TensorFlow's C++ prints its start-up notices before it reads any log level."""
    sys.stderr.flush()
    saved_descriptor = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null_file:
            os.dup2(null_file.fileno(), 2)
            yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ["KERAS_BACKEND"] = "tensorflow"
with _suppress_stderr():
    import keras
    import tensorflow as tf

    DEVICE = "cuda" if tf.config.list_physical_devices("GPU") else "cpu"


def train_gru(
    initial: Weights,
    inputs: BatchLoader,
    training_loop: TrainingLoop,
    dropout: float,
    context: FitContext,
) -> tuple[Weights, int]:
    """Return the running average of the weights with the least validation loss, and the step count.

    The initial weights are a candidate, so that loss is never higher than the state filter's.
    """
    with contextlib.suppress(RuntimeError):  # The first fit in a process fixes its threads.
        tf.config.threading.set_intra_op_parallelism_threads(context.threads)
        tf.config.threading.set_inter_op_parallelism_threads(context.threads)
    tf.config.experimental.enable_op_determinism()
    tf.random.set_seed(context.seed)
    weights = {name: tf.Variable(weight, name=name) for name, weight in initial.items()}
    averaged = {name: tf.Variable(weight) for name, weight in initial.items()}
    variables = list(weights.values())
    optimizer = keras.optimizers.AdamW(
        weight_decay=training_loop.settings.weight_decay, global_clipnorm=1.0
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "filter_weight"])
    optimizer.build(variables)

    @tf.function(autograph=False)
    def apply_gradients(
        arrays: tuple[Array, ...], labels: Array, row_weights: Array, rates: Array
    ) -> Array:
        with tf.GradientTape() as tape:
            tensors = {name: tf.identity(weight) for name, weight in weights.items()}
            log_odds = forward(
                tf.experimental.numpy, tensors, arrays, lambda x: tf.nn.dropout(x, dropout)
            )
            losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, log_odds)
            loss = tf.reduce_mean(row_weights * losses)
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        optimizer.learning_rate.assign(rates[0])
        optimizer.apply([tf.convert_to_tensor(gradient) for gradient in gradients], variables)
        for name, average in averaged.items():
            average.assign_add(rates[1] * (weights[name] - average))
        return loss

    def run_step(batch: Batch) -> float:
        rates = np.array([batch.learning_rate, batch.averaging_rate], np.float32)
        arrays = cast_arrays(inputs(batch.row_indices), np.float32)
        return float(apply_gradients(arrays, batch.labels, batch.weights, rates))

    best, best_loss = initial, math.inf

    def evaluate_weights() -> bool:
        nonlocal best, best_loss
        current = {name: average.numpy() for name, average in averaged.items()}
        loss = training_loop.record_validation_loss(
            predict(current, inputs, training_loop.validation_indices), context
        )
        if is_best := loss < best_loss:
            best, best_loss = current, loss
        return is_best

    evaluate_weights()
    step_count = training_loop.run(run_step, evaluate_weights, context)
    return best, step_count
