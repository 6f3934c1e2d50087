"""Times what surrounds the kernels: starting, recompiling, and a loop's iteration."""

import argparse
import os
import subprocess
import sys
import time

import numpy as np
from timing import time_in_turns
from workloads import CACHE, build

import regraft as rg

FIRST_GRADIENT = """
import time
start = time.perf_counter()
import numpy as np, regraft as rg
g = rg.load({path!r})
g.run(g.gradients("y", "x"), {{"x": np.ones((1, 3, 360, 360), "f")}})
print(time.perf_counter() - start)
"""

FIRST_GRADIENT_OF_PEER = """
import time
start = time.perf_counter()
import onnx2torch, torch
x = torch.ones(1, 3, 360, 360, requires_grad=True)
torch.autograd.grad(onnx2torch.convert({path!r})(x).sum(), x)
print(time.perf_counter() - start)
"""


def start(options: argparse.Namespace) -> None:
    path = str(build("mobilenet").export("mobilenet"))
    # As after a usual install, Python finds its modules compiled.
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(CACHE / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}

    def seconds_for(script: str) -> float:
        command = [sys.executable, "-c", script.format(path=path)]
        return float(subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout)

    rounds = [(seconds_for(FIRST_GRADIENT), seconds_for(FIRST_GRADIENT_OF_PEER)) for _ in range(6)]
    own, peer = np.median(rounds[1:], axis=0)
    print(f"from the import to MobileNet's first gradient: {own:.3f} s, {peer / own:.1f} times as fast as onnx2torch")


def recompile(options: argparse.Namespace) -> None:
    graph = rg.load(build("encoder").export("encoder-dynamic", dynamic_axes={"x": {0: "batch", 1: "tokens"}}))
    function = graph.compile(graph.gradients("y", graph.weights))
    times = []
    for tokens in range(100, 108):
        x = np.zeros((8, tokens, 384), "f")
        before = time.perf_counter()
        function.plan(x)
        times.append(time.perf_counter() - before)
    print(f"compiling the encoder's weight gradients for a new shape: {1000 * np.median(times):.0f} ms")


def iterations(options: argparse.Namespace) -> None:
    graph = rg.Graph()
    x, count = graph.input("x", (4,)), graph.input("count", (), "int64")
    _, y = rg.ops.while_loop(lambda i, h: i < count, lambda i, h: (i + 1, h - 1e-6 * h * h), [0, x])
    functions = {"forwards": graph.compile(y), "with its gradient": graph.compile(graph.gradients(y, x))}
    for name, function in functions.items():
        calls = {n: lambda n=n, function=function: function(np.ones(4, "f"), n) for n in (1000, 100_000)}
        times = ", ".join(f"{1e6 * seconds / n:.2f} us over {n}" for n, seconds in time_in_turns(calls, 0.5).items())
        print(f"an iteration of a tiny loop, {name}: {times}")
