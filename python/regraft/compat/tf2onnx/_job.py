"""One conversion: a loaded model, and the interface that the file is to have."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regraft as rg
from regraft._tf import operation_name
from regraft.compat._shared import refuse
from regraft.compat.tf2onnx.utils import ExternalTensorStorage, save_onnx_zip

DEFAULT_OPSET = 15
DEFAULT_DOMAIN = "ai.onnx.converters.tensorflow"
Shapes = Mapping[str, Sequence[int | None]]


@dataclass
class Options:
    """What every conversion takes, in tf2onnx's order."""

    opset: int | None = None
    custom_ops: Mapping[str, str] | None = None
    custom_op_handlers: Any = None
    custom_rewriter: Any = None
    inputs_as_nchw: Sequence[str] | None = None
    outputs_as_nchw: Sequence[str] | None = None
    extra_opset: Sequence[Any] | None = None
    shape_override: Shapes | None = None
    target: str | Sequence[str] | None = None
    large_model: bool = False

    def __post_init__(self) -> None:
        refuse(custom_op_handlers=self.custom_op_handlers, custom_rewriter=self.custom_rewriter)
        self.opset = DEFAULT_OPSET if self.opset is None else self.opset
        if self.target:
            warnings.warn(
                f"regraft writes standard ONNX, with no workarounds for the target {self.target}", stacklevel=2
            )


@dataclass
class Job:
    graph: rg.Graph
    inputs: dict[str, rg.Tensor]
    outputs: dict[str, rg.Tensor]

    @staticmethod
    def load(
        read: Callable[..., rg.Graph],
        input_names: Iterable[str] | None = None,
        output_names: Iterable[str] | None = None,
        shapes: Shapes | None = None,
    ) -> "Job":
        """`read` takes the options of regraft.load. Without names, the interface is the model's own."""
        known = {name: [None if n is None or n < 0 else n for n in shape] for name, shape in (shapes or {}).items()}
        graph = read()
        inputs = list(graph.inputs if input_names is None else input_names)
        if known:
            listed = {name: _find(graph, name) for name in inputs}
            keys = {name: _key_of(listed, graph, name, "inputs") for name in known}
            graph = read(input_shapes={listed[keys[name]].name: shape for name, shape in known.items()})
        return Job(
            graph,
            {name: _find(graph, name) for name in inputs},
            {name: _find(graph, name) for name in (graph.outputs if output_names is None else output_names)},
        )

    def apply(self, options: Options) -> None:
        if options.custom_ops:
            self._pass_through(options.custom_ops, {each.domain: each.version for each in options.extra_opset or ()})
        self._expose_channels_first(options.inputs_as_nchw, options.outputs_as_nchw)

    def keep_only(self, inputs: Iterable[str] | None, outputs: Iterable[str] | None) -> None:
        self.inputs, self.outputs = (
            {key: tensors[key] for key in (_key_of(tensors, self.graph, name, what) for name in names or tensors)}
            for tensors, names, what in [(self.inputs, inputs, "inputs"), (self.outputs, outputs, "outputs")]
        )

    def settle_defaults(self, used: Sequence[str], ignored: Sequence[str]) -> None:
        for name in [*used, *ignored]:
            tensor = self.graph[name]
            if tensor.node.op != "PlaceholderWithDefault":
                raise rg.InvalidError(f"{name!r} is a {tensor.node.op}, not a PlaceholderWithDefault")
            if name in used:
                self.inputs = {key: other for key, other in self.inputs.items() if other is not tensor}
            elif tensor not in self.inputs.values():
                self.inputs[tensor.name] = tensor

    def _pass_through(self, domains: Mapping[str, str], versions: Mapping[str, int]) -> None:
        from regraft.compat.tf2onnx._custom_ops import pass_through

        # An edit keeps the graph's own outputs up to date.
        for name, tensor in self.outputs.items():
            self.graph.outputs[f"tf2onnx/{name}"] = tensor
        self.graph.inline_calls()
        for node in self.graph.select(list(domains)):
            domain = domains[node.op]
            for old, new in zip(node.outputs, pass_through(self.graph, node, domain, versions.get(domain, 1))):
                self.graph.replace(old, new)
        self.outputs = {name: self.graph.outputs[f"tf2onnx/{name}"] for name in self.outputs}

    def _expose_channels_first(self, inputs: Iterable[str] | None, outputs: Iterable[str] | None) -> None:
        input_keys = [_key_of(self.inputs, self.graph, name, "inputs") for name in inputs or ()]
        for key in [_key_of(self.outputs, self.graph, name, "outputs") for name in outputs or ()]:
            _image_shape(self.outputs[key])
            self.outputs[key] = self.outputs[key].transpose(0, 3, 1, 2)
        for key in input_keys:
            batch, height, width, channels = _image_shape(self.inputs[key])
            self._feed(key, (batch, channels, height, width), lambda fed: fed.transpose(0, 2, 3, 1))

    def rename(self, names: Mapping[str, str]) -> None:
        if unknown := names.keys() - self.inputs.keys() - self.outputs.keys():
            raise rg.NotFoundError(f"cannot rename {sorted(unknown)}: the model has {[*self.inputs, *self.outputs]}")
        self.inputs, self.outputs = (
            renamed(each, [names.get(key, key) for key in each]) for each in (self.inputs, self.outputs)
        )

    def save(self, options: Options, path: str | os.PathLike[str] | None) -> None:
        """Without a path, the model is converted but not kept."""
        if not path:
            self._to_bytes(options)
        elif options.large_model:
            self.to_proto(options, path)
        else:
            self._write(options, path)

    def to_proto(
        self, options: Options, path: str | os.PathLike[str] | None
    ) -> tuple[Any, ExternalTensorStorage | None]:
        """Also saves it, if there is a path."""
        import onnx

        if not (path or options.large_model):
            return onnx.ModelProto.FromString(self._to_bytes(options)), None
        with tempfile.TemporaryDirectory() as folder:
            written = path if path and not options.large_model else Path(folder, "model.onnx")
            self._write(options, written)
            model = onnx.load(written, format="protobuf")
        if not options.large_model:
            return model, None
        storage = ExternalTensorStorage()
        storage.take_from(model)
        if path:
            save_onnx_zip(path, model, storage)
        return model, storage

    def _to_bytes(self, options: Options) -> bytes:
        with _in_tf2onnx_terms():
            return self.graph.to_bytes("onnx", inputs=self.inputs, outputs=self.outputs, opset=options.opset)

    def _write(self, options: Options, path: str | os.PathLike[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with _in_tf2onnx_terms():
            self.graph.save(path, "onnx", self.inputs, self.outputs, options.opset)

    def as_nodes(self) -> dict[str, Any]:
        """The interface as options of Graph.save, under names that the nodes of a GraphDef can have."""
        groups = {"inputs": self.inputs, "outputs": self.outputs}
        return {option: renamed(each, [operation_name(key) for key in each]) for option, each in groups.items()}

    def _feed(self, key: str, shape: Any, convert: Callable[[rg.Tensor], rg.Tensor]) -> None:
        old = self.inputs[key]
        self.inputs[key] = self.graph.input(f"tf2onnx/input_{len(self.graph.inputs)}", shape, old.dtype)
        new = convert(self.inputs[key])
        self.graph.replace(old, new)
        self.outputs = {name: new if output is old else output for name, output in self.outputs.items()}


@contextmanager
def _in_tf2onnx_terms() -> Iterator[None]:
    """An error may advise an option of regraft's, which goes by another name here."""
    try:
        yield
    except rg.Error as error:
        advice = "input_names and shape_override (--inputs NAME[1,2,3])"
        error.args = (str(error).replace("input_shapes (--shape)", advice),)
        raise


def renamed(tensors: Mapping[str, rg.Tensor], names: Sequence[str]) -> dict[str, rg.Tensor]:
    if len(names) != len(tensors) or len(set(names)) != len(names):
        raise rg.InvalidError(f"{list(tensors)} need one name each, all different, but got {list(names)}")
    return dict(zip(names, tensors.values()))


def _find(graph: rg.Graph, name: str) -> rg.Tensor:
    """tf2onnx spells every tensor with its index, which those of a Keras file lack."""
    bare = name.removesuffix(":0")
    return graph[bare if name not in graph and bare in graph else name]


def _key_of(tensors: Mapping[str, rg.Tensor], graph: rg.Graph, name: str, what: str) -> str:
    for key, tensor in tensors.items():
        if key in (name, name.removesuffix(":0")) or (name in graph and graph[name] is tensor):
            return key
    raise rg.NotFoundError(f"{name!r} is not among the {what}, {list(tensors)}")


def _image_shape(tensor: rg.Tensor) -> tuple[Any, ...]:
    if tensor.shape is None or len(tensor.shape) != 4:
        raise rg.InvalidError(f"only a tensor of rank 4 can be exposed as NCHW, and {tensor} is not known to be one")
    return tensor.shape
