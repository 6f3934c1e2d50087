"""Scripts and commands written for tf2onnx, with only their import changed."""

import importlib
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import regraft as rg
from regraft.compat import tf2onnx
from regraft.compat.tf2onnx._command import main
from support import assert_close, tflite
from support.keras_models import Keras, randomize, save
from support.onnx_oracle import normal, run_onnx

v1 = tf.compat.v1


def interface(model):
    return [value.name for value in model.graph.input], [value.name for value in model.graph.output]


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_residual_net_with_a_dynamic_batch(package, rng, tmp_path):
    keras = importlib.import_module(package)
    layers = keras.layers
    image = keras.Input((8, 8, 3), name="image")
    stem = layers.MaxPooling2D()(layers.Conv2D(4, 3, padding="same", activation="relu")(image))
    block = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(stem))
    pooled = layers.GlobalAveragePooling2D()(layers.ReLU()(layers.Add()([stem, block])))
    model = keras.Model(image, layers.Dense(3, activation="softmax", name="predictions")(layers.Dropout(0.5)(pooled)))
    model.set_weights([rng.uniform(0.1, 0.5, weight.shape) for weight in model.get_weights()])

    spec = (tf.TensorSpec((None, 8, 8, 3), tf.float32, name="input"),)
    proto, storage = tf2onnx.convert.from_keras(
        model, input_signature=spec, opset=12, output_path=tmp_path / "net.onnx"
    )
    onnx.checker.check_model(proto, full_check=True)
    assert (storage, proto.opset_import[0].version, interface(proto)) == (None, 12, (["input"], ["predictions"]))
    for batch in [1, 3]:
        images = normal(rng, batch, 8, 8, 3)
        assert_close(run_onnx(tmp_path / "net.onnx", {"input": images})[0], model(images).numpy())

    proto, _ = tf2onnx.convert.from_keras(model, inputs_as_nchw=["image:0"])
    assert "Transpose" not in [node.op_type for node in proto.graph.node]
    assert_close(run_onnx(proto, {"image": images.transpose(0, 3, 1, 2)})[0], model(images).numpy())


def test_a_function_with_a_variable_and_a_loop(rng):
    w = tf.Variable(normal(rng, 3, 3))

    @tf.function
    def function(x, iterations):
        for _ in tf.range(iterations):
            x = tf.tanh(x @ w)
        return {"state": x, "norm": tf.norm(x)}

    signature = [tf.TensorSpec((None, 3), name="start"), tf.TensorSpec((), tf.int32)]
    proto, _ = tf2onnx.convert.from_function(function, signature, 17, shape_override={"start:0": [2, 3]})
    assert interface(proto) == (["start", "iterations"], ["norm", "state"])
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
    x = normal(rng, 2, 3)
    for actual, expected in zip(
        run_onnx(proto, {"start": x, "iterations": np.array(3, "int32")}), tf.nest.flatten(function(x, 3))
    ):
        assert_close(actual, expected.numpy())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """One model in three formats, an input for it, and the values of some of its tensors."""
    folder, rng = tmp_path_factory.mktemp("models"), np.random.default_rng(0)
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, None, None, 2), "x")
        gain = v1.placeholder_with_default(2.0, (), "gain")
        hidden = tf.nn.relu(tf.nn.conv2d(x, v1.Variable(normal(rng, 2, 2, 2, 3)), 1, "SAME"), "hidden")
        y = tf.multiply(hidden, gain, "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(folder / "model.ckpt"))
        v1.saved_model.simple_save(session, str(folder / "saved"), {"image": x}, {"map": y})
        frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
        (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
        value = normal(rng, 1, 4, 5, 2)
        return folder, frozen, session.run({"x": x, "hidden": hidden, "y": y}, {x: value})


def test_a_graph_def_whole_and_cut(files):
    folder, frozen, values = files
    proto, _ = tf2onnx.convert.from_graph_def(
        frozen, "net", ["x:0"], ["y:0", "hidden:0"], tensors_to_rename={"y:0": "out"}
    )
    assert (proto.graph.name, interface(proto)) == ("net", (["x:0"], ["out", "hidden:0"]))
    assert_close(run_onnx(proto, {"x:0": values["x"]})[0], values["y"])

    options = {"shape_override": {"hidden:0": [-1, 4, 5, 3]}, "outputs_as_nchw": ["y:0"]}
    proto, _ = tf2onnx.convert.from_graph_def(frozen, input_names=["hidden:0"], output_names=["y:0"], **options)
    assert_close(run_onnx(proto, {"hidden:0": values["hidden"]})[0], values["y"].transpose(0, 3, 1, 2))

    graph_def, inputs, outputs = tf2onnx.tf_loader.from_saved_model(folder / "saved", None, None)
    proto, _ = tf2onnx.convert.from_graph_def(graph_def, input_names=inputs, output_names=outputs)
    assert_close(run_onnx(proto, {"image:0": values["x"]})[0], values["y"])


@pytest.mark.parametrize(
    ("command", "inputs", "outputs"),
    [
        ("--saved-model saved --tag serve --signature_def serving_default", ["image"], ["map"]),
        ("--saved-model saved --use-graph-names --opset 11", ["x:0"], ["y:0"]),
        ("--saved-model saved --continue_on_error --extra_opset com.microsoft:1", ["image"], ["map"]),
        ("--checkpoint model.ckpt.meta --inputs x:0[1,4,-1,2] --outputs y:0", ["x:0"], ["y:0"]),
        ("--input frozen.pb --inputs x:0,gain:0 --outputs y:0 --use_default gain --rename-outputs z", ["x:0"], ["z"]),
    ],
)
def test_the_command(files, monkeypatch, tmp_path, command, inputs, outputs):
    folder, _, values = files
    monkeypatch.chdir(folder)
    assert main([*command.split(), "--output", str(tmp_path / "model.onnx")]) == 0
    assert interface(onnx.load(tmp_path / "model.onnx")) == (inputs, outputs)
    assert_close(run_onnx(tmp_path / "model.onnx", {inputs[0]: values["x"]})[0], values["y"])


@pytest.mark.parametrize(("package", "name"), [("keras", "model.keras"), ("tf_keras", "model.h5")])
def test_the_command_on_a_keras_file(package, name, rng, tmp_path):
    k = Keras(package)
    image = k.Input((None, None, 2), name="image")
    model = randomize(k.Model(image, k.Conv2D(3, 2, activation="tanh", name="map")(image)), rng)
    path, x = save(model, tmp_path / name), normal(rng, 2, 4, 5, 2)
    command = ["--keras", str(path), "--output", str(tmp_path / "model.onnx")]
    assert main(command) == 0
    assert interface(onnx.load(tmp_path / "model.onnx")) == (["image"], ["map"])
    assert_close(run_onnx(tmp_path / "model.onnx", {"image": x})[0], model(x).numpy())

    assert main([*command, "--inputs", "image:0[-1,4,5,2]", "--inputs-as-nchw", "image:0"]) == 0
    proto = onnx.load(tmp_path / "model.onnx")
    assert [size.dim_value for size in proto.graph.input[0].type.tensor_type.shape.dim] == [0, 2, 4, 5]
    assert_close(run_onnx(proto, {"image:0": x.transpose(0, 3, 1, 2)})[0], model(x).numpy())

    graph_def, inputs, outputs = tf2onnx.tf_loader.from_keras(path, None, None)
    proto, _ = tf2onnx.convert.from_graph_def(graph_def, input_names=inputs, output_names=outputs)
    assert_close(run_onnx(proto, {"image:0": x})[0], model(x).numpy())


def test_the_command_through_python(files, tmp_path):
    folder, _, values = files
    command = ["--inputs", "x:0", "--outputs", "y:0", "--inputs-as-nchw", "x:0"]
    command += ["--ignore_default", "gain", "--rename-inputs", "image,gain"]
    command += ["--graphdef", folder / "frozen.pb", "--output", tmp_path / "model.onnx"]
    command += ["--output_frozen_graph", tmp_path / "frozen.pb"]
    result = subprocess.run([sys.executable, "-m", "regraft.compat.tf2onnx.convert", *command], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    feeds = {"image": values["x"].transpose(0, 3, 1, 2), "gain": np.array(3, "float32")}
    assert_close(run_onnx(tmp_path / "model.onnx", feeds)[0], values["hidden"] * 3)
    graph_def = v1.GraphDef.FromString((tmp_path / "frozen.pb").read_bytes())
    assert {"x", "gain", "y"} <= {node.name for node in graph_def.node}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--tfjs model.json", "does not read tfjs"),
        ("--saved-model saved --dequantize", "--dequantize"),
        ("--saved-model saved --concrete_function 0", "no concrete function 0"),
        ("--saved-model saved --rename-outputs a,b", "one name each"),
        ("--saved-model saved --inputs-as-nchw hidden:0", "not among the inputs"),
        ("--graphdef frozen.pb --inputs x:0 --outputs z:0", "no tensor named 'z:0'"),
    ],
)
def test_what_the_command_refuses(files, monkeypatch, tmp_path, capsys, command, message):
    monkeypatch.chdir(files[0])
    assert main([*command.split(), "--output", str(tmp_path / "model.onnx")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_what_the_functions_refuse(files, capsys):
    assert main([]) == 1
    assert "--saved-model" in capsys.readouterr().out
    with pytest.raises(ValueError, match="input_signature"):
        tf2onnx.convert.from_function(tf.function(tf.exp))
    with pytest.raises(ValueError, match="input_names"):
        tf2onnx.convert.from_graph_def(files[1])
    with pytest.raises(rg.UnsupportedError, match="custom_op_handlers"):
        tf2onnx.convert.from_graph_def(files[1], None, ["x:0"], ["y:0"], custom_op_handlers={"Relu": (print, [])})


def test_a_tflite_file(tmp_path):
    x = np.float32([[1, 2]])
    (source := tmp_path / "model.tflite").write_bytes(tflite.convert(lambda x: {"y": tf.exp(x)}, {"x": x}))
    assert main(["--tflite", str(source), "--output", str(tmp_path / "model.onnx")]) == 0
    for content in ((tmp_path / "model.onnx").read_bytes(), tf2onnx.convert.from_tflite(source)[0].SerializeToString()):
        np.testing.assert_allclose(onnxruntime.InferenceSession(content).run(["y"], {"x": x})[0], np.exp(x), 1e-6)


def test_an_input_may_be_called_the_same_as_its_argument():
    specs = [tf.TensorSpec([2], name="other"), tf.TensorSpec([2], name="pair")]
    model, _ = tf2onnx.convert.from_function(tf.function(lambda pair: pair[0] - pair[1]), [specs])
    assert [value.name for value in model.graph.input] == ["other", "pair"]


def test_main_reads_the_command_line_and_makes_the_folder(files, monkeypatch, tmp_path):
    folder, _, values = files
    path = tmp_path / "new" / "model.onnx"
    monkeypatch.setattr(
        sys, "argv", ["", "--saved-model", str(folder / "saved"), "--output", str(path), "--target", "rs6"]
    )
    with pytest.warns(UserWarning, match="no workarounds"):
        tf2onnx.convert.main()
    assert_close(run_onnx(path, {"image": values["x"]})[0], values["y"])
    assert tf2onnx.__version__.startswith("1.")


def test_a_large_model_is_an_archive(rng, tmp_path):
    w, x = tf.Variable(normal(rng, 40, 50)), normal(rng, 2, 40)
    function = tf.function(lambda x: x @ w + 1)
    proto, storage = tf2onnx.convert.from_function(function, [x], large_model=True, output_path=tmp_path / "model.zip")
    assert (list(storage.name_to_tensor_data.values()), proto.ByteSize() < 1000) == ([w.numpy().tobytes()], True)
    zipfile.ZipFile(tmp_path / "model.zip").extractall(tmp_path)
    assert_close(run_onnx(tmp_path / "__MODEL_PROTO.onnx", {"x": x})[0], function(x).numpy())


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_subclassed_model(package, rng):
    keras = importlib.import_module(package)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.dropout = keras.layers.Dense(2), keras.layers.Dropout(0.5)

        def call(self, x, training=None):
            return self.dropout(self.dense(x), training=training)

    class Gated(Net):
        def call(self, x, gate):
            return self.dense(x) * gate

    x, gate = normal(rng, 3, 4), normal(rng, 3, 1)
    with pytest.raises(ValueError, match="call it once"):
        tf2onnx.convert.from_keras(net := Net())
    net(x[:1])
    proto, _ = tf2onnx.convert.from_keras(net)
    assert_close(run_onnx(proto, {proto.graph.input[0].name: x})[0], np.asarray(net(x)))

    expected = np.asarray((gated := Gated())(x, gate))
    specs = [tf.TensorSpec((None, 4), name="x"), tf.TensorSpec((None, 1), name="gate")]
    assert_close(run_onnx(tf2onnx.convert.from_keras(gated, specs)[0], {"x": x, "gate": gate})[0], expected)


def test_arguments_that_are_no_tensors(rng):
    class Settings:
        gain = 3.0

    function = tf.function(lambda settings, pair, negate: (-1 if negate else 1) * settings.gain * pair["b"] - pair["a"])
    specs = {"b": tf.TensorSpec([None], name="first"), "a": tf.TensorSpec([None], name="second")}
    proto, _ = tf2onnx.convert.from_function(function, [Settings(), specs, True])
    a, b = normal(rng, 2, 3)
    assert_close(run_onnx(proto, {"first": b, "second": a})[0], -3 * b - a)


def test_one_of_several_traces_of_a_saved_model(rng, tmp_path):
    module = tf.Module()
    module.gain = tf.Variable(3.0)
    module.__call__ = tf.function(lambda x, twice: x * module.gain * (2 if twice else 1))
    for twice in (False, True):
        module.__call__.get_concrete_function(tf.TensorSpec([None], name="x"), twice)
    tf.saved_model.save(module, tmp_path / "saved")
    x, gains = normal(rng, 3), set()
    for index in "01":
        command = ["--saved-model", str(tmp_path / "saved"), "--concrete_function", index]
        assert main([*command, "--output", str(tmp_path / "model.onnx")]) == 0
        gains.add(round(float(run_onnx(tmp_path / "model.onnx", {"x": x})[0][0] / x[0]), 3))
    assert gains == {3, 6}


def test_a_custom_op_is_written_as_it_is(rng):
    function = tf.function(lambda x: tf.raw_ops.LeakyRelu(features=tf.math.zeta(x, 2.0), alpha=0.5) + 1)
    spec = [tf.TensorSpec((None, 2), name="x")]
    proto, _ = tf2onnx.convert.from_function(function, spec, custom_ops={"Zeta": "acme", "LeakyRelu": "acme"})
    onnx.checker.check_model(proto)
    custom = [(node.op_type, [each.f for each in node.attribute]) for node in proto.graph.node if node.domain == "acme"]
    assert custom == [("Zeta", []), ("LeakyRelu", [0.5])]

    class Zeta(OpRun):
        op_domain = "acme"

        def _run(self, x, q):
            return (tf.math.zeta(x, q).numpy(),)

    class LeakyRelu(OpRun):
        op_domain = "acme"

        def _run(self, x, alpha):
            return (np.maximum(x, alpha * x),)

    x = 2 + rng.random((3, 2), "float32")
    assert_close(ReferenceEvaluator(proto, new_ops=[Zeta, LeakyRelu]).run(None, {"x": x})[0], function(x).numpy())


def test_the_interface_of_before_from_graph_def(rng, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = normal(rng, 2, 3)
        y = tf.multiply(v1.placeholder(tf.float32, (None, 3), "x"), v1.Variable(normal(rng, 3)), "y")
        session.run(v1.global_variables_initializer())
        expected = session.run(y, {"x:0": x})
        frozen = tf2onnx.tf_loader.freeze_session(session, ["x:0"], ["y:0"])
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf2onnx.tf_loader.tf_optimize(["x:0"], ["y:0"], frozen), name="")
    converted = tf2onnx.tfonnx.process_tf_graph(graph, opset=11, input_names=["x:0"], output_names=["y:0"])
    tf2onnx.utils.save_protobuf(tmp_path / "model.onnx", tf2onnx.optimizer.optimize_graph(converted).make_model("net"))
    assert_close(run_onnx(tmp_path / "model.onnx", {"x:0": x})[0], expected)


@pytest.mark.parametrize("opset", [9, None])
def test_random_numbers_at_an_early_opset(opset):
    def draw(x):
        shape = tf.shape(x)
        return x + tf.random.normal(shape), tf.random.uniform(shape), tf.random.uniform(shape, 0, 10, tf.int32)

    proto, _ = tf2onnx.convert.from_function(tf.function(draw), [tf.TensorSpec([None], name="x")], opset)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    first, second = (np.float64(session.run(None, {"x": np.full(100_000, 5, "float32")})) for _ in range(2))
    np.testing.assert_allclose([first.mean(1), first.std(1)], [[5, 0.5, 4.5], [1, 12**-0.5, 8.25**0.5]], rtol=0.02)
    # Between distributions, between runs, and between neighbours.
    correlations = np.corrcoef([*first, *second, *np.roll(first, 1, 1)])
    assert np.abs(correlations - np.eye(9)).max() < 0.02


OPERATIONS = [tf.bitwise.bitwise_and, tf.bitwise.bitwise_or, tf.bitwise.bitwise_xor]


def test_bit_operations_and_seeded_numbers_are_exact_at_the_default_opset(rng):
    a, b = rng.integers(-(2**63), 2**63, (2, 50))
    bits = tf.function(lambda a, b: [f(a, b) for f in OPERATIONS] + [f(tf.cast(a, tf.int8), 7) for f in OPERATIONS])
    for got, expected in zip(run_onnx(tf2onnx.convert.from_function(bits, [a, b])[0], {"a": a, "b": b}), bits(a, b)):
        np.testing.assert_array_equal(got, expected)

    seed, seeded = np.int32([1, 2]), tf.function(lambda seed: tf.random.stateless_uniform([5], seed))
    early, late = (tf2onnx.convert.from_function(seeded, [seed], opset)[0] for opset in (None, 18))
    np.testing.assert_array_equal(run_onnx(early, {"seed": seed})[0], run_onnx(late, {"seed": seed})[0])
