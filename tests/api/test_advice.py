"""The step that an error advises is one that works."""

import re

import numpy as np
import pytest

import regraft as rg
from regraft.compat import tf2onnx
from support import assert_close
from support.command import ROOT, succeed
from support.models import load_onnx
from support.onnx_models import parse
from support.onnx_oracle import run_onnx
from support.tf_models import tf, v1

X = np.float32([2, 3])


def test_a_fixed_batch_is_freed_for_training(rng):
    source = "g (float[1, 2, 3] x) => (float[1, 2] y) { rows = Reshape(x, shape) y = MatMul(rows, w) }"
    data = {"x": rng.normal(size=(8, 2, 3)).astype("f")}

    def train(frees, **options):
        g = load_onnx(source, shape=np.int64([1, 6]), w=rng.normal(size=(6, 2)).astype("f"))
        if frees:
            g.set_batch_size(None)
        loss, before = rg.ops.mean(g["y"] ** 2), g["w"].value.copy()
        rg.train.fit(rg.optim.SGD(0.01).minimize(loss), loss, data, **options)
        assert not np.array_equal(g["w"].value, before)

    with pytest.raises(rg.Error, match="leave the batch size out, or first free it with set_batch_size"):
        train(False, batch_size=4)
    train(False)
    train(True, batch_size=4)


def test_an_unknown_op_is_cut_off_to_convert(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { h = Mystery(x) y = Neg(h) }")
    with pytest.raises(rg.UnsupportedError, match="make them inputs with input_shapes"):
        rg.convert(model, tmp_path / "saved")
    rg.convert(model, tmp_path / "saved", input_shapes={"h": (2,)})
    assert_close(rg.load(tmp_path / "saved").run("y", {"h": X}), -X)


def test_the_stand_in_advises_its_own_options():
    with tf.Graph().as_default() as graph:
        tf.negative(tf.math.zeta(v1.placeholder("float32", [2], "x"), 2.0, "h"), "y")
    with pytest.raises(rg.UnsupportedError, match="with input_names and shape_override"):
        tf2onnx.convert.from_graph_def(graph.as_graph_def(), None, ["x:0"], ["y:0"])
    model, _ = tf2onnx.convert.from_graph_def(graph.as_graph_def(), None, ["h:0"], ["y:0"], shape_override={"h:0": [2]})
    assert_close(run_onnx(model, {"h:0": X})[0], -X)


def test_only_functions_that_load_are_offered_as_signatures(tmp_path):
    module = tf.Module()
    module.twice, module.once, module.other = (tf.function(op) for op in (tf.sin, tf.cos, tf.exp))
    module.twice(X), module.twice(X[None]), module.once(X), module.other(X)
    tf.saved_model.save(module, tmp_path)
    with pytest.raises(rg.Error, match="name one of 'once', 'other' as"):
        rg.load(tmp_path)
    assert rg.load(tmp_path, signature="once").obstacles() == []


def test_an_input_of_strings_is_an_obstacle():
    g = load_onnx("g (string[2] x) => (float[2] y) { numbers = Cast<to = 1>(x) y = Neg(numbers) }")
    ((node, reason),) = g.obstacles()
    assert (node.name, "feed the numbers" in reason) == ("x", True)
    assert_close(g.run("y", {"numbers": X}), -X)


def test_saving_does_not_advise_a_feed_in_place_of_strings(tmp_path):
    model = parse("g (string[2] x) => (float[2] y) { numbers = Cast<to = 1>(x) y = Neg(numbers) }")
    with pytest.raises(rg.UnsupportedError, match="supported; it holds .* as 'numbers', so make those its inputs"):
        rg.convert(model, tmp_path / "saved")
    rg.convert(model, tmp_path / "saved", input_shapes={"numbers": (2,)})
    assert_close(rg.load(tmp_path / "saved").run("y", {"numbers": X}), -X)


def test_every_flag_that_a_message_names_exists():
    flag = re.compile(r"(?<![\w-])--[a-z][a-z-]+")
    known = {
        found
        for name in re.findall(r"^  ([a-z]+)  ", succeed("--help").stdout, re.M)
        for found in flag.findall(succeed(name, "--help").stdout)
    }
    sources = [path for path in (ROOT / "src").rglob("*.cpp") if path.name != "main.cpp"]
    texts = [text for path in sources for text in re.findall(r'"(?:[^"\\\n]|\\.)*"', path.read_text())]
    named = {found for text in texts for found in flag.findall(text)}
    assert len(named) > 20
    assert named <= known


def test_a_bypass_is_advised_only_where_there_is_a_way_round():
    g = load_onnx("g (float[2] x) => (float[2] y) { h = Abs(x) y = Mul(h, w) }", w=X)
    with pytest.raises(rg.InvalidError, match="replace that first$"):
        g.remove([g["w"].node])
    with pytest.raises(rg.InvalidError, match="or use bypass"):
        g.remove([g["h"].node])
    g.bypass(g["h"].node)
    assert_close(g.run("y", {"x": -X}), -X * X)
