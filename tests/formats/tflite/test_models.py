"""Whole files: their weights, quantisation, state and signatures, saving them again, and damaged ones."""

import contextlib
import functools
import io
import re
import zipfile

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import regraft as rg
from support import tflite
from support.command import succeed
from support.compare import assert_close
from support.tf_cases import Draw
from support.tflite import interpret, one_op, pack, schema, table, unpack

r = Draw(2)
IMAGES = r.floats([8, 6, 6, 4])
FEEDS = {"x": IMAGES}
SHAPES = [(3, 3, 4, 32), (32,), (3, 3, 32, 1), (288, 4), (4,)]
WEIGHTS = [r.floats(shape, -0.3, 0.3) for shape in SHAPES]

OPTIMIZED = {"optimizations": [tf.lite.Optimize.DEFAULT]}
CALIBRATED = OPTIMIZED | {"representative_dataset": lambda: [[IMAGES]]}
STORAGES = {
    "float32": {},
    "float16": OPTIMIZED | {"supported_types": [tf.float16]},
    "sparse": {"optimizations": [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]},
    "dynamic range": OPTIMIZED,
    "int8": CALIBRATED,
    "int16": CALIBRATED
    | {"supported_ops": [tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]},
}
# As a share of the largest result. The runtime rounds the inputs of a layer that has only quantised weights.
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "sparse": 1e-5, "dynamic range": 0.03, "int8": 0.04, "int16": 0.03}


def network(x, weights):
    kernel, bias, depthwise, dense, offset = weights
    with tf.name_scope("stem"):
        x = tf.nn.relu(tf.nn.conv2d((x - [0.4, 0.5, 0.6, 0.7]) / [2, 3, 2, 3], kernel, 2, "SAME") + bias)
    x = x + tf.nn.depthwise_conv2d(x, depthwise, [1, 1, 1, 1], "SAME")
    with tf.name_scope("head"):
        return {"logits": tf.reshape(x, [-1, 288]) @ dense + offset}


@functools.cache
def model(storage):
    weights = [w * (Draw(0).floats(w.shape) > 1.4) if storage == "sparse" and w.size > 1000 else w for w in WEIGHTS]
    return tflite.convert(lambda x: network(x, weights), {"x": tf.TensorSpec([None, 6, 6, 4])}, **STORAGES[storage])


def assert_near(actual, expected, share):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.abs(actual - expected).max() <= share * np.abs(expected).max()


def with_labels(content):
    """As the tools for metadata append them."""
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    return file.getvalue()


def labels_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        # A reader that trusts the stated offset must find the directory too.
        assert archive.start_dir == int.from_bytes(content[-6:-2], "little")
        return archive.read("labels.txt")


@pytest.mark.parametrize("storage", STORAGES)
def test_every_storage_runs_and_has_its_weights_as_floats(storage):
    graph = rg.load(model(storage))
    assert_near(graph.run("logits", FEEDS), interpret(model(storage), FEEDS)["logits"], TOLERANCES[storage])
    sizes = {weight.value.size for weight in graph.weights.values()}
    assert sizes == {w.size for w in WEIGHTS} and {weight.dtype.name for weight in graph.weights.values()} == {
        "float32"
    }
    (head,) = graph.linear_layers()
    assert (head.in_features, head.out_features, head.is_head) == (288, 4, True)


@pytest.mark.parametrize("storage", ["float32", "float16", "dynamic range", "int8"])
def test_gradients_are_those_of_the_network_that_was_converted(storage):
    tensors = [tf.constant(each) for each in [IMAGES, *WEIGHTS]]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        loss = tf.reduce_sum(network(tensors[0], tensors[1:])["logits"] ** 2)
    for_x, for_kernel, _, _, for_dense, _ = (gradient.numpy() for gradient in tape.gradient(loss, tensors))
    graph = rg.load(model(storage))
    by_shape = {weight.shape: weight for weight in graph.weights.values()}
    found = graph.gradients(rg.ops.sum(graph["logits"] ** 2), [graph["x"], by_shape[32, 3, 3, 4], by_shape[4, 288]])
    # Rounded weights move some units across the kink of the ReLU.
    share = 1e-5 if storage == "float32" else 0.15
    for actual, expected in zip(graph.run(found, FEEDS), [for_x, for_kernel.transpose(3, 0, 1, 2), for_dense.T]):
        assert np.linalg.norm(actual - expected) < share * np.linalg.norm(expected)


@pytest.mark.parametrize("storage", ["int8", "int16"])
def test_each_quantised_op_is_right_to_one_level(storage):
    runtime = tflite.interpreter(
        model(storage),
        experimental_preserve_all_tensors=True,
        experimental_op_resolver_type=tflite.RESOLVERS.BUILTIN_REF,
    )
    runtime.get_signature_runner()(x=IMAGES)
    source, graph = unpack(model(storage)).subgraphs[0], rg.load(model(storage))
    computed = {*source.inputs, *(op.outputs[0] for op in source.operators)}
    for op in source.operators:
        feeds = {source.tensors[i].name.decode(): runtime.get_tensor(i) for i in op.inputs if i in computed}
        expected = runtime.get_tensor(op.outputs[0])
        actual = graph.run(source.tensors[op.outputs[0]].name.decode(), feeds)
        assert actual.dtype == expected.dtype
        assert np.abs(actual.astype("float64") - expected).max() <= (1 if expected.dtype.kind == "i" else 1e-6)


def test_integer_inputs_and_outputs_have_floats_beside_them():
    ends = {"inference_input_type": tf.uint8, "inference_output_type": tf.int8}
    content = tflite.convert(lambda x: network(x, WEIGHTS), FEEDS, **CALIBRATED, **ends)
    graph, feeds = rg.load(content), {"x": r.ints(IMAGES.shape, 0, 255, "uint8")}
    assert np.abs(graph.run("logits", feeds).astype(int) - interpret(content, feeds)["logits"]).max() <= 3
    (slope,) = graph.gradients(rg.ops.sum(graph["logits/dequantized"]), ["x/dequantized"])
    assert graph.run(slope, feeds).any()


@pytest.mark.parametrize("storage", STORAGES)
def test_a_trained_model_is_the_same_file_with_new_weights(storage):
    content = with_labels(model(storage))
    graph = rg.load(content)
    assert graph.to_bytes("tflite") == content
    before = graph.run("logits", FEEDS)
    step = rg.optim.Adam(0.01).minimize(rg.ops.mean((graph["logits"] + before) ** 2))
    for _ in range(8):
        graph.run(step, FEEDS)
    saved, after = graph.to_bytes("tflite"), graph.run("logits", FEEDS)
    assert np.abs(after - before).max() > 0.3 * np.abs(before).max()
    assert_near(interpret(saved, FEEDS)["logits"], after, 2 * TOLERANCES[storage])
    assert len(saved) == len(content) and labels_of(saved) == b"cat\ndog\n"


def test_a_weight_moves_out_of_a_buffer_that_a_constant_shares():
    def function(x):
        return {"y": x @ WEIGHTS[3][:4] + WEIGHTS[4], "floor": tf.maximum(x[:, :, None], WEIGHTS[4][:, None])}

    feeds = {"x": r.floats([2, 4])}
    source = unpack(tflite.convert(function, feeds))
    tensors = {tuple(tensor.shape): tensor for tensor in source.subgraphs[0].tensors if tensor.type == 0}
    tensors[4, 1].buffer = tensors[(4,)].buffer
    content = with_labels(pack(source))
    graph = rg.load(content)
    bias = graph.linear_layers()[0].bias
    graph.assign(bias, bias.value + 1)
    saved, before = graph.to_bytes("tflite"), interpret(content, feeds)
    assert_close(interpret(saved, feeds)["y"], before["y"] + 1)
    assert_close(interpret(saved, feeds)["floor"], before["floor"])
    assert labels_of(saved) == b"cat\ndog\n"


def test_a_model_for_one_example_trains_on_batches_and_keeps_its_file():
    content = tflite.convert(lambda x: network(x, WEIGHTS), {"x": IMAGES[:1]})
    graph = rg.load(content)
    graph.set_batch_size(None)
    assert_close(graph.run("logits", FEEDS), network(tf.constant(IMAGES), WEIGHTS)["logits"].numpy())
    graph.set_batch_size(1)
    assert graph.to_bytes("tflite") == content


def test_weights_that_the_file_cannot_hold_are_refused():
    graph = rg.load(model("float16"))
    weight = graph.linear_layers()[0].weight
    graph.assign(weight, weight.value * 1e6)
    with pytest.raises(rg.Error, match="float16 cannot hold"):
        graph.to_bytes("tflite")


@pytest.mark.parametrize("storage", ["float16", "sparse", "int8"])
def test_conversion_to_onnx(storage):
    session = onnxruntime.InferenceSession(rg.load(model(storage)).to_bytes("onnx"))
    assert_near(session.run(["logits"], FEEDS)[0], interpret(model(storage), FEEDS)["logits"], TOLERANCES[storage])


def test_weights_inside_a_loop_are_trained_and_saved():
    def function(x, weight):
        step = lambda k, h: (k + 1, tf.tanh(h @ weight))  # noqa: E731
        return {"y": tf.while_loop(lambda k, h: k < 3, step, [0, x])[1]}

    feeds = {"x": r.floats([2, 4])}
    graph = rg.load(tflite.convert(lambda x: function(x, WEIGHTS[3][:4]), feeds))
    (weight,) = graph.weights.values()
    with tf.GradientTape() as tape:
        tape.watch(matrix := tf.constant(WEIGHTS[3][:4]))
        y = function(tf.constant(feeds["x"]), matrix)["y"]
    assert_close(graph.run(graph.gradients(graph["y"], [weight])[0], feeds), tape.gradient(y, matrix).numpy().T)
    graph.assign(weight, weight.value * 3)
    assert_close(
        interpret(graph.to_bytes("tflite"), feeds)["y"], function(tf.constant(feeds["x"]), matrix * 3)["y"].numpy()
    )


def test_a_loop_sets_the_items_of_a_list_in_place():
    def function(x):
        def step(k, h, items):
            h = tf.tanh(h @ WEIGHTS[3][:4] + x[k])
            return k + 1, h, items.write(4 - k, h)

        empty = tf.TensorArray(tf.float32, 6, element_shape=[2, 4])
        return {"y": tf.while_loop(lambda k, *_: k < 5, step, [0, x[0], empty])[2].stack() ** 2}

    feeds = {"x": r.floats([5, 2, 4])}
    content = tflite.convert(function, feeds)
    graph = rg.load(content)
    assert re.search(r"\bput\b", str(graph.lower()))
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(feeds["x"]))
        y = function(x)["y"]
    assert_close(graph.run(graph.gradients(graph["y"], [graph["x"]])[0], feeds), tape.gradient(y, x).numpy())
    expected = interpret(content, feeds)["y"]
    assert_close(graph.run("y", feeds), expected)
    assert_close(onnxruntime.InferenceSession(graph.to_bytes("onnx")).run(None, feeds)[0], expected)
    graph.simplify()
    assert_close(interpret(graph.to_bytes("tflite"), feeds)["y"], expected)


@pytest.mark.parametrize(("skipped", "rows"), [(1, 1), (2, 1), (1, 2)])
def test_slices_that_are_joined_around_other_rows(skipped, rows):
    def function(x, item, k):
        at = lambda index, rest: tf.concat([tf.reshape(index, [1]), [rest]], 0)  # noqa: E731
        return {"y": tf.concat([tf.slice(x, [0, 0], at(k, -1)), item, tf.slice(x, at(k + skipped, 0), [-1, -1])], 0)}

    feeds = {"x": r.floats([5, 3]), "item": r.floats([rows, 3]), "k": np.array(2, np.int32)}
    graph = rg.load(tflite.convert(function, feeds))
    assert bool(re.search(r"\bput\b", str(graph.lower()))) == (skipped == rows == 1)
    assert_close(graph.run("y", feeds), function(**feeds)["y"].numpy())
    with pytest.raises(rg.InvalidError, match="outside"):
        graph.run("y", feeds | {"k": 5})

    before = next(node for node in graph.nodes if node.op == "SLICE").outputs[0]
    value, slope = graph.run([before, *graph.gradients(graph["y"], [before])], feeds)
    assert_close(slope, np.ones_like(value))
    assert (graph.run("y", feeds | {before: value * 0}) == 0).sum() == value.size


def test_variables_last_from_run_to_run_and_signatures_share_them(tmp_path):
    module = tf.Module()
    module.total = tf.Variable([1.0, 2.0])

    def accumulate(x):
        old = module.total + 0.5
        module.total.assign_add(x)
        return {"old": old, "new": module.total * 2}

    def repeat(x):
        return {"y": tf.while_loop(lambda k, h: k < 2, lambda k, h: (k + 1, h * module.total), [0, x])[1]}

    spec = tf.TensorSpec([2], name="x")
    signatures = {f.__name__: tf.function(f).get_concrete_function(spec) for f in (accumulate, repeat)}
    tf.saved_model.save(module, str(tmp_path), signatures)
    content = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    for key in signatures:
        graph, runner = rg.load(content, signature=key), tflite.interpreter(content).get_signature_runner(key)
        for x in r.floats([3, 2]):
            expected = runner(x=x)
            for name, result in zip(expected, graph.run(list(expected), {"x": x})):
                assert_close(result, expected[name])
        assert (len(graph.state), len(graph.weights)) == ((1, 0) if key == "accumulate" else (0, 1))
    with pytest.raises(rg.NotFoundError, match="'accumulate', 'repeat'"):
        rg.load(content, signature="other")


def test_a_fused_lstm_starts_each_run_from_its_state():
    import tf_keras

    layers = tf_keras.Sequential([tf_keras.Input((5, 3), 2, name="x"), tf_keras.layers.LSTM(4, name="y")])
    content = tf.lite.TFLiteConverter.from_keras_model(layers).convert()
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in tflite.ops_of(content)
    graph, runner, x = rg.load(content), tflite.interpreter(content).get_signature_runner(), r.floats([2, 5, 3])
    first, second = runner(x=x)["y"], runner(x=x)["y"]
    assert_close(graph.run("y", {"x": x}), first)
    graph.set_attr(*graph.select("UNIDIRECTIONAL_SEQUENCE_LSTM"), "stateful", True)
    assert_close(graph.run("y", {"x": x}), first)
    assert_close(graph.run("y", {"x": x}), second)


def test_weights_in_blocks_run_and_are_saved_in_place():
    levels, scales, x = r.ints([8, 64], -8, 7), r.floats([8, 2], 0.1, 1).astype("float16"), r.floats([3, 64])
    operands = {"x": x, "w": np.zeros((8, 64), "int8"), "scales": scales}
    source = unpack(one_op("FULLY_CONNECTED", operands, {"y": x[:, :8]}, None, ["w", "scales"]))
    source.subgraphs[0].operators[0].inputs = [0, 1, -1]
    weights = source.subgraphs[0].tensors[1]
    source.buffers[weights.buffer].data = ((levels[:, ::2] & 15) | (levels[:, 1::2] & 15) << 4).astype("uint8").ravel()
    details = table("BlockwiseQuantization", scales=2, zeroPoints=-1, blockSize=32)
    weights.type = schema.TensorType.INT4
    weights.quantization = table("QuantizationParameters", detailsType=2, details=details)
    graph = rg.load(content := pack(source))
    assert_close(graph.run("y", {"x": x}), x @ (levels * np.float32(scales).repeat(32, 1)).astype("float32").T)
    assert_near(interpret(content, {"x": x})["y"], graph.run("y", {"x": x}), 0.02)
    graph.assign("w", graph["w"].value * 3)
    saved = graph.to_bytes("tflite")
    assert len(saved) == len(content)
    assert_near(interpret(saved, {"x": x})["y"], graph.run("y", {"x": x}), 0.2)
    details.blockSize = 16
    with pytest.raises(rg.Error, match="scales of the tensor 'w' do not fit"):
        rg.load(pack(source))


def composite(index):
    """A model that calls a subgraph, of which the second takes a tanh."""
    x = {"x": np.zeros(3, "float32")}
    outer, inner = (unpack(one_op(op, x, {"y": x["x"]})) for op in ("STABLEHLO_COMPOSITE", "TANH"))
    call = outer.subgraphs[0].operators[0]
    call.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    call.builtinOptions2 = table("StableHLOCompositeOptions", name="acme.squash", decompositionSubgraphIndex=index)
    inner.subgraphs[0].operators[0].opcodeIndex = 1
    outer.subgraphs += inner.subgraphs
    outer.operatorCodes += inner.operatorCodes
    return pack(outer)


def test_a_composite_is_a_call_of_its_subgraph():
    x = r.floats([3])
    assert_close(rg.load(composite(1)).run("y", {"x": x}), np.tanh(x))


def test_an_unknown_op_stops_only_what_needs_it():
    graph = rg.load(one_op("FlexErf", {"x": IMAGES}, {"y": IMAGES}, b""))
    assert "needs TensorFlow" in graph.obstacles()[0][1]
    with pytest.raises(rg.UnsupportedError, match=r"node 'y' \(FlexErf\)"):
        graph.run("y", FEEDS)


def first_stored(source):
    return max(source.subgraphs[0].tensors, key=lambda tensor: np.size(source.buffers[tensor.buffer].data))


DAMAGE = {
    "tensor 999": ("float32", lambda m: setattr(m.subgraphs[0].operators[0], "inputs", [999])),
    "tensor -1": ("float32", lambda m: setattr(m.subgraphs[0], "outputs", [-1])),
    "buffer 999": ("float32", lambda m: setattr(first_stored(m), "buffer", 999)),
    "op code 99": ("float32", lambda m: setattr(m.subgraphs[0].operators[0], "opcodeIndex", 99)),
    "subgraph 5": ("float32", lambda m: setattr(m.signatureDefs[0], "subgraphIndex", 5)),
    "too few for": ("float32", lambda m: setattr(first_stored(m), "shape", [2**20, 2**20])),
    "ends before its data": ("float32", lambda m: vars(m.buffers[1]).update(offset=2**40, size=4)),
    "before anything computes it": ("float32", lambda m: m.subgraphs[0].operators.reverse()),
    "version 4": ("float32", lambda m: setattr(m, "version", 4)),
    "scales .* do not fit": ("int8", lambda m: setattr(first_stored(m).quantization, "scale", [1.0, 2.0, 3.0])),
    "sparse indices": (
        "sparse",
        lambda m: [setattr(t, "shape", t.shape // 2) for t in m.subgraphs[0].tensors if t.sparsity],
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_named(words):
    storage, damage = DAMAGE[words]
    damage(source := unpack(model(storage)))
    with pytest.raises(rg.Error, match=f"<bytes>.*{words}"):
        rg.load(pack(source))


@pytest.mark.parametrize(("index", "words"), [(0, "calls itself"), (7, "subgraph 7")])
def test_a_bad_call_is_named(index, words):
    with pytest.raises(rg.Error, match=words):
        rg.load(composite(index))


def test_a_file_that_is_cut_short_or_scrambled_loads_or_is_refused():
    content = model("sparse")
    for length in range(8, len(content) - 16, 211):
        with pytest.raises(rg.Error, match="damaged"):
            rg.load(content[:length])
    for _ in range(300):
        scrambled = np.frombuffer(content, "uint8").copy()
        scrambled[r.ints([3], 8, len(content) - 1)] = r.ints([3], 0, 255)
        with contextlib.suppress(rg.Error):
            rg.load(scrambled.tobytes()).obstacles()


def test_the_command_reads_integer_inputs_and_outputs_as_floats(tmp_path):
    ends = {"inference_input_type": tf.int8, "inference_output_type": tf.int8}
    weights = r.floats([5, 3])
    rows = r.floats([64, 5], -1, 1)
    calibrated = CALIBRATED | {"representative_dataset": lambda: ([row[None]] for row in rows)}
    content = tflite.convert(lambda x: {"y": x @ weights}, {"x": rows[:1]}, **calibrated, **ends)
    (tmp_path / "m.tflite").write_bytes(content)
    runner = tflite.interpreter(content).get_signature_runner()
    scale, zero_point = runner.get_input_details()["x"]["quantization"]
    levels = np.int8([[10, -20, 30, 5, -40]])
    np.save(tmp_path / "x.npy", levels)
    np.save(tmp_path / "start.npy", levels // 2)
    x, common = (levels[0] - zero_point) * scale, [tmp_path / "m.tflite", "-i", tmp_path / "x.npy"]
    best = np.argmax(x @ weights)
    assert f"%  class {best} " in succeed("run", *common, "--top", "1").stdout
    succeed("grad", *common, "--index", "1", "-o", tmp_path / "slope.npz")
    np.testing.assert_allclose(np.load(tmp_path / "slope.npz")["x/dequantized"][0], weights[:, 1], atol=0.02)
    succeed("explain", *common, "--baseline", tmp_path / "start.npy", "-o", tmp_path / "shares.npz")
    (shares,) = np.load(tmp_path / "shares.npz").values()
    np.testing.assert_allclose(shares[0], (levels - levels // 2)[0] * np.float32(scale) * weights[:, best], atol=0.02)
