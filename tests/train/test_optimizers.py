"""Optimizers, schedules, clipping and accumulation, step for step against PyTorch."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import regraft as rg
from support import assert_close

STEPS = 12


class Twins:
    """One small network in regraft and in PyTorch."""

    def __init__(self, rng, dtype=np.float64):
        arrays = {"body/w": rng.normal(size=(3, 4)), "body/b": rng.normal(size=4), "head/w": rng.normal(size=(4, 2))}
        self.batches = [
            (rng.normal(size=(5, 3)).astype(dtype), rng.normal(size=(5, 2)).astype(dtype)) for _ in range(STEPS)
        ]
        self.graph = g = rg.Graph()
        self.theirs = {name: torch.tensor(array.astype(dtype), requires_grad=True) for name, array in arrays.items()}
        ours = {name: g.variable(name, array.astype(dtype)) for name, array in arrays.items()}
        self.loss = self.forward(rg.ops, ours, g.input("x", (None, 3), dtype), g.input("y", (None, 2), dtype))

    @staticmethod
    def forward(ops, weights, x, y):
        return ((ops.tanh(x @ weights["body/w"] + weights["body/b"]) @ weights["head/w"] - y) ** 2).mean()

    def race(self, step, optimizer, scheduler=None, before_update=None, accumulate=1, feeds=None):
        for i, (x, y) in enumerate(self.batches, 1):
            expected = self.forward(torch, self.theirs, torch.tensor(x), torch.tensor(y))
            (expected / accumulate).backward()
            if i % accumulate == 0:
                if before_update:
                    before_update()
                optimizer.step()
                optimizer.zero_grad()
                if scheduler:
                    scheduler.step()
            nothing, loss = self.graph.run([step, self.loss], {"x": x, "y": y} | (feeds or {}))
            assert nothing is None
            assert_close(loss, expected.detach().numpy())
            for name, weight in self.theirs.items():
                assert_close(self.graph[name].value, weight.detach().numpy())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}),
        ("RMSProp", {}),
        ("RMSProp", {"alpha": 0.9, "eps": 0.01, "weight_decay": 0.1, "momentum": 0.5, "centered": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.05, "betas": (0.8, 0.5), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.05, "weight_decay": 0.3}),
    ],
)
def test_an_optimizer(name, options, dtype, rng):
    twins = Twins(rng, dtype)
    theirs = getattr(torch.optim, name.replace("Prop", "prop"))(twins.theirs.values(), **options)
    twins.race(getattr(rg.optim, name)(**options).minimize(twins.loss), theirs)


def warm_then_cosine(optimizer):
    stages = [lr_scheduler.LinearLR(optimizer, 1 / 4, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 8)]
    return lr_scheduler.SequentialLR(optimizer, stages, [4])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (rg.optim.step_decay(0.1, 5, 0.5), lambda o: lr_scheduler.StepLR(o, 5, 0.5)),
        (rg.optim.exponential_decay(0.1, 0.9), lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        (rg.optim.linear_decay(0.1, 8, 0.25), lambda o: lr_scheduler.LinearLR(o, 1, 0.25, 8)),
        (rg.optim.cosine_decay(0.1, STEPS, 0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS, 0.01)),
        (rg.optim.warm_up(rg.optim.cosine_decay(0.1, 8), 4), warm_then_cosine),
        (lambda t: 0.1 / (1 + t), lambda o: lr_scheduler.LambdaLR(o, lambda t: 1 / (1 + t))),
    ],
)
def test_a_schedule(ours, theirs, rng):
    twins = Twins(rng)
    optimizer = torch.optim.SGD(twins.theirs.values(), 0.1)
    twins.race(rg.optim.SGD(ours).minimize(twins.loss), optimizer, theirs(optimizer))


def test_a_fed_rate(rng):
    twins = Twins(rng)
    step = rg.optim.Adam(twins.graph.input("lr", (), "float64")).minimize(twins.loss)
    twins.race(step, torch.optim.Adam(twins.theirs.values(), 0.03), feeds={"lr": 0.03})


def test_clipping_and_schedules_apply_to_the_accumulated_gradient(rng):
    twins = Twins(rng)
    weights = list(twins.theirs.values())

    def clip():
        torch.nn.utils.clip_grad_value_(weights, 0.6)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)

    ours = rg.optim.AdamW(rg.optim.exponential_decay(0.1, 0.5))
    optimizer = torch.optim.AdamW(weights, 0.1)
    step = ours.minimize(twins.loss, clip_value=0.6, clip_norm=1.0, accumulate=3)
    twins.race(step, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5), clip, accumulate=3)


@pytest.mark.parametrize(
    ("choice", "trained"),
    [
        ({"weights": "*/w"}, ["body/w", "head/w"]),
        ({"weights": ["body/b", "head/*", "head/w"]}, ["body/b", "head/w"]),
        ({"freeze": "body/*"}, ["head/w"]),
        ({"weights": "body/?", "freeze": ["*/b"]}, ["body/w"]),
    ],
)
def test_a_choice_of_weights(choice, trained, rng):
    twins = Twins(rng)
    twins.race(rg.optim.SGD(0.1).minimize(twins.loss, **choice), torch.optim.SGD(map(twins.theirs.get, trained), 0.1))


def test_gradients_of_the_users_own(rng):
    twins = Twins(rng)
    doubled = [2 * gradient for gradient in twins.graph.gradients(twins.loss, twins.graph.weights)]
    twins.race(rg.optim.SGD(0.05).apply(doubled, twins.graph.weights), torch.optim.SGD(twins.theirs.values(), 0.1))


def test_a_named_constant_becomes_a_variable():
    graph = rg.Graph()
    constant = graph.constant([3.0], name="c")
    loss = (constant**2).sum()
    assert graph.run(loss) == 9
    with pytest.raises(rg.Error, match="name the constants"):
        rg.optim.SGD(0.25).minimize(loss)
    step = rg.optim.SGD(0.25).minimize(loss, "c")
    assert [graph.run([step, loss])[1] for _ in range(2)] == [9, 2.25]
    assert list(graph.weights) == ["c"]
    assert graph.run(loss) == 0.5625


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "tail/*"}, "no weight matches 'tail/"),
        ({"weights": "head/v"}, "did you mean 'head/w'"),
        ({"weights": "x"}, "not a weight or a constant"),
        ({"weights": "unused"}, "no differentiable path"),
        ({"freeze": "*"}, "nothing to train"),
        ({"accumulate": 0}, "at least 1"),
        ({"clip_norm": float("nan")}, "above 0"),
    ],
)
def test_a_bad_step_is_refused(options, message, rng):
    twins = Twins(rng)
    twins.graph.variable("unused", [1.0])
    with pytest.raises(rg.Error, match=message):
        rg.optim.Adam().minimize(twins.loss, **options)


def test_bad_settings_are_refused(rng):
    for make in [lambda: rg.optim.SGD(-1), lambda: rg.optim.SGD(1, nesterov=True), lambda: rg.optim.Adam(betas=(1, 0))]:
        with pytest.raises(rg.InvalidError):
            make()
    with pytest.raises(rg.Error, match="one number"):
        rg.optim.SGD(0.1).minimize(Twins(rng).graph["head/w"] * 2)
