"""Scripts written for graph_def_editor, with only their import changed. TensorFlow runs the results."""

import numpy as np
import pytest
import tensorflow as tf

import regraft.compat.graph_def_editor as gde
from support import assert_close
from support.onnx_oracle import normal

v1 = tf.compat.v1


@pytest.fixture
def source():
    with tf.Graph().as_default() as graph:
        yield graph


@pytest.fixture
def g(source):
    """left/out = (a + b) * 2 and right/out = (c + d) * 3, whose sum is the total. `late` waits for left/sum."""
    a, b, c, d = (tf.constant(value, name=name) for name, value in zip("abcd", [1.0, 2.0, 10.0, 20.0]))
    left = tf.add(a, b, "left/sum")
    doubled = tf.multiply(left, tf.constant(2.0, name="left/factor"), "left/out")
    tripled = tf.multiply(tf.add(c, d, "right/sum"), tf.constant(3.0, name="right/factor"), "right/out")
    tf.add(doubled, tripled, "total")
    with tf.control_dependencies([left]):
        tf.negative(d, "late")
    return gde.Graph(source.as_graph_def())


def run(graph, fetches, feeds=None):
    with v1.Session(graph=graph.to_tf_graph()) as session:
        session.run(v1.global_variables_initializer())
        return session.run(fetches, feeds)


def names(members):
    return [member.name for member in members]


def small_gpt2(tokens):
    def weight(name, *shape):
        return v1.get_variable(name, shape, use_resource=True)

    def norm(x, scope):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * weight(f"{scope}/g", 8) + weight(f"{scope}/b", 8)

    table = weight("wte", 11, 8)
    h = tf.gather(table, tokens) + tf.gather(weight("wpe", 16, 8), tf.range(tf.shape(tokens)[1]))
    for layer in ["h0", "h1"]:
        q, k, v = tf.split(norm(h, f"{layer}/ln_1") @ weight(f"{layer}/c_attn", 8, 24), 3, axis=2)
        scores = tf.matmul(q, k, transpose_b=True)
        mask = tf.linalg.band_part(tf.ones_like(scores), -1, 0)
        h += tf.nn.softmax(scores * mask - 1e10 * (1 - mask)) @ v
        h += tf.nn.gelu(norm(h, f"{layer}/ln_2") @ weight(f"{layer}/c_fc", 8, 32), True) @ weight(
            f"{layer}/c_proj", 32, 8
        )
    logits = tf.matmul(norm(h, "ln_f"), table, transpose_b=True)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, 1:], logits[:, :-1]))


def test_the_walks_that_gradient_checkpointing_makes(source):
    loss = small_gpt2(v1.placeholder(tf.int32, (None, None)))
    v1.train.AdamOptimizer().minimize(loss)
    v1.train.Saver()
    variables = v1.trainable_variables()

    graph = gde.Graph(source.as_graph_def())
    backward = gde.get_backward_walk_ops([graph[loss.op.name]], inclusive=True)
    forward = gde.get_forward_walk_ops([graph[v.op.name] for v in variables], inclusive=True, within_ops=backward)

    def closure(ops, step):
        found = set(ops)
        while ops := {other for op in ops for other in step(op)} - found:
            found |= ops
        return found

    upstream = closure([loss.op], lambda op: [t.op for t in op.inputs])
    between = closure([v.op for v in variables], lambda op: {c for t in op.outputs for c in t.consumers()} & upstream)
    assert (set(names(backward)), set(names(forward))) == (set(names(upstream)), set(names(between)))
    for op in source.get_operations():
        assert [(t.name, t.dtype, t.shape.rank) for t in graph[op.name].outputs] == [
            (t.name, t.dtype, t.shape.rank) for t in op.outputs
        ]
    for ours, theirs in zip(graph.to_graph_def(add_shapes=False).node, source.as_graph_def().node, strict=True):
        assert ours == theirs

    with pytest.raises(TypeError, match=r"TensorFlow's own; look up the editor's with graph\['Mean'\]"):
        gde.get_backward_walk_ops([loss.op])
    with pytest.raises(ValueError, match="another graph"):
        gde.get_forward_walk_ops(backward, within_ops=gde.Graph(source).nodes)


def test_selecting(g):
    controls = gde.ControlOutputs(g)
    assert names(gde.filter_ops_from_regex(g, "sum$")) == ["left/sum", "right/sum"]
    assert names(gde.filter_ops_by_optype(g, "Neg")) == ["late"]
    assert names(gde.get_name_scope_ops(g, "left/")) == ["left/sum", "left/factor", "left/out"]
    assert names(gde.filter_ts(g["late"], True)) == ["d:0", "late:0"]
    assert list(map(names, gde.select_ops_and_ts("^a$", "(?#ts)^b", g["c"], graph=g))) == [["a", "c"], ["b:0"]]
    assert names(gde.select_ts("out:", graph=g, positive_filter=lambda t: "left" in t.name)) == ["left/out:0"]
    assert names(gde.get_ops_ios(g["left/sum"], control_ios=controls)) == ["a", "b", "left/out", "late"]
    boundary = gde.compute_boundary_ts([g["d"], g["right/sum"]])
    assert list(map(names, boundary)) == [["c:0"], ["d:0", "right/sum:0"], ["d:0"]]
    assert names(gde.get_within_boundary_ops(g, g["c"], [g["right/out"]], False)) == ["c", "d", "right/sum", "late"]

    assert names(gde.get_forward_walk_ops(g["a:0"], stop_at_ts=g["left/out:0"])) == ["left/sum", "left/out"]
    assert names(gde.get_forward_walk_ops(g["a"], False, control_outputs=controls))[-2:] == ["total", "late"]
    assert names(gde.get_backward_walk_ops(g["late:0"], control_inputs=True)) == ["a", "b", "d", "left/sum", "late"]
    assert names(gde.get_backward_walk_ops(g["late"], within_ops_fn=lambda op: op.op_type != "Const")) == ["late"]
    assert names(gde.get_walks_intersection_ops([g["d"]], [g["right/out"]])) == ["d", "right/sum", "right/out"]
    assert names(gde.get_walks_union_ops([g["left/out"]], [g["late"]])) == ["left/out", "total", "d", "late"]


def test_walks_and_colocations_follow_each_edit(g):
    controls = gde.ControlOutputs(g)
    g["late"].set_control_inputs([g["right/sum"]])
    g["total"].colocation_groups = ("right/sum",)
    g.rename_node("right/sum", "moved")
    assert g["total"].colocation_groups == ("moved",)
    assert controls.get_all() == {g["moved"]: [g["late"]]}
    assert names(gde.get_forward_walk_ops(g["c"], False, control_outputs=controls))[-1] == "late"
    assert "late" not in names(gde.get_forward_walk_ops(g["a"], control_outputs=controls))

    g["right/out"].replace_input(0, g["a:0"])
    g.remove_node_by_name("moved")
    assert (g["late"].control_inputs, controls.get_all()) == ((), {})
    assert names(gde.get_backward_walk_ops(g["right/out"])) == ["a", "right/factor", "right/out"]
    assert run(g, "total:0") == 9


def test_matching(g):
    assert gde.OpMatcher("total").input_ops("left", gde.OpMatcher(gde.op_type("Mul")).input_ops("right", None))(
        g["total"]
    )
    assert not gde.OpMatcher("total").input_ops("right", "left")(g["total"])
    assert gde.OpMatcher("^d$").output_ops(["sum", gde.OpMatcher(True).control_input_ops("left/sum")])(g["d"])
    tree = gde.TreeExpr(
        op="Relu", optional=True, inputs=gde.TreeExpr("top", "Mul", inputs=gde.TreeExpr("below", "Add.*"))
    )
    assert tree.eval_from(g["left/out"]) == {"top": g["left/out"], "below": g["left/sum"]}
    assert tree.eval_from(g["total"]) is None

    seen = []
    g.backwards_breadth_first_visitor(seen.append, [g["total"]], max_depth=1)
    g.breadth_first_visitor(seen.append, [g["d"]], max_depth=1)
    assert names(seen) == ["total", "left/out", "right/out", "d", "right/sum", "late"]


def test_views(g):
    with gde.sgv(gde.get_name_scope_ops(g, "left"), g["c:0"]) as view:
        assert (names(view.inputs), names(view.outputs)) == (["a:0", "b:0", "c:0"], ["left/out:0", "c:0"])
        assert (names(view.connected_inputs), names(view.consumers())) == (["a:0", "b:0"], ["total", "right/sum"])
    remapped = view.remap([1, 0], [0, 0])
    assert (names(remapped.inputs), len(remapped.outputs), len(view.inputs)) == (["b:0", "a:0"], 2, 3)
    assert remapped.remap_default().inputs == view.inputs
    assert len(gde.sgv(g["d"]).remap_outputs_to_consumers().outputs) == 2
    assert names(gde.sgv(g["a"], g["b"]).remap_outputs([1]).remove_unused_ops().ops) == ["b"]
    assert not gde.SubGraphView()


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (gde.swap_inputs, [60, 9, 69]),
        (gde.reroute_inputs, [6, 9, 15]),
        (gde.reroute_outputs, [6, 90, 12]),
        (gde.reroute_ios, [6, 9, 12]),
        (gde.swap_ios, [60, 9, 69]),
    ],
)
def test_rerouting_views(g, edit, expected):
    edit(gde.sgv_scope("left", g), gde.sgv_scope("right", g))
    assert run(g, ["left/out:0", "right/out:0", "total:0", "late:0"]) == [*expected, -20]


def test_rerouting_tensors(g):
    assert gde.swap_ts([g["a:0"]], [g["d:0"]], cannot_modify=[g["late"]]) == 2
    assert run(g, ["left/sum:0", "right/sum:0", "late:0"]) == [22, 11, -20]
    assert gde.reroute_ts(g["b:0"], g["d:0"]) == 2
    assert run(g, ["left/sum:0", "late:0"]) == [4, -2]
    with pytest.raises(ValueError, match="cannot stand in"):
        gde.reroute_ts(gde.make_const(g, "pair", np.ones(2, "float32")).outputs, g["b:0"])

    gde.add_control_inputs(g["late"], g["total"])
    gde.remove_control_inputs(g["late"], g["left/sum"])
    assert g["late"].to_node_def().input == ["b", "^total"]
    with pytest.raises(ValueError, match="already"):
        gde.add_control_inputs(g["late"], g["total"])


def test_detaching_connecting_and_bypassing(g):
    view, inputs, outputs = gde.detach(gde.sgv_scope("left", g), control_ios=gde.ControlOutputs(g))
    assert (names(inputs), names(outputs)) == (["geph__a_0:0", "geph__b_0:0"], ["left/geph__out_0:0"])
    assert (view.inputs, g["late"].control_inputs) == (inputs, ())
    assert run(g, ["left/out:0", "total:0"], dict(zip(names(inputs + outputs), [4, 5, 6]))) == [18, 96]

    gde.connect(gde.sgv(g["c"], g["d"]), view)
    gde.bypass(gde.sgv(g["right/out"], g["right/factor"]))
    assert run(g, ["left/out:0", "total:0"], {outputs[0].name: 6}) == [60, 36]


def test_copying(g):
    copied, info = gde.copy(gde.sgv_scope("left", g), dst_scope="right", src_scope="left")
    assert names(copied.ops) == ["right_1/sum", "right_1/factor", "right_1/out"]
    assert (info.transformed("left/out:0"), info.original(copied.ops[0])) == (copied.outputs[0], g["left/sum"])
    assert run(g, "right_1/out:0", dict(zip(names(copied.inputs), [4, 5]))) == 18

    new = gde.graph_replace({"total": g["total:0"], "kept": [g["c:0"]]}, {g["a:0"]: g["d:0"]})
    assert new["kept"] == [g["c:0"]]
    assert run(g, ["total:0", new["total"].name]) == [96, 134]
    with pytest.raises(ValueError, match="none of the targets"):
        gde.graph_replace(g["c:0"], {g["a:0"]: g["d:0"]})

    def subtract_instead(info, op, inputs):
        def change(node_def):
            node_def.op = node_def.op.replace("AddV2", "Sub")
            return node_def

        return gde.copy_op_handler(info, op, inputs, nodedef_fn=change)

    transformer, other = gde.Transformer(), gde.Graph()
    transformer.transform_op_handler = subtract_instead
    transformer(gde.get_backward_walk_ops(g["total"]), other, "")
    assert run(other, "total:0") == 28


def test_building_node_by_node(g):
    x = gde.make_placeholder(g, "x", tf.float32, (None, 4)).output(0)
    split = g.add_node("split", "Split")
    with pytest.raises(ValueError, match="no outputs yet"):
        _ = split.outputs
    split.add_attr("T", tf.float32)
    split.add_attr("num_split", 2)
    split.set_inputs([gde.make_const(g, "axis", np.int32(1)).output(0), x])
    split.infer_outputs()
    product = gde.make_simple_binary_op(g, "split", "Mul", *split.outputs, uniquify_name=True)
    assert (product.output(0).shape.as_list(), split.get_attr("num_split")) == ([None, 2], 2)

    product.change_op_type("Sub")
    product.colocation_groups = ["x", "late"]
    g.rename_node("x", "features")
    g.remove_node_by_name("late")
    assert run(g, "split_1:0", {"features:0": [[5, 7, 1, 2]]}).tolist() == [[4, 5]]
    with pytest.raises(ValueError, match="reads it"):
        g.remove_node_by_name("axis")
    g.frozen = True
    with pytest.raises(RuntimeError, match="frozen"):
        product.device = "/cpu:0"


def test_an_old_loop_is_copied_and_still_differentiable(source):
    v1.disable_control_flow_v2()
    try:
        x = v1.placeholder(tf.float32, (), "x")
        y = tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * x), (0, x))[1]
        g = gde.Graph(source)
        with g.to_tf_graph().as_default() as graph, v1.Session() as session:
            assert session.run(tf.gradients(*map(graph.get_tensor_by_name, [y.name, x.name])), {"x:0": 2}) == [32]
    finally:
        v1.enable_control_flow_v2()
    (frame,) = g.get_frame_names()
    assert (g.node_to_frame_names(g["while/mul"]), g.node_to_frame_names(g["x"])) == ((frame,), ())
    loop = gde.get_name_scope_ops(g, "while")
    _, info = gde.copy_with_input_replacements(loop, {g["x:0"]: g[y.name]}, dst_scope="again")
    assert run(g, info.transformed(y.name).name, {"x:0": 2}) == 16**4


def test_a_saved_model_keeps_its_variables_and_signature(source, tmp_path):
    x = v1.placeholder(tf.float32, (1, 2), "x")
    y = tf.function(tf.nn.relu)(x * v1.Variable([2.0, -3.0], name="w"))
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"x": x}, {"y": y})

    g = gde.saved_model_to_graph(tmp_path / "old")
    assert g.get_variable_by_name("w:0").trainable
    assert names(g.nodes_iterator(gde.op_type("Relu"), iterate_functions=True)) == ["Relu"]
    assert names(g.to_tf_graph().get_collection("trainable_variables")) == ["w:0"]
    g["mul"].change_op_type("AddV2")
    g.rename_node("x", "features")
    gde.rewrite.change_batch_size(g, 2, [g["features"]])
    g.to_saved_model(tmp_path / "new")
    with pytest.raises(ValueError, match="exists"):
        g.to_saved_model(tmp_path / "new")
    with v1.Session(graph=tf.Graph()) as session:
        signature = v1.saved_model.load(session, ["serve"], str(tmp_path / "new")).signature_def["serving_default"]
        result = session.run(signature.outputs["y"].name, {signature.inputs["x"].name: [[1, 1], [0, 5]]})
    assert result.tolist() == [[3, 0], [2, 2]]


def test_changing_the_batch_size(source):
    x = v1.placeholder(tf.float32, (1, 2, 2), "x")
    tf.concat([tf.reshape(x, (1, 4), "flat"), v1.placeholder(tf.float32, (1, 1), "extra")], 1, "y")
    g = gde.Graph(source)
    flat, before = g["flat:0"], g.to_graph_def()
    with pytest.raises(ValueError, match="batch size to 3"):
        gde.rewrite.change_batch_size(g, 3, [g["x"]])
    assert g.to_graph_def() == before
    gde.rewrite.change_batch_size(g, None, [g["x"], g["extra:0"]])
    assert flat.shape.as_list() == [None, 4]
    assert run(g, "y:0", {"x:0": np.ones((3, 2, 2)), "extra:0": np.ones((3, 1))}).shape == (3, 5)


@pytest.mark.parametrize(
    ("rewrite", "left"), [("fold_batch_norms", 0), ("fold_old_batch_norms", 0), ("fold_batch_norms_up", 1)]
)
def test_folding_batch_norms(source, rng, rewrite, left):
    def positive():
        return rng.uniform(0.5, 3, 3).astype(np.float32)

    x = v1.placeholder(tf.float32, (1, 4, 4, 3), "x")
    h = tf.nn.relu6(tf.nn.conv2d(x, normal(rng, 2, 2, 3, 3), 1, "SAME") * positive() + normal(rng, 3))
    h = tf.nn.depthwise_conv2d(h, normal(rng, 2, 2, 3, 1), [1] * 4, "SAME")
    y = v1.nn.fused_batch_norm(h, *(positive() for _ in range(4)), is_training=False)[0]
    g = gde.Graph(source)
    feeds = {"x:0": normal(rng, 1, 4, 4, 3)}
    expected = run(g, y.name, feeds)
    getattr(gde.rewrite, rewrite)(g)
    assert len(gde.filter_ops_by_optype(g, ["Mul", "FusedBatchNormV3"])) == left
    assert_close(run(g, y.name, feeds), expected, 1e-4)


def test_a_visitor_that_returns_true_ends_the_visit():
    with tf.Graph().as_default() as graph:
        tf.abs(tf.negative(tf.constant(1.0, name="a"), name="b"), name="c")
    g = gde.Graph(graph.as_graph_def())
    for visit, first in [(g.breadth_first_visitor, "a"), (g.backwards_breadth_first_visitor, "c")]:
        seen = []
        assert visit(lambda node, seen=seen: seen.append(node.name) or len(seen) == 2, [g[first]]) is True
        assert seen == [first, "b"]
        assert visit(lambda node: None, [g[first]]) is False


def test_a_function_is_edited_and_visited(source):
    @tf.function
    def inner(v):
        return tf.split(v * tf.constant(2.0, name="factor"), 2)[1]

    tf.identity(tf.function(lambda v: -inner(v))(tf.constant([1.0, 3.0], name="x")), "y")
    g = gde.Graph(source)
    (factor,) = g.nodes_iterator(lambda node: node.name == "factor", iterate_functions=True)
    body = factor.graph
    body["mul"].replace_input(1, gde.make_identity(body, "copy", body["v:0"]).output(0))
    assert run(g, "y:0") == [-9]

    seen = []
    g.breadth_first_visitor(seen.append, [g["x"]], iterate_functions=True)
    assert [name for name in names(seen) if name in ("x", "split", "Neg", "y")] == ["x", "split", "Neg", "y"]
    seen.clear()
    g.backwards_breadth_first_visitor(seen.append, [body["mul"]], escape_functions=True)
    assert names(seen) == ["mul", "copy", "PartitionedCall", "PartitionedCall", "x"]


def test_batch_norms_are_folded_across_concatenations_and_dilations(source, rng):
    x = tf.constant(normal(rng, 1, 6, 6, 2))
    halves = [tf.nn.conv2d(half, normal(rng, 1, 1, 2, 1), 1, "SAME") for half in tf.split(x, 2, 1)]
    parts = [tf.nn.atrous_conv2d(x, normal(rng, 3, 3, 2, 2), 2, "SAME"), tf.concat(halves, 1)]
    statistics = [abs(normal(rng, 3)) for _ in range(4)]
    tf.identity(v1.nn.fused_batch_norm(tf.concat(parts, -1), *statistics, is_training=False)[0], "y")
    g = gde.Graph(source)
    expected = run(g, "y:0")
    gde.rewrite.fold_old_batch_norms(g)
    assert gde.filter_ops_by_optype(g, ["FusedBatchNormV3", "Mul"]) == []
    assert_close(run(g, "y:0"), expected, 1e-4)
