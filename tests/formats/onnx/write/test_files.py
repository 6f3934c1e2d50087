"""The interface of a saved file, its bytes, and what happens to the old file."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import regraft as rg
from regraft import ops
from support.compare import assert_close
from support.memory import DEFINE_PEAK_MIB
from support.onnx_export import opset_of, run, saved

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)


def network(width=2):
    graph = rg.Graph()
    x = graph.input("x", ("batch", None))
    weights = graph.variable("layer/weights", np.full((3, width), 0.5, "float32"))
    y = ops.scan(lambda total, row: (total + row,) * 2, ops.zeros_like(weights[0]), ops.tanh(x @ weights))[1]
    graph.outputs["y"] = y
    graph.outputs["dx"] = graph.gradients(y, x)[0]
    return graph


def growing(graph):
    """The tape of this loop has elements of several shapes, which only a sequence can hold."""
    x = graph["x"]
    _, y = ops.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, ops.tanh(ops.concatenate([h, x]))), (0, x))
    return {"slope": graph.gradients(y, x)[0]}


def dims(value):
    return [dim.dim_param or dim.dim_value or None for dim in value.type.tensor_type.shape.dim]


def test_names_and_dynamic_sizes_are_kept():
    model = saved(network())
    assert (opset_of(model), model.producer_name) == (18, "regraft")
    interface = [(value.name, dims(value)) for value in (*model.graph.input, *model.graph.output)]
    assert interface == [("x", ["batch", None]), ("y", ["batch", 2]), ("dx", ["batch", None])]
    assert "layer/weights" in [tensor.name for tensor in model.graph.initializer]


def test_the_bytes_are_the_same_each_time(tmp_path):
    for name in "ab":
        network().save(tmp_path / f"{name}.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_keys_name_the_interface_whatever_else_has_those_names():
    graph = rg.Graph()
    x, unused, w = graph.input("x", (2, 3)), graph.input("unused", ()), graph.variable("w", 2 * X)
    y = x * w
    model = saved(graph, inputs={"w": x, "spare": unused}, outputs={"x": y, "again": y, "copy": x, "w": x, "stored": w})
    for actual, expected in zip(run(model, {"w": X, "spare": np.float32(0)}), [2 * X * X, 2 * X * X, X, X, 2 * X]):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda g: {"opset": 8}, "the opset must be from 9 to 28, but is 8"),
        (lambda g: {"opset": 0}, "the opset must be from 9"),
        (lambda g: {"opset": 99}, "the opset must be from 9"),
        (
            lambda g: {"opset": 9, "outputs": growing(g)},
            "opset 9 cannot express .*the lowest opset that can hold this graph is 13$",
        ),
        (lambda g: {"opset": 12, "outputs": growing(g)}, "opset 12 cannot express a loop that carries a list.* is 13$"),
        (lambda g: {"outputs": {"x": g["y"]}}, "'x' cannot name both an input and another output"),
        (lambda g: {"inputs": {}}, "the outputs also depend on"),
    ],
)
def test_a_refusal_names_the_file_and_leaves_the_old_one(tmp_path, options, message):
    graph, path = network(), tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(rg.Error, match=f"^cannot save {path}: .*{message}"):
        graph.save(path, **options(graph))
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model.onnx"], b"old")


def test_saving_over_the_file_that_was_loaded(tmp_path):
    path = tmp_path / "model.onnx"
    network().save(path)
    expected, graph = run(path, {"x": X}), rg.load(path)
    graph.save(path)
    assert_close(run(path, {"x": X})[1], expected[1])
    assert_close(graph.run("dx", {"x": X}), expected[1])


# The limit on a file's size stands in for a full disk. Unless its signal is ignored, it also kills mid-write.
SAVE = """
import resource, signal, sys, numpy, regraft
path, megabytes, value, limit, on_limit = sys.argv[1], *map(int, sys.argv[2:5]), getattr(signal, sys.argv[5])
graph = regraft.Graph()
index = graph.input("i", (), "int64")
part = numpy.full(megabytes * 2**18 // 16 + 1, value, "float32")
graph.outputs["y"] = regraft.ops.stack([graph.variable(f"w{k}", part)[index] for k in range(16)])
signal.signal(signal.SIGXFSZ, on_limit)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
before = peak_mib()
graph.save(path)
print(peak_mib() - before)
"""


def save_in_a_process(path, megabytes, value, limit=-1, on_limit="SIG_DFL"):
    command = [sys.executable, "-B", "-c", DEFINE_PEAK_MIB + SAVE, *map(str, (path, megabytes, value, limit, on_limit))]
    return subprocess.run(command, capture_output=True, text=True)


def last_weights(path):
    return run(path, {"i": np.int64(-1)})[0].tolist()


def test_a_full_disk_or_a_kill_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.onnx"
    assert save_in_a_process(path, 1, value=1).returncode == 0
    assert f"cannot write {path}" in save_in_a_process(path, 1, 2, limit=50_000, on_limit="SIG_IGN").stderr
    assert os.listdir(tmp_path) == ["model.onnx"]
    assert save_in_a_process(path, 1, 3, limit=50_000).returncode == -signal.SIGXFSZ
    assert last_weights(path) == [1] * 16


def test_weights_above_two_gigabytes_go_beside_the_model_without_a_copy(tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "model.onnx.data"
    assert save_in_a_process(path, 1, value=1).returncode == 0
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=data.name)
    try:
        assert save_in_a_process(path, 2050, 2, limit=2**20, on_limit="SIG_IGN").returncode == 1
        assert last_weights(path) == [1] * 16

        mebibytes_added = int(save_in_a_process(path, 2050, value=3).stdout)
        assert mebibytes_added < 50
        assert sorted(os.listdir(tmp_path)) == [path.name, data.name]
        onnx.checker.check_model(path)
        assert last_weights(path) == [3] * 16
    finally:
        data.unlink()
