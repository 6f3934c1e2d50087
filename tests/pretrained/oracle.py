"""Compares what regraft makes of a file with the PyTorch module that it came from."""

import collections
import zlib

import numpy as np
import torch


def relative_error(actual, expected, floor=0.0):
    assert actual.shape == expected.shape
    return np.linalg.norm((actual - expected).ravel()) / max(np.linalg.norm(expected.ravel()), floor, 1e-30)


class GivenRelus(torch.overrides.TorchFunctionMode):
    """Has PyTorch's ReLUs give these values, in order, once it has checked them.

    Of millions, a few lie so near zero that rounding decides whether they pass a gradient, and each of those moves
    the whole gradient by about 0.1%. The same goes for near ties in the pooling after them.
    """

    def __init__(self, values):
        super().__init__()
        self.values = iter(values)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.relu:
            return function(*args, **kwargs or {})
        x = args[0]
        value = next(self.values).reshape(x.shape)
        assert relative_error(value, x.detach().relu().numpy()) < 1e-4
        return (x - x.detach()) * torch.tensor(value > 0) + torch.tensor(value)


class Expected:
    """PyTorch's outputs, and the gradients of their sum under random weights, for the float inputs and parameters."""

    def __init__(self, model, sizes):
        self.model, self.sizes, self.feeds = model, sizes, model.draw(sizes)
        inputs = {name: torch.tensor(x, requires_grad=x.dtype.kind == "f") for name, x in self.feeds.items()}
        parameters = dict(model.module.requires_grad_().named_parameters())
        outputs = model.module(*inputs.values())
        rng = np.random.default_rng(1)
        self.seeds = [rng.standard_normal(y.shape, "float32") for y in outputs]
        self.outputs = [y.detach().numpy() for y in outputs]
        sources = {name: x for name, x in inputs.items() if x.requires_grad and x.numel()} | parameters
        gradients = torch.autograd.grad(
            outputs, list(sources.values()), [*map(torch.tensor, self.seeds)], allow_unused=True
        )
        self.gradients = {name: each.numpy() for name, each in zip(sources, gradients) if each is not None}
        self.parameters = {name: each.detach().numpy() for name, each in parameters.items() if name in self.gradients}


def fingerprint(array):
    return array.size, zlib.crc32(np.ascontiguousarray(array))


def pair_weights(graph, expected):
    """Exporters rename, transpose, copy and merge parameters, so weights are known by their values.

    Lists the names of equal parameters, and the weights that hold them, each with the way back to their shape.
    """
    names = collections.defaultdict(list)
    for name, value in expected.parameters.items():
        names[fingerprint(value)].append(name)
    holders = collections.defaultdict(list)
    for weight in graph.weights.values():
        value = weight.value
        for restore in (np.asarray, np.transpose):
            if (key := fingerprint(restore(value))) in names:
                holders[key].append((weight, restore))
                break
    return [(names[key], found) for key, found in holders.items()]


def errors_of(graph, expected, share_relus=False):
    """The relative errors of the outputs, of the inputs' gradients and of the weights' gradients, as three dicts."""
    assert not graph.obstacles()
    ys = list(graph.outputs.values())
    inputs = [name for name in expected.feeds if name in expected.gradients]
    pairs = pair_weights(graph, expected)
    xs = [*(graph[name] for name in inputs), *(weight for _, found in pairs for weight, _ in found)]
    gradients = graph.gradients(ys, xs, [graph.constant(seed) for seed in expected.seeds])
    relus = [node.outputs[0] for node in graph.nodes if "Relu" in (node.op, node.attrs.get("activation"))]
    outputs, gradients, relus = graph.run([ys, gradients, relus if share_relus else []], expected.feeds)

    of_outputs = {y.name: relative_error(*both) for y, *both in zip(ys, outputs, expected.outputs, strict=True)}
    if share_relus:
        with GivenRelus(relus):
            expected = Expected(expected.model, expected.sizes)
    gradients = iter(gradients)
    of_inputs = {name: relative_error(next(gradients), expected.gradients[name]) for name in inputs}
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    floor = 1e-2 * np.median([np.linalg.norm(expected.gradients[name].ravel()) for name in expected.parameters])
    of_weights = {}
    for names, found in pairs:
        wanted = sum(expected.gradients[name] for name in names)
        actual = sum(restore(next(gradients)).reshape(wanted.shape) for _, restore in found)
        of_weights |= dict.fromkeys(names, relative_error(actual, wanted, floor))
    return of_outputs, of_inputs, of_weights
