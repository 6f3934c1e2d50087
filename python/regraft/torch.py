"""A graph as a PyTorch module. regraft runs it in both directions, on PyTorch's own memory."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from regraft._bridge import Bridge
from regraft._core import DeviceArray, Graph, Tensor, _dlpack_device, device_view, find_device
from regraft._errors import InvalidError, UnsupportedError
from regraft._program import Flags, Precision, Program, Seed, Tape, Value, name_of
from regraft._typing import Keys

__all__ = ["Module"]

#: Of the memory that XLA reads in place, in bytes.
_ALIGNMENT = 64


class Module(torch.nn.Module):  # type: ignore[misc]
    """Takes the inputs by position or by name, and returns a tensor, or a dict if there are several outputs.

    `weights`, by default the graph's, become parameters, and all other variables buffers. They are copies:
    `update_graph` writes them back. The module starts in evaluation mode, so it computes what the graph does.

    It runs on the card that its tensors lie on, and `device="cuda"` is short for `.cuda()`. Any other device is where
    it runs while they lie on the CPU.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Keys | None = None,
        outputs: Keys | None = None,
        weights: Keys | None = None,
        memory_budget: int | str | None = None,
        *,
        precision: Precision = "float32",
        device: str = "cpu",
    ) -> None:
        super().__init__()
        device = find_device(device)
        is_card = device.startswith("cuda")
        self._bridge = Bridge(graph, inputs, outputs, weights, memory_budget, precision, "cpu" if is_card else device)
        self._paths: list[list[str]] = []
        self._register(self._bridge.weights, trainable=True)
        self._register(self._bridge.state, trainable=False)
        self.eval()
        if is_card:
            self.to(device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        stored = self._stored()
        weights, buffers = stored[: len(self._bridge.weights)], stored[len(self._bridge.weights) :]
        tensors = [*map(torch.as_tensor, self._bridge.arguments(args, kwargs)), *weights]
        # The backward pass needs the buffers as they were before this call moved them.
        tensors += [buffer.clone() for buffer in buffers] if self.training else buffers
        place = _place_of(tensors)
        program = self._bridge.program(self.training, None if place.type == "cpu" else str(place))
        # As with PyTorch's own modules, only a call that draws random numbers moves its generator.
        seed = functools.cache(lambda: int(torch.randint(2**62, ())))
        wanted = tuple(torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors)
        call = _Call(program, seed, buffers, wanted)
        return self._bridge.results(_Function.apply(call, *(tensor.to(place) for tensor in tensors)))

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Any:
        """Refuses Captum's hooks, which would find no activations here and so give the plain gradient."""
        _refuse_captum(fn)
        return super().apply(fn)

    def update_graph(self) -> Graph:
        """Writes the parameters and buffers into the graph that the module was made from, and returns that."""
        return self._bridge.store([_to_array(tensor.cpu()) for tensor in self._stored()])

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
                    owner.add_module(part, _Scope())
                owner = getattr(owner, part)
                path.append(part)
            while hasattr(owner, last):
                last += "_"
            value = _to_tensor(tensor.value, tensor, torch.device("cpu"))
            if trainable:
                owner.register_parameter(last, torch.nn.Parameter(value))
            else:
                owner.register_buffer(last, value)
            self._paths.append([*path, last])

    def _stored(self) -> list[torch.Tensor]:
        # Looked up on each call, since torch.func.functional_call and parametrizations swap them.
        found: list[Any] = [functools.reduce(getattr, path, self) for path in self._paths]
        return found


class _Scope(torch.nn.Module):  # type: ignore[misc]
    """Holds the weights whose names begin alike. It is never called."""

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> Any:
        _refuse_captum(hook)
        return super().register_forward_hook(hook, **options)

    def register_forward_pre_hook(self, hook: Callable[..., Any], **options: Any) -> Any:
        _refuse_captum(hook)
        return super().register_forward_pre_hook(hook, **options)


def _refuse_captum(hook: Callable[..., Any]) -> None:
    if str(getattr(hook, "__module__", "")).startswith("captum."):
        raise UnsupportedError(
            "this method of Captum's hooks into PyTorch's activations, of which a regraft module has none; "
            "use rg.explain on the graph, which has deep_lift, guided_backprop and grad_cam, and takes inner tensors"
        )


@dataclass
class _Call:
    program: Program
    seed: Seed
    #: They take the values that the moving tensors end up with.
    buffers: Sequence[torch.Tensor] = ()
    #: The inputs whose gradients are likely to be asked for, and what has been kept for that.
    wanted: Flags = ()
    tape: Tape | None = None
    #: Gives the program's results without running it, or None.
    shortcut: Callable[[list[Value]], list[Value] | None] = lambda _: None


class _DrawsRandomNumbers(BaseException):
    """Ends a run. An Exception would come back as an error of the run's own."""


def _refuse_to_draw() -> int:
    raise _DrawsRandomNumbers


class _Function(torch.autograd.Function):  # type: ignore[misc]
    """Each rule applies this function again, to a derived program. So they compose in any order."""

    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        place, values = tensors[0].device, _to_values(tensors, call.program.device)
        if (arrays := call.shortcut(values)) is None:
            arrays, moved, call.tape = call.program.start(values, call.seed, call.wanted)
            for buffer, array in zip(call.buffers, moved):
                buffer.copy_(_share(array, place))
        return tuple(_to_tensor(array, output, place) for array, output in zip(arrays, call.program.outputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[torch.Tensor, ...]) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y in results if not y.is_floating_point() and not y.is_complex()))
        ctx.like = [(y.shape, y.dtype) for y in results]

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> Any:
        call, tensors = ctx.call, ctx.saved_tensors
        wanted, given = ctx.needs_input_grad[1:], tuple(grad is not None for grad in upstream)
        program, positions = call.program.backward(wanted, given)
        tape, call.tape = call.tape, None
        gradients = {}
        if program:
            back = _Call(program, call.seed)
            if tape:
                back.shortcut = lambda values: tape.gradients(wanted, given, values[len(tensors) :])
            results = _Function.apply(back, *tensors, *(grad for grad in upstream if grad is not None))
            gradients = dict(zip(positions, results))
        return None, *(gradients.get(i) for i in range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> Any:
        call, tensors = ctx.call, ctx.saved_tensors
        program, positions = call.program.tangents(tuple(tangent is not None for tangent in tangents))
        given = (tangent for tangent in tangents if tangent is not None)
        found = dict(zip(positions, _Function.apply(_Call(program, call.seed), *tensors, *given) if program else ()))
        for i, (shape, dtype) in enumerate(ctx.like):
            if i not in found and (dtype.is_floating_point or dtype.is_complex):
                found[i] = torch.zeros(shape, dtype=dtype, device=tensors[0].device)
        return tuple(found.get(i) for i in range(len(ctx.like)))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: _Call, *tensors: torch.Tensor) -> Any:
        mapped = tuple(axis is not None for axis in axes[1:])
        batches = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes[1:])]
        if program := call.program.batched(mapped):
            # A copy of a random op would draw other numbers than the pass that it is the derivative of.
            with contextlib.suppress(_DrawsRandomNumbers):
                return _Function.apply(_Call(program, _refuse_to_draw), *batches), 0

        def seed() -> int:
            if call.program.is_forward and info.randomness != "same":
                raise UnsupportedError("under vmap, a model that draws random numbers needs randomness='same'")
            return call.seed() if callable(call.seed) else call.seed

        rows = ([x[i] if has_rows else x for x, has_rows in zip(batches, mapped)] for i in range(info.batch_size))
        results = [_Function.apply(_Call(call.program, seed), *row) for row in rows]
        return tuple(map(torch.stack, zip(*results))), 0


def _place_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """The card that some of them lie on, or else the CPU."""
    place, *others = {tensor.device for tensor in tensors if tensor.device.type != "cpu"} or {torch.device("cpu")}
    if others:
        raise InvalidError(f"the tensors lie on both {place} and {others[0]}; move them to one")
    if place.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"regraft runs on the CPU and on CUDA, but got a tensor on {place}; move it with .to()")
    return place


def _synchronizer(place: torch.device) -> Any:
    """A function that waits for the stream which is now PyTorch's current one."""
    return torch.cuda.current_stream(place).synchronize if place.type == "cuda" else torch.cpu.synchronize


def _to_values(tensors: Sequence[torch.Tensor], device: str) -> list[Value]:
    """Views on the device, if that has the memory which the tensors lie in."""
    if device == "cpu" or _dlpack_device(device) != tensors[0].detach().__dlpack_device__():
        return [_to_array(tensor) for tensor in tensors]
    dense = [tensor.detach().resolve_conj().resolve_neg().contiguous() for tensor in tensors]
    aligned = [tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor for tensor in dense]
    # The device has streams of its own, which would not wait for what PyTorch is still writing.
    _synchronizer(tensors[0].device)()
    return [device_view(torch.to_dlpack(tensor), device) for tensor in aligned]


def _to_array(tensor: torch.Tensor) -> NDArray[Any]:
    # NumPy has no bfloat16.
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return np.from_dlpack(wide.detach().resolve_conj().resolve_neg())


def _share(value: Value, place: torch.device) -> torch.Tensor:
    if not isinstance(value, DeviceArray) or not value.__dlpack_device__()[0]:
        return torch.from_dlpack(np.asarray(value))
    # It dies with the tensor, perhaps while PyTorch is still reading. The device must not use its memory before then.
    weakref.finalize(value, _synchronizer(place)).atexit = False
    return torch.from_dlpack(value)


def _to_tensor(value: Value, like: Tensor, place: torch.device) -> torch.Tensor:
    return _share(value, place).to(place, torch.bfloat16 if name_of(like.dtype) == "bfloat16" else None)
