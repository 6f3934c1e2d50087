"""Each loss and its gradients, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import regraft as rg
from support import assert_close, check_gradients
from support.compare import declare

REDUCTIONS = ["mean", "sum", "none"]


def compare(ours, theirs, labels, predictions, tolerance=None):
    graph = rg.Graph()
    feeds = declare(graph, [labels, predictions], dynamic=True)
    loss = ours(*feeds)
    tensors = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in feeds.values()]
    expected = theirs(tensors[1], tensors[0])
    seed = np.linspace(1, 2, expected.numel(), dtype=predictions.dtype).reshape(expected.shape)
    expected.backward(torch.tensor(seed))
    floats = [(x, tensor.grad) for x, tensor in zip(feeds, tensors) if tensor.requires_grad]
    results = graph.run([loss, *graph.gradients(loss, [x for x, _ in floats], [seed])], feeds)
    for result, wanted in zip(results, [expected.detach(), *(grad for _, grad in floats)], strict=True):
        assert_close(result, wanted.numpy(), tolerance)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (rg.losses.mean_squared_error, F.mse_loss, {}),
        (rg.losses.mean_absolute_error, F.l1_loss, {}),
        (rg.losses.huber, F.huber_loss, {"delta": 0.7}),
        (rg.losses.sigmoid_cross_entropy, F.binary_cross_entropy_with_logits, {}),
    ],
)
def test_an_elementwise_loss(ours, theirs, options, reduction, rng):
    labels, predictions = rng.random((4, 5)), rng.normal(size=(4, 5))
    predictions[0] = [labels[0, 0], 0, 500, -500, labels[0, 4] + 0.7]
    options = options | {"reduction": reduction}
    compare(lambda *x: ours(*x, **options), lambda *x: theirs(*x, **options), labels, predictions)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("kind", ["classes", "padded", "distributions"])
def test_softmax_cross_entropy(kind, smoothing, reduction, rng):
    logits = 3 * rng.normal(size=(3, 5, 4))
    labels = rng.random(logits.shape) if kind == "distributions" else rng.integers(5, size=(3, 4))
    options = {"reduction": reduction, "label_smoothing": 0.0 if kind == "distributions" else smoothing}
    if kind == "distributions" and smoothing:
        labels /= labels.sum(1, keepdims=True)
        options["label_smoothing"] = smoothing
    if kind == "padded":
        labels[1, 1:] = options["ignore_index"] = -100
    ours = lambda *x: rg.losses.softmax_cross_entropy(*x, axis=1, **options)  # noqa: E731
    compare(ours, lambda *x: F.cross_entropy(*x, **options), labels, logits)


@pytest.mark.parametrize("classes", [1, 7, 513, 1500])
def test_cross_entropy_in_float32_with_huge_and_masked_logits(classes, rng):
    logits = rng.normal(size=(4, classes)).astype(np.float32)
    logits[1] += 1e4
    logits[2] = -1e9
    logits[3, 1:] = -np.inf
    compare(rg.losses.softmax_cross_entropy, F.cross_entropy, np.array([classes - 1, 0, 0, 0]), logits)


def test_a_masked_class_without_probability_adds_nothing():
    graph = rg.Graph()
    logits = graph.input("logits", (3,))
    loss = rg.losses.softmax_cross_entropy([0.5, 0.5, 0.0], logits)
    value, gradient = graph.run([loss, *graph.gradients(loss, logits)], {logits: [1, 1, -np.inf]})
    assert_close(value, np.float32(np.log(2)))
    assert_close(gradient, np.zeros(3, np.float32))


def test_cross_entropy_has_a_second_derivative(rng):
    feeds = declare(rg.Graph(), [rng.random((2, 3)), rng.normal(size=(2, 3))])
    labels, logits = feeds
    check_gradients([rg.losses.softmax_cross_entropy(given, logits) for given in (labels, [2, 0])], feeds)


def test_a_tiny_cross_entropy_keeps_its_digits():
    graph = rg.Graph()
    loss = rg.losses.softmax_cross_entropy(0, graph.input("logits", (2,)))
    assert graph.run(loss, {"logits": [30, 0]}) == pytest.approx(np.exp(-30), rel=1e-5, abs=0)


def test_labels_never_broadcast():
    graph = rg.Graph()
    column, vector = graph.input("column", (None, 1)), graph.input("vector", (None,))
    with pytest.raises(rg.Error, match="shape of the predictions"):
        rg.losses.mean_squared_error(vector, column)
    with pytest.raises(rg.Error, match="need the labels"):
        rg.losses.softmax_cross_entropy(vector, column)
    other = graph.input("other", (None,))
    with pytest.raises(rg.Error, match=r"\[3\], but have \[1\]"):
        graph.run(rg.losses.huber(other, vector), {other: [1], vector: [1, 2, 3]})


@pytest.mark.parametrize(("label", "message"), [(3, "out of range for 3 classes"), (-1, "ignore_index")])
def test_a_label_that_is_no_class_is_refused(label, message):
    graph = rg.Graph()
    labels, logits = graph.input("labels", (1,), "int32"), graph.input("logits", (1, 3))
    with pytest.raises(rg.Error, match=message):
        graph.run(rg.losses.softmax_cross_entropy(labels, logits), {labels: [label], logits: [[1, 2, 3]]})


@pytest.mark.parametrize("loss", [rg.losses.sigmoid_cross_entropy, rg.losses.softmax_cross_entropy])
@pytest.mark.parametrize("label", [255, -1, np.nan])
def test_a_label_that_is_no_probability_is_refused(loss, label):
    graph = rg.Graph()
    labels, logits = graph.input("labels", (1, 2)), graph.input("logits", (1, 2))
    with pytest.raises(rg.Error, match="not a probability"):
        graph.run(graph.gradients(loss(labels, logits), logits), {labels: [[0, label]], logits: [[1, 2]]})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (rg.losses.mean_squared_error, F.mse_loss),
        (rg.losses.sigmoid_cross_entropy, F.binary_cross_entropy_with_logits),
        (rg.losses.softmax_cross_entropy, F.cross_entropy),
    ],
)
def test_a_loss_on_16_bit_predictions_sums_in_float32(ours, theirs, rng):
    labels, predictions = rng.random((500, 4), np.float32), (300 * rng.normal(size=(500, 4))).astype(np.float16)
    graph = rg.Graph()
    loss = ours(labels, graph.input("predictions", (None, 4), "float16"), reduction="sum")
    expected = theirs(torch.tensor(predictions).float(), torch.tensor(labels), reduction="sum")
    assert_close(graph.run(loss, {"predictions": predictions}), expected.numpy())


def test_padding_whose_logits_are_not_finite_adds_nothing():
    graph = rg.Graph()
    logits = graph.input("logits", (2, 2))
    loss = rg.losses.softmax_cross_entropy([0, -100], logits, ignore_index=-100)
    value, gradient = graph.run([loss, *graph.gradients(loss, logits)], {logits: [[1, 1], [-np.inf, np.nan]]})
    assert_close(value, np.float32(np.log(2)))
    assert gradient.tolist() == [[-0.5, 0.5], [0, 0]]
