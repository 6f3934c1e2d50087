"""Threads, forks and the lifetimes of objects."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import regraft as rg
from regraft import ops
from support import assert_close
from support.memory import DEFINE_PEAK_MIB


def run_python(source, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "REGRAFT_THREADS"}
    done = subprocess.run(
        [sys.executable, "-c", source], env=inherited | environment, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.fixture
def restore_threads():
    count = rg.get_threads()
    yield
    rg.set_threads(count)


def test_the_thread_count_comes_from_the_environment_or_the_affinity():
    source = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import regraft
print(regraft.get_threads())
"""
    assert (run_python(source), run_python(source, REGRAFT_THREADS="3")) == ("1", "3")


@pytest.mark.usefixtures("restore_threads")
def test_kernels_share_out_their_work_among_any_number_of_threads(rng):
    x, picks = rng.integers(-9, 9, (7, 300, 210)).astype("float32"), rng.integers(0, 300, 500)

    def program(xp, t):
        moved = [t.transpose(2, 0, 1), xp.pad(t, 1), xp.take(t, picks, 1), xp.sort(t, 1), xp.argmax(t, 2)]
        return [*moved, t.sum(), t.sum(1), t.max((0, 2)), xp.cumsum(t, 1), t * t + 1, t[0].T @ t[1]]

    graph = rg.Graph()
    tensor = graph.input("x", x.shape)
    function = graph.compile([*program(ops, tensor), *graph.gradients(ops.take(tensor, picks, 1), tensor)], [tensor])
    counts = np.broadcast_to(np.bincount(picks, minlength=300).astype("float32")[:, None], x.shape)
    for count in [1, 3, 2]:
        rg.set_threads(count)
        assert rg.get_threads() == count
        for result, expected in zip(function(x), [*program(np, x), counts], strict=True):
            assert_close(result, expected, tolerance=0)


def test_threads_may_share_a_function_and_a_graph(classifier_path, rng):
    model = rg.load(classifier_path)
    (gradient,) = model.gradients("logits", "image")
    looped = ops.scan(lambda total, row: (total + row, None), gradient[0] * 0, gradient)[0]
    batches = [rng.standard_normal((1 + i % 4, 2, 5, 5), "float32") for i in range(100)]
    function = model.compile(looped, ["image"])
    with ThreadPoolExecutor(4) as pool:
        called, ran = pool.map(function, batches), pool.map(lambda x: model.run(looped, {"image": x}), batches)
        results = list(zip(called, ran))
    for batch, (first, second) in zip(batches, results):
        expected = model.run(gradient, {"image": batch}).sum(0)
        assert_close(first, expected)
        assert_close(second, expected)


def test_a_run_sees_one_value_of_a_weight_that_another_thread_assigns():
    graph = rg.Graph()
    x, w = graph.input("x", ()), graph.variable("w", np.zeros(5000, "float32"))
    looped = ops.while_loop(lambda i, _: i < 3, lambda i, total: (i + 1, total + w), (0, w * x))[1]
    function = graph.compile(ops.concatenate([looped / 4, w * x, abs(w)]), [x])
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(function, 1) for _ in range(300)]
        for value in range(100_000):
            graph.assign(w, np.full(5000, value))
            if runs[-1].done():
                break
    assert all(np.ptp(run.result()) == 0 for run in runs)


def test_a_call_releases_the_interpreter():
    """The loop ends only when the main thread, which needs the interpreter for that, changes the array being read."""
    run_python("""
import threading, time, numpy as np, regraft as rg
graph = rg.Graph()
flags = graph.input("flags", (100,))
spin = graph.compile(rg.ops.while_loop(lambda i: flags[i % 100] < 1, lambda i: i + 1, graph.constant(0)), [flags])
array = np.zeros(100, "float32")
thread = threading.Thread(target=spin, args=[array])
thread.start()
time.sleep(0.1)
array[:] = 1
thread.join()
""")


def test_a_forked_child_can_run_in_parallel():
    output = run_python("""
import multiprocessing, warnings, numpy as np, regraft as rg
warnings.simplefilter("ignore", DeprecationWarning)
rg.set_threads(2)
graph = rg.Graph()
x = graph.input("x", (256, 256))
function = graph.compile(((x @ x).T + 1).max(), [x])
def work(value):
    return int(function(np.full((256, 256), value)))
before = work(1)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(before, *pool.map(work, [2, 3]), work(4))
""")
    assert output == "257 1025 2305 4097"


def test_handles_keep_their_graph_alive():
    def build():
        model = rg.Graph()
        model.outputs["y"] = model.input("x", ()) * model.variable("w", 3.0)
        return model

    tensor, node, outputs = build()["y"], build()["y"].node, build().outputs
    function, grafted, result = build().compile("y"), rg.Graph().graft(build()), build().run("w")
    gc.collect()
    for y in [tensor, node.outputs[0], outputs["y"], grafted["y"]]:
        assert y.graph.run(y, {"x": 2}) == 6
    assert (function(2), result) == (6, 3)


def test_a_handle_is_one_object():
    graph = rg.Graph()
    x = graph.input("x", ())
    assert x is graph["x"] is (x + 1).node.inputs[0]
    assert x.graph is graph
    assert x.node is graph.node("x")
    assert x != graph.input("other", ())


def test_a_run_does_not_hold_on_to_its_feeds():
    graph, array = rg.Graph(), np.ones(3, "float32")
    x = graph.input("x", (3,))
    reference, result = weakref.ref(array), graph.run(x, {x: array})
    del array
    assert (reference(), result.tolist()) == (None, [1, 1, 1])


def test_dropped_graphs_give_their_memory_back():
    growth = run_python(f"""{DEFINE_PEAK_MIB}
import numpy as np, regraft as rg
def use():
    model = rg.Graph()
    x, w = model.input("x", ()), model.variable("w", np.ones(1 << 20, "float32"))
    model.outputs["y"] = rg.ops.while_loop(lambda t: t < 9, lambda t: t + (w * x).sum(), x)
    graph = rg.Graph()
    grafted = graph.graft(model)
    graph.run(graph.gradients(grafted["y"], "w"), dict(x=1))
    return peak_mib()
peaks = [use() for _ in range(40)]
print(peaks[-1] - peaks[4])
""")
    assert int(growth) < 50


def test_numpy_is_the_only_import():
    source = """
import sys, numpy
before = set(sys.modules)
import regraft
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert run_python(source) == "regraft"
