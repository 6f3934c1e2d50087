"""A small use of each op that TensorFlow's converter writes. They share one model, as each conversion is slow."""

import functools
import inspect
import struct

import numpy as np
import tensorflow as tf
from flatbuffers import flexbuffers
from tensorflow.compiler.tf2xla.python import xla

from support import tflite
from support.tf_cases import Draw
from support.tflite import table

r = Draw(0)
FEEDS = {
    "a": r.floats([3, 4]),
    "b": r.floats([3, 4]),
    "positive": r.floats([3, 4], 0.5, 2),
    "batch": r.floats([2, 3, 4]),
    "image": r.floats([2, 6, 8, 4]),
    "volume": r.floats([1, 4, 5, 6, 2]),
    "boxes": np.sort(r.floats([9, 2, 2], 0, 1), 1).reshape(9, 4),
    "scores": r.floats([9], 0, 1),
    "i": r.ints([3, 4]),
    "j": r.ints([3, 4], 1, 5),
    "ids": np.int32([2, 0, 2]),
    "count": np.array(3, "int32"),
    "rows": r.floats([5, 4]),
}
# So that the converter cannot fold what depends on a shape.
SPECS = FEEDS | {"rows": tf.TensorSpec([None, 4])}


def w(*shape):
    return Draw(shape).floats(shape, -1, 1)


def loop(a, count):
    step = lambda k, h: (k + 1, tf.tanh(h @ w(4, 4) + a))  # noqa: E731
    return tf.while_loop(lambda k, h: k < count, step, [0, a])[1]


def padded_selection(boxes, scores):
    return list(
        tf.raw_ops.NonMaxSuppressionV4(
            boxes=boxes,
            scores=scores,
            max_output_size=9,
            iou_threshold=0.2,
            score_threshold=0.1,
            pad_to_max_output_size=True,
        )
    )


def soft_selection(boxes, scores):
    return list(
        tf.raw_ops.NonMaxSuppressionV5(
            boxes=boxes,
            scores=tf.stop_gradient(scores),
            max_output_size=4,
            iou_threshold=1.0,
            score_threshold=0.1,
            soft_nms_sigma=0.3,
            pad_to_max_output_size=True,
        )
    )


def spectrum(batch):
    z = tf.signal.rfft2d(batch, [4, 4])
    return [tf.math.real(z), tf.math.imag(z), tf.abs(z)]


CASES = {
    "arithmetic": lambda a, b, positive: [
        a + b,
        tf.nn.relu(a - b),
        tf.nn.relu6(a * 5 * b),
        a / positive,
        tf.add_n([a, b, positive]),
    ],
    "rounding": lambda a, positive: [
        tf.floor(a),
        tf.math.ceil(a),
        tf.round(a),
        a // positive,
        a % positive,
        tf.sign(a),
    ],
    "integers": lambda i, j: [
        i // j,
        i % j,
        tf.bitwise.bitwise_xor(i, j),
        tf.bitwise.right_shift(i, j),
        tf.reduce_mean(i, 1),
    ],
    "functions": lambda a, positive: [
        tf.exp(a),
        tf.sin(a),
        tf.cos(a),
        tf.abs(a),
        -a,
        tf.square(a),
        tf.atan2(a, positive),
    ],
    "roots": lambda a, positive: [tf.math.log(positive), tf.sqrt(positive), tf.math.rsqrt(positive), positive**a],
    "extremes": lambda a, b: [tf.maximum(a, b), tf.minimum(a, b), tf.math.squared_difference(a, b)],
    "activations": lambda a: [
        tf.sigmoid(a),
        tf.tanh(a),
        tf.nn.relu(a),
        tf.nn.relu6(a),
        tf.nn.elu(a),
        tf.nn.leaky_relu(a, 0.3),
    ],
    "clips": lambda a, b: [
        tf.maximum(tf.minimum(a, 1.0), -1.0),
        tf.maximum(tf.minimum(b, 1.0), 0.0),
        b * tf.nn.relu6(b + 3) * (1 / 6),
    ],
    "gelu": lambda a, b: [tf.nn.gelu(a), tf.nn.gelu(b, approximate=True)],
    "prelu": lambda b: tf.nn.relu(b) + -w(4) * tf.nn.relu(-b),
    "softmax": lambda a: [tf.nn.softmax(a), tf.nn.log_softmax(a)],
    "comparisons": lambda a, b, i, j: [a < b, a <= b, i > j, i >= j, tf.equal(i, j), tf.not_equal(i, j)],
    "logic": lambda a, b: [(a > 0) & (b > 0), (a > 0) | (b > 0), tf.reduce_any(a > 1, 0), ~tf.reduce_all(a > -1, 1)],
    "selections": lambda a, b, ids: [tf.where(a > 0, a, b[0]), tf.compat.v1.where(ids > 0, a, b), tf.where(a > 0)],
    "casts": lambda a, i: [tf.cast(a, "int32"), tf.cast(i, "float32"), tf.cast(i, "bool"), tf.bitcast(i, "uint32")],
    "bits": lambda a: [tf.bitcast(tf.stop_gradient(a), "int32"), tf.bitcast(tf.stop_gradient(a), "uint8")],
    "buckets": lambda a: tf.raw_ops.Bucketize(input=a, boundaries=[-1, 0, 0.5]),
    "reductions": lambda batch: [
        tf.reduce_sum(batch, [0, -1]),
        tf.reduce_mean(batch, 1, True),
        tf.reduce_prod(batch, 2),
    ],
    "searches": lambda batch: [
        tf.reduce_max(batch, 1),
        tf.reduce_min(batch),
        tf.argmax(batch, 1),
        tf.argmin(batch, -1, "int32"),
    ],
    "ranking": lambda a, ids: [*tf.math.top_k(a, 2), *tf.unique(ids), tf.cumsum(a, 1, exclusive=True, reverse=True)],
    "spectrum": spectrum,
    "shapes": lambda rows: [
        tf.shape(rows),
        tf.reshape(rows, [2, -1]),
        tf.expand_dims(rows, 1),
        tf.zeros_like(rows),
        tf.transpose(rows),
    ],
    "broadcasts": lambda rows, a: [
        tf.broadcast_to(a[0], tf.shape(rows)),
        tf.fill(tf.shape(rows), a[0, 0]),
        tf.tile(a, [2, 3]),
        tf.broadcast_dynamic_shape(tf.shape(rows), [2, 1, 1]),
        tf.squeeze(tf.reduce_max(rows[None], 2, True), [2]),
    ],
    "ranges": lambda count, ids: [tf.range(count), tf.range(9, count, -2), tf.one_hot(ids, 4, 2.0, -1.0, axis=0)],
    "diagonals": lambda a, batch: [tf.linalg.diag(a), tf.linalg.set_diag(batch, a[:2, :3])],
    "slices": lambda batch, count: [
        batch[1, ::-2, 1:],
        batch[..., None, :count],
        tf.slice(batch, [0, 1, count - 2], [-1, 2, 2]),
    ],
    "update": lambda batch, a, count: xla.dynamic_update_slice(batch, a[None, :2, :2], tf.stack([1, 0, count])),
    "joins": lambda a, b: [
        tf.concat([a, b], 1),
        tf.stack([a, b], -1),
        *tf.unstack(a),
        *tf.split(b, 2, 1),
        *tf.split(a, [1, -1], 1),
    ],
    "reversals": lambda batch, a, ids: [tf.reverse(batch, [1]), tf.reverse_sequence(a, ids + 1, 1, 0)],
    "padding": lambda a: [
        tf.pad(a, [[1, 0], [2, 1]]),
        tf.pad(a, [[0, 1], [1, 0]], constant_values=2),
        *(tf.pad(a, [[1, 2], [2, 0]], mode) for mode in ("REFLECT", "SYMMETRIC")),
    ],
    "blocks": lambda image: [
        tf.nn.space_to_depth(image, 2),
        tf.nn.depth_to_space(image, 2),
        tf.space_to_batch(image, [2, 3], [[0, 0], [1, 0]]),
        tf.batch_to_space(image, [1, 2], [[1, 0], [0, 2]]),
    ],
    "gathers": lambda a, j, ids: [
        tf.gather(a, ids, axis=1),
        tf.gather(a, j % 4, batch_dims=1),
        tf.gather_nd(a, tf.stack([ids, ids], 1)),
    ],
    "scatters": lambda a, ids, count: [
        tf.scatter_nd(ids[:, None], a, [5, 4]),
        tf.raw_ops.SparseToDense(
            sparse_indices=tf.range(count) * 2, output_shape=[6], sparse_values=ids, default_value=7
        ),
    ],
    "segments": lambda a, ids, count: [
        tf.math.segment_sum(a, tf.range(count) // 2),
        tf.math.unsorted_segment_sum(a, ids, 4),
        tf.math.unsorted_segment_prod(a, ids, 3),
        tf.math.unsorted_segment_max(a, ids // 2, 2),
        tf.math.unsorted_segment_min(a, ids // 2, 2),
    ],
    "dense": lambda a, batch: [tf.nn.relu(a @ w(4, 5) + w(5)), batch @ w(4, 2)],
    "matmul": lambda batch: [
        tf.matmul(batch, tf.sin(batch), adjoint_b=True),
        tf.matmul(batch, tf.cos(batch), adjoint_a=True),
    ],
    "conv": lambda image: [
        tf.nn.relu6(tf.nn.conv2d(image, w(3, 2, 4, 5), [1, 2, 3, 1], "SAME") + w(5)),
        tf.nn.conv2d(image, w(2, 3, 4, 3), 1, "VALID", dilations=[2, 1]),
    ],
    "depthwise": lambda image: tf.nn.depthwise_conv2d(image, w(3, 2, 4, 2), [1, 2, 2, 1], "SAME") + w(8),
    "transposed": lambda image: [
        tf.nn.relu(tf.nn.conv2d_transpose(image, w(3, 4, 5, 4), [2, 12, 23, 5], [2, 3], "SAME") + w(5)),
        tf.nn.conv2d_transpose(image, w(3, 2, 3, 4), [2, 13, 16, 3], 2, "VALID"),
    ],
    "volumes": lambda volume: [
        tf.nn.conv3d(volume, w(2, 3, 1, 2, 3), [1, 1, 2, 3, 1], "SAME") + w(3),
        tf.nn.conv3d_transpose(volume, w(2, 3, 2, 3, 2), [1, 8, 5, 12, 3], [2, 1, 2], "SAME"),
    ],
    "pooling": lambda image: [
        tf.nn.max_pool2d(image, [3, 2], [2, 1], "SAME"),
        tf.nn.avg_pool2d(image, [2, 3], [1, 2], "SAME"),
    ],
    "resizing": lambda image: [
        resize(image, [9, 5], **flags)
        for resize in (tf.compat.v1.image.resize_bilinear, tf.compat.v1.image.resize_nearest_neighbor)
        for flags in ({}, {"align_corners": True}, {"half_pixel_centers": True})
    ],
    "norms": lambda image: [tf.nn.l2_normalize(image, -1), tf.nn.local_response_normalization(image, 1, 2, 0.3, 0.6)],
    "suppression": padded_selection,
    "soft_suppression": soft_selection,
    "loop": loop,
    "branch": lambda a, count: [tf.cond(count > k, lambda: tf.sin(a) @ w(4, 4), lambda: a * a) for k in (1, 5)],
}


def arguments_of(name):
    return list(inspect.signature(CASES[name]).parameters)


def call(name, values):
    """The outputs of a case, by their names in the model."""
    results = CASES[name](*(values[argument] for argument in arguments_of(name)))
    return {f"{name}_{i}": result for i, result in enumerate(tf.nest.flatten(results))}


@functools.cache
def model():
    return tflite.convert(lambda **xs: {key: y for name in CASES for key, y in call(name, xs).items()}, SPECS)


@functools.cache
def expected():
    return tflite.interpret(model(), FEEDS)


def outputs_of(name):
    return [key for key in expected() if key.rpartition("_")[0] == name]


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def lstm_weights(coupled=False, peepholes=False, projects=False, prefix=""):
    units, size = 4, 3 if projects else 4
    runs = {
        "w": [(units, 2)] * 4,
        "r": [(units, size)] * 4,
        "p": [(units,) if peepholes else None] * 3,
        "b": [(units,)] * 4,
    }
    weights = {
        f"{prefix}{kind}{i}": None if shape is None or (coupled and i == 0) else r.floats(shape)
        for kind, shapes in runs.items()
        for i, shape in enumerate(shapes)
    }
    weights |= {
        f"{prefix}projection": r.floats([size, units]) if projects else None,
        f"{prefix}shift": r.floats([size]) if projects else None,
    }
    return weights, {f"{prefix}hidden": zeros(5, size), f"{prefix}memory": zeros(5, units)}


def lstm(coupled=False, peepholes=False, projects=False, steps=(5,), **options):
    weights, state = lstm_weights(coupled, peepholes, projects)
    op, kind = ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM") if steps else ("LSTM", "LSTM")
    options = table(f"{kind}Options", **{"fusedActivationFunction": 4} | options)
    inputs = {"x": r.floats([5, *steps, 2])} | weights | state
    return op, inputs, {"y": zeros(5, *steps, 3 if projects else 4)}, options, weights, state


def rnn_weights(prefix=""):
    weights = {f"{prefix}{key}": r.floats(shape, -1, 1) for key, shape in {"w": [4, 2], "r": [4, 4], "b": [4]}.items()}
    return weights, {f"{prefix}hidden": zeros(5, 4)}


def rnn(steps=(), **options):
    weights, state = rnn_weights()
    op, kind = ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNNOptions") if steps else ("RNN", "RNNOptions")
    inputs = {"x": r.floats([5, *steps, 2])} | weights | state
    return op, inputs, {"y": zeros(5, *steps, 4)}, table(kind, **options), weights, state


def bidirectional(cell, second=False, links=False, **options):
    """The second sequence goes to both directions if there are links, and else to the backward one."""
    make = rnn_weights if cell == "RNN" else functools.partial(lstm_weights, peepholes=True)
    (ahead, ahead_state), (back, back_state) = make(prefix="ahead_"), make(prefix="back_")
    operands = ahead | ahead_state | back | back_state if cell == "RNN" else ahead | back | ahead_state | back_state
    more = {f"link{i}": r.floats([4, 2]) if links else None for i in range(2 if cell == "RNN" else 8)}
    inputs = {"x": r.floats([5, 5, 2])} | operands | {"second": r.floats([5, 5, 2]) if second else None} | more
    outputs = {"y": zeros(5, 5, 8)} if options.get("mergeOutputs") else {"y": zeros(5, 5, 4), "z": zeros(5, 5, 4)}
    options = table(f"BidirectionalSequence{cell}Options", fusedActivationFunction=4, **options)
    return f"BIDIRECTIONAL_SEQUENCE_{cell}", inputs, outputs, options, ahead | back | more, ahead_state | back_state


def svdf(rank, has_bias, **options):
    weights = {"features": r.floats([6, 3]), "time": r.floats([6, 4]), "b": r.floats([6 // rank]) if has_bias else None}
    inputs = {"x": r.floats([2, 3])} | weights | {"memory": zeros(2, 24)}
    return "SVDF", inputs, {"y": zeros(2, 6 // rank)}, table("SVDFOptions", rank=rank, **options), weights, ["memory"]


def detector(**options):
    settings = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3, "detections_per_class": 2}
    settings |= {"nms_score_threshold": 0.6, "nms_iou_threshold": 0.3}
    settings |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    inputs = {
        "boxes": r.floats([1, 30, 4]),
        "logits": r.floats([1, 30, 4], 0, 1),
        "anchors": r.floats([30, 4], 0.3, 0.7),
    }
    outputs = {name: zeros() for name in ("corners", "classes", "scores", "count")}
    return "TFLite_Detection_PostProcess", inputs, outputs, bytes(flexbuffers.Dumps(settings | options)), ["anchors"]


def transposed(padding, *shape):
    inputs = {"x": r.floats([1, 3, 4, 2]), "filter": r.floats([5, 4, 2, 2]), "bias": r.floats([5])}
    return (
        "Convolution2DTransposeBias",
        inputs,
        {"y": zeros(*shape)},
        struct.pack("3i", padding, 1, 2),
        ["filter", "bias"],
    )


X = {"x": r.floats([1, 4, 6, 4])}
# The arguments of `tflite.one_op`.
BY_HAND = {
    "lstm": lstm(cellClip=0.5),
    "time-major lstm": lstm(timeMajor=True, peepholes=True, fusedActivationFunction=3),
    "coupled lstm": lstm(coupled=True, peepholes=True, projects=True, projClip=0.8),
    "lstm step": lstm(steps=(), peepholes=True),
    "rnn step": rnn(fusedActivationFunction=1),
    "rnn": rnn([3], fusedActivationFunction=4),
    "time-major rnn": rnn([5], timeMajor=True),
    "bidirectional rnn": bidirectional("RNN", mergeOutputs=True),
    "stacked bidirectional rnn": bidirectional("RNN", second=True, timeMajor=True),
    "linked bidirectional rnn": bidirectional("RNN", second=True, links=True),
    "bidirectional lstm": bidirectional("LSTM", mergeOutputs=True, cellClip=0.7),
    "stacked bidirectional lstm": bidirectional("LSTM", second=True, timeMajor=False),
    "linked bidirectional lstm": bidirectional("LSTM", second=True, links=True),
    "svdf": svdf(1, True, fusedActivationFunction=1),
    "svdf of rank 2": svdf(2, False),
    "fast detection": detector(),
    "detection of several classes": detector(max_classes_per_detection=2),
    "regular detection": detector(use_regular_nms=True),
    "same transposition": transposed(1, 1, 6, 4, 5),
    "valid transposition": transposed(2, 1, 8, 5, 5),
    "groups": (
        "CONV_2D",
        X | {"w": r.floats([6, 2, 3, 2]), "b": r.floats([6])},
        {"y": zeros(1, 4, 6, 6)},
        table("Conv2DOptions", strideW=1, strideH=1, fusedActivationFunction=2),
        ["w", "b"],
    ),
    "flattening": ("FULLY_CONNECTED", X | {"w": r.floats([3, 8]), "b": None}, {"y": zeros(12, 3)}, None, ["w"]),
    "l2 pool": (
        "L2_POOL_2D",
        X,
        {"y": zeros(1, 2, 3, 4)},
        table("Pool2DOptions", strideW=2, strideH=2, filterWidth=3, filterHeight=2),
    ),
    "softmax without options": ("SOFTMAX", X, {"y": zeros(1, 4, 6, 4)}),
    "reshape by option": ("RESHAPE", X, {"y": zeros(8, 12)}, table("ReshapeOptions", newShape=[-1, 12])),
    "rank": ("RANK", X, {"y": zeros(dtype="int32")}),
    "lookup": (
        "EMBEDDING_LOOKUP",
        {"ids": np.int32([2, 0]), "table": r.floats([3, 4])},
        {"y": zeros(2, 4)},
        None,
        ["table"],
    ),
    "fake quantisation": (
        "FAKE_QUANT",
        X,
        {"y": zeros(1, 4, 6, 4)},
        table("FakeQuantOptions", min=-1, max=1.5, numBits=4),
    ),
    "squeeze": ("SQUEEZE", X, {"y": zeros(4, 6, 4)}, table("SqueezeOptions", squeezeDims=[-4])),
    "unit clip": ("RELU_0_TO_1", X, {"y": zeros(1, 4, 6, 4)}),
    "zeros": ("ZEROS_LIKE", X, {"y": zeros(1, 4, 6, 4)}),
}
