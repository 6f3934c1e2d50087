"""A mistake gets a one-line error of the fitting class, which names the thing and what was expected."""

import pickle

import numpy as np
import pytest

import regraft as rg
from regraft import ops
from support.models import load_onnx

IMAGE = np.zeros((1, 2, 5, 5), "float32")


def assert_reports(action, builtin, *words):
    with pytest.raises(rg.Error) as caught:
        action()
    message = str(caught.value)
    assert isinstance(caught.value, builtin), message
    assert "\n" not in message
    assert [word for word in words if word not in message] == [], message
    assert str(pickle.loads(pickle.dumps(caught.value))) == message


@pytest.mark.parametrize("content", [b"", b"hello\nworld\n", b"\x89PNG\r\n\x1a\n" + bytes(64), bytes(range(256)) * 4])
def test_a_file_that_is_no_model(tmp_path, content):
    (tmp_path / "notes.onnx").write_bytes(content)
    assert_reports(lambda: rg.load(tmp_path / "notes.onnx"), ValueError, "notes.onnx")


def test_a_model_that_is_cut_short(classifier_path):
    classifier_path.write_bytes(classifier_path.read_bytes()[:300])
    assert_reports(lambda: rg.load(classifier_path), OSError, "classifier.onnx", "truncated")


def test_paths_that_hold_no_model(tmp_path):
    assert_reports(lambda: rg.load(tmp_path / "absent.onnx"), FileNotFoundError, "absent.onnx")
    assert_reports(lambda: rg.load(tmp_path), Exception, tmp_path.name)


def test_options_that_do_not_fit_the_model(classifier_path):
    assert_reports(lambda: rg.load(classifier_path, input_shapes={"img": (1,)}), KeyError, "img", "image")
    assert_reports(lambda: rg.load(classifier_path, signature="serve"), ValueError, "signature")


def test_an_unsupported_op_stops_only_what_needs_it():
    model = load_onnx("g (float[2] x) => (float[2] y, float[2] z) { y = acme.Mystery(x) z = Neg(x) }")
    assert model.run("z", {"x": [1, 2]}).tolist() == [-1, -2]
    assert [node.op for node, _ in model.obstacles()] == ["Mystery"]
    assert_reports(lambda: model.run("y", {"x": [1, 2]}), NotImplementedError, "y_node", "Mystery")
    assert_reports(lambda: model.gradients("y", "x"), NotImplementedError, "y_node", "Mystery")


def foreign():
    return rg.Graph().input("foreign", IMAGE.shape)


def graft(model, **inputs):
    host = rg.Graph()
    return host.graft(model, {name: host.input("mine", *how) for name, how in inputs.items()})


MISTAKES = {
    "missing feed": (lambda m: m.run("logits"), ValueError, "image", "float32[batch, 2, 5, 5]"),
    "misnamed feed": (lambda m: m.run("logits", {"imgae": IMAGE}), KeyError, "imgae", "image"),
    "feed's size": (lambda m: m.run("logits", {"image": IMAGE[:, :1]}), ValueError, "image", "1, 1, 5, 5", "2, 5, 5"),
    "feed's rank": (lambda m: m.run("logits", {"image": IMAGE[0]}), ValueError, "image", "[2, 5, 5]", "batch"),
    "float for integer": (lambda m: m.run(m.input("n", (), "int32") + 1, {"n": 1.5}), TypeError, "'n'", "int32"),
    "integer too large": (lambda m: m.run(m.input("n", (), "uint8") + 1, {"n": 300}), ValueError, "'n'", "uint8"),
    "text as feed": (lambda m: m.run("logits", {"image": "cat.png"}), TypeError, "image", "cat.png"),
    "ragged feed": (lambda m: m.run("logits", {"image": [[1], [1, 2]]}), ValueError, "image"),
    "complex feed": (lambda m: m.run("logits", {"image": IMAGE * 1j}), Exception, "image", "complex"),
    "tensor as feed": (lambda m: m.run("logits", {"image": m["image"]}), TypeError, "image", "array"),
    "fed twice": (lambda m: m.run("logits", {"image": IMAGE, m["image"]: IMAGE}), ValueError, "image"),
    "feeds in a list": (lambda m: m.run("logits", [IMAGE]), TypeError, "feeds", "dict"),
    "argument count": (lambda m: m.compile("logits", ["image"])(), ValueError, "image", "got 0"),
    "misnamed fetch": (lambda m: m.run("logit", {"image": IMAGE}), KeyError, "'logit'", "'logits'"),
    "absent gradient": (lambda m: m.run(m.gradients("active", "bias")), TypeError, "None", "no path"),
    "misnamed node": (lambda m: m.node("active_nod"), KeyError, "'active_nod'", "'active_node'"),
    "misnamed output": (lambda m: m.outputs["active"], KeyError, "active", "logits"),
    "name with a newline": (lambda m: m["a\nb"], KeyError),
    "name taken": (lambda m: m.input("image", ()), ValueError, "image"),
    "negative size": (lambda m: m.input("x", (-2, 3)), ValueError, "-2"),
    "unknown dtype": (lambda m: m.input("x", (), "float33"), Exception, "float33"),
    "foreign operand": (lambda m: m["image"] + foreign(), ValueError, "foreign", "another graph"),
    "foreign fetch": (lambda m: m.run(foreign()), ValueError, "foreign", "another graph"),
    "foreign feed": (lambda m: m.run("bias", {foreign(): IMAGE}), ValueError, "foreign", "another graph"),
    "foreign x": (lambda m: m.gradients("logits", foreign()), ValueError, "foreign", "another graph"),
    "foreign output": (lambda m: m.outputs.update(y=foreign()), ValueError, "foreign", "another graph"),
    "foreign replacement": (lambda m: m.replace("image", foreign()), ValueError, "foreign", "another graph"),
    "foreign binding": (lambda m: rg.Graph().graft(m, {"image": foreign()}), ValueError, "foreign", "another graph"),
    "foreign seed": (lambda m: rg.forward_walk([m["image"], foreign()]), ValueError, "foreign"),
    "name as seed": (lambda m: rg.forward_walk("image"), TypeError, "image", "graph[name]"),
    "misnamed binding": (lambda m: graft(m, imge=[IMAGE.shape]), KeyError, "imge", "image"),
    "binding's shape": (lambda m: graft(m, image=[(1, 5, 5, 2)]), ValueError, "image", "1, 5, 5, 2", "2, 5, 5"),
    "binding's dtype": (lambda m: graft(m, image=[IMAGE.shape, "uint8"]), ValueError, "image", "uint8", "float32"),
    "path as model": (lambda m: m.graft("model.onnx"), TypeError, "model.onnx", "load"),
    "assigned shape": (lambda m: m.assign("bias", [1, 2]), ValueError, "bias", "[2]", "[3]"),
    "assigned result": (lambda m: m.assign("active", IMAGE), ValueError, "active"),
    "value of a result": (lambda m: m["active"].value, ValueError, "active"),
    "replacement's dtype": (lambda m: m.replace("active", m["active"] > 0), ValueError, "active", "bool", "float32"),
    "seed's shape": (lambda m: m.gradients("logits", "image", np.ones((1, 4))), ValueError, "logits", "[1, 4]"),
    "cut too short": (lambda m: m.extract([], ["logits"]), ValueError, "image"),
    "broadcast": (lambda m: m["bias"] + m["kernel"][:, 0, 0, 0], ValueError, "add", "[3]", "[4]"),
    "product": (lambda m: m["dense"] @ m["dense"], ValueError, "matmul", "3", "4"),
    "axis": (lambda m: m["dense"].sum(2), ValueError, "axis 2"),
    "reshape": (lambda m: m["dense"].reshape(5, -1), ValueError, "[4, 3]", "5"),
    "zero step": (lambda m: ops.arange(m["bias"][0], 9, 0), ValueError, "step"),
    "float index": (lambda m: m["bias"][1.5], TypeError, "integers"),
    "choice": (lambda m: ops.resize(m["image"], (2, 2), "bilinear"), ValueError, "bilinear", "'linear'"),
    "truth": (lambda m: bool(m["bias"] > 0), TypeError, "symbolic"),
    "equality": (lambda m: ops.where(m["bias"] == 0, m["bias"], 1), TypeError, "ops.equal"),
    "inequality": (lambda m: (np.zeros(3) != m["bias"]) * m["bias"], TypeError, "ops.not_equal"),
    "too large": (lambda m: m.run(ops.broadcast_to(m["bias"], (2**44, 3))), MemoryError),
    "thread count": (lambda m: rg.set_threads(-1), ValueError, "-1"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported_and_harms_nothing(name, classifier_path, weights):
    action, *expected = MISTAKES[name]
    model = rg.load(classifier_path)
    assert_reports(lambda: action(model), *expected)
    assert (model.run("logits", {"image": IMAGE}) == weights["bias"]).all()


def test_sizes_that_clash_only_when_fed():
    graph = rg.Graph()
    a, b = graph.input("a", (None,)), graph.input("b", (None,))
    total = a + b
    assert_reports(lambda: graph.run(total, {a: [1, 2], b: [1, 2, 3]}), ValueError, total.node.name, "[2]", "[3]")
