"""Replays a network's forward and backward passes as CUDA graphs, with one launch for each."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor


@dataclass(frozen=True)
class _CapturedPass:
    """The two graphs of one set of input shapes, and the static tensors that they read or write."""

    forward_graph: torch.cuda.CUDAGraph
    backward_graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor
    output_gradient: Tensor


class GraphedForward:
    """Calls `forward` on the GPU, capturing its kernels once for each set of input shapes.

    Inputs may be CPU tensors. `backward()` through the output accumulates into the `.grad` of
    `parameters`, and must precede the next call, because all graphs share one memory pool.
    `forward` must not synchronise with the host, nor change mode between calls.

    Unlike `torch.cuda.make_graphed_callables`, all shapes share one set of gradient buffers, and
    a capture consumes no random numbers, so results do not depend on the step at which it occurs.
    """

    def __init__(self, forward: Callable[..., Tensor], parameters: Iterable[Tensor]) -> None:
        gc.collect()  # Finalising an unreachable graph during a capture would invalidate it.
        self._forward = forward
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._gradients = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._device = self._parameters[0].device
        self._stream = torch.cuda.Stream(self._device)
        self._pool = torch.cuda.graph_pool_handle()
        self._passes: dict[tuple[torch.Size, ...], _CapturedPass] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._passes:
            with torch.random.fork_rng(devices=[self._device]):
                self._passes[shapes] = self._capture_pass(inputs)
        captured = self._passes[shapes]
        for static_input, tensor in zip(captured.inputs, inputs, strict=True):
            static_input.copy_(copy_to_device(tensor, self._device))
        captured.forward_graph.replay()
        output = captured.output.clone().requires_grad_()
        output.register_hook(partial(self._replay_backward, captured))
        return output

    def _capture_pass(self, inputs: tuple[Tensor, ...]) -> _CapturedPass:
        static_inputs = [tensor.to(self._device, copy=True) for tensor in inputs]
        # Compilation and library initialisation are illegal in a capture, so run once before it.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._forward(*static_inputs)
            output_gradient = torch.zeros_like(output)
            self._compute_gradients(output, output_gradient)
        del output

        forward_graph, backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        capture = partial(
            torch.cuda.graph,
            pool=self._pool,
            stream=self._stream,
            capture_error_mode="thread_local",
        )
        with capture(forward_graph):
            output = self._forward(*static_inputs)
        with capture(backward_graph):
            torch._foreach_add_(self._gradients, self._compute_gradients(output, output_gradient))
        return _CapturedPass(
            forward_graph, backward_graph, static_inputs, output.detach(), output_gradient
        )

    def _compute_gradients(self, output: Tensor, output_gradient: Tensor) -> list[Tensor]:
        return list(
            torch.autograd.grad(output, self._parameters, output_gradient, materialize_grads=True)
        )

    def _replay_backward(self, captured: _CapturedPass, output_gradient: Tensor) -> None:
        if self._parameters[0].grad is not self._gradients[0]:  # `zero_grad` set it to None.
            torch._foreach_zero_(self._gradients)
            for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
                parameter.grad = gradient
        captured.output_gradient.copy_(output_gradient)
        captured.backward_graph.replay()


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`, without waiting for the kernels that are queued there."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
