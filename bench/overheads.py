"""Times what surrounds the kernels: starting, recompiling, a loop's trip, threads, and loading from TensorFlow."""

import argparse
import subprocess
import sys
import time

import numpy as np
import torch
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


def start() -> None:
    path = str(build("mobilenet").export("mobilenet"))
    for name, script in {"regraft": FIRST_GRADIENT, "onnx2torch": FIRST_GRADIENT_OF_PEER}.items():
        command = [sys.executable, "-c", script.format(path=path)]
        seconds = min(float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) for _ in range(3))
        print(f"from the import to MobileNet's first gradient, {name}: {seconds:.3f} s")


def recompile() -> None:
    graph = rg.load(build("encoder").export("encoder-dynamic", dynamic_axes={"x": {0: "batch", 1: "tokens"}}))
    function = graph.compile(graph.gradients("y", graph.weights))
    times = []
    for tokens in range(100, 108):
        x = np.zeros((8, tokens, 384), "f")
        before = time.perf_counter()
        function.plan(x)
        times.append(time.perf_counter() - before)
    print(f"compiling the encoder's weight gradients for a new shape: {1000 * np.median(times):.0f} ms")


def trips() -> None:
    graph = rg.Graph()
    x, count = graph.input("x", (4,)), graph.input("count", (), "int64")
    _, y = rg.ops.while_loop(lambda i, h: i < count, lambda i, h: (i + 1, h - 1e-6 * h * h), [0, x])
    functions = {"forwards": graph.compile(y), "with its gradient": graph.compile(graph.gradients(y, x))}
    for name, function in functions.items():
        calls = {n: lambda n=n, function=function: function(np.ones(4, "f"), n) for n in (1000, 100_000)}
        times = ", ".join(f"{1e6 * seconds / n:.2f} us over {n}" for n, seconds in time_in_turns(calls, 0.5).items())
        print(f"a trip of a tiny loop, {name}: {times}")


def threads() -> None:
    available = rg.get_threads()

    def with_threads(count: int, function: rg.Function, x: np.ndarray):
        return lambda: (rg.set_threads(count), function(x))

    for name in ("resnet", "encoder", "gpt2", "loop"):
        workload = build(name)
        graph = rg.load(workload.export(name))
        function = graph.compile(graph.gradients("y", graph.weights))
        calls = {count: with_threads(count, function, workload.example.numpy()) for count in (1, available)}
        times = time_in_turns(calls, 1, least_rounds=3)
        print(f"{name}: {available} threads are {times[1] / times[available]:.2f} times as fast as one")
    rg.set_threads(available)


def tensorflow() -> None:
    import tensorflow as tf

    for name in ("mobilenet", "resnet", "residual", "encoder"):
        workload = build(name)
        x = workload.example.numpy()
        from_onnx = rg.load(workload.export(name))
        folder = CACHE / f"{name}-saved"
        from_onnx.save(folder, "savedmodel")
        loaded = tf.saved_model.load(str(folder))

        @tf.function
        def in_tensorflow(x, loaded=loaded, of_input=workload.of_input):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = loaded.signatures["serving_default"](x=x)["y"]
            return tape.gradient(y, [x] if of_input else list(loaded.trainable_variables))

        calls = {"tf.function": lambda f=in_tensorflow, x=tf.constant(x): f(x)}  # noqa: B008
        for source, graph in {"from ONNX": from_onnx, "from the SavedModel": rg.load(folder)}.items():
            function = graph.compile(graph.gradients("y", ["x"] if workload.of_input else graph.weights))
            calls[source] = lambda function=function, x=x: function(x)
        times = time_in_turns(calls, 2, least_rounds=3)
        print(f"{name}:", ", ".join(f"{rival} {1000 * seconds:.0f} ms" for rival, seconds in times.items()), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (start, recompile, trips, threads, tensorflow)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; default: all")
    torch.set_num_threads(rg.get_threads())
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
