"""An error advises options that the command at hand has, and they work."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.command import complaint, succeed
from support.onnx_models import parse

MODELS = {
    "two": "(float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { s = Add(a, b) y = MatMul(s, w) }",
    "one": "(float[n, 2] a) => (float[n, 2] y) { y = MatMul(a, w) }",
    "heads": "(float[n, 2] a) => (float[n, 2] y, float[n, 2] z) { y = MatMul(a, w) z = MatMul(a, v) }",
    "words": "(float[n, 2] a) => (string[n, 2] y) { h = MatMul(a, w) y = Cast<to = 8>(h) }",
    "unknown": "(float[n, 2] a) => (float[n, 2] y) { h = Mystery(a) y = MatMul(h, w) }",
    "bare": "(float[n, 2] a) => (float[n, 2] y) { c = Constant<value = float {2}>() y = Mul(a, c) }",
}
CALIBRATE = "out.onnx --precision int8 --calibration"
TRAIN = "--data a.npy -o out.onnx"
# What fails, and then the commands that take its advice.
CASES = [
    (f"convert two.onnx {CALIBRATE} a.npy", f"convert two.onnx {CALIBRATE} a=a.npy --calibration b=a.npy"),
    (f"convert two.onnx {CALIBRATE} a=a.npy", f"convert two.onnx {CALIBRATE} a=a.npy --calibration b=a.npy"),
    (f"convert one.onnx {CALIBRATE} wide.csv", f"convert one.onnx {CALIBRATE} wide.csv --columns p,q"),
    ("convert unknown.onnx out.onnx --precision int8", "convert unknown.onnx out.onnx --precision int8 --shape h=n,2"),
    ("bench words.onnx", "bench words.onnx --seconds 0.01 --of h"),
    (
        f"train bare.onnx {TRAIN} --labels a.npy --loss mse",
        f"train bare.onnx {TRAIN} --labels a.npy --loss mse --weights c",
    ),
    (
        f"train heads.onnx {TRAIN} --labels classes.npy --loss cross-entropy --new-head --of y",
        "convert heads.onnx head.onnx --fetch y",
        f"train head.onnx {TRAIN} --labels classes.npy --loss cross-entropy --new-head",
    ),
]


@pytest.fixture(autouse=True)
def files(in_scratch_folder, rng):
    for name, source in MODELS.items():
        model = parse(f"g {source}")
        for weight in re.findall(r", ([vw])\)", source):
            model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=(2, 2)).astype("f"), weight))
        onnx.save(model, f"{name}.onnx")
    np.save("a.npy", rng.normal(size=(6, 2)).astype("f"))
    np.save("classes.npy", np.arange(6) % 3)
    Path("wide.csv").write_text("p,q,r\n1,2,0\n3,4,1\n")


@pytest.mark.parametrize("commands", CASES, ids=lambda commands: commands[0])
def test_the_options_that_are_advised_work(commands):
    failing, *remedy = (command.split() for command in commands)
    status = 2 if failing[-1] == "a.npy" else 1
    advised = set(re.findall(r"--[a-z-]+", complaint(*failing, status=status)))
    assert advised and advised <= {word for command in remedy for word in command}
    for command in remedy:
        succeed(*command)


def test_a_new_head_is_advised_only_where_there_is_one_to_replace():
    options = f"{TRAIN} --labels classes.npy --loss cross-entropy".split()
    assert "--new-head" in complaint("train", "one.onnx", *options)
    assert "--new-head" not in complaint("train", "bare.onnx", *options, "--weights", "c")
