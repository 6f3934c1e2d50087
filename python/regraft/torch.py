"""A graph as a PyTorch module. regraft runs it in both directions, on PyTorch's own memory."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from regraft._bridge import Bridge, Program, Seed
from regraft._core import Graph, Tensor
from regraft._errors import UnsupportedError
from regraft._typing import Keys

__all__ = ["Module"]


class Module(torch.nn.Module):  # type: ignore[misc]
    """Takes the inputs by position or by name, and returns a tensor, or a dict if there are several outputs.

    `weights`, by default the graph's, become parameters, and all other variables buffers. They are copies:
    `update_graph` writes them back. The module starts in evaluation mode, so it computes what the graph does.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Keys | None = None,
        outputs: Keys | None = None,
        weights: Keys | None = None,
        memory_budget: int | str | None = None,
    ) -> None:
        super().__init__()
        self._bridge = Bridge(graph, inputs, outputs, weights, memory_budget)
        self._paths: list[list[str]] = []
        self._register(self._bridge.weights, trainable=True)
        self._register(self._bridge.state, trainable=False)
        self.eval()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        stored = self._stored()
        weights, buffers = stored[: len(self._bridge.weights)], stored[len(self._bridge.weights) :]
        tensors = [*map(torch.as_tensor, self._bridge.arguments(args, kwargs)), *weights]
        # The backward pass needs the buffers as they were before this call moved them.
        tensors += [buffer.clone() for buffer in buffers] if self.training else buffers
        # As with PyTorch's own modules, only a call that draws random numbers moves its generator.
        seed = functools.cache(lambda: int(torch.randint(2**62, ())))
        return self._bridge.results(_call(self._bridge.programs[self.training], seed, buffers, *tensors))

    def update_graph(self) -> Graph:
        """Writes the parameters and buffers into the graph that the module was made from, and returns that."""
        return self._bridge.store([_to_array(tensor) for tensor in self._stored()])

    def extra_repr(self) -> str:
        return f"inputs={list(self._bridge.inputs)}, outputs={list(self._bridge.outputs)}"

    def _register(self, tensors: Mapping[str, Tensor], trainable: bool) -> None:
        """A dot in a name makes a submodule, so a model that came from PyTorch gets its old state_dict back."""
        for name, tensor in tensors.items():
            *parents, last = [part or "_" for part in name.split(".")]
            owner: torch.nn.Module = self
            path = []
            for part in parents:
                while hasattr(owner, part) and part not in owner._modules:
                    part += "_"
                if not hasattr(owner, part):
                    owner.add_module(part, torch.nn.Module())
                owner = getattr(owner, part)
                path.append(part)
            while hasattr(owner, last):
                last += "_"
            value = _to_tensor(tensor.value, tensor)
            if trainable:
                owner.register_parameter(last, torch.nn.Parameter(value))
            else:
                owner.register_buffer(last, value)
            self._paths.append([*path, last])

    def _stored(self) -> list[torch.Tensor]:
        # Looked up on each call, since torch.func.functional_call and parametrizations swap them.
        found: list[Any] = [functools.reduce(getattr, path, self) for path in self._paths]
        return found


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, program: Program, seed: Seed, buffers: list[torch.Tensor], *tensors: torch.Tensor) -> Any:
        ctx.program, ctx.seed = program, seed
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        arrays, moved = program([_to_array(tensor) for tensor in tensors], seed)
        for buffer, array in zip(buffers, moved):
            buffer.copy_(torch.from_dlpack(array))
        results = tuple(_to_tensor(array, output) for array, output in zip(arrays, program.outputs))
        ctx.mark_non_differentiable(*(y for y in results if not y.is_floating_point() and not y.is_complex()))
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> Any:
        backward, positions = ctx.program.backward(ctx.needs_input_grad[3:], [grad is not None for grad in upstream])
        given = [grad for grad in upstream if grad is not None]
        gradients = dict(zip(positions, _call(backward, ctx.seed, [], *ctx.saved_tensors, *given) if backward else ()))
        return None, None, None, *(gradients.get(i) for i in range(len(ctx.program.inputs)))


def _call(
    program: Program, seed: Seed, buffers: list[torch.Tensor], *tensors: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    results: tuple[torch.Tensor, ...] = _Call.apply(program, seed, buffers, *tensors)
    return results


def _to_array(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"regraft runs on the CPU, but got a tensor on {tensor.device}; move it with .cpu()")
    # NumPy has no bfloat16.
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return np.from_dlpack(wide.detach().resolve_conj().resolve_neg())


def _to_tensor(array: NDArray[Any], like: Tensor) -> torch.Tensor:
    tensor = torch.from_dlpack(array)
    return tensor.bfloat16() if str(like.dtype) == "bfloat16" else tensor
