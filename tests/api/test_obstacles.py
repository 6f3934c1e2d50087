"""`obstacles` lists what stops a model's outputs, and nothing else."""

import numpy as np
import pytest

import regraft as rg
from support import tf_models
from support.models import load_onnx
from support.tf_models import tf, v1

X = np.float32([2, 3])


def saved(function, folder, shape=(None,)):
    module = tf.Module()
    module.gain = tf.Variable(2.0)
    module.f = tf.function(lambda x: {"y": function(x * module.gain)}, input_signature=[tf.TensorSpec(shape, name="x")])
    module.other = tf.function(lambda x: tf.math.zeta(x, x), input_signature=[tf.TensorSpec(shape)])
    tf.saved_model.save(module, folder, signatures={"serving_default": module.f, "other": module.other})
    return rg.load(folder)


def asserted(x):
    tf.debugging.assert_greater(x, 0.0, message="positive")
    return x


def through_text(x):
    return tf.strings.to_number(tf.as_string(x))


@pytest.mark.parametrize("shape", [(None,), None])
@pytest.mark.parametrize(
    ("function", "culprits"),
    [
        (tf.tanh, []),
        (asserted, []),
        (lambda x: tf.nn.softmax(tf.squeeze(x)), []),
        (lambda x: tf.raw_ops.Sum(input=x, axis=tf.rank(x) - 1), []),
        (lambda x: tf.math.polygamma(1.0, tf.math.zeta(x, 2.0)), ["Zeta", "Polygamma"]),
        (lambda x: tf.cond(x[0] > 0, lambda: tf.math.zeta(x, 2.0), lambda: x), ["Zeta"]),
        (lambda x: tf.cast(tf.raw_ops.Cast(x=x, DstT=tf.qint8), tf.float32), ["Cast"]),
        (lambda x: tf.raw_ops.GatherNd(params=x, indices=[[0]], bad_indices_policy="IGNORE"), ["GatherNd"]),
        (through_text, ["AsString", "StringToNumber"]),
    ],
)
def test_a_saved_model_has_obstacles_just_if_it_does_not_run(function, culprits, shape, tmp_path):
    g = saved(function, tmp_path, shape)
    found = [f"({node.op}) {reason}" for node, reason in g.obstacles()]
    assert len(found) == len(culprits), found
    assert all(f"({op})" in line for op, line in zip(culprits, found)), found
    if culprits:
        with pytest.raises(rg.Error):
            g.run("y", {"x": X})
    else:
        np.testing.assert_allclose(g.run("y", {"x": X}), function(2 * X), 1e-6)


def test_a_node_of_many_inputs_without_a_rank_is_not_tried_for_every_combination():
    with tf_models.building() as session:
        tf.concat([v1.placeholder("float32", None) for _ in range(20)], 0)
    assert rg.load(session.graph_def).obstacles() == []


def test_the_saver_and_the_summaries_of_a_checkpoint_are_none(tmp_path):
    with tf_models.building() as session:
        y = tf.multiply(v1.placeholder("float32", [2], "x"), v1.Variable(X), "y")
        v1.summary.histogram("values", y)
        session.run(v1.global_variables_initializer())
        v1.train.Saver(sharded=True).save(session, str(tmp_path / "model"))
    g = rg.load(tmp_path / "model.meta")
    assert g.obstacles() == []


@pytest.mark.parametrize(
    ("body", "culprits"),
    [
        ("unread = acme.Mystery(x) y = Neg(x)", []),
        ("text = Cast<to=8>(x) y = Cast<to=1>(text)", ["Cast"]),
        ("three = Constant<value=float[3]{1, 2, 3}>() y = Add(x, three)", ["Add"]),
        ("y = Softmax<colour=1>(x)", ["Softmax"]),
        (
            """no = Constant<value=bool{0}>() y = If(no) <then_branch = a () => (float[2] z) { z = acme.Mystery(x) },
                                                          else_branch = b () => (float[2] w) { w = Neg(x) }>""",
            [],
        ),
    ],
)
def test_an_onnx_model(body, culprits):
    g = load_onnx(f"g (float[2] x) => (float[2] y) {{ {body} }}")
    assert [node.op for node, _ in g.obstacles()] == culprits
    if not culprits:
        np.testing.assert_array_equal(g.run("y", {"x": X}), -X)
