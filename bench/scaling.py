"""Measures how time grows with the number of nodes, and memory with the size of a model and the number of runs."""

import argparse
import multiprocessing
import resource
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import regraft as rg

FLOAT = onnx.TensorProto.FLOAT
# Recursion along a chain of nodes would overflow this.
SMALL_STACK = 512 << 10


def model_of(nodes: list, weights: list, width: int) -> onnx.ModelProto:
    x, y = (helper.make_tensor_value_info(name, FLOAT, ["batch", width]) for name in ("x", nodes[-1].output[0]))
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def residual_chain(count: int) -> onnx.ModelProto:
    """Blocks of four nodes. Each has a bias of its own, and all share one matrix."""
    nodes, last = [], "x"
    weights = [onnx.numpy_helper.from_array(np.eye(4, dtype="f") / count, "matrix")]
    for i in range(count // 4):
        weights.append(onnx.numpy_helper.from_array(np.full(4, i / count**2, "f"), f"bias{i}"))
        nodes += [
            helper.make_node("MatMul", [last, "matrix"], [f"product{i}"]),
            helper.make_node("Add", [f"product{i}", f"bias{i}"], [f"sum{i}"]),
            helper.make_node("Tanh", [f"sum{i}"], [f"step{i}"]),
            helper.make_node("Add", [last, f"step{i}"], [last := f"state{i}"]),
        ]
    return model_of(nodes, weights, 4)


def time_stages(count: int, folder: Path, times: dict[str, float]) -> None:
    def timed(stage: str, work: Callable):
        start = time.perf_counter()
        result = work()
        times[stage] = time.perf_counter() - start
        return result

    onnx.save(residual_chain(count), folder / "chain.onnx")
    graph = timed("load", lambda: rg.load(folder / "chain.onnx"))
    timed("save as it is", lambda: graph.save(folder / "same.onnx"))
    timed("save as a GraphDef", lambda: graph.save(folder / "chain.pb"))
    other = timed("load the GraphDef", lambda: rg.load(folder / "chain.pb"))
    x = np.ones((2, 4), "f")
    for source, each in {"ONNX": graph, "the GraphDef": other}.items():
        xs = [each["x"], *each.weights.values()]
        slopes = timed(f"gradients of {source}", lambda each=each, xs=xs: each.gradients(each.outputs, xs))
        timed(f"compile and run them, {source}", lambda each=each, slopes=slopes: each.run(slopes, {"x": x}))
        outputs = {"slope": slopes[0]}
        timed(
            f"save one, from {source}",
            lambda each=each, outputs=outputs: each.save(folder / "slope.onnx", outputs=outputs),
        )


def nodes(folder: Path) -> None:
    threading.stack_size(SMALL_STACK)
    small: dict[str, float] = {}
    large: dict[str, float] = {}
    for count, times in ((10_000, small), (100_000, large)):
        thread = threading.Thread(target=time_stages, args=(count, folder, times))
        thread.start()
        thread.join()
    for stage, seconds in large.items():
        print(f"{stage}: {small[stage]:.3f} s for 10,000 nodes, {seconds:.3f} s for 100,000")


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def large_model(folder: Path, layers: int = 12, width: int = 8192) -> None:
    chain, weights, last = [], [], "x"
    with (folder / "large.data").open("wb") as data:
        for i in range(layers):
            place = {"location": "large.data", "offset": data.tell(), "length": 4 * width * width}
            for _ in range(width):
                data.write(np.full(width, (1 + i / 100) / width, "f"))
            weights.append(weight := onnx.TensorProto(name=f"w{i}", dims=[width, width], data_type=FLOAT))
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            chain.append(helper.make_node("MatMul", [last, f"w{i}"], [last := f"h{i}"]))
        size = data.tell() / 2**20
    (folder / "large.onnx").write_bytes(model_of(chain, weights, width).SerializeToString())

    graph = rg.load(folder / "large.onnx")
    graph.save(folder / "copy.onnx")
    graph.save(folder / "saved", "savedmodel")
    print(f"a model of {size:.0f} MiB, loaded and saved in both formats: a peak of {peak_mib() / size:.2f} times that")
    slopes = graph.run(graph.gradients(graph.outputs, graph.weights), {"x": np.ones((1, width))})
    slopes_size = sum(slope.nbytes for slope in slopes) / 2**20
    print(f"with the gradients of all weights: {(peak_mib() - slopes_size) / size:.2f} times that, plus the gradients")


def runs(folder: Path) -> None:
    graph = rg.Graph()
    x, weight = graph.input("x", (None, 8)), graph.variable("weight", np.eye(8, dtype="f"))
    _, y = rg.ops.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, rg.ops.tanh(h @ weight)), [0, x])
    loss = rg.ops.mean(y * y)
    step = rg.optim.Adam(1e-6).minimize(loss)
    peaks = []
    for _ in range(10):
        for i in range(10_000):
            graph.run([loss, step], {x: np.ones((1 + i // 100 % 40, 8))})
        peaks.append(peak_mib())
    print(f"the peak after 10,000 training steps on 40 shapes is {peaks[0]:.1f} MiB, and after 100,000 {peaks[-1]:.1f}")


def main() -> None:
    parts = {part.__name__: part for part in (nodes, large_model, runs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            # A process has only one peak.
            process = multiprocessing.Process(target=parts[name], args=(Path(folder),))
            process.start()
            process.join()
        if process.exitcode != 0:
            raise SystemExit(f"{name} failed")


if __name__ == "__main__":
    main()
