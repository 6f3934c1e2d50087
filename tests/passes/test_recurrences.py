"""Loops that step a cell are saved as ONNX's recurrent ops, and others stay loops."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src.layers.rnn import legacy_cells

import regraft as rg
from support import assert_close, tf_models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
UNITS, FEATURES = 4, 3


def check_saved(function, shapes, arrays, expected_ops, tmp_path, opset=18):
    concrete = tf.function(function).get_concrete_function(*(tf.TensorSpec(shape) for shape in shapes))
    root = tf.Module()
    root.weights = list(concrete.variables)
    tf.saved_model.save(root, str(tmp_path), signatures=concrete)
    g = rg.load(tmp_path)
    saved = g.to_bytes("onnx", opset=opset)
    kinds = [node.op_type for node in onnx.load_from_string(saved).graph.node]
    assert [kind for kind in kinds if kind in ("LSTM", "GRU", "RNN", "Loop")] == expected_ops
    expected = tf.nest.flatten(function(*map(tf.constant, arrays)))
    found = onnxruntime.InferenceSession(saved).run(sorted(g.outputs), dict(zip(sorted(g.inputs), arrays)))
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted.numpy(), 1e-4)


def randomize(layer, rng):
    layer.set_weights([rng.normal(size=each.shape) / 2 for each in layer.get_weights()])


def with_holes(rng):
    x = rng.normal(size=(4, 6, FEATURES)).astype("float32")
    x[0, :2] = x[1, 3:] = x[2] = x[3, 1::2] = 0
    return x


LAYERS = [
    (keras, "LSTM", {}),
    (keras, "LSTM", {"return_sequences": True, "go_backwards": True, "use_bias": False}),
    (keras, "LSTM", {"recurrent_activation": "hard_sigmoid", "activation": "relu", "return_sequences": True}),
    (keras, "GRU", {"return_sequences": True, "zero_output_for_mask": True}),
    (keras, "GRU", {"reset_after": False, "zero_output_for_mask": True}),
    (keras, "SimpleRNN", {"activation": None, "return_sequences": True}),
    (tf_keras, "LSTM", {"implementation": 1, "recurrent_activation": "hard_sigmoid"}),
    (tf_keras, "GRU", {"implementation": 1, "activation": "relu", "return_sequences": True}),
]


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("library", "kind", "options"), LAYERS)
def test_keras_layers_with_initial_states_and_masks(library, kind, options, is_masked, rng, tmp_path):
    layer = getattr(library.layers, kind)(UNITS, return_state=True, **options)
    layer(tf.zeros((1, 1, FEATURES)))
    randomize(layer, rng)

    def function(x):
        first = x[:, 0, :1] + tf.range(UNITS, dtype="float32") / 4
        states = [first, -first] if kind == "LSTM" else [first]
        return layer(x, initial_state=states, mask=tf.reduce_any(x != 0, -1) if is_masked else None)

    check_saved(function, [(None, None, FEATURES)], [with_holes(rng)], [kind.removeprefix("Simple")], tmp_path)


@pytest.mark.parametrize("shape", [(None, 6, FEATURES), (4, 6, FEATURES), (4, None, FEATURES)])
def test_stacked_and_bidirectional_layers(shape, rng, tmp_path):
    layers = keras.layers
    both = layers.Bidirectional(layers.LSTM(UNITS, return_sequences=True))
    model = keras.Sequential([keras.Input(shape[1:]), both, layers.GRU(UNITS)])
    randomize(model, rng)
    check_saved(lambda x: model(x), [shape], [with_holes(rng)], ["LSTM", "LSTM", "GRU"], tmp_path)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("library", "return_sequences"), [(keras, True), (keras, False), (tf_keras, True)])
def test_stacked_cells(library, return_sequences, is_masked, rng, tmp_path):
    layers = library.layers
    cells = [layers.LSTMCell(5), layers.GRUCell(UNITS), layers.LSTMCell(UNITS)]
    layer = layers.RNN(cells, return_sequences=return_sequences, return_state=True)
    layer(tf.zeros((1, 1, FEATURES)))
    randomize(layer, rng)

    def function(x):
        return tf.nest.flatten(layer(x, mask=tf.reduce_any(x != 0, -1) if is_masked else None))

    check_saved(function, [(None, None, FEATURES)], [with_holes(rng)], ["LSTM", "GRU", "LSTM"], tmp_path)


def test_a_masked_layer_stays_a_loop_in_an_opset_without_a_running_sum(rng, tmp_path):
    model = keras.Sequential([keras.Input((None, FEATURES)), keras.layers.Masking(), keras.layers.LSTM(UNITS)])
    check_saved(lambda x: model(x), [(None, None, FEATURES)], [with_holes(rng)], ["Loop"], tmp_path, opset=10)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("batch", [1, 4])
def test_an_open_batch_with_a_state_of_fixed_size(batch, is_masked, rng, tmp_path):
    """As Keras exports a stateful layer."""
    layer = keras.layers.GRU(UNITS, return_sequences=True)
    layer(tf.zeros((1, 1, FEATURES)))
    state = rng.normal(size=(4, UNITS)).astype("float32")

    def function(x):
        return layer(x, initial_state=[tf.constant(state)], mask=tf.reduce_any(x != 0, -1) if is_masked else None)

    check_saved(function, [(None, None, FEATURES)], [with_holes(rng)[:batch]], ["GRU"], tmp_path)


def joined_lstm(x, h, c, w):
    """As TensorFlow 1 has it."""
    i, j, f, o = tf.split(tf.concat([x, h], 1) @ w[:, : 4 * UNITS] + w[0], 4, 1)
    c = tf.sigmoid(f + 1) * c + tf.sigmoid(i) * tf.tanh(j)
    return tf.sigmoid(o) * tf.tanh(c), c


def gate(x, h, w, number):
    columns = w[:, number * UNITS : (number + 1) * UNITS]
    return x @ columns[:FEATURES] + h @ columns[FEATURES:]


def gru(x, h, c, w, blend=lambda z, h, n: n + z * (h - n), reset=tf.sigmoid):
    proposed = tf.tanh(gate(x, reset(gate(x, h, w, 1)) * h, w, 2))
    return blend(tf.sigmoid(gate(x, h, w, 0)), h, proposed), c


CELLS = {
    "one kernel": (joined_lstm, "LSTM"),
    "a kernel for each gate": (gru, "GRU"),
    "the update turned round": (lambda *given: gru(*given, blend=lambda z, h, n: (1 - z) * h + z * n), "Loop"),
    "gates that differ": (lambda *given: gru(*given, reset=tf.tanh), "Loop"),
    "a residual": (lambda x, h, c, w: (tf.tanh(gate(x, h, w, 0) + h), c), "Loop"),
    "a gate that reads the memory": (lambda x, h, c, w: joined_lstm(x, h + c, c, w), "Loop"),
    "a running total": (lambda x, h, c, w: (tf.tanh(gate(x, h, w, 0)), c + h), "Loop"),
}


def unrolled(cell, w, x, count=None, position=lambda t: t):
    steps = tf.shape(x)[0]
    h = c = tf.zeros((tf.shape(x)[1], UNITS))
    outputs = tf.TensorArray("float32", steps, element_shape=h.shape)
    for t in tf.range(steps if count is None else count):
        h, c = cell(tf.gather(x, position(t)), h, c, w)
        outputs = outputs.write(t, h)
    return outputs.stack(), c


@pytest.mark.parametrize("name", CELLS)
def test_cells_that_a_user_wrote(name, rng, tmp_path):
    (cell, op), w = CELLS[name], tf.Variable(rng.normal(size=(FEATURES + UNITS, 4 * UNITS)) / 2, dtype="float32")
    check_saved(lambda x: unrolled(cell, w, x), [(None, 6, FEATURES)], [with_holes(rng)], [op], tmp_path)


@pytest.mark.parametrize("options", [{"count": 2}, {"position": lambda t: t // 2}], ids=["early end", "steps twice"])
def test_a_loop_that_does_not_read_each_step_once_stays_one(options, rng, tmp_path):
    w = tf.Variable(rng.normal(size=(FEATURES + UNITS, 4 * UNITS)) / 2, dtype="float32")
    check_saved(lambda x: unrolled(gru, w, x, **options), [(4, 6, FEATURES)], [with_holes(rng)], ["Loop"], tmp_path)


@pytest.mark.parametrize("control_flow", [1, 2])
@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize(("cell", "op"), [("LSTMCell", "LSTM"), ("GRUCell", "GRU"), ("stacked", "LSTM")])
def test_dynamic_rnn(cell, op, has_lengths, control_flow, rng, tmp_path):
    feeds = {"x:0": with_holes(rng)} | ({"lengths:0": np.int32([2, 5, 0, 1])} if has_lengths else {})
    with tf_models.building(control_flow) as session:
        x = tf_models.v1.placeholder("float32", (None, None, FEATURES), "x")
        lengths = tf_models.v1.placeholder("int32", (None,), "lengths") if has_lengths else None
        if cell == "stacked":
            stepper = legacy_cells.MultiRNNCell([legacy_cells.GRUCell(5), legacy_cells.LSTMCell(UNITS)])
        else:
            stepper = getattr(legacy_cells, cell)(UNITS)
        outputs = tf.nest.flatten(tf_models.v1.nn.dynamic_rnn(stepper, x, lengths, dtype=tf.float32))
        g = tf_models.load(session, tmp_path)
        expected = session.run(outputs, feeds)
    inputs = {name[:-2]: g[name] for name in feeds}
    saved = g.to_bytes("onnx", inputs=inputs, outputs={f"y{i}": g[y.name] for i, y in enumerate(outputs)})
    assert op in {node.op_type for node in onnx.load_from_string(saved).graph.node}
    found = onnxruntime.InferenceSession(saved).run(None, {name[:-2]: array for name, array in feeds.items()})
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, 1e-4)
