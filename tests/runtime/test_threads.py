"""OpenMP's settings, which it reads when it is loaded. tests/cpu has the calls from inside a parallel region."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

# The weights, the stride and the groups, for each method of convolving.
LAYERS = [((16, 16, 5, 5), 1, 1), ((24, 16, 3, 3), 1, 1), ((40, 16, 1, 1), 2, 1), ((16, 1, 5, 5), 1, 16)]
LAYERS += [((12, 4, 3, 3), 2, 4), ((7, 16, 1, 1), 1, 1)]

CHILD = f"""
import sys, numpy as np, regraft as rg
arrays = np.load(sys.argv[1])
g = rg.Graph()
x = g.input("x", arrays["x"].shape)
results = [x.reshape(256, -1) @ x.reshape(-1, 256)]
for i, (_, stride, groups) in enumerate({LAYERS}):
    w = g.variable(f"w{{i}}", arrays[f"w{{i}}"])
    y = rg.ops.conv(x, w, stride, groups=groups)
    results += [y, *g.gradients(y, [x, w], y)]
for threads in [1, 2, 5, 16, 64]:
    rg.set_threads(threads)
    for i, result in enumerate(g.run(results, {{x: arrays["x"]}})):
        wanted = arrays[f"arr_{{i}}"]
        assert abs(result - wanted).max() < 2e-5 * abs(wanted).max(), (threads, i)
    print(rg.get_threads())
"""


def run_python(settings, *arguments):
    inherited = {name: value for name, value in os.environ.items() if name != "REGRAFT_THREADS"}
    command = [sys.executable, "-c", *arguments]
    done = subprocess.run(command, env=inherited | settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [int(word) for word in done.stdout.split()]


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    rng = np.random.default_rng(0)
    shapes = {"x": (4, 16, 32, 32)} | {f"w{i}": layer[0] for i, layer in enumerate(LAYERS)}
    operands = {name: rng.standard_normal(shape, "f") for name, shape in shapes.items()}
    x, *weights = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in operands.values())
    expected = [x.reshape(256, -1) @ x.reshape(-1, 256)]
    for w, (_, stride, groups) in zip(weights, LAYERS):
        y = functional.conv2d(x, w, stride=stride, groups=groups)
        expected += [y, *torch.autograd.grad(y, [x, w], y)]
    path = tmp_path_factory.mktemp("threads") / "arrays.npz"
    np.savez(path, *(value.detach().numpy() for value in expected), **operands)
    return path


@pytest.mark.parametrize(
    ("name", "value", "most"),
    [
        ("OMP_THREAD_LIMIT", "1", 1),
        ("OMP_THREAD_LIMIT", "3", 3),
        ("OMP_DYNAMIC", "true", 64),
        ("OMP_MAX_ACTIVE_LEVELS", "0", 1),
        ("OMP_NUM_THREADS", "3,2", 64),
        ("OMP_PROC_BIND", "spread", 64),
    ],
)
def test_results_are_right_with_the_threads_that_openmp_grants(arrays, name, value, most):
    assert run_python({name: value}, CHILD, arrays) == [min(count, most) for count in [1, 2, 5, 16, 64]]


def test_the_default_is_every_core_that_threads_may_be_bound_to():
    cores = sorted(os.sched_getaffinity(0))
    for settings, expected in [
        ({"OMP_PROC_BIND": "close"}, len(cores)),
        ({"OMP_PLACES": "cores"}, len(cores)),
        ({"GOMP_CPU_AFFINITY": " ".join(map(str, cores * 2))}, len(cores)),
        ({"OMP_PLACES": f"{{{cores[-1]}}}"}, 1),
    ]:
        assert run_python(settings, "import regraft; print(regraft.get_threads())") == [expected], settings
