"""Loading a model, looking into it, grafting it and differentiating through it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import regraft as rg
from regraft import ops
from support import assert_close
from support.models import load_onnx


def classify(image, kernel, dense, bias):
    return torch.tanh(F.conv2d(image, kernel, padding=1)).mean((2, 3)) @ dense + bias


def leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def expected_logits(images, weights):
    return classify(*leaves(images, *weights.values())).detach().numpy()


@pytest.fixture
def model(classifier_path):
    return rg.load(classifier_path)


def test_a_loaded_model_shows_what_its_file_has(model, weights):
    assert (list(model.inputs), list(model.outputs), list(model.weights)) == (["image"], ["logits"], list(weights))
    assert [node.op for node in rg.forward_walk(model["image"])] == [
        "Conv",
        "Tanh",
        "GlobalAveragePool",
        "Flatten",
        "Gemm",
    ]
    conv = model.node("filtered_node")
    assert (conv.name, conv.dialect, conv.attrs, conv.graph) == ("filtered_node", "onnx", {"pads": [1, 1, 1, 1]}, model)
    assert (conv.inputs, conv.outputs) == ([model["image"], model["kernel"]], [model["filtered"]])
    assert conv in model.nodes

    filtered = model["filtered"]
    assert (filtered.name, filtered.shape, filtered.dtype, filtered.ndim) == (
        "filtered",
        ("batch", 4, 5, 5),
        "float32",
        4,
    )
    assert (filtered.node, filtered.consumers, filtered.graph) == (conv, [model.node("active_node")], model)
    assert ("filtered" in model, filtered in model, conv in model, "other" in model) == (True, True, True, False)
    assert_close(model["kernel"].value, weights["kernel"], tolerance=0)
    assert model.obstacles() == []


def test_the_format_is_told_by_content(classifier_path, images, weights):
    model = rg.load(str(classifier_path.rename(classifier_path.with_suffix(".pb"))))
    assert_close(model.run("logits", {"image": images}), expected_logits(images, weights))


def test_input_shapes_replace_those_of_the_file(classifier_path):
    assert rg.load(classifier_path, input_shapes={"image": (7, 2, 9, 8)})["active"].shape == (7, 4, 9, 8)


def test_statistics_and_scalars_are_not_weights_but_have_gradients():
    vectors = {name: np.full(2, 4, "float32") for name in ["scale", "shift", "mean", "variance"]}
    model = load_onnx(
        """g (float[1, 2] x) => (float[1, 2] y) {
            normal = BatchNormalization<epsilon = 0.0>(x, scale, shift, mean, variance)
            y = Mul(normal, three)
        }""",
        three=np.array(3, "float32"),
        **vectors,
    )
    assert list(model.weights) == ["scale", "shift"]
    by_mean, by_three = model.run(model.gradients("y", ["mean", "three"]), {"x": [[5, 6]]})
    assert (by_mean.tolist(), by_three) == ([-6, -6], 14)


def test_gradients_through_preprocessing_and_a_grafted_model(model, weights, rng):
    graph = rg.Graph()
    a = graph.input("a", (None, 8, 8, 2))
    grafted = graph.graft(
        model, inputs={"image": ops.resize(ops.transpose(a * 2.0 - 1.0, (0, 3, 1, 2)), (5, 5))}, scope="net"
    )
    assert (list(graph.inputs), list(graph.weights)) == (["a"], ["net/kernel", "net/dense", "net/bias"])
    loss = -ops.log_softmax(grafted["logits"])[:, 1].sum()
    gradients = graph.compile(graph.gradients(loss, [a, *grafted.weights.values()]), [a])

    for batch in [1, 3, 1]:
        x = rng.random((batch, 8, 8, 2), "float32")
        image, *rest = leaves(x, *weights.values())
        logits = classify(F.interpolate((image * 2 - 1).permute(0, 3, 1, 2), (5, 5), mode="bilinear"), *rest)
        for actual, expected in zip(
            gradients(x), torch.autograd.grad(-logits.log_softmax(1)[:, 1].sum(), [image, *rest])
        ):
            assert_close(actual, expected.numpy())


def test_a_graft_is_indexed_like_its_model(model, images, weights):
    graph = rg.Graph()
    grafted = graph.graft(model, scope="net")
    assert grafted["active"] is grafted[model["active"]] is graph["net/active"]
    assert (dict(grafted), grafted.graph) == ({"logits": graph["net/logits"]}, graph)
    assert (grafted.inputs, graph.inputs) == ({"image": graph["net/image"]}, {"net/image": graph["net/image"]})
    assert graph.node("net/filtered_node").op == "Conv"
    assert_close(graph.run(grafted["logits"], {"net/image": images}), expected_logits(images, weights))


def test_grafts_have_weights_of_their_own_unless_they_share(model, images, weights):
    graph = rg.Graph()
    x = graph.input("x", images.shape)
    first, second = (graph.graft(model, {"image": x}, scope) for scope in "ab")
    tied = graph.graft(model, {"image": x}, "c", share_weights=first)
    assert len(graph.weights) == 6
    graph.assign(first["bias"], weights["bias"] + 1)

    expected = expected_logits(images, weights)
    for result, shift in zip(graph.run([part["logits"] for part in (first, second, tied)], {x: images}), [1, 0, 1]):
        assert_close(result, expected + shift)
    assert_close(model.run("logits", {"image": images}), expected)
    (gradient,) = graph.gradients([first["logits"], second["logits"], tied["logits"]], first["bias"])
    assert graph.run(gradient, {x: images}).tolist() == [4, 4, 4]


def test_a_graft_may_bind_weights_and_inner_tensors(model, weights):
    graph = rg.Graph()
    features = graph.input("mine", (1, 4))
    grafted = graph.graft(model, {"features": features, "bias": np.zeros(3)})
    assert_close(graph.run(grafted["logits"], {features: [[0, 1, 0, 0]]}), weights["dense"][1:2])


def test_a_graph_with_gradients_can_be_grafted_even_into_itself():
    graph = rg.Graph()
    x = graph.input("x", ())
    (graph.outputs["slope"],) = graph.gradients(x * x * x, x)
    again = graph.graft(graph, {"x": graph["slope"]}, scope="again")
    assert graph.run([again["slope"], *graph.gradients(again["slope"], x)], {x: 2}) == [432, 864]


def test_extract_cuts_out_an_independent_graph(model, images, weights):
    features = model.run("features", {"image": images})
    head = model.extract(["features"], ["logits"])
    assert (list(head.inputs), list(head.outputs), list(head.weights)) == (["features"], ["logits"], ["dense", "bias"])
    assert (head["features"].shape, "active" in head) == (("batch", 4), False)
    model.assign("bias", np.zeros(3))
    assert_close(head.run("logits", {"features": features}), expected_logits(images, weights))


def test_replace_inserts_into_a_model(model, images, weights):
    model.replace(model["features"], model["features"] * 2)
    doubled = {**weights, "dense": weights["dense"] * 2}
    assert_close(model.run("logits", {"image": images}), expected_logits(images, doubled))


def test_lower_spells_out_the_backward_pass(model, images, weights):
    (model.outputs["saliency"],) = model.gradients("logits", "image")
    lowered = model.lower()
    assert (list(lowered.inputs), list(lowered.outputs)) == (["image"], ["logits", "saliency"])
    assert list(lowered.weights) == list(weights)
    assert {node.dialect for node in lowered.nodes} == {"core"}
    assert "gradient" not in {node.op for node in lowered.nodes}
    image, *rest = leaves(images, *weights.values())
    (expected,) = torch.autograd.grad(classify(image, *rest).sum(), image)
    assert_close(lowered.run("saliency", {"image": images}), expected.numpy())
