"""Training in 16 bits, against PyTorch in float32."""

import ml_dtypes
import numpy as np
import pytest
import torch

import regraft as rg

HALVES = [np.float16, ml_dtypes.bfloat16]


def dense(ops, x, w):
    return ops.tanh(x @ w) @ w


def recurrent(ops, x, w):
    if ops is torch:
        return torch.tanh(torch.tanh(torch.tanh(x @ w) @ w) @ w)
    return ops.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, ops.tanh(h @ w)), [0, x])[1]


def scanned(ops, x, w):
    if ops is torch:
        return torch.stack([torch.sigmoid(row @ w) for row in x])
    return ops.scan(lambda state, row: (state, ops.sigmoid(row @ w)), 0, x)[1]


def branched(ops, x, w):
    return (x @ w).exp() if ops is torch else ops.cond(x.sum() < 1e4, lambda: ops.exp(x @ w), lambda: x)


def overridden(ops, x, w):
    y = ops.tanh(x @ w)
    if ops is not torch:
        y.graph.override_gradient(y.node, lambda inputs, outputs, grads: [grads[0] * (1 - outputs[0] ** 2)])
    return y


class Twins:
    def __init__(self, rng, dtype, network=dense, factor=1.0, stored=None):
        self.x, start = rng.normal(size=(32, 4)).astype(dtype), (rng.normal(size=(4, 4)) / 3).astype(dtype)
        self.graph = g = rg.Graph()
        self.w = g.variable("w", start.astype(stored or dtype))
        y = network(rg.ops, g.input("x", (None, 4), dtype), self.w.astype(dtype))
        self.loss = ((y.astype("float32") - 1) ** 2).mean() * factor
        self.theirs = torch.tensor(start.astype("f"), requires_grad=True)
        self.their_loss = lambda: (network(torch, torch.tensor(self.x.astype("f")), self.theirs) - 1).square().mean()
        self.start = start.astype("f")

    def run(self, step, count=1, x=None):
        for _ in range(count):
            self.graph.run(step, {"x": self.x if x is None else x})

    def assert_moved_as(self, name, optimizer, count, tolerance):
        for _ in range(count):
            optimizer.zero_grad()
            self.their_loss().backward()
            optimizer.step()
        expected = self.theirs.detach().numpy() - self.start
        assert np.abs(self.graph[name].value - self.start - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("dtype", HALVES)
def test_updates_below_the_spacing_of_the_weights_add_up(dtype, rng):
    twins = Twins(rng, dtype)
    twins.run(rg.optim.AdamW(2e-5).minimize(twins.loss, accumulate=2, clip_norm=10), 400)
    twins.assert_moved_as("adamw/w/master", torch.optim.AdamW([twins.theirs], 2e-5), 200, 0.02)
    assert np.array_equal(twins.w.value, twins.graph["adamw/w/master"].value.astype(dtype))


@pytest.mark.parametrize("factor", [1e-12, 1e12])
@pytest.mark.parametrize("stored", [np.float16, np.float32])
@pytest.mark.parametrize("network", [dense, recurrent, scanned, branched, overridden])
def test_gradients_neither_underflow_nor_overflow(network, stored, factor, rng):
    twins = Twins(rng, np.float16, network, factor, stored)
    twins.run(rg.optim.SGD(0.1 / factor).minimize(twins.loss))
    name = "sgd/w/master" if stored is np.float16 else "w"
    twins.assert_moved_as(name, torch.optim.SGD([twins.theirs], 0.1), 1, 0.01)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_run_whose_forward_pass_overflows_changes_nothing(accumulate, rng):
    twins = Twins(rng, np.float16, branched)
    step = rg.optim.Adam(0.01).minimize(twins.loss, accumulate=accumulate)
    for _ in range(2 * accumulate):
        twins.run(step, x=np.float16([[500, -500, 500, -500], [-500, 500, -500, 500]]))
        twins.run(step)
    twins.assert_moved_as("adam/w/master", torch.optim.Adam([twins.theirs], 0.01), 2, 0.01)


@pytest.mark.parametrize("dtype", HALVES)
def test_the_master_follows_an_assignment(dtype, rng):
    twins = Twins(rng, dtype)
    step = rg.optim.SGD(0.1).minimize(twins.loss)
    twins.graph.assign(twins.w, -twins.start.astype(dtype))
    twins.run(step, 3)
    twins.graph.assign(twins.w, twins.start.astype(dtype))
    twins.run(step)
    twins.assert_moved_as("sgd/w/master", torch.optim.SGD([twins.theirs], 0.1), 1, 0.05)


def test_a_checkpoint_without_masters_resumes_from_its_weights(rng, tmp_path):
    twins = Twins(rng, np.float16)
    old = rg.Graph()
    old.variable("w", twins.w.value)
    old.variable("sgd/count", np.int64(5))
    rg.train.save_checkpoint(old, tmp_path / "old.checkpoint")
    twins.graph.assign(twins.w, -twins.w.value)
    step = rg.optim.SGD(0.1).minimize(twins.loss)
    rg.train.load_checkpoint(twins.graph, tmp_path / "old.checkpoint")
    twins.run(step)
    twins.assert_moved_as("sgd/w/master", torch.optim.SGD([twins.theirs], 0.1), 1, 0.01)


def test_an_extracted_step_carries_the_master(rng, tmp_path):
    twins = Twins(rng, np.float16, factor=1e-12)
    twins.graph.extract_step(rg.optim.SGD(1e7).minimize(twins.loss)).save(tmp_path / "step.onnx")
    plain = rg.load(tmp_path / "step.onnx")
    state = {name: twins.graph[name].value for name in plain.inputs if name != "x"}
    for _ in range(20):
        state = dict(zip(state, plain.run([f"next/{name}" for name in state], {"x": twins.x, **state})))
    twins.graph.assign(twins.graph["sgd/w/master"], state["sgd/w/master"])
    twins.assert_moved_as("sgd/w/master", torch.optim.SGD([twins.theirs], 1e-5), 20, 0.02)
