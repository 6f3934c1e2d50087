"""`regraft grad`, against PyTorch."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from PIL import Image

from support.command import arrays_from, complaint, save_model, succeed

GRAD = ("grad", "model.onnx", "--inputs", "in.npz")


@pytest.mark.parametrize(
    ("options", "objective"),
    [
        ([], lambda t: t["y"].sum()),
        (["--of", "hidden"], lambda t: t["hidden"].sum()),
        (["--index", "1,2"], lambda t: t["y"][1, 2]),
        (["--index", "-2,-1"], lambda t: t["y"][0, 3]),
        (["--index", "5"], lambda t: t["y"][1, 1]),
        (["--index", "max"], lambda t: t["y"].max()),
    ],
)
def test_gradients_match_pytorch(dense, options, objective):
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in dense.items()}
    tensors["product"] = tensors["x"] @ tensors["w"]
    tensors["hidden"] = tensors["product"].tanh()
    tensors["y"] = tensors["hidden"] * tensors["gain"]
    names = ["w", "x", "product"]
    expected = torch.autograd.grad(objective(tensors), [tensors[name] for name in names])

    got = arrays_from(*GRAD, *options, *(f"--wrt={name}" for name in names))
    assert list(got) == names
    for name, gradient in zip(names, expected):
        np.testing.assert_allclose(got[name], gradient.numpy(), atol=1e-5, strict=True)


def test_the_only_float_input_is_the_default():
    model = save_model([make_node("Gather", ["x", "ids"], ["y"])], {"ids": ([3], np.int64), "x": [3]}, ["y"])
    np.savez("in.npz", x=[1.0, 2.0, 3.0], ids=[2, 2, 0])
    assert succeed("grad", model, "--inputs", "in.npz").stdout == "x  float32[3]  1 0 2\n"


def test_the_sum_of_a_softmax_gets_a_warning():
    save_model([make_node("Softmax", ["x"], ["y"])], {"x": [2]}, ["y"])
    np.savez("in.npz", x=[1.0, 2.0])
    assert "--index" in succeed(*GRAD).stderr
    assert succeed(*GRAD, "--index", "0").stderr == ""


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("", 2, ["--wrt", "'x', 'gain'"]),
        ("--of hidden --wrt x --wrt gain", 1, ["no gradient", "'gain'", "'hidden'"]),
        ("--of best --wrt x", 1, ["'best'", "float", "int64"]),
        ("--wrt gian", 1, ["'gian'", "'gain'"]),
        ("--wrt x --index 0,4", 1, ["0,4", "[2, 4]"]),
        ("--wrt x --index 8", 1, ["8", "[2, 4]"]),
        ("--wrt x --index 0,0,0", 1, ["each axis", "[2, 4]"]),
        ("--wrt x --index top", 2, ["'max'"]),
        ("--wrt x --picture absent/map.png", 1, ["absent/map.png"]),
    ],
)
def test_errors_leave_the_old_file(dense, arguments, status, words):
    Path("out.npz").write_text("old")
    line = complaint(*GRAD, "-o", "out.npz", *arguments.split(), status=status)
    assert [word for word in words if word not in line] == [], line
    assert Path("out.npz").read_text() == "old"


def test_no_picture_is_written_if_the_arrays_cannot_be(dense):
    Path("out.npz").mkdir()
    assert "out.npz" in complaint(*GRAD, "--wrt", "x", "-o", "out.npz", "--picture", "map.png")
    assert sorted(os.listdir()) == ["in.npz", "model.onnx", "out.npz"]


def test_a_memory_budget(rng):
    nodes = [make_node("Sin", [f"x{i}"], [f"x{i + 1}"]) for i in range(3)]
    nodes += [make_node("Softmax", [f"x{i}"], [f"x{i + 1}"]) for i in range(3, 6)]
    save_model(nodes, {"x0": [256, 4]}, ["x6"])
    x = y = torch.tensor(rng.normal(size=(256, 4)), requires_grad=True)
    np.savez("in.npz", x0=x.detach())
    for step in [torch.sin] * 3 + [torch.nn.Softmax(-1)] * 3:
        y = step(y)
    got = arrays_from(*GRAD, "--index", "7,1", "--memory-budget", "1MiB")
    np.testing.assert_allclose(got["x0"], torch.autograd.grad(y[7, 1], x)[0], atol=1e-7)
    assert "budget" in complaint(*GRAD, "--index", "7,1", "--memory-budget", "100")
    assert "--memory-budget: expected" in complaint(*GRAD, "--memory-budget", "plenty", status=2)


def saliency(gradient, *options):
    """The picture for a model whose gradient is this array."""
    gradient = gradient.astype(np.float32)
    save_model([make_node("Mul", ["x", "w"], ["y"])], {"x": list(gradient.shape)}, ["y"], {"w": gradient})
    np.savez("in.npz", x=np.ones_like(gradient))
    succeed(*GRAD, "--picture", "map.png", *options)
    return Image.open("map.png")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_the_picture_is_brighter_where_the_gradient_is_larger(rng, axes):
    gradient = rng.normal(size=(2, 5, 7, 3))
    brightness = np.asarray(saliency(gradient.transpose(axes)).convert("L"), int)
    assert brightness.shape == (10, 7)
    in_order = brightness.ravel()[np.abs(gradient).max(-1).ravel().argsort()]
    assert np.diff(in_order).min() >= -1
    assert in_order[-1] - in_order[0] > 150


def test_pictures_of_unusual_gradients():
    assert np.asarray(saliency(np.array([[0, np.nan]]))).tolist() == [[[0, 0, 0], [0, 255, 255]]]
    assert saliency(np.ones((1, 784))).size == (28, 28)
    assert saliency(np.ones((1, 3, 2, 4)), "--layout", "hwc").size == (2, 3)
