"""Building models with TensorFlow, which is also their oracle, and loading them into regraft."""

import contextlib

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.ops import control_flow_util

import regraft as rg
from support.compare import assert_close

v1 = tf.compat.v1
tf.get_logger().setLevel("ERROR")


def new_session(graph=None):
    """A session that runs the graph as it is written, which for small graphs is much the quickest."""
    config = v1.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return v1.Session(graph=graph, config=config)


@contextlib.contextmanager
def building(control_flow=1):
    """A session on a new default graph, whose loops and conds are frames (1) or functions (2)."""
    before = control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = control_flow == 2
    try:
        with tf.Graph().as_default() as graph, new_session(graph) as session:
            yield session
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = before


def save(session, folder, **saver_options):
    """Initialises the variables, and writes a MetaGraphDef with its checkpoint. Returns the path of the former."""
    session.run(v1.global_variables_initializer())
    v1.train.Saver(**saver_options).save(session, str(folder / "model"))
    return folder / "model.meta"


def load(session, folder):
    """The session's graph in regraft: with a checkpoint if it has variables, and otherwise from its nodes alone."""
    if v1.global_variables():
        return rg.load(save(session, folder))
    return load_graph_def(session.graph.as_graph_def(), folder)


def load_graph_def(graph_def, folder, **options):
    (folder / "model.pb").write_bytes(graph_def.SerializeToString())
    return rg.load(folder / "model.pb", **options)


def read_graph_def(path):
    if path.suffix == ".pbtxt":
        return text_format.Parse(path.read_text(), v1.GraphDef())
    return v1.GraphDef.FromString(path.read_bytes())


def read_meta_graph(path):
    if path.is_dir():
        return saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0]
    return v1.MetaGraphDef.FromString(path.read_bytes())


def open_in_session(path):
    """A session on the file, and a function from the keys of its interface to its tensors."""
    with tf.Graph().as_default() as graph:
        session = new_session(graph)
        if path.suffix in (".pb", ".pbtxt"):
            tf.import_graph_def(read_graph_def(path), name="")
            return session, lambda key: graph.get_tensor_by_name(f"{key}:0")
        if path.is_dir():
            v1.saved_model.loader.load(session, ["serve"], str(path))
        elif saver := v1.train.import_meta_graph(str(path)):
            saver.restore(session, str(path.with_suffix("")))
    signature = read_meta_graph(path).signature_def["serving_default"]
    names = {key: info.name for key, info in [*signature.inputs.items(), *signature.outputs.items()]}
    return session, lambda key: graph.get_tensor_by_name(names.get(key, f"{key}:0"))


def run_in_tensorflow(path, outputs, **feeds):
    session, tensor = open_in_session(path)
    return session.run([tensor(key) for key in outputs], {tensor(key): value for key, value in feeds.items()})


def by_name(feeds):
    return {tensor.name: value for tensor, value in feeds.items()}


def assert_runs_alike(session, graph, fetches, feeds=None, tolerance=None):
    """Runs TensorFlow's tensors in both libraries."""
    feeds = feeds or {}
    actual = graph.run([fetch.name for fetch in fetches], by_name(feeds))
    for got, expected in zip(actual, session.run(fetches, feeds), strict=True):
        assert_close(got, expected, tolerance)


def assert_same_state(session, graph, tolerance=None):
    for each in v1.global_variables():
        assert_close(graph[each.name].value, session.run(each), tolerance)


def dense_gradients(y, xs):
    return [tf.convert_to_tensor(gradient) for gradient in tf.gradients(y, xs, unconnected_gradients="zero")]


def run_gradients(graph, y, xs, feeds):
    """regraft's gradients, with zeros where there is no path."""
    gradients = graph.gradients(y, xs)
    return graph.run([rg.ops.zeros_like(x) if g is None else g for g, x in zip(gradients, xs)], feeds)


class Nest:
    """A random program of loops and conds within each other, from a [batch, 3] matrix to another."""

    def __init__(self, seed, depth):
        self.rng = np.random.default_rng(seed)
        self.run = self.draw(depth)

    def __call__(self, x, weight, count):
        return self.run(x, (tf.reduce_mean(x, axis=0), weight, count))

    def draw(self, depth):
        if depth == 0:
            return self.step()
        kinds = [self.cond, self.case, self.counted_loop, self.converging_loop, self.map, self.scan, self.sequence]
        return kinds[self.rng.integers(len(kinds))](
            lambda: self.draw(depth - 1 - (depth > 1 and self.rng.random() < 0.3))
        )

    def step(self):
        scale = self.rng.uniform(0.5, 1.5)
        steps = [
            lambda h, outer: tf.tanh(h @ outer[1] * scale + outer[0]),
            lambda h, outer: tf.sin(h * scale) * outer[0] + h * 0.5,
            lambda h, outer: h * tf.sigmoid(h @ outer[1]),
            lambda h, outer: h,
        ]
        return steps[self.rng.choice(len(steps), p=[0.35, 0.3, 0.25, 0.1])]

    def sequence(self, inner):
        first, second = inner(), inner()
        return lambda h, outer: second(first(h, outer), outer)

    def cond(self, inner):
        first, second, limit = inner(), inner(), self.rng.normal() * 0.3
        return lambda h, outer: tf.cond(tf.reduce_sum(h) > limit, lambda: first(h, outer), lambda: second(h, outer))

    def case(self, inner):
        first, second, third = inner(), self.step(), self.step()

        def run(h, outer):
            branches = [(outer[2] > 1, lambda: first(h, outer)), (h[0, 0] > 0, lambda: second(h, outer))]
            return tf.case(branches, lambda: third(h, outer))

        return run

    def counted_loop(self, inner):
        body = inner()

        def run(h, outer):
            # An inner loop counts to the iteration number of this one, so it also makes no iterations at all.
            def iteration(i, h):
                return i + 1, tf.ensure_shape(body(h, (*outer[:2], i)), h.shape)

            return tf.while_loop(lambda i, h: i < outer[2], iteration, [tf.constant(0), h])[1]

        return run

    def converging_loop(self, inner):
        body = inner()

        def run(h, outer):
            def iteration(size, h):
                return [size * tf.sigmoid(tf.reduce_mean(h)), tf.ensure_shape(body(h, outer), h.shape) + size]

            return tf.while_loop(
                lambda size, h: size > 0.3, iteration, [tf.ones([], h.dtype), h], maximum_iterations=3
            )[1]

        return run

    def map(self, inner):
        body = inner()
        return lambda h, outer: tf.map_fn(lambda row: body(row[None], outer)[0], h)

    def scan(self, inner):
        body = inner()

        def run(h, outer):
            return tf.scan(lambda state, row: tf.reshape(body((state + row)[None], outer), [3]), h, outer[0])

        return run
