"""Scatters, random numbers and assignments, as users write them."""

import numpy as np
import pytest
import torch

import regraft as rg
from regraft import ops
from support import assert_close, evaluate, onnx_export, tf_models
from support.exports import assert_saves_everywhere

INDEX = np.array([[0, 1, 2], [2, 0, 1]])


@pytest.mark.parametrize("name", ["scatter", "scatter_add"])
@pytest.mark.parametrize("dim", [0, -1])
def test_scatters_are_pytorchs(name, dim, rng, tmp_path):
    def scattered(x, index, src):
        y = getattr(ops, name)(x, dim, index, src)
        return [y, *x.graph.gradients(ops.sin(y), [x, src])]

    arrays = [rng.standard_normal((3, 4)).astype("float32"), INDEX, rng.standard_normal((4, 5)).astype("float32")]
    x, src = (torch.tensor(array, requires_grad=True) for array in arrays[::2])
    y = getattr(torch, name)(x, dim, torch.tensor(INDEX), src[:2, :3])
    expected = [y.detach(), *torch.autograd.grad(y.sin().sum(), [x, src])]
    for dynamic in [False, True]:
        for actual, wanted in zip(evaluate(scattered, *arrays, dynamic=dynamic), expected, strict=True):
            assert_close(actual, wanted.numpy())
    assert_saves_everywhere(scattered, arrays, tmp_path)


def test_a_scatter_takes_a_number_and_checks_its_arguments():
    x = np.zeros((3, 3), "float32")
    assert_close(evaluate(lambda x: ops.scatter(x, 1, INDEX, 7), x), torch.tensor(x).scatter(1, torch.tensor(INDEX), 7))
    for index, src in [(INDEX + 1, 1), (INDEX[0], 1), (INDEX, x[:1]), (INDEX, x[0]), (INDEX * 0.5, 1)]:
        with pytest.raises(rg.Error):
            evaluate(lambda x, index=index, src=src: ops.scatter(x, 0, index, src), x)


def test_logarithms_to_other_bases(tmp_path):
    x = np.float32([0.3, 1, 8, 1000])
    for actual, expected in zip(evaluate(lambda x: [ops.log2(x), ops.log10(x)], x), [np.log2(x), np.log10(x)]):
        assert_close(actual, expected, 1e-6)
    assert_saves_everywhere(lambda x: [ops.log2(x), ops.log10(x)], [x], tmp_path)


def test_random_numbers_have_their_distributions_also_once_saved(tmp_path):
    graph = rg.Graph()
    x = graph.input("x", [None], "float32")
    graph.outputs.update(u=ops.random_uniform(ops.shape_of(x), -1, 3), n=ops.random_normal([4000], 2, 0.5, graph=graph))
    feeds = {"x": np.zeros(4000, "float32")}
    graph.save(tmp_path / "model")
    for u, n in [
        graph.run(["u", "n"], feeds),
        onnx_export.run(onnx_export.saved(graph), feeds),
        tf_models.run_in_tensorflow(tmp_path / "model", ["u", "n"], **feeds),
    ]:
        assert (u.dtype, u.shape, n.dtype, n.shape) == ("float32", (4000,)) * 2
        # By Kolmogorov's bound, chance gives a gap of 0.06 once in 10^12 times.
        for quantiles in [(u + 1) / 4, torch.special.ndtr(torch.tensor(n - 2) / 0.5).numpy()]:
            assert np.abs(np.sort(quantiles) - np.linspace(0, 1, 4000)).max() < 0.06


def test_random_numbers_follow_the_seed_and_carry_gradients():
    graph = rg.Graph()
    std = graph.variable("std", np.float64(2))
    a, b = (ops.random_normal([5], std=std, dtype="float64") for _ in range(2))
    fetches = [a, b, *graph.gradients(a, std)]
    rg.set_seed(3)
    first, second = graph.run(fetches), graph.run(fetches)
    assert len({*first[0], *first[1], *second[0]}) == 15
    assert_close(first[2], first[0].sum() / 2)
    rg.set_seed(3)
    assert_close(graph.run(fetches)[0], first[0])
    with pytest.raises(rg.Error, match="graph="):
        ops.random_normal([5])
    with pytest.raises(rg.DTypeError, match="floats"):
        ops.random_normal([5], dtype="int32", graph=graph)


@pytest.mark.parametrize("fits", [False, True])
def test_a_hand_written_sgd_with_momentum_is_pytorchs(fits, rng):
    start, data = rng.standard_normal((4, 2)), rng.standard_normal((8, 4))
    graph = rg.Graph()
    w, velocity = graph.variable("w", start), graph.variable("velocity", 0 * start, trainable=False)
    loss = ops.mean(ops.square(ops.tanh(graph.input("x", [None, 4], "float64") @ w) - 0.5))
    faster = 0.9 * velocity + graph.gradients(loss, w)[0]
    if fits:
        rg.train.fit(ops.assign([velocity, w], [faster, w - 0.1 * faster]), loss, {"x": data}, steps=5, batch_size=8)
    else:
        step = [ops.assign(velocity, faster), ops.assign(w, w - 0.1 * faster)]
        for _ in range(5):
            graph.run([loss, *step], {"x": data})

    theirs = torch.tensor(start, requires_grad=True)
    optimizer = torch.optim.SGD([theirs], 0.1, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        ((torch.tensor(data) @ theirs).tanh() - 0.5).square().mean().backward()
        optimizer.step()
    assert_close(w.value, theirs.detach().numpy())


def test_an_assignment_acts_only_when_it_is_fetched_and_at_the_end_of_the_run(tmp_path):
    graph = rg.Graph()
    a, b = graph.variable("a", np.float32([1, 2])), graph.variable("b", np.float32([3, 4]))
    swap, reset = ops.assign([a, b], [b, a]), ops.assign(a, 0)
    graph.outputs["y"] = a * 1
    assert_close(graph.run("y"), np.float32([1, 2]))
    assert_close(graph.run([swap, "y"])[1], np.float32([1, 2]))
    assert (a.value.tolist(), b.value.tolist()) == ([3, 4], [1, 2])
    graph.save(tmp_path / "model")
    assert_close(tf_models.run_in_tensorflow(tmp_path / "model", ["y"])[0], np.float32([3, 4]))
    assert_close(onnx_export.run(onnx_export.saved(graph), {})[0], np.float32([3, 4]))
    graph.run(reset)
    assert a.value.tolist() == [0, 0]


def test_a_hand_written_step_can_be_saved():
    graph = rg.Graph()
    w = graph.variable("w", np.complex64([1, 2j]))
    model = onnx_export.saved(graph.extract_step(ops.assign([w], [w * 1j])))
    assert_close(onnx_export.run(model, {"w": np.float32([[1, 0], [0, 2]])})[0], np.float32([[0, 1], [-2, 0]]))


def test_a_bad_assignment_is_an_error_and_changes_nothing():
    graph = rg.Graph()
    w, count = graph.variable("w", np.float32([1, 2])), graph.variable("count", np.int64(0))
    x = graph.input("x", [None], "float32")
    for build, message in [
        (lambda: ops.assign(x, w), "not a variable"),
        (lambda: ops.assign(graph.constant(1.0), 2), "not a variable"),
        (lambda: ops.assign(w, [1, 2, 3]), "cannot assign"),
        (lambda: ops.assign(w, w * 1j), "complex"),
        (lambda: ops.assign(count, 0.5), "cast"),
        (lambda: ops.assign([w, count], [w]), "1 values for 2 variables"),
        (lambda: ops.assign(w, x), "cannot assign"),
        (lambda: ops.assign(w, x[x > 0]), "cannot assign"),
        (lambda: ops.assign([w, w], [w + 1, w + 2]), "same variable"),
        (lambda: ops.cond(x[0] > 0, lambda: ops.assign(w, 0), lambda: w), "inside a loop or a branch"),
    ]:
        with pytest.raises(rg.Error, match=message):
            graph.run(build(), {x: [1, 2, 3]})
    assert w.value.tolist() == [1, 2]


def test_rounding_does_not_reach_the_open_end_of_a_uniform_range():
    graph = rg.Graph()
    drawn = graph.run(rg.ops.random_uniform(1000, 2**22, 2**22 + 1, graph=graph))
    assert set(drawn) == {2**22, 2**22 + 0.5}
