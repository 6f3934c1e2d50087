"""Counts the nodes that `simplify` leaves in ONNX files, beside onnxslim. With --blocks, times both on a large model.

Nodes inside subgraphs count too, and initializers do not. `regraft simplify` is what checks the values.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxslim

import regraft as rg

# A gated layer as an exporter writes it, with its shapes computed.
BLOCK = """
    k{i} = Constant<value = int64[1] {{0}}>() s{i} = Shape(x{i}) n{i} = Gather(s{i}, k{i})
    c{i} = Concat<axis = 0>(n{i}, heads) r{i} = Reshape(x{i}, c{i}) t{i} = Transpose<perm = [0, 2, 1]>(r{i})
    f{i} = Reshape(t{i}, s{i}) p{i} = MatMul(f{i}, w{i}) a{i} = Add(p{i}, b{i}) d{i} = Identity(a{i})
    g{i} = Sigmoid(d{i}) m{i} = Mul(a{i}, g{i}) x{j} = Add(x{i}, m{i})"""


def count_nodes(graph: onnx.GraphProto) -> int:
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return len(graph.node) + sum(map(count_nodes, inner))


def compare(paths: list[Path]) -> None:
    print(f"{'model':44} {'nodes':>6} {'onnxslim':>9} {'regraft':>8}")
    rows = []
    for path in paths:
        graph = rg.load(path)
        graph.simplify(verify=False)
        models = onnx.load(path), onnxslim.slim(onnx.load(path)), onnx.load_from_string(graph.to_bytes("onnx"))
        rows.append([count_nodes(model.graph) for model in models])
        print("{:44} {:6} {:9} {:8}".format(f"{path.parent.name}/{path.name}"[-44:], *rows[-1]), flush=True)
    print("{:44} {:6} {:9} {:8}".format("all", *np.sum(rows, 0)))
    print(f"regraft leaves more in {sum(ours > theirs for _, theirs, ours in rows)} of {len(rows)}")


def large_model(blocks: int) -> onnx.ModelProto:
    body = "".join(BLOCK.format(i=i, j=i + 1) for i in range(blocks))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g (float[n, 8] x0) => (float[n, 8] x{blocks})'
        f" <int64[2] heads = {{2, 4}}> {{ {body} }}"
    )
    rng = np.random.default_rng(0)
    for i in range(blocks):
        for name, shape in (("w", (8, 8)), ("b", (8,))):
            value = rng.normal(0, 0.01, shape).astype("float32")
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, f"{name}{i}"))
    return model


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def time_at(blocks: int, with_peer: bool) -> None:
    model = large_model(blocks)
    times = {
        "rewrite": seconds(lambda: rg.load(model).rewrite(lambda x: x * rg.ops.sigmoid(x), rg.ops.gelu)),
        "simplify": seconds(lambda: rg.load(model).simplify(verify=False)),
        "with its check": seconds(lambda: rg.load(model).simplify()),
    }
    if with_peer:
        times["onnxslim"] = seconds(lambda: onnxslim.slim(model))
    print(f"{len(model.graph.node)} nodes:", ", ".join(f"{name} {value:.2f} s" for name, value in times.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--blocks", nargs="+", type=int, default=[], help="of 13 nodes each")
    parser.add_argument("--alone", action="store_true", help="leave onnxslim out of the timings")
    arguments = parser.parse_args()
    rg.set_threads(1)
    if arguments.models:
        compare(arguments.models)
    for count in arguments.blocks:
        time_at(count, not arguments.alone)
