"""A new batch size gives each example the result that it had, or is refused."""

import numpy as np
import pytest
import torch

import regraft as rg
from support.models import write_onnx
from support.onnx_export import run

CONSTANTS = """int64[3] steps_first = {4, 1, -1}, int64[2] rows = {-1, 3}, int64[2] flat = {1, 12}, int64 zero = {0}"""


def load(tmp_path, body):
    path = write_onnx(tmp_path / "m.onnx", f"g (float[1, 4, 3] x) => (float[] y) <{CONSTANTS}> {{ {body} }}")
    return path, rg.load(path)


@pytest.mark.parametrize("size", [None, 2, 40])
@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 0>(x)",
        "m = ReduceMean(x) y = Sub(x, m)",
        "y = Gather(x, zero)",
        "m = ReduceMax(x) most = Constant<value_float = 20.0>() c = Greater(m, most) h = Neg(x) y = Where(c, h, x)",
        "y = Flatten<axis = 0>(x)",
        "r = Reshape(x, rows) y = CumSum(r, zero)",
    ],
)
def test_mixing_is_refused(body, size, tmp_path):
    _, graph = load(tmp_path, body)
    with pytest.raises(rg.InvalidError, match="output 'y' would mix the examples"):
        graph.set_batch_size(size)
    assert graph["x"].shape == (1, 4, 3)


@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize(
    ("body", "axis"),
    [
        ("f = Reshape(x, flat) y = Softmax(f)", 0),
        ("r = Reshape(x, rows) y = Softmax(r)", 0),
        ("t = Transpose<perm = [1, 0, 2]>(x) y = Reshape(t, steps_first)", 1),
        ("t = Transpose<perm = [1, 0, 2]>(x) y = Reshape(t, flat)", 0),
        ("t = Transpose<perm = [1, 0, 2]>(x) y = CumSum(t, zero)", 1),
    ],
)
def test_examples_that_stay_apart_are_accepted(body, axis, size, tmp_path, rng):
    path, graph = load(tmp_path, body)
    graph.set_batch_size(size)
    x = rng.standard_normal((3, 4, 3), "float32")
    expected = np.concatenate([run(path, {"x": example[None]})[0] for example in x], axis)
    np.testing.assert_allclose(graph.run("y", {"x": x}), expected, 1e-5)


def test_a_dynamic_size_is_refused_if_the_model_runs_at_no_other(tmp_path):
    _, graph = load(tmp_path, "first = Constant<value_ints = [0]>() y = Squeeze(x, first)")
    with pytest.raises(rg.InvalidError, match="Squeeze"):
        graph.set_batch_size(None)


class Attending(torch.nn.Module):
    """A class token, an encoder layer, and attention to a part of that. There are as many steps as heads."""

    def __init__(self, heads):
        super().__init__()
        self.token = torch.nn.Parameter(torch.randn(1, 1, 8))
        self.encoder = torch.nn.TransformerEncoderLayer(8, heads, 16, batch_first=True)
        self.cross = torch.nn.MultiheadAttention(8, heads, batch_first=True)

    def forward(self, x):
        x = self.encoder(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1))
        return self.cross(x, x[:, 1:], x[:, 1:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_exported_attention(tmp_path, heads):
    torch.manual_seed(0)
    net, x = Attending(heads).eval(), torch.randn(5, 3, 8)
    torch.onnx.export(net, (x[:1],), tmp_path / "m.onnx", input_names=["x"], dynamo=False, opset_version=17)
    graph = rg.load(tmp_path / "m.onnx")
    for size in (3, None):
        graph.set_batch_size(size)
        graph.save(tmp_path / "resized.onnx")
        for got, expected in zip(run(tmp_path / "resized.onnx", {"x": x[:size].numpy()}), net(x[:size])):
            np.testing.assert_allclose(got, expected.detach(), atol=1e-5)


class Recurrent(torch.nn.Module):
    """At a batch of 2, its initial state has as many examples as directions."""

    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return (self.lstm(x)[0],)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("old_size", "simplified"), [(2, False), (3, True), (1, True)])
@pytest.mark.parametrize("make", [Recurrent, lambda: Attending(2)], ids=["lstm", "token"])
def test_what_is_stored_for_each_example_is_repeated(tmp_path, make, old_size, simplified):
    torch.manual_seed(0)
    net, x = make().eval(), torch.randn(5, 3, 8)
    torch.onnx.export(net, (x[:old_size],), tmp_path / "m.onnx", input_names=["x"], dynamo=False, opset_version=17)
    graph = rg.load(tmp_path / "m.onnx")
    if simplified:
        graph.simplify()
    graph.set_batch_size(None)
    graph.save(tmp_path / "resized.onnx")
    for got, expected in zip(run(tmp_path / "resized.onnx", {"x": x.numpy()}), net(x)):
        np.testing.assert_allclose(got, expected.detach(), atol=1e-5)


def test_stored_examples_that_differ_are_not_repeated(tmp_path):
    model = "g (float[2, 1] x) => (float[2, 2] y) <float[2, 1] c = {1, 2}> { y = Concat<axis = 1>(x, c) }"
    with pytest.raises(rg.InvalidError, match="cannot join"):
        rg.load(write_onnx(tmp_path / "m.onnx", model)).set_batch_size(None)
