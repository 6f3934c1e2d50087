"""Graph.load_weights and Graph.save_weights, in safetensors and .npz."""

import json
import os
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import regraft as rg
from support.command import save_model

CODES = {"F32": np.float32, "F64": np.float64, "BF16": ml_dtypes.bfloat16, "I64": np.int64}


def write(path, arrays):
    """Safetensors are written and read as their specification says."""
    if path.endswith(".npz"):
        return np.savez(path, **arrays)
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in arrays.items():
        code = next(code for code, dtype in CODES.items() if array.dtype == dtype)
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    encoded = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


def read(path):
    if path.endswith(".npz"):
        return dict(np.load(path))
    content = Path(path).read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    return {
        name: np.frombuffer(content[start:][slice(*each["data_offsets"])], CODES[each["dtype"]]).reshape(each["shape"])
        for name, each in json.loads(content[8:start]).items()
    }


def draw(rng):
    shapes = {"w": (2, 3), "scale": 3, "shift": 3, "mean": 3, "variance": 3}
    return {name: rng.uniform(1, 2, shape).astype(np.float32) for name, shape in shapes.items()}


def values(g):
    return {name: tensor.value for name, tensor in (g.weights | g.state).items()}


@pytest.fixture
def g(rng):
    norm = make_node("BatchNormalization", ["h", "scale", "shift", "mean", "variance"], ["y"])
    return rg.load(save_model([make_node("MatMul", ["x", "w"], ["h"]), norm], {"x": ["n", 2]}, ["y"], draw(rng)))


each_format = pytest.mark.parametrize("path", ["w.safetensors", "w.npz"])


@each_format
def test_loading_changes_what_runs(g, rng, path):
    x = rng.normal(size=(4, 2))
    g.run("y", {"x": x})
    new = draw(rng)
    write(path, new | {"w": new["w"].astype(np.float64), "norm.num_batches_tracked": np.array(7)})
    g.load_weights(Path(path))
    expected = (x @ new["w"] - new["mean"]) / np.sqrt(new["variance"] + 1e-5) * new["scale"] + new["shift"]
    np.testing.assert_allclose(g.run("y", {"x": x}), expected, rtol=1e-4, atol=1e-5)


@each_format
def test_a_trained_graph_saves_its_model_without_its_optimizer(g, rng, path):
    g.run(rg.optim.Adam(0.1).minimize(g["y"].sum(), training=True), {"x": rng.normal(size=(4, 2))})
    trained = {name: g[name].value for name in draw(rng)}
    g.save_weights(path)
    np.testing.assert_equal(read(path), trained)
    g.load_weights(path)
    rg.train.save_checkpoint(g, "run.checkpoint")
    for source in path, "run.checkpoint":
        fresh = rg.load("model.onnx")
        fresh.load_weights(source)
        np.testing.assert_equal(values(fresh), trained)


@each_format
def test_every_misfit_is_listed_and_nothing_changes(g, rng, path):
    before, new = values(g), draw(rng)
    new["extra"] = new.pop("mean")
    write(path, new | {"w": new["w"].T})
    with pytest.raises(rg.InvalidError, match=r"file has no 'mean'; the graph has no 'extra'; 'w' is float32\[3, 2\]"):
        g.load_weights(path)
    with pytest.raises(rg.InvalidError, match="'w' is"):
        g.load_weights(path, strict=False)
    np.testing.assert_equal(values(g), before)
    write(path, new)
    g.load_weights(path, strict=False)
    np.testing.assert_equal(values(g), {name: new.get(name, old) for name, old in before.items()})


def test_dtypes(rng):
    g = rg.Graph()
    w, count = g.variable("w", np.zeros(3, np.float32)), g.variable("steps", np.zeros(1, np.int32))
    narrow = rng.normal(size=3).astype(ml_dtypes.bfloat16)
    write("w.safetensors", {"w": narrow, "steps": np.array([2**40])})
    with pytest.raises(rg.InvalidError, match="'steps' is int64"):
        g.load_weights("w.safetensors")
    write("w.safetensors", {"w": narrow, "steps": np.array([5])})
    g.load_weights("w.safetensors")
    assert_array_equal(w.value, narrow.astype(np.float32))
    assert count.value == 5


def test_files_that_hold_no_weights(g):
    g.save_weights("w.safetensors")
    whole = Path("w.safetensors").read_bytes()
    for size in 0, 20, len(whole) - 1:
        Path("cut.safetensors").write_bytes(whole[:size])
        with pytest.raises(rg.FileError, match="cut.safetensors"):
            g.load_weights("cut.safetensors")
    with pytest.raises(rg.FileError, match="model.onnx is not safetensors"):
        g.load_weights("model.onnx")
    with pytest.raises(FileNotFoundError, match="absent"):
        g.load_weights("absent.npz")
    with pytest.raises(rg.InvalidError, match=".safetensors, .npz"):
        g.save_weights("w.pt")
    with pytest.raises(rg.FileError, match="is a folder"):
        g.save_weights(".")
    assert sorted(os.listdir()) == ["cut.safetensors", "model.onnx", "w.safetensors"]


def test_a_complex_weight_trains_and_resumes():
    def trained(*stops):
        for steps in stops:
            g = rg.Graph()
            w, z = g.variable("w", np.zeros(1, np.complex64)), g.input("z", ("n", 1), "complex64")
            loss = (abs(w - z) ** 2).mean()
            data = {z: np.full((4, 1), 1 + 2j)}
            rg.train.fit(rg.optim.SGD(0.25).minimize(loss), loss, data, steps=steps, checkpoint="c", resume=True)
        return w.value

    np.testing.assert_allclose(trained(1, 3), [(1 + 2j) * (1 - 0.5**3)], rtol=1e-5)
