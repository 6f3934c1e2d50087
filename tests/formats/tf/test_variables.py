"""Assignments, the order that control edges give them, and the steps of TensorFlow's optimizers."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.tf_models import assert_runs_alike, assert_same_state, building, by_name, load, load_graph_def, v1

both_kinds = pytest.mark.parametrize("resource", [False, True])


def variable(value, resource=True, name=None):
    return v1.Variable(value, use_resource=resource, name=name)


@both_kinds
def test_a_read_sees_the_assignments_that_it_waits_for(resource, tmp_path):
    with building() as session:
        v = variable([1.0, 2.0], resource)
        before = v * 1
        with tf.control_dependencies([before]):
            first = v.assign_add([10.0, 10.0])
        with tf.control_dependencies([first]):
            between = v.read_value() * 1
        with tf.control_dependencies([between]):
            second = v.assign(between * 2)
        with tf.control_dependencies([second]):
            after = v + 0
        graph = load(session, tmp_path)
        for _ in range(2):
            assert_runs_alike(session, graph, [before, between, after])
            assert_same_state(session, graph)
        assert_runs_alike(session, graph, [before])
        assert_same_state(session, graph)


@both_kinds
def test_unordered_assignments_all_happen_and_unordered_reads_see_none(resource, tmp_path):
    with building() as session:
        v = variable(1.0, resource, "v")
        tf.group(v.assign_add(10.0), v.assign_sub(3.0), name="step")
        tf.multiply(v, 2, name="y")
        graph = load(session, tmp_path)
    assert graph.run([graph.node("step"), "y"])[1] == 2
    assert graph["v"].value == 8


@pytest.mark.parametrize(("control_flow", "resource"), [(1, False), (1, True), (2, True)])
def test_variables_are_carried_through_loops_and_branches(control_flow, resource, tmp_path):
    with building(control_flow) as session:
        total, tests = variable(1.0, resource), variable(0, resource)
        count = v1.placeholder("int32", [])

        def condition(i, seen):
            with tf.control_dependencies([tests.assign_add(1)]):
                return i < count

        def iteration(i, seen):
            with tf.control_dependencies([seen]):
                changed = tf.cond(i % 3 > 0, lambda: total.assign_add(seen) * 1, lambda: tf.constant(0.0))
            with tf.control_dependencies([changed]):
                return i + 1, total.read_value() * 0.5

        seen = tf.while_loop(condition, iteration, [0, 1.0], parallel_iterations=1)[1]
        with tf.control_dependencies([seen]):
            after = total.read_value() * 1
        graph = load(session, tmp_path)
        for iterations in [5, 0, 2]:
            assert_runs_alike(session, graph, [seen, after], {count: iterations})
            assert_same_state(session, graph)


def test_a_saved_function_keeps_its_state(tmp_path):
    class Counter(tf.Module):
        def __init__(self):
            self.total = tf.Variable([1.0, 2.0], name="total")

        @tf.function
        def add(self, x):
            self.total.assign_add(x)

        @tf.function(input_signature=[tf.TensorSpec([2])])
        def __call__(self, x):
            before = self.total.read_value()
            for i in tf.range(3):
                if i > 0:
                    self.add(x * self.total)
            return {"before": before, "after": self.total * 1}

    counter = Counter()
    tf.saved_model.save(counter, tmp_path, counter.__call__)
    graph = rg.load(tmp_path)
    for x in np.float32([[1, 2], [0.5, -1]]):
        actual = graph.run(dict(graph.outputs), {"x": x})
        for name, expected in counter(x).items():
            assert_close(actual[name], expected.numpy())
    assert_close(graph["total"].value, counter.total.numpy())


def test_the_gradient_of_a_read_goes_to_the_variable_and_not_to_what_was_assigned(tmp_path):
    with building() as session:
        v, x = variable(2.0, name="v"), v1.placeholder("float32", [], "x")
        with tf.control_dependencies([v.assign(x * 3)]):
            y = tf.multiply(tf.square(v), x, name="y")
        graph = load(session, tmp_path)
        expected = session.run(tf.gradients(y, [v, x]), {x: 5})
    assert graph.run(graph.gradients("y", ["v", "x"]), {"x": 5}) == expected


@pytest.mark.parametrize("place", ["beside", "branch", "loop"])
def test_the_gradient_against_a_snapshot_has_its_reads_after_an_assignment_and_no_others(place, tmp_path):
    with building() as session:
        v, x = variable(2.0, False, "v"), v1.placeholder("float32", [], "x")
        reference, snapshot = v.op.outputs[0], v.value()
        # Assigning the same value keeps TensorFlow's result from depending on which buffers it shares.
        change = {
            "beside": lambda: v1.assign_add(reference, 0.0),
            "branch": lambda: tf.cond(x > 0, lambda: snapshot * v1.assign_add(reference, 0.0), lambda: x),
            "loop": lambda: tf.while_loop(
                lambda h: h < 9, lambda h: [h + snapshot * v1.assign_add(reference, 0.0)], [x]
            )[0],
        }[place]()
        before = snapshot * 3
        with tf.control_dependencies([change, before]):
            y = tf.add_n([before, tf.square(snapshot) * x, tf.sin(reference)], name="y")
        graph = load(session, tmp_path)
        expected = session.run(tf.gradients(y, [snapshot, reference]), {x: 5})
    assert_close(np.array(graph.run(graph.gradients("y", ["v/read", "v"]), {"x": 5})), np.array(expected))


@both_kinds
def test_partial_assignments(resource, rng, tmp_path):
    with building() as session:
        rows, updates = [2, 0, 2], tf.constant(rng.uniform(1, 2, (3, 2)))
        changes = [
            *(lambda v, f=f: f(v, rows, updates) for f in [v1.scatter_add, v1.scatter_sub, v1.scatter_mul]),
            *(lambda v, f=f: f(v, rows, updates) for f in [v1.scatter_div, v1.scatter_min, v1.scatter_max]),
            lambda v: v1.scatter_update(v, [3, 1], updates[:2]),
            lambda v: v1.scatter_add(v, [3, 1], updates[0, 0]),
            *(
                lambda v, f=f: f(v, [[0, 1], [3, 0]], updates[0])
                for f in [v1.scatter_nd_update, v1.scatter_nd_add, v1.scatter_nd_sub]
            ),
            lambda v: v[1::2, 0].assign(updates[1]),
        ]
        fetches = [tf.convert_to_tensor(f(variable(rng.uniform(1, 2, (4, 2)), resource))) for f in changes]
        graph = load(session, tmp_path)
        assert_runs_alike(session, graph, fetches)
        assert_same_state(session, graph)


OPTIMIZERS = [
    lambda: v1.train.GradientDescentOptimizer(0.1),
    lambda: v1.train.MomentumOptimizer(0.1, 0.8),
    lambda: v1.train.MomentumOptimizer(0.1, 0.8, use_nesterov=True),
    lambda: v1.train.AdagradOptimizer(0.1),
    lambda: v1.train.AdadeltaOptimizer(0.5, epsilon=0.01),
    lambda: v1.train.RMSPropOptimizer(0.1, momentum=0.5),
    lambda: v1.train.RMSPropOptimizer(0.1, momentum=0.5, centered=True),
    lambda: v1.train.AdamOptimizer(0.1),
    lambda: v1.train.FtrlOptimizer(0.1, l1_regularization_strength=0.3, l2_regularization_strength=0.1),
    lambda: v1.train.FtrlOptimizer(0.1, -0.7, l2_shrinkage_regularization_strength=0.2),
]


@both_kinds
def test_a_files_own_training_step(resource, rng, tmp_path):
    with building() as session:
        ids = v1.placeholder("int32", [None])
        losses, steps = [], []
        for optimizer in OPTIMIZERS:
            table, dense = variable(rng.normal(size=(5, 3)), resource), variable(rng.normal(size=(3, 2)), resource)
            losses.append(tf.reduce_sum(tf.tanh(tf.gather(table, ids) @ dense)))
            with tf.control_dependencies([losses[-1]]):
                gradients = [
                    tf.identity(g) if isinstance(g, tf.Tensor) else g for g in tf.gradients(losses[-1], [table, dense])
                ]
            with tf.control_dependencies([gradients[0].values, gradients[1]]):
                steps.append(optimizer().apply_gradients(zip(gradients, [table, dense])))
        step = tf.group(steps)
        graph = load(session, tmp_path)
        assert len(graph.weights) == 2 * len(OPTIMIZERS)
        for batch in [[0, 3, 0], [1, 2, 3], [4, 4, 0]]:
            actual = graph.run([graph.node(step.name), [loss.name for loss in losses]], by_name({ids: batch}))[1]
            assert_close(np.array(actual), np.array(session.run([step, losses], {ids: batch})[1]), 1e-9)
        assert_same_state(session, graph, 1e-9)


def test_a_variable_without_a_value_is_an_error_only_where_it_is_read(tmp_path):
    with building() as session:
        x = v1.placeholder("float32", [], "x")
        tf.multiply(x, variable(2.0, False, "v"), name="y")
        tf.negative(x, name="aside")
        graph = load_graph_def(session.graph.as_graph_def(), tmp_path)
    assert graph.run("aside", {"x": 1}) == -1
    with pytest.raises(rg.Error, match="'v'.*has no value.*'checkpoint'"):
        graph.run("y", {"x": 1})


def test_a_fed_variable_cannot_be_assigned(tmp_path):
    with building() as session:
        v1.assign_add(variable(2.0, False, "v"), 1.0, name="step")
        graph = load(session, tmp_path)
    with pytest.raises(rg.Error, match="'step'.*cannot be changed"):
        graph.run("step", {"v": 5})
    assert graph["v"].value == 2
