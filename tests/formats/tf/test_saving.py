"""Files that regraft writes, opened and run by TensorFlow."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

import regraft as rg
from support import assert_close
from support.models import load_onnx
from support.tf_models import (
    Nest,
    building,
    dense_gradients,
    load,
    open_in_session,
    read_graph_def,
    read_meta_graph,
    run_in_tensorflow,
    save,
    v1,
)

PATHS = ["model.pb", "model.pbtxt", "model.meta", "saved"]


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def layer(rng):
    """A graph of core ops, and the same in NumPy."""
    weight, bias = rng.normal(size=(3, 2)).astype("f4"), rng.normal(size=2).astype("f4")
    graph = rg.Graph()
    x = graph.input("x", (None, 3))
    graph.outputs["y"] = rg.ops.tanh(x @ graph.variable("dense/w", weight) + graph.variable("b", bias, trainable=False))
    return graph, lambda x: np.tanh(x @ weight + bias)


@pytest.mark.parametrize("path", PATHS)
def test_every_format_is_the_same_bytes_each_time_and_runs_in_both(path, layer, rng, tmp_path):
    graph, reference = layer
    for folder in ["first", "second"]:
        (tmp_path / folder).mkdir()
        graph.save(tmp_path / folder / path)
    assert files_of(tmp_path / "first") == files_of(tmp_path / "second")
    x = rng.normal(size=(5, 3)).astype("f4")
    assert_close(run_in_tensorflow(tmp_path / "first" / path, ["y"], x=x)[0], reference(x))
    again = rg.load(tmp_path / "first" / path)
    assert (list(again.inputs), list(again.outputs)) == (["x"], ["y"])
    assert list(again.weights) == ["dense/w"]
    assert_close(again.run("y", {"x": x}), reference(x))


def test_a_saved_model_can_be_trained_in_both_versions(layer, rng, tmp_path):
    graph, reference = layer
    graph.save(tmp_path / "saved", inputs={"input.1": graph["x"]}, outputs={"out:0": graph["y"]})
    x = rng.normal(size=(5, 3)).astype("f4")
    expected = x.T @ (1 - reference(x) ** 2)
    loaded = tf.saved_model.load(tmp_path / "saved")
    assert [each.name for each in loaded.variables] == ["dense/w:0", "b:0"]
    with tf.GradientTape() as tape:
        y = loaded.signatures["serving_default"](**{"input.1": tf.constant(x)})["out:0"]
    (gradient,) = tape.gradient(y, list(loaded.trainable_variables))
    assert_close(gradient.numpy(), expected)

    session, tensor = open_in_session(tmp_path / "saved")
    with session.graph.as_default():
        (gradient,) = tf.gradients(tensor("out:0"), v1.trainable_variables())
    assert_close(session.run(gradient, {tensor("input.1"): x}), expected)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("path", ["model.pb", "saved"])
def test_nests_and_their_backward_passes(path, seed, rng, tmp_path):
    with building(1 + seed % 2) as session:
        x, count = v1.placeholder("float64", [None, 3], "x"), v1.placeholder("int32", [], "n")
        weight = v1.Variable(rng.normal(size=(3, 3)) * 0.7, name="w")
        y = tf.identity(Nest(200 + seed, depth=2)(x, weight, count) @ weight, name="y")
        fetches = [y, *dense_gradients(y, [x, weight])]
        graph = load(session, tmp_path)
        outputs = dict(zip(["y", "dx", "dw"], [graph["y"], *graph.gradients("y", ["x", "w"])]))
        graph.save(tmp_path / path, inputs={"x": "x", "n": "n"}, outputs=outputs)
        saved, tensor = open_in_session(tmp_path / path)
        for iterations in [0, 3]:
            value = rng.normal(size=(2, 3))
            actual = saved.run([tensor(key) for key in outputs], {tensor("x"): value, tensor("n"): iterations})
            for got, expected in zip(actual, session.run(fetches, {x: value, count: iterations})):
                assert_close(got, expected, 1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_tensorflow_differentiates_the_loops_that_we_write(seed, rng, tmp_path):
    nest, x, weight = Nest(300 + seed, depth=2), rng.normal(size=(2, 3)), rng.normal(size=(3, 3)) * 0.7
    with building() as session:
        variable = v1.Variable(weight)
        tf.identity(nest(v1.placeholder("float64", [None, 3], "x"), variable, tf.constant(3)) @ variable, name="y")
        load(session, tmp_path).save(tmp_path / "saved")
    loaded = tf.saved_model.load(tmp_path / "saved")
    sources = [tf.constant(x), loaded.trainable_variables[0]]

    # A persistent tape would have TensorFlow build every higher derivative of the loops, which takes many minutes.
    def with_gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = function()
        return [y, *tape.gradient(y, sources)]

    ours = with_gradients(lambda: loaded.signatures["serving_default"](sources[0])["y"])
    for actual, expected in zip(ours, with_gradients(lambda: nest(*sources, tf.constant(3)) @ sources[1])):
        assert_close(tf.convert_to_tensor(actual).numpy(), tf.convert_to_tensor(expected).numpy(), 1e-9)


def test_layers_become_tensorflows_own_ops(rng, tmp_path):
    source = """g (float[n, 2, 5, 5] x) => (float[n, 3, 3, 3] y) {
        h = Conv(x, w)
        k = BatchNormalization(h, scale, bias, mean, var)
        y = Softmax<axis=1>(k)
    }"""
    arrays = {name: rng.uniform(0.5, 2, 3).astype("f") for name in ["scale", "bias", "mean", "var"]}
    arrays["w"] = rng.normal(size=(3, 2, 3, 3)).astype("f")
    load_onnx(source, **arrays).save(tmp_path / "saved")
    function, _ = read_meta_graph(tmp_path / "saved").graph_def.library.function
    ops = [node.op for node in function.node_def if node.op not in ("Const", "ReadVariableOp", "Identity")]
    assert ops == ["Transpose", "Conv2D", "FusedBatchNormV3", "Softmax", "Transpose"]

    loaded, x = tf.saved_model.load(tmp_path / "saved"), rng.normal(size=(2, 2, 5, 5)).astype("f")
    (scale,) = [each for each in loaded.trainable_variables if each.name == "scale:0"]
    with tf.GradientTape(persistent=True) as tape:
        y = loaded.signatures["serving_default"](tf.constant(x))["y"][:, 0]
        h = tf.nn.conv2d(x.transpose(0, 2, 3, 1), arrays["w"].transpose(2, 3, 1, 0), 1, "VALID")
        normal = tf.nn.batch_normalization(h, arrays["mean"], arrays["var"], arrays["bias"], scale, 1e-5)
        expected = tf.nn.softmax(normal)[..., 0]
    assert_close(y.numpy(), expected.numpy())
    assert_close(tape.gradient(y, scale).numpy(), tape.gradient(expected, scale).numpy())


def test_a_branch_that_fails_fails_in_tensorflow(tmp_path):
    with building() as session:
        x = v1.placeholder("float32", [2], "x")

        def checked():
            with tf.control_dependencies([tf.Assert(x[1] > 0, ["not positive"])]):
                return tf.sqrt(x)

        tf.identity(tf.cond(x[0] > 0, checked, lambda: x), name="y")
        load(session, tmp_path).save(tmp_path / "saved")
    assert_close(run_in_tensorflow(tmp_path / "saved", ["y"], x=[4, 9])[0], np.float32([2, 3]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        run_in_tensorflow(tmp_path / "saved", ["y"], x=[4, -9])


def build_with_unknown_op(resource):
    x = v1.placeholder("float32", [None], "x")
    scale = v1.Variable([2.0], name="scale", use_resource=resource)
    h = tf.while_loop(lambda i, h: i < 3, lambda i, h: [i + 1, h * scale + [1.0]], [0, x])[1]
    y = tf.math.zeta(tf.cond(x[0] > 0, lambda: h + scale, lambda: -h), 1.0, name="y")
    v1.add_to_collection("train_op", v1.assign_add(scale, [1.0]).op if resource else v1.assign_add(scale, [1.0]))
    return x, y


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_tensorflows_own_nodes_are_kept(path, resource, tmp_path):
    with building() as session:
        x, y = build_with_unknown_op(resource)
        graph = load(session, tmp_path)
        expected = session.run(y, {x: [0.5, 0.25]})
    (tmp_path / "out").mkdir()
    # The keys are the names of other nodes.
    graph.save(tmp_path / "out" / path, inputs={"y": "x"}, outputs={"x": "y"})
    assert_close(run_in_tensorflow(tmp_path / "out" / path, ["x"], y=[0.5, 0.25])[0], expected)
    ops = {node.op for node in rg.load(tmp_path / "out" / path).nodes}
    assert {"Zeta", "Enter"} <= ops
    assert bool({"VariableV2", "VarHandleOp", "ReadVariableOp"} & ops) == (not path.startswith("model.pb"))


def test_an_unedited_model_is_the_same_model_with_new_weights(tmp_path):
    with building() as session:
        build_with_unknown_op(False)
        v1.get_variable("parts", [6, 2], partitioner=v1.fixed_size_partitioner(3), use_resource=False)
        v1.Variable("text", name="label", use_resource=False)
        meta = save(session, tmp_path)
        graph_def = session.graph.as_graph_def()
    before, parts = read_meta_graph(meta), tf.train.load_variable(str(tmp_path / "model"), "parts")
    graph = rg.load(meta)
    graph.assign("scale", [7])
    graph.save(meta)
    assert read_meta_graph(meta) == before
    session, tensor = open_in_session(meta)
    assert session.run([tensor("scale/read"), tensor("label/read")]) == [7, b"text"]
    assert_close(session.run(tensor("parts/part_1/read")), parts[2:4])

    (tmp_path / "graph.pb").write_bytes(graph_def.SerializeToString())
    rg.load(tmp_path / "graph.pb").save(tmp_path / "graph.pb")
    assert read_graph_def(tmp_path / "graph.pb") == graph_def


@pytest.mark.parametrize("source", ["model.pb", "model.meta"])
@pytest.mark.parametrize("path", PATHS)
def test_edited_attributes_are_saved(path, source, tmp_path):
    with building() as session:
        x = v1.placeholder("float32", [None], "x")
        tf.cumsum(tf.nn.leaky_relu(x, 0.5, "leak"), reverse=True, name="y")
        (tmp_path / "model.pb").write_bytes(session.graph.as_graph_def(add_shapes=True).SerializeToString())
        v1.train.export_meta_graph(str(tmp_path / "model.meta"))
    (tmp_path / "out").mkdir()
    for edit, expected in [
        (lambda graph: graph.set_attr(graph.node("leak"), "alpha", 0.25), [1, 2]),
        (lambda graph: graph.remove_attr(graph.node("y"), "reverse"), [-2, 0]),
    ]:
        graph = rg.load(tmp_path / source)
        edit(graph)
        graph.save(tmp_path / "out" / path)
        assert run_in_tensorflow(tmp_path / "out" / path, ["y"], x=[-4, 2])[0].tolist() == expected


def save_module(folder, factor):
    class Scale(tf.Module):
        def __init__(self):
            self.factor = tf.Variable(factor, name="factor")
            (folder.parent / "words.txt").write_text("words")
            self.asset = tf.saved_model.Asset(folder.parent / "words.txt")

        @tf.function(input_signature=[tf.TensorSpec([None])])
        def __call__(self, x):
            return tf.map_fn(lambda element: element * self.factor, x)

    module = Scale()
    tf.saved_model.save(module, folder, module.__call__)
    return rg.load(folder)


def test_an_unedited_saved_module_keeps_its_objects_and_assets(tmp_path):
    graph = save_module(tmp_path / "saved", 2.0)
    before = read_meta_graph(tmp_path / "saved")
    graph.assign("factor", 5)
    graph.save(tmp_path / "saved")
    assert read_meta_graph(tmp_path / "saved") == before
    loaded = tf.saved_model.load(tmp_path / "saved")
    assert loaded(tf.constant([3.0])) == 15
    assert tf.io.read_file(loaded.asset) == b"words"


@pytest.mark.parametrize("path", PATHS)
def test_functions_of_one_name_from_two_files_stay_apart(path, tmp_path):
    graph = rg.Graph()
    first = graph.graft(save_module(tmp_path / "a", 2.0), {"x": graph.input("x", (None,)) + 1}, scope="a")
    pb = tmp_path / "a/saved_model.pb"
    pb.write_bytes(pb.read_bytes().replace(b"\x12\x03Mul", b"\x12\x03Sub"))
    second = graph.graft(rg.load(tmp_path / "a"), {"x": first["output_0"]}, scope="b")
    graph.save(tmp_path / path, outputs={"y": second["output_0"]})
    assert run_in_tensorflow(tmp_path / path, ["y"], x=[3])[0] == (3 + 1) * 2 - 2


def build_scoped_loop(outer):
    with tf.name_scope("export"):
        x = v1.placeholder("float32", [], "x")
        variable = v1.Variable(0.5, name="var", use_resource=False)

        def iteration(i, h):
            inner = tf.while_loop(lambda k, h: k < i, lambda k, h: [k + 1, tf.sin(h) * x], [0, h])[1]
            return i + 1, tf.cond(i > 1, lambda: inner * variable, lambda: inner + outer)

        return x, variable, tf.identity(tf.while_loop(lambda i, h: i < 4, iteration, [0, x])[1], name="output")


def test_scopes_survive_loops(tmp_path):
    with building() as session:
        x, variable, y = build_scoped_loop(1.5)
        load(session, tmp_path).save(tmp_path / "first.meta", scope="export")
        expected = session.run(tf.gradients(y, [x, variable]), {x: 0.7})
    graph = rg.Graph()
    graph.graft(rg.load(tmp_path / "first.meta"), scope="import")
    graph.graft(rg.load(tmp_path / "first.meta"), scope="other")
    graph.save(tmp_path / "second.meta", scope="import")
    first, second = read_meta_graph(tmp_path / "first.meta"), read_meta_graph(tmp_path / "second.meta")
    assert first.graph_def == second.graph_def
    assert dict(first.collection_def) == dict(second.collection_def)
    assert {"while_context", "variables", "trainable_variables"} <= set(first.collection_def)

    graph.save(tmp_path / "whole.meta")
    for path, prefix in [("first.meta", ""), ("whole.meta", "import/"), ("whole.meta", "other/")]:
        session, tensor = open_in_session(tmp_path / path)
        with session.graph.as_default():
            gradients = tf.gradients(tensor(prefix + "output"), [tensor(prefix + "x"), tensor(prefix + "var")])
        assert session.run(gradients, {tensor(prefix + "x"): 0.7}) == expected


def test_tensors_from_outside_the_scope_become_unbound_inputs(tmp_path):
    with building() as session:
        outer = v1.placeholder("float32", [], "outer")
        x, _, y = build_scoped_loop(outer)
        load(session, tmp_path).save(tmp_path / "part.meta", scope="export")
        expected = session.run(y, {x: 0.7, outer: 2})
    assert read_meta_graph(tmp_path / "part.meta").collection_def["unbound_inputs"].bytes_list.value == [
        b"$unbound_inputs_outer"
    ]
    with building() as session:
        bound = {"$unbound_inputs_outer": tf.constant(2.0)}
        saver = v1.train.import_meta_graph(str(tmp_path / "part.meta"), input_map=bound, import_scope="again")
        saver.restore(session, str(tmp_path / "part"))
        assert session.run("again/output:0", {"again/x:0": 0.7}) == expected
    graph = rg.Graph()
    part = graph.graft(rg.load(tmp_path / "part.meta"), {"outer": graph.constant(2, "float32")})
    assert_close(graph.run(part["output"], {part["x"]: 0.7}), expected)


def test_a_log_folder_gains_the_graph(layer, tmp_path):
    (tmp_path / "notes.txt").write_text("kept")
    layer[0].save(tmp_path, format="tensorboard")
    (log,) = tmp_path.glob("*tfevents*")
    version, event = v1.train.summary_iterator(str(log))
    nodes = {node.name: node.op for node in v1.GraphDef.FromString(event.graph_def).node}
    assert version.file_version == "brain.Event:2"
    assert (nodes["x"], nodes["dense/w"], nodes["y"]) == ("Placeholder", "VarHandleOp", "Tanh")
    assert (tmp_path / "notes.txt").read_text() == "kept"


def test_a_folder_that_is_no_saved_model_is_never_replaced(layer, tmp_path):
    (tmp_path / "notes.txt").write_text("kept")
    with pytest.raises(rg.FileError, match="is not a SavedModel, so it is not replaced"):
        layer[0].save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_functions_name_each_output_as_tensorflow_does():
    sources = Path(__file__).parents[3] / "src/formats/tf"
    table = re.search(r"kOutputWords\[\] = \{(.*?)\n\};", (sources / "write/node_list.cpp").read_text(), re.DOTALL)[1]
    rows = [" ".join(re.findall(r'"(.*?)"', row)).split() for row in table.split("},")[:-1]]
    words = {op: word for word, *ops in rows for op in ops}
    written = "".join(path.read_text() for path in (sources / "raise").glob("*.cpp"))
    for op in {*words, *re.findall(r'"([A-Z]\w+)"', written)}:
        definition = op_def_registry.get(op)
        if op in words or (definition and len(definition.output_arg) == 1):
            assert definition.output_arg[0].name == words.get(op, "output"), op
