import numpy as np
import pytest
from onnx.helper import make_node

from support.command import save_model


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dense(rng):
    """Writes model.onnx, with y = tanh(x @ w) * gain and its argmax, and in.npz. Returns all the arrays."""
    arrays = {"x": (2, 3), "gain": (4,), "w": (3, 4)}
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in arrays.items()}
    nodes = [
        make_node("MatMul", ["x", "w"], ["product"]),
        make_node("Tanh", ["product"], ["hidden"]),
        make_node("Mul", ["hidden", "gain"], ["y"]),
        make_node("ArgMax", ["y"], ["best"], axis=1, keepdims=0),
    ]
    save_model(nodes, {"x": ["batch", 3], "gain": [4]}, ["y", "best"], {"w": arrays["w"]})
    np.savez("in.npz", x=arrays["x"], gain=arrays["gain"])
    return arrays
