"""Times all threads against one: on the workloads, which should gain, and on small ops, which must not lose."""

import argparse
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from timing import time_in_turns
from workloads import build

import regraft as rg
from regraft import ops

CORES = rg.get_threads()
TRIPS = 100
SIDES = (8, 32, 64, 96, 128, 192, 256, 384)


def convolve(h: rg.Tensor, w: np.ndarray) -> rg.Tensor:
    image = ops.reshape(h, (1, 8, -1, len(w) // 4))
    return ops.reshape(ops.conv(image, np.full((8, 8, 3, 3), 1 / 72, "f"), padding=1), w.shape)


# Each takes a square matrix to another, so that a loop can repeat it and hide the cost of the call.
SMALL_OPS = {
    "add": lambda h, w: h + w,
    "tanh": lambda h, w: ops.tanh(h),
    "softmax": lambda h, w: ops.softmax(h),
    "centre columns": lambda h, w: h - ops.mean(h, 0) + w,
    "transpose": lambda h, w: ops.transpose(h),
    "product": lambda h, w: h @ w,
    "convolution": convolve,
}


def on_threads(count: int, call: Callable[[], object]) -> Callable[[], object]:
    return lambda: (rg.set_threads(count), call())


def time_on_threads(call: Callable[[], object], seconds: float, turn: float = 0.2, **others) -> dict[str, float]:
    times = time_in_turns({"one": on_threads(1, call), "all": on_threads(CORES, call), **others}, seconds, turn=turn)
    rg.set_threads(CORES)
    return times


def threads(options: argparse.Namespace) -> None:
    """A virtual machine's cores may hinder each other. Copies that share no work show what they were worth."""
    for name in options.workloads:
        workload = build(name)
        graph = rg.load(workload.export(name))
        function = graph.compile(graph.gradients("y", ["x"] if workload.of_input else graph.weights))
        x = workload.example.numpy()
        with ThreadPoolExecutor(CORES) as pool:
            copies = on_threads(1, lambda function=function, x=x: list(pool.map(function, [x] * CORES)))
            times = time_on_threads(functools.partial(function, x), 2 * options.seconds, copies=copies)
        gain, limit = times["one"] / times["all"], CORES * times["one"] / times["copies"]
        print(f"{name}: {CORES} threads are {gain:.2f} times as fast as one, and {CORES} separate runs {limit:.2f}")


def repeated(op: Callable, side: int) -> Callable[[], object]:
    graph, w = rg.Graph(), np.full((side, side), 1 / side, "f")
    _, y = ops.while_loop(lambda i, h: i < TRIPS, lambda i, h: (i + 1, op(h, w)), [0, graph.input("x", w.shape)])
    return functools.partial(graph.compile(y), w)


def small_ops(options: argparse.Namespace) -> None:
    print(f"{CORES} threads against one".ljust(24), *(f"{side}x{side}".rjust(8) for side in SIDES))
    for name, op in SMALL_OPS.items():
        row = (time_on_threads(repeated(op, side), options.seconds / 20, turn=0.01) for side in SIDES)
        print(name.ljust(24), *(f"{times['one'] / times['all']:8.2f}" for times in row))
