"""TensorFlow models inside a larger graph, and regraft inside a process with other frameworks."""

import subprocess
import sys

import onnx
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.tf_models import building, load, v1


def recurrence(x, weight):
    def step(state, row):
        return tf.cond(row[0] > 0, lambda: tf.tanh(state @ weight + row), lambda: state * row)

    return tf.scan(step, x, tf.ones([1, 3], x.dtype))[:, 0]


def load_recurrence(weight, control_flow, folder):
    with building(control_flow) as session:
        tf.identity(recurrence(v1.placeholder("float64", [None, 3], "x"), v1.Variable(weight, name="w")), name="y")
        return load(session, folder)


def eager_gradients(function, *arrays):
    sources = [tf.constant(array) for array in arrays]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        y = function(*sources)
    return [tf.convert_to_tensor(value).numpy() for value in (y, *tape.gradient(y, sources))]


@pytest.mark.parametrize("control_flow", [1, 2])
def test_a_model_with_loops_is_grafted_several_times(control_flow, rng, tmp_path):
    x, first, second = rng.normal(size=(5, 3)), rng.normal(size=(3, 3)), rng.normal(size=(3, 3))
    model = load_recurrence(first, control_flow, tmp_path)
    graph = rg.Graph()
    a = graph.graft(model, scope="a")
    b = graph.graft(model, {"x": a["y"]}, scope="b")
    c = graph.graft(model, {"x": b["y"] + a["y"]}, scope="c", share_weights=a)
    graph.assign(b["w"], second)
    assert list(graph.weights) == ["a/w", "b/w"]
    frames = {node.attrs["frame_name"] for node in graph.nodes if node.op == "Enter"}
    assert frames == ({f"{scope}/scan/while/while_context" for scope in "abc"} if control_flow == 1 else set())

    def chain(x, first, second):
        h = recurrence(x, first)
        return recurrence(recurrence(h, second) + h, first)

    actual = graph.run([c["y"], *graph.gradients(c["y"], [a["x"], a["w"], b["w"]])], {a["x"]: x})
    for got, expected in zip(actual, eager_gradients(chain, x, first, second), strict=True):
        assert_close(got, expected)


def test_one_gradient_passes_through_tensorflow_and_onnx(rng, tmp_path):
    x, weight, matrix = rng.normal(size=(5, 3)), rng.normal(size=(3, 3)), rng.normal(size=(3, 3))
    scanning = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        model (double[n, 3] x) => (double[n, 3] y) {
            rows = MatMul(x, matrix)
            zero = Constant<value = double[3] {0, 0, 0}>()
            last, y = Scan<num_scan_inputs = 1, body = step (double[3] state, double[3] row) => (next, copy) {
                total = Add(state, row)
                next = Tanh(total)
                copy = Identity(next)
            }>(zero, rows)
        }""")
    scanning.graph.initializer.append(onnx.numpy_helper.from_array(matrix, "matrix"))
    onnx.save(scanning, tmp_path / "model.onnx")
    graph = rg.Graph()
    first = graph.graft(load_recurrence(weight, 1, tmp_path), scope="tf")
    second = graph.graft(rg.load(tmp_path / "model.onnx"), {"x": first["y"]}, scope="onnx")

    def chain(x, weight, matrix):
        return tf.scan(lambda state, row: tf.tanh(state + row), recurrence(x, weight) @ matrix, tf.zeros(3, x.dtype))

    gradients = graph.gradients(second["y"], [first["x"], first["w"], second["matrix"]])
    actual = graph.run([second["y"], *gradients], {first["x"]: x})
    for got, expected in zip(actual, eager_gradients(chain, x, weight, matrix), strict=True):
        assert_close(got, expected)


# Each brings a protobuf of its own, and PyTorch an OpenMP too.
USES = {
    "regraft": "import regraft; assert regraft.load(sys.argv[1]).run('y', {'x': [[1.0]]}) == 1",
    "tensorflow": "import tensorflow as tf; tf.import_graph_def(tf.compat.v1.GraphDef()); assert tf.square(3) == 9",
    "torch": "import torch; assert torch.ones(300, 300).square().sum() == 90000",
    "onnxruntime": "import onnx, onnxruntime; onnxruntime.SessionOptions()",
}


@pytest.mark.parametrize(
    "order", ["regraft torch onnxruntime tensorflow regraft", "torch onnxruntime tensorflow regraft"]
)
def test_other_frameworks_share_the_process(order, tmp_path):
    with building() as session:
        x = v1.placeholder("float32", [1, 1], "x")
        tf.matmul(x, x, name="y")
        load(session, tmp_path)
    script = "\n".join(["import sys", *(USES[name] for name in order.split())])
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pb"], check=True)
