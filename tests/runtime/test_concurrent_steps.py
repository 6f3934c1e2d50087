"""Every step takes effect, or is refused."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import regraft as rg
from support.models import load_onnx


def counters():
    graph = rg.Graph()
    return graph, *(graph.variable(name, np.zeros((40, 40), "float32")) for name in "ab")


def test_steps_from_several_threads_all_take_effect_and_are_seen_whole():
    graph, a, b = counters()
    steps = [graph.compile(rg.optim.SGD(rate).minimize(-(a + b).sum()), []) for rate in (1, 1, 2)]
    gap = graph.compile(abs(a - b).max(), [])
    with ThreadPoolExecutor(5) as pool:
        runs = [pool.submit(lambda step=step: [step() for _ in range(1500)]) for step in [*steps, steps[0]]]
        assert pool.submit(lambda: max(gap() for _ in range(3000))).result() == 0
        for run in runs:
            run.result()
    assert (a.value == 1500 * 5).all()


def test_two_steps_in_one_run_may_not_change_one_weight():
    graph, a, b = counters()
    first, second, both = (rg.optim.SGD(1).minimize(-x.sum()) for x in (a, b, a + b))
    graph.run([first, second, first])
    with pytest.raises(rg.InvalidError, match=r"two steps of one run .* one after the other"):
        graph.run([first, both])
    assert (a.value == 1).all() and (b.value == 1).all()


def test_an_assignment_during_a_step_is_kept():
    graph, a, _ = counters()

    def meddle(x):
        graph.assign(a, np.full((40, 40), 7))
        return x

    x = graph.input("x", ())
    step = rg.optim.SGD(1).minimize(a.sum() * rg.ops.kernel(meddle, [x], like=x))
    graph.run(step, {x: 1})
    assert (a.value == 7).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_draw_numbers_of_their_own_that_follow_from_the_seed():
    draw = load_onnx("g () => (float y) { y = RandomNormal<shape = [1]>() }").compile("y", [])
    context = multiprocessing.get_context("fork")

    def in_a_child():
        queue = context.SimpleQueue()
        child = context.Process(target=lambda: queue.put(draw().item()))
        child.start()
        child.join()
        return queue.get()

    def draws():
        rg.set_seed(3)
        return [in_a_child(), in_a_child(), draw().item()]

    first = draws()
    assert len(set(first)) == 3 and draws() == first
