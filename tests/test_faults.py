"""The kinds of fault that converters and graph editors are known for, each on the smallest model that shows it.

Models above 2 GB are in pretrained/test_large.py, and Keras files have tests of their own.
"""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tensorflow as tf
import torch
from torch.nn import functional as F

import regraft as rg
from support import assert_close
from support.onnx_export import op_counts, saved
from support.onnx_models import assert_matches_onnxruntime, load, one_node, parse, run_onnxruntime
from support.onnx_oracle import normal
from support.tf_models import assert_runs_alike, building, load_graph_def, new_session, save, v1


def leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def assert_all_close(actual, expected, tolerance=None):
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted.detach().numpy() if isinstance(wanted, torch.Tensor) else wanted, tolerance)


def session_on(path):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(v1.GraphDef.FromString(path.read_bytes()), name="")
    return new_session(graph)


def frozen(session, *outputs):
    session.run(v1.global_variables_initializer())
    return v1.graph_util.convert_variables_to_constants(session, session.graph_def, list(outputs))


def test_every_version_of_an_op_runs_and_all_that_cannot_is_listed_at_once(rng, tmp_path):
    x = normal(rng, 2, 3)
    for opset in [7, 11, 13, 21, 23]:
        operands, attributes = ([x], {"axes": [0, 3]}) if opset < 13 else ([x, [0, 3]], {})
        assert_matches_onnxruntime(*one_node("Unsqueeze", operands, opset, **attributes))

    with building() as session:
        given = v1.placeholder("float32", [2, 3], "x")
        gelu = given * tf.math.erfc(-given / 2**0.5) / 2
        tf.function(tf.math.zeta)(tf.math.polygamma(1.0, gelu), 1.0, name="y")
        graph = load_graph_def(session.graph_def, tmp_path)
    assert_close(graph.run(gelu.name, {"x": x}), F.gelu(torch.tensor(x)).numpy())
    assert len(graph.obstacles()) == 2
    with pytest.raises(rg.UnsupportedError, match="ops that cannot run are 'Polygamma'.* 'Zeta'"):
        graph.run(dict(graph.outputs), {"x": x})


def test_a_conversion_changes_no_value(rng, tmp_path):
    """The filter is shared, and the first convolution has a second reader, so its scale must not be folded into it."""
    model = parse(
        """g (int32[4] a, int32[4] b, float[1, 2, 5, 5] x)
             => (int32[4] quotient, int32[4] rest, int32[4] c_rest, float[?, ?, ?, ?] cut, float[?, ?, ?, ?] y) {
            quotient = Div(a, b)
            rest = Mod(a, b)
            c_rest = Mod<fmod=1>(a, b)
            cut = Slice(x, starts, ends, axes, steps)
            first = Conv(x, w)
            scaled = Mul(first, gain)
            second = Conv(scaled, w)
            along_rows = Add(second, row)
            y = Sum(along_rows, first, gain)
        }""",
        starts=[-1, 1],
        ends=[-(2**63), 2**63 - 1],
        axes=[2, 3],
        steps=[-2, 3],
        w=normal(rng, 2, 2, 1, 1),
        gain=normal(rng, 2, 1, 1),
        row=normal(rng, 5),
    )
    feeds = {"a": np.int32([7, -7, 7, -7]), "b": np.int32([2, 2, -2, -2]), "x": normal(rng, 1, 2, 5, 5)}
    expected = run_onnxruntime(model, feeds)
    graph = load(model)
    graph.fold_batch_norms()
    graph.save(tmp_path / "model.pb")
    names = [f"{name}:0" for name in graph.outputs]
    assert_all_close(session_on(tmp_path / "model.pb").run(names, {f"{k}:0": a for k, a in feeds.items()}), expected)
    back = saved(rg.load(tmp_path / "model.pb"), outputs={name: name for name in graph.outputs})
    assert_all_close(run_onnxruntime(back, feeds), expected)


def test_the_first_tensor_on_which_two_runtimes_disagree_is_named(rng):
    def chain(odd_one):
        steps = "\n".join(f"h{i + 1} = {'Tanh' if i == odd_one else 'Softsign'}(h{i})" for i in range(60))
        outputs = ", ".join(f"float[4] h{i + 1}" for i in range(60))
        return parse(f"g (float[4] h0) => ({outputs}) {{ {steps} }}")

    feeds = {"h0": normal(rng, 4)}
    graph = load(chain(None))
    same, other = (dict(zip(graph.outputs, run_onnxruntime(chain(odd), feeds))) for odd in (None, 17))
    assert not rg.diff(graph, same, feeds)
    assert rg.diff(graph, other, feeds).first.name == "h18"


def test_a_loop_is_recovered_from_bare_nodes_and_differentiated_twice(rng, tmp_path):
    def model(library, x, w, choose):
        return choose(lambda: library.tanh(x @ w), lambda: x * library.sin(x))

    arrays = rng.normal(size=(2, 3)), rng.normal(size=(3, 3))
    with building() as session:
        w = v1.Variable(arrays[1], name="w", use_resource=False)

        def iteration(i, h):
            return i + 1, model(tf, h, w, lambda *branches: tf.cond(tf.equal(i % 2, 0), *branches))

        tf.identity(tf.while_loop(lambda i, h: i < 3, iteration, [0, v1.placeholder("float64", [2, 3], "x")])[1], "y")
        graph_def = frozen(session, "y")
    # Nothing but the edges may tell what belongs to the loop.
    names = {node.name: node.name if node.name in "xwy" else f"n{i}" for i, node in enumerate(graph_def.node)}
    bare = v1.GraphDef(node=[graph_def.node[int(i)] for i in rng.permutation(len(names))])
    for node in bare.node:
        node.name = names[node.name]
        node.attr.pop("_class", None)
        for i, edge in enumerate(node.input):
            source = edge.lstrip("^").split(":")[0]
            node.input[i] = edge.replace(source, names[source], 1)
    graph = load_graph_def(bare, tmp_path)

    x, w = leaves(*arrays)
    y = x
    for i in range(3):
        y = model(torch, y, w, lambda *branches, i=i: branches[i % 2]())
    assert_two_orders_match(graph, {"x": arrays[0]}, y, {"x": x, "w": w})


def assert_two_orders_match(graph, feeds, y, sources, tolerance=None):
    """The graph's `y`, its gradients, and the gradients of their squares, against PyTorch's."""
    first = graph.gradients(rg.ops.sin(graph["y"]), list(sources))
    second = graph.gradients([slope * slope for slope in first], list(sources))
    slopes = torch.autograd.grad(y.sin().sum(), list(sources.values()), create_graph=True)
    curvatures = torch.autograd.grad(sum(slope.square().sum() for slope in slopes), list(sources.values()))
    assert_all_close(graph.run(["y", *first, *second], feeds), [y, *slopes, *curvatures], tolerance)


def test_a_loop_that_steps_an_lstm_cell(rng):
    arrays = {"x": (4, 1, 2, 3), "w": (1, 8, 3), "r": (1, 8, 2)}
    arrays = {name: rng.normal(size=shape) for name, shape in arrays.items()}
    text = """g (double[4, 1, 2, 3] x) => (double[1, 2, 2] y) {
        y, last = Loop(steps, "", zeros, zeros) <body = step (int64 t, bool go, double[1, 2, 2] h, double[1, 2, 2] c)
                                                          => (bool on, double[1, 2, 2] h2, double[1, 2, 2] c2) {
            on = Identity(go)
            row = Gather(x, t)
            all, h2, c2 = LSTM<hidden_size=2>(row, w, r, "", "", h, c)
        }>
    }"""
    graph = load(parse(text, steps=4, zeros=np.zeros((1, 2, 2)), w=arrays["w"], r=arrays["r"]))
    x, w, r = leaves(*arrays.values())
    h = c = torch.zeros(1, 2, 2, dtype=torch.float64)
    for row in x:
        i, o, f, g = (row @ w.mT + h @ r.mT).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    assert_two_orders_match(graph, {"x": arrays["x"]}, h, {"x": x, "w": w, "r": r})


@pytest.mark.parametrize("attends", [False, True])
def test_gradients_pass_through_a_scan_and_a_branch_with_attention(attends, rng):
    arrays = rng.normal(size=(5, 3)), rng.normal(size=(3, 3))
    text = """g (double[n, 3] x, bool attends) => (double[n, 3] y) {
        last, states = Scan(zeros, x) <num_scan_inputs = 1, body = step (double[3] h, double[3] row)
                                                                     => (double[3] next, double[3] out) {
            product = MatMul(w, h)
            total = Add(product, row)
            next = Tanh(total)
            out = Identity(next)
        }>
        y = If(attends) <else_branch = a () => (double[n, 3] same) { same = Identity(states) },
                         then_branch = b () => (double[n, 3] mixed) {
            keys = Transpose(states)
            scores = MatMul(states, keys)
            shares = Softmax(scores)
            mixed = MatMul(shares, states)
        }>
    }"""
    graph = load(parse(text, zeros=np.zeros(3), w=arrays[1]))
    x, w = leaves(*arrays)
    states = [torch.zeros(3, dtype=torch.float64)]
    for row in x:
        states.append(torch.tanh(w @ states[-1] + row))
    y = torch.stack(states[1:])
    y = (y @ y.T).softmax(-1) @ y if attends else y
    assert_two_orders_match(graph, {"x": arrays[0], "attends": attends}, y, {"x": x, "w": w})


def test_loops_survive_scopes_copies_and_edits_of_what_they_capture(rng, tmp_path):
    with building() as session:
        x, w = v1.placeholder("float32", [None, 2], "x"), v1.Variable([0.5, 2.0], name="w", use_resource=False)
        gain = tf.multiply(w, tf.constant(3.0), name="gain")
        y = tf.identity(tf.map_fn(lambda row: tf.sin(row * gain), x), "y")
        tf.identity(tf.gradients(y, w)[0], "dw")
        model = rg.load(save(session, tmp_path))

    graph = rg.Graph()
    first = graph.graft(model, {"x": graph.input("x", (None, 2))}, scope="a")
    second = graph.graft(model, {"x": first["y"]}, scope="b")
    graph.replace(second["gain"], second["gain"] + 1)
    graph.save(tmp_path / "both.meta", outputs={"y": second["y"], "dw": second["dw"]})

    value = normal(rng, 3, 2)
    (w,) = leaves(np.float32([0.5, 2]))
    y = torch.sin(torch.sin(torch.tensor(value) * w.detach() * 3) * (w * 3 + 1))
    expected = [y, *torch.autograd.grad(y.sum(), w)]
    assert_all_close(graph.run([second["y"], second["dw"]], {"x": value}), expected)
    with building() as session:
        v1.train.import_meta_graph(str(tmp_path / "both.meta")).restore(session, str(tmp_path / "both"))
        assert_all_close(session.run(["b/y:0", "b/dw:0"], {"x:0": value}), expected)


def test_a_scope_that_reads_from_outside_can_be_read_back(tmp_path):
    with building() as session:
        x = v1.placeholder("float32", [], "x")
        with tf.name_scope("inside"):
            y = tf.add(x, x, name="y")
        load_graph_def(session.graph_def, tmp_path).save(tmp_path / "part.meta", scope="inside")
        expected = session.run(y, {x: 4})
    graph = rg.Graph()
    part = graph.graft(rg.load(tmp_path / "part.meta"), inputs={"x": graph.constant(4.0)})
    assert graph.run(part["y"]) == expected
    with building() as session:
        v1.train.import_meta_graph(str(tmp_path / "part.meta"), input_map={"$unbound_inputs_x": tf.constant(4.0)})
        assert session.run("y:0") == expected


def test_a_saved_gradient_of_resizing_and_of_a_broadcast_product_takes_any_size(rng):
    text = """g (float[batch, 2, height, 4] x) => (float[batch, 2, ?, 3] y) {
        small = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        large = Resize<mode="linear">(small, "", twice)
        joined = Add(large, x)
        y = MatMul(joined, w)
    }"""
    weight = normal(rng, 2, 4, 3)
    graph = load(parse(text, twice=np.float32([1, 1, 2, 2]), w=weight))
    backward = saved(graph, outputs=dict(zip(["dx", "dw"], graph.gradients(rg.ops.sin(graph["y"]), ["x", "w"]))))
    for batch, height in [(1, 2), (3, 6)]:
        x, w = leaves(normal(rng, batch, 2, height, 4), weight)
        y = (F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear") + x) @ w
        actual = run_onnxruntime(backward, {"x": x.detach().numpy()})
        assert_all_close(actual, torch.autograd.grad(y.sin().sum(), [x, w]), 1e-4)


def test_a_saliency_model_runs_and_has_a_gradient(rng, tmp_path):
    with building() as session:
        x = v1.placeholder("float32", [None, 6, 6, 2], "x")
        features = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, normal(rng, 3, 3, 2, 4), 1, "SAME")), 2, 2, "VALID")
        saliency = tf.square(tf.gradients(tf.tanh(features / 4), x)[0], "saliency")
        graph = load_graph_def(session.graph_def, tmp_path)
        assert {"ReluGrad", "MaxPoolGrad", "TanhGrad", "Conv2DBackpropInput"} <= {node.op for node in graph.nodes}
        value = normal(rng, 2, 6, 6, 2)
        expected = session.run([saliency, *tf.gradients(saliency, x)], {x: value})
    assert_all_close(graph.run(["saliency", *graph.gradients("saliency", "x")], {"x": value}), expected, 1e-4)


@pytest.mark.parametrize("through", [None, "saved", "frozen.pb"])
def test_weights_can_be_trained_in_every_format(through, rng, tmp_path):
    arrays = {"w": normal(rng, 2, 3), "b": normal(rng, 2)}
    graph = load(parse("g (float[n, 3] x) => (float[n, 2] y) { y = Gemm<transB=1>(x, w, b) }", **arrays))
    if through:
        graph.save(tmp_path / through)
        graph = rg.load(tmp_path / through)
    if through == "saved":
        assert len(tf.saved_model.load(tmp_path / through).trainable_variables) == 2
    x = normal(rng, 4, 3)
    graph.run(rg.optim.SGD(0.1).minimize(rg.ops.sum(graph["y"] ** 2)), {"x": x})

    w, b = leaves(*arrays.values())
    F.linear(torch.tensor(x), w, b).square().sum().backward()
    assert_all_close([graph.run("y", {"x": x})], [F.linear(torch.tensor(x), w - 0.1 * w.grad, b - 0.1 * b.grad)])


def test_batch_statistics_move_by_their_momentum_and_are_saved_for_inference(rng):
    arrays = {name: rng.uniform(0.5, 2, 3).astype("f4") for name in ["scale", "bias", "mean", "var"]}
    node = "y, m, v = BatchNormalization<momentum=0.5, training_mode=1>(x, scale, bias, mean, var)"
    graph = load(parse(f"g (float[n, 3] x) => (float[n, 3] y) {{ {node} }}", **arrays))
    assert (list(graph.weights), list(graph.state)) == (["scale", "bias"], ["mean", "var"])
    x = normal(rng, 6, 3)
    graph.run(rg.optim.SGD(0.1).minimize(rg.ops.sum(graph["y"] ** 2), training=True), {"x": x})

    mean, var = (arrays["mean"] + x.mean(0)) / 2, (arrays["var"] + x.var(0)) / 2
    expected = (x - mean) / np.sqrt(var + 1e-5) * graph["scale"].value + graph["bias"].value
    for rows in (1, 6):
        assert_close(run_onnxruntime(saved(graph), {"x": x[:rows]})[0], expected[:rows])


def test_a_convolutional_net_is_transposed_only_at_its_ends(rng, tmp_path):
    layers = "\n".join(f"c{i} = Conv<pads=[1, 1, 1, 1]>(h{i}, w{i}) \n h{i + 1} = Relu(c{i})" for i in range(5))
    weights = {f"w{i}": normal(rng, 3, 3, 3, 3) / 3 for i in range(5)}
    model = parse(f"g (float[n, 3, 6, 6] h0) => (float[n, 3, 6, 6] h5) {{ {layers} }}", **weights)
    load(model).save(tmp_path / "model.pb")
    session, x = session_on(tmp_path / "model.pb"), normal(rng, 2, 3, 6, 6)
    assert [node.op for node in session.graph_def.node].count("Transpose") == 2
    assert_close(session.run("h5:0", {"h0:0": x}), run_onnxruntime(model, {"h0": x})[0])
    assert op_counts(saved(rg.load(tmp_path / "model.pb")))["Transpose"] == 0


def test_a_frozen_file_stands_alone_and_assigns_nothing(rng, tmp_path):
    with building() as session:
        x, mean = v1.placeholder("float32", [None], "x"), v1.Variable(2.0, use_resource=False)
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, v1.assign_sub(mean, mean - tf.reduce_mean(x)))
        y = tf.subtract(x, mean, "y")
        graph = rg.load(save(session, tmp_path))
        assert_runs_alike(session, graph, [y], {x: [1, 5]})
    largest = rg.ops.max_pool(graph["y"].reshape(1, 1, -1), (2,), dilations=(2,))
    graph.save(tmp_path / "frozen.pb", outputs={"out": largest})
    session = session_on(tmp_path / "frozen.pb")
    assert not [op.type for op in session.graph.get_operations() if op.op_def.is_stateful or "Assign" in op.type]
    x = normal(rng, 8)
    assert_all_close([session.run("out:0", {"x:0": x})], [F.max_pool1d(torch.tensor(x - 2)[None, None], 2, dilation=2)])


EDIT = """
import sys, regraft as rg
padding = [bytearray(size) for size in range(int(sys.argv[1]))]
graph = rg.load("model.onnx")
copy = graph.copy_with("y", {"x": graph["x"] * 2}, scope="copy")
print([node.name for node in rg.backward_walk(copy)], [node.name for node in rg.forward_walk(graph["x"])])
outputs = {"copy": copy, "slope": graph.gradients(copy, "x")[0]}
for path in ["edited.onnx", "edited.pb"]:
    graph.save(path, outputs=outputs)
    print(open(path, "rb").read())
"""


def test_an_edit_gives_the_same_walks_and_the_same_bytes_in_every_process(tmp_path):
    branches = "\n".join(f"b{i} = {op}(x)" for i, op in enumerate(["Sin", "Cos", "Tanh", "Exp"] * 5))
    total = ", ".join(f"b{i}" for i in range(20))
    onnx.save(parse(f"g (float[2] x) => (float[2] y) {{ {branches} \n y = Sum({total}) }}"), tmp_path / "model.onnx")

    def edit(seed):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-c", EDIT, str(1000 * seed)]
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True).stdout

    assert edit(1) == edit(2)


def test_a_walk_says_what_it_was_given_and_how_to_look_it_up():
    ours, theirs = (load(parse("g (float[2] x) => (float[2] y) { [negate] y = Neg(x) }")) for _ in range(2))
    with pytest.raises(rg.Error, match=r"'negate'.*another graph.*look the name up"):
        rg.forward_walk([ours.node("negate"), theirs.node("negate")])
    with building(), pytest.raises(TypeError, match=r"tensorflow's own.*graph\['x:0'\]"):
        rg.backward_walk(v1.placeholder("float32", [], "x"))
    with pytest.raises(TypeError, match="torch"):
        rg.backward_walk(torch.zeros(2))


def test_a_budget_is_met_across_long_skips_with_the_same_gradients_masks_and_statistics(rng):
    depth, shape = 12, (256, 32)
    arrays = {f"w{i}": normal(rng, 32, 32) / 6 for i in range(2 * depth)}
    lines = []
    for i in range(2 * depth):
        arrays |= {f"{name}{i}": np.ones(32, "f4") for name in ["scale", "bias", "mean", "var"]}
        lines += [
            f"p{i} = MatMul(h{i}, w{i})",
            f"n{i} = BatchNormalization(p{i}, scale{i}, bias{i}, mean{i}, var{i})",
            f"t{i} = Tanh(n{i}) \n d{i} = Dropout(t{i})",
            f"h{i + 1} = Identity(d{i})" if i < depth else f"h{i + 1} = Add(d{i}, h{2 * depth - 1 - i})",
        ]
    model = parse(f"g (float[256, 32] h0) => (float[256, 32] h{2 * depth}) {{ {chr(10).join(lines)} }}", **arrays)
    x = normal(rng, *shape)

    def train(budget):
        graph = load(model)
        step = rg.optim.SGD(0.1).minimize(rg.ops.mean(graph[f"h{2 * depth}"] ** 2), training=True)
        function = graph.compile([step], ["h0"], memory_budget=budget)
        function(x, seed=1)
        return function.plan(x).peak, [tensor.value for tensor in (graph.weights | graph.state).values()]

    free, expected = train(None)
    peak, actual = train(free // 2)
    assert peak <= free // 2
    assert_all_close(actual, expected)
    with pytest.raises(rg.OutOfMemoryError, match="smallest"):
        train(x.nbytes)


def test_a_budget_is_met_by_a_recurrent_layer_of_a_hundred_steps(rng):
    arrays = {"x": normal(rng, 100, 64, 1), "w": normal(rng, 1, 64, 1), "r": normal(rng, 1, 64, 64) / 9}
    text = "g (float[100, 64, 1] x) => (float[1, 64, 64] y) { all, y = RNN<hidden_size=64>(x, w, r) }"
    graph = load(parse(text, w=arrays["w"], r=arrays["r"]))
    gradients = graph.gradients("y", ["r"])
    x, w, r = leaves(*arrays.values())
    h = torch.zeros(1, 64, 64)
    for row in x:
        h = torch.tanh(row @ w.mT + h @ r.mT)
    # Without a budget, the states and the projected inputs take this much each.
    tape = 100 * h.numel() * 4
    actual = graph.run(gradients, {"x": arrays["x"]}, memory_budget=tape * 8 // 5)
    assert_all_close(actual, torch.autograd.grad(h.sum(), r), 1e-3)
    with pytest.raises(rg.OutOfMemoryError):
        graph.run(gradients, {"x": arrays["x"]}, memory_budget=tape // 2)
