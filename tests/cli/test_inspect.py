"""`regraft inspect`, and what all the commands share: help, loading and misuse."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

from support.command import ROOT, arrays_from, complaint, echo_model, execute, save_model, succeed


def report(*arguments):
    return json.loads(succeed("inspect", "--json", *arguments).stdout)


def test_json(dense):
    assert report("model.onnx") == {
        "inputs": [
            {"name": "x", "dtype": "float32", "shape": ["batch", 3]},
            {"name": "gain", "dtype": "float32", "shape": [4]},
        ],
        "outputs": [
            {"name": "y", "dtype": "float32", "shape": ["batch", 4]},
            {"name": "best", "dtype": "int64", "shape": ["batch"]},
        ],
        "weights": [{"name": "w", "dtype": "float32", "shape": [3, 4]}],
        "parameters": 12,
        "ops": {"ArgMax": 1, "MatMul": 1, "Mul": 1, "Tanh": 1},
        "obstacles": [],
    }


def test_text(dense):
    lines = succeed("inspect", "model.onnx").stdout.splitlines()
    assert lines[:3] == ["inputs:", "  x     float32[batch, 3]", "  gain  float32[4]"]
    assert {"weights (12 parameters):", "  w  float32[3, 4]", "obstacles: none"} <= set(lines)


def test_every_unsupported_op_is_listed_and_named_by_a_run():
    nodes = [
        make_node("Frobnicate", ["x"], ["a"], name="first", domain="com.example"),
        make_node("Twiddle", ["a"], ["y"], name="second", domain="com.example"),
    ]
    model = save_model(nodes, {"x": [1]}, ["y"])
    found = report(model)["obstacles"]
    assert [(each["node"], each["op"]) for each in found] == [("first", "Frobnicate"), ("second", "Twiddle")]
    assert re.search(r"obstacles:\n  first +Frobnicate +\S", succeed("inspect", model).stdout)
    np.save("x.npy", [1.0])
    assert re.search("model.onnx.*'first'.*Frobnicate", complaint("run", model, "-i", "x.npy"))


def test_names_cannot_control_the_terminal():
    name = 'a\x1b[2J\n\x9b"\\b é'
    model = save_model([make_node("Neg", [name], [name + "!"])], {name: [name]}, [name + "!"])
    np.save("x.npy", [1.0])
    for arguments in (["inspect"], ["inspect", "--json"], ["run", "-i", "x.npy"], ["run"]):
        result = execute(*arguments, model)
        printed = result.stdout + result.stderr
        assert "[2J" in printed
        assert not re.search("[\x1b\x9b]|2J\n", printed)
    assert report(model)["inputs"] == [{"name": name, "dtype": "float32", "shape": [name]}]


@pytest.mark.parametrize(("sizes", "shape"), [("2,5", [2, 5]), ("n, ?,-1", ["n", None, None]), ("", [])])
def test_shape_replaces_what_the_file_declares(sizes, shape):
    model = save_model([make_node("Neg", ["a=b"], ["y"])], {"a=b": [1, 3]}, ["y"])
    assert report("--shape", f"a=b={sizes}", model)["outputs"][0]["shape"] == shape


def test_tensorflow_options_choose_the_graph_and_its_weights():
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2])
        w = v1.get_variable("w", initializer=[2.0, 3.0])
        signature = v1.saved_model.predict_signature_def
        signatures = {"add": signature({"x": x}, {"y": x + w}), "times": signature({"x": x}, {"y": x * w})}
        tf.identity(x * w, "product")
        session.run(w.initializer)
        builder = v1.saved_model.Builder("saved")
        builder.add_meta_graph_and_variables(session, ["serve", "cpu"], signatures)
        builder.add_meta_graph(["train"], {"add": signature({"x": x}, {"y": x - w})})
        builder.save()
        saver = v1.train.Saver()
        saver.save(session, "./early")
        session.run(w.assign([5.0, 7.0]))
        saver.save(session, "./late")

    np.save("x.npy", [1.0, 10.0])
    run = ["run", "-i", "x.npy"]
    assert arrays_from(*run, "saved", "--tag", "serve,cpu", "--signature", "times")["y"].tolist() == [2, 30]
    assert arrays_from(*run, "saved", "--tag", "train", "--signature", "add")["y"].tolist() == [-1, 7]
    assert arrays_from(*run, "early.meta", "--checkpoint", "late", "--fetch", "product")["product"].tolist() == [5, 70]
    assert "'times'" in complaint("inspect", "saved", "--tag", "serve", "--tag", "cpu", "--signature", "nope")


@pytest.mark.parametrize("contents", [None, b"", b"<html>404</html>"])
def test_a_file_that_is_no_model(contents):
    if contents is not None:
        Path("my\nmodel.onnx").write_bytes(contents)
    assert "model.onnx" in complaint("inspect", "my\nmodel.onnx")


def test_version():
    version = re.search(r"project\(regraft VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert succeed("--version").stdout == f"regraft {version}\n"


@pytest.mark.parametrize("command", ["inspect", "run", "grad", "convert", "diff"])
def test_help_and_manual_list_the_same_options(command):
    assert command in succeed("--help").stdout
    options = set(re.findall(r"--[a-z-]+", succeed(command, "--help").stdout))
    assert {"--shape", "--threads"} <= options <= set(re.findall(r"--[a-z-]+", (ROOT / "docs/command.md").read_text()))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "expected a command (inspect, run, grad, "),
        ("rnu model.onnx", "'rnu'"),
        ("run", "MODEL"),
        ("inspect model.onnx --jsno", "--jsno"),
        ("inspect model.onnx run model.onnx", "run"),
        ("inspect model.onnx --threads 0", "--threads"),
        ("inspect model.onnx --threads many", "--threads"),
        ("inspect model.onnx --shape 1,3", "NAME=SIZES"),
        ("inspect model.onnx --shape x=1x3", "NAME=SIZES"),
        ("inspect model.onnx --shape x=1,,3", "NAME=SIZES"),
        ("inspect model.onnx --shape x=1 --shape x=2", "twice"),
        ("run model.onnx -o model.onnx", ".npz or .npy"),
        ("run model.onnx --std 0", "--std"),
        ("run model.onnx --layout nhcw", "--layout"),
        ("grad model.onnx --picture map.jpg", ".png"),
    ],
)
def test_misuse(arguments, words):
    echo_model([1])
    assert words in complaint(*arguments.split(), status=2)


def test_a_full_disk_is_not_a_success():
    with open("/dev/full", "w") as full:
        assert "standard output" in complaint("inspect", echo_model([1]), stdout=full)
