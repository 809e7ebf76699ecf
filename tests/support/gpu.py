"""The marker of tests that need a GPU."""

import pytest

from fraud_core.models.neural.torch_training import choose_device
from fraud_core.models.system_one.batches import has_bfloat16

requires_gpu = pytest.mark.skipif(
    not has_bfloat16(choose_device()), reason="needs a CUDA GPU, NVIDIA Ampere or later"
)
