"""Signals are handled while regraft works. Python alone would handle all that arrive during a call once, after it."""

import signal

import numpy as np
import pytest

import regraft as rg


@pytest.fixture
def interrupt():
    """Raises from the second signal that is handled."""

    def handle(*_):
        if next(first, False):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        else:
            raise TimeoutError

    first, before = iter([True]), signal.signal(signal.SIGALRM, handle)
    yield lambda: signal.setitimer(signal.ITIMER_REAL, 0.001)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def step_of(layers, width):
    graph = rg.Graph()
    h = x = graph.input("x", (None, None))
    for _ in range(layers):
        h = rg.ops.tanh(h @ x)
    w = graph.variable("w", 0.0)
    return graph.compile(rg.optim.SGD(1).minimize((h.max() + 1) * w), [x]), np.eye(width, dtype="float32"), w


def test_a_signal_stops_a_run_without_loops_and_leaves_the_variables(interrupt):
    step, data, w = step_of(1000, 1024)
    step.plan(data)
    with pytest.raises(TimeoutError):
        interrupt()
        step(data)
    assert w.value == 0
    step(np.zeros((2, 2), "float32"))
    assert w.value == -1


def test_a_signal_stops_a_compilation(interrupt):
    step, data, _ = step_of(50_000, 2)
    with pytest.raises(TimeoutError):
        interrupt()
        step.plan(data)
