"""Times all threads against one: on the workloads, which should gain, and on small ops, which must not lose."""

import argparse
import functools
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from timing import take_rounds
from workloads import build

import regraft as rg
from regraft import ops

CORES = rg.get_threads()
ITERATIONS = 100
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


def gains(call: Callable[[], object], seconds: float, turn: float = 0.2, **others) -> dict[str, float]:
    """The speed on all threads, and that of the others, against one thread's in the same round."""
    rivals = {"one": on_threads(1, call), "all": on_threads(CORES, call), **others}
    rounds = take_rounds(rivals, seconds, 11, turn)
    rg.set_threads(CORES)
    return {name: statistics.median(times["one"] / times[name] for times in rounds) for name in rivals}


def threads(options: argparse.Namespace) -> None:
    """A virtual machine's cores may hinder each other. Copies that share no work show what they were worth."""
    for name in options.workloads:
        workload = build(name)
        graph = rg.load(workload.export(name))
        function = graph.compile(graph.gradients("y", ["x"] if workload.of_input else graph.weights))
        x = workload.example.numpy()
        with ThreadPoolExecutor(CORES) as pool:
            copies = on_threads(1, lambda function=function, x=x: list(pool.map(function, [x] * CORES)))
            gain = gains(functools.partial(function, x), 3 * options.seconds, copies=copies)
        shared, apart = gain["all"], CORES * gain["copies"]
        print(f"{name}: {CORES} threads are {shared:.2f} times as fast as one, and {CORES} separate runs {apart:.2f}")


def repeated(op: Callable, side: int) -> Callable[[], object]:
    graph, w = rg.Graph(), np.full((side, side), 1 / side, "f")
    _, y = ops.while_loop(lambda i, h: i < ITERATIONS, lambda i, h: (i + 1, op(h, w)), [0, graph.input("x", w.shape)])
    return functools.partial(graph.compile(y), w)


def small_ops(options: argparse.Namespace) -> None:
    print(f"{CORES} threads against one".ljust(24), *(f"{side}x{side}".rjust(8) for side in SIDES))
    for name, op in SMALL_OPS.items():
        row = (gains(repeated(op, side), 0, turn=0.01)["all"] for side in SIDES)
        print(name.ljust(24), *(f"{gain:8.2f}" for gain in row))
