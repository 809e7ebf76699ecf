"""Detection of a GPU that torch can use."""

import functools
import subprocess

from fraud_core.settings import get_settings
from fraud_core.utils.subprocesses import run_module


@functools.cache
def has_gpu() -> bool:
    """Return whether torch can run a CUDA kernel here.

    `nvidia-smi` answers quickly where there is no GPU, but it also lists one whose driver or
    compute capability the installed torch does not support.
    """
    if get_settings().is_gpu_hidden:
        return False
    try:
        subprocess.run(["nvidia-smi", "-L"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    exit_code, _ = run_module([__name__])
    return exit_code == 0


if __name__ == "__main__":
    import torch

    torch.ones(1, device="cuda").exp().item()
