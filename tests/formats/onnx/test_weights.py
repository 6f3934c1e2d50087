"""Which stored tensors `Graph.weights` lists."""

import numpy as np
from onnx import helper

from support import assert_close
from support.onnx_models import load, parse


def stored(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.uniform(1, 2, shape).astype("float32") for name, shape in shapes.items()}


def test_a_convolutional_net_has_no_statistics_scales_or_scalars_among_its_weights():
    text = """g (float[n, 2, 4, 4] x) => (y) {
        a = Conv(x, kernel, bias)
        shared = Identity(variance)
        b = BatchNormalization(a, gamma, beta, mean, shared)
        c = PRelu(b, slope)
        d = Resize(c, "", scales)
        e = Mul(d, half)
        f = Clip(e, low)
        size = Shape<start=2>(f)
        real = Cast<to=1>(size)
        grown = Mul(real, factors)
        whole = Cast<to=7>(grown)
        y = Resize<axes=[2, 3]>(f, "", "", whole)
    }"""
    weights = stored(kernel=(3, 2, 1, 1), bias=3, gamma=3, beta=3, slope=1)
    others = stored(mean=3, variance=3, scales=4, half=1, low=(), factors=2, unused=(2, 2))
    assert list(load(parse(text, **weights, **others)).weights) == list(weights)


def test_a_transformer_has_its_embeddings_and_not_its_masks():
    text = """g (int64[n, 3] tokens) => (y) {
        a = Gather(embedding, tokens)
        size = Shape(a)
        first = Expand(token, size)
        b = Add(a, first)
        c = Mul(b, gain)
        turned = Transpose(projection)
        d = MatMul(c, turned)
        e = Mul(d, triangle)
        f = Add(e, penalty)
        literal = Constant<value_floats=[0.1, 0.2, 0.3]>()
        h = Sub(f, literal)
        i = MatMul(h, head)
        y = Add(i, offset)
    }"""
    weights = stored(embedding=(9, 4), token=(1, 1, 4), gain=4, projection=(3, 4), head=(3, 1), offset=1)
    triangle = np.tri(3, dtype="float32")
    masks = {"triangle": triangle, "penalty": np.where(triangle, 0, -np.inf).astype("float32")}
    assert list(load(parse(text, **weights, **masks)).weights) == list(weights)


def test_weights_are_found_through_functions_and_loops_but_initial_states_are_not_weights():
    text = """g (float[5, 1, 2] x) => (y) {
        all, h = GRU<hidden_size=2>(x, w, r, "", "", h0)
        a = local.Norm(h, gamma, mean)
        y = Loop(count, "", a) <body = b (i, go, state) => (go, next) { next = MatMul(state, step) }>
    }
    <domain: "local", opset_import: ["": 18]>
    Norm (x, scale, centre) => (y) { y = BatchNormalization(x, scale, scale, centre, centre) }"""
    weights = stored(w=(1, 6, 2), r=(1, 6, 2), gamma=1, step=(2, 2))
    assert list(load(parse(text, count=2, **weights, **stored(h0=(1, 1, 2), mean=1))).weights) == list(weights)


def test_fixed_filters_group_normalisations_and_dynamic_scales_are_not_weights():
    text = """g (float[1, 4, 3] x) => (y) {
        blur = Constant<value = float[4, 1, 1] {1, 2, 3, 4}>()
        a = Conv<group=4>(x, blur)
        b = Reshape(a, grouped)
        c = InstanceNormalization(b, ones, zeros)
        d = Reshape(c, plain)
        e = InstanceNormalization(d, gamma, beta)
        q, scale, zero = DynamicQuantizeLinear(e)
        product = MatMulInteger(q, levels, zero)
        real = Cast<to=1>(product)
        both = Mul(scale, scales)
        f = Mul(real, both)
        y = Add(f, bias)
    }"""
    weights = stored(gamma=4, beta=4, bias=2)
    integers = {"grouped": [0, 2, -1], "plain": [0, 4, 3], "levels": np.ones((3, 2), "int8")}
    assert list(load(parse(text, **weights, **integers, **stored(ones=2, zeros=2, scales=2))).weights) == list(weights)


def test_constant_nodes_are_the_weights_of_a_file_without_initializers():
    model = parse(
        "g (float[1, 2] x) => (y) { a = MatMul(x, w) \n b = Add(a, bias) \n y = Div(b, two) }",
        **stored(w=(2, 2), bias=2, two=()),
    )
    model.graph.node.extend(helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer)
    del model.graph.initializer[:]
    g = load(model)
    assert sorted(g.weights) == ["bias", "w"]
    g.assign(g["w"], np.zeros((2, 2), "float32"))
    assert_close(g.run("y", {"x": [[1, 2]]}), g["bias"].value[None] / g["two"].value)
