"""Each layer and function, with its options, against the Keras that wrote the file.

A case is an expression. In it `k` is the package with its layers, and the other names are inputs.
"""

import re

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support.keras_models import PACKAGES, SUFFIXES, Keras, assert_agrees, load, randomize, samples

SHAPES = {
    "row": (4,),
    "row2": (4,),
    "seq": (None, 4),
    "seq2": (None, 4),
    "five": (5, 4),
    "five2": (5, 4),
    "image": (7, 6, 4),
    "any_image": (None, None, 4),
    "volume": (4, 5, 3, 2),
    "film": (3, 5, 4, 2),
    "ids": (None,),
}
NEW, OLD = "keras: ", "tf_keras: "

ACTIVATIONS = "elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus softsign swish tanh"
NEW_ACTIVATIONS = (
    "celu glu hard_shrink hard_silu hard_tanh leaky_relu log_sigmoid log_softmax relu6 soft_shrink sparse_plus "
    "sparse_sigmoid sparsemax squareplus tanh_shrink"
)
OPS_AS_ACTIVATIONS = (
    "celu elu gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax relu relu6 selu "
    "sigmoid silu soft_shrink softmax softplus softsign sparse_plus sparsemax squareplus tanh tanh_shrink"
)

LAYERS = [
    # Core and activations.
    "k.Dense(3, 'relu')(row), k.Dense(2, use_bias=False)(image), k.Dense(3, k.LeakyReLU(0.1))(seq)",
    "k.EinsumDense('abc,cde->abde', (None, 2, 3), 'tanh', 'd')(seq), k.EinsumDense('...a,ab->...b', 2)(seq)",
    "k.Embedding(7, 3)(ids), k.Identity()(row), k.ActivityRegularization(0.1)(row)",
    f"[k.Activation(name)(five * 3) for name in {ACTIVATIONS.split()}]",
    NEW + f"[k.Activation(name)(five * 3) for name in {NEW_ACTIVATIONS.split()}]",
    NEW + f"[k.Activation(getattr(k.ops, name))(five * 3) for name in {OPS_AS_ACTIVATIONS.split()}]",
    "k.ReLU()(row), k.ReLU(6.0)(row * 5), k.ReLU(1.0, 0.1, 0.3)(row), k.ReLU(None, 0.2)(row), k.ReLU(np.inf)(row)",
    "k.LeakyReLU()(row), k.ELU(0.5)(row), k.PReLU()(five), k.PReLU(shared_axes=[1, 2])(image)",
    "k.Softmax()(five), k.Softmax(1)(five), k.Softmax([1, 2])(image), k.Softmax()(five, mask=five > -1)",
    "k.Softmax(None)(five), k.Average()([ids, ids]), k.GlobalAveragePooling1D()(five, mask=abs(five2[:, :, 0]))",
    OLD + "k.ThresholdedReLU(0.5)(row), k.Dense(2, tf.nn.leaky_relu)(row), k.Dense(2, tf.nn.softmax)(row)",
    NEW + "k.TernaryDense(3, activation='tanh')(seq), k.TernaryDense(2, 0.3, use_bias=False)(row)",
    NEW + "(e := k.ReversibleEmbedding(7, 4, logit_soft_cap=2.0))(ids), e(seq, reverse=True)",
    NEW + "(e := k.ReversibleEmbedding(7, 4, False))(ids), e(row, reverse=True)",
    OLD + "tf.tensordot(five, image, [[2, 0], [3, 0]]), tf.tensordot(five, np.ones((4, 2), 'f'), 1), row[row > 0]",
    # Convolution.
    "k.Conv1D(3, 2, 2)(seq), k.Conv1D(2, 3, padding='causal', dilation_rate=2, activation='tanh')(seq)",
    "k.Conv2D(3, (3, 2), 2, 'same')(any_image), k.Conv2D(6, 2, dilation_rate=(2, 1), use_bias=False)(image)",
    "k.Conv2D(6, 3, groups=2)(image), k.Conv3D(2, (2, 3, 1), (1, 2, 2), 'same')(volume)",
    NEW + "k.Conv2D(3, 2, data_format='channels_first', activation='softmax')(image)",
    OLD + "k.Conv2D(3, 2)(film)",
    "k.Conv1DTranspose(3, 3, 2)(seq), k.Conv1DTranspose(3, 2, 3, 'same')(seq), k.Conv1DTranspose(3, 2, 3)(seq)",
    "k.Conv2DTranspose(3, (3, 4), 2, 'same')(any_image), k.Conv3DTranspose(2, 2, (2, 1, 2), use_bias=False)(volume)",
    "[k.Conv2DTranspose(2, 3, (2, 3), how, output_padding=(1, 0))(image) for how in ('same', 'valid')]",
    "k.DepthwiseConv2D(3, 2, 'same', 2)(image), k.DepthwiseConv2D(2, dilation_rate=2)(image)",
    "k.DepthwiseConv1D(2, depth_multiplier=3)(seq), k.SeparableConv1D(3, 2, 2, 'same')(seq)",
    "k.SeparableConv2D(3, 3, depth_multiplier=2, activation='relu')(image)",
    # Pooling.
    "k.MaxPooling1D()(seq), k.MaxPooling2D(3, 2, 'same')(any_image), k.MaxPooling3D((2, 2, 1))(volume)",
    "k.AveragePooling1D(3, 1)(seq), k.AveragePooling2D((3, 2), 2, 'same')(image), k.AveragePooling3D(2)(volume)",
    "k.GlobalMaxPooling1D()(seq), k.GlobalMaxPooling2D(keepdims=True)(image), k.GlobalMaxPooling3D()(volume)",
    "k.GlobalAveragePooling1D()(seq), k.GlobalAveragePooling2D('channels_first')(image)",
    NEW
    + "k.AdaptiveAveragePooling2D((3, 4))(image), k.AdaptiveMaxPooling1D(3)(five), k.AdaptiveMaxPooling2D(4)(image)",
    NEW + "k.MaxPooling2D(data_format='channels_first')(image)",
    # Normalisation and preprocessing.
    "k.BatchNormalization()(image), k.BatchNormalization(1, epsilon=0.1, center=False)(five)",
    "k.BatchNormalization(scale=False)(row), k.BatchNormalization(renorm=True)(row)",
    OLD + "k.BatchNormalization([1, 3])(image)",
    "k.LayerNormalization()(seq), k.LayerNormalization([1, 3], scale=False)(image), k.LayerNormalization(1)(five)",
    "k.GroupNormalization(2)(image), k.GroupNormalization(-1, center=False)(five), k.GroupNormalization(1, 1)(five)",
    "k.UnitNormalization()(row), k.UnitNormalization([1, 2])(image)",
    NEW + "k.RMSNormalization()(seq), k.RMSNormalization([1, 2])(five), k.LayerNormalization(rms_scaling=True)(seq)",
    "k.Rescaling(0.5, -1)(image), k.Rescaling([1.0, 2, 3, 4])(image), k.Rescaling(1 / 255)(ids)",
    "k.Normalization()(image), k.Normalization(None)(row), k.Normalization((1, 2), invert=True)(five)",
    "k.Normalization(mean=[1.0, 2, 3, 4], variance=[4.0, 3, 2, 1])(seq), k.Normalization(None, 1.0, 2.0)(row)",
    "[k.Resizing(4, 9, how)(any_image) for how in ('nearest', 'bilinear', 'bicubic', 'lanczos3')]",
    "k.Resizing(3, 8, crop_to_aspect_ratio=True)(image), k.CenterCrop(4, 3)(any_image), k.CenterCrop(9, 4)(image)",
    NEW + "k.Resizing(3, 8, pad_to_aspect_ratio=True, fill_value=2)(image), k.Resizing(3, 4, antialias=True)(image)",
    NEW + "k.Resizing(3, 5, data_format='channels_first')(image)",
    "[layer(image) for layer in (k.Dropout(0.5), k.SpatialDropout2D(0.5), k.GaussianNoise(1), k.AlphaDropout(0.5))]",
    OLD + "[layer(image) for layer in (k.RandomFlip(), k.RandomRotation(0.2), k.RandomZoom(0.2))]",
    # Reshaping and merging.
    "k.Reshape((-1, 2))(seq), k.Flatten()(image), k.Flatten('channels_first')(image), k.Permute((3, 1, 2))(image)",
    "k.RepeatVector(3)(row), k.ZeroPadding1D((1, 2))(seq), k.ZeroPadding2D(((1, 0), (2, 3)), 'channels_first')(image)",
    "k.ZeroPadding3D()(volume), k.Cropping1D((1, 0))(seq), k.Cropping2D((2, 1))(image), k.Cropping3D(1)(volume)",
    "k.UpSampling1D(3)(seq), k.UpSampling2D((3, 7))(any_image), k.UpSampling3D((1, 2, 3), 'channels_first')(volume)",
    "[k.UpSampling2D((2, 3), None, how)(image) for how in ('bilinear', 'bicubic', 'lanczos5')]",
    "[layer()([five, five2, row]) for layer in (k.Add, k.Average, k.Multiply, k.Maximum, k.Minimum)]",
    "k.Subtract()([row, row2]), k.Concatenate()([row, row2]), k.Concatenate(1)([five, seq]), k.Maximum()([row, row])",
    "k.Dot(1)([row, row2]), k.Dot((1, 1), normalize=True)([five, five2]), k.Dot(-1)([image, five])",
    "k.Dot(-1)([row, five]), k.Dot((2, 1))([five, row])",
    # Recurrent.
    "k.SimpleRNN(3, 'relu', return_sequences=True)(seq), k.SimpleRNN(2, None, False, go_backwards=True)(seq)",
    "k.LSTM(4, return_sequences=True, return_state=True, go_backwards=True)(five, initial_state=[row, row2])",
    "k.GRU(4)(five, initial_state=row), k.GRU(3, 'elu', 'hard_sigmoid', reset_after=False, unroll=True)(five)",
    "k.LSTM(2, 'gelu')(five), [k.GRU(2, 'selu', reset_after=after)(five) for after in (False, True)]",
    "[k.Bidirectional(k.SimpleRNN(2, return_sequences=True, unroll=True), how)(five) for how in ('sum', 'mul', 'ave')]",
    "k.Bidirectional(k.GRU(4, 'elu', return_state=True), None)(five, initial_state=[row, row2])",
    "k.Bidirectional(k.GRU(2, return_sequences=True), backward_layer=k.LSTM(3, return_sequences=True, "
    "go_backwards=True))(five)",
    "k.RNN([k.LSTMCell(3), k.GRUCell(2), k.LSTMCell(2)], True, True)(five), k.RNN(k.SimpleRNNCell(2, 'swish'))(five)",
    "k.RNN([k.GRUCell(2, trainable=False), k.GRUCell(3)])(five), k.RNN(k.LSTMCell(2, trainable=False))(five)",
    "k.Bidirectional(k.SimpleRNN(2, trainable=False), backward_layer=k.SimpleRNN(2, go_backwards=True))(five)",
    OLD + "k.LSTM(2, time_major=True, return_sequences=True)(five)",
    "k.ConvLSTM2D(2, (3, 2), 2, return_sequences=True, return_state=True)(film)",
    "k.ConvLSTM1D(2, 2, padding='same', go_backwards=True)(image)",
    "k.TimeDistributed(k.Dense(2))(five), k.TimeDistributed(k.Conv2D(2, 2))(film)",
    # A nested model adapts the dtype and the rank of what it is given.
    "k.Sequential([k.Input((5,)), k.Activation('tanh')])(five[:, :, :1]), "
    "k.Sequential([k.Input((None,)), k.Identity()])(ids)",
    # Attention.
    "k.MultiHeadAttention(2, 3)(seq, five, use_causal_mask=True)",
    "k.MultiHeadAttention(2, 3, 5, 0, False, output_shape=(2, 3))(seq, five, five2, return_attention_scores=True)",
    "k.MultiHeadAttention(2, 2)(query=five, value=five2, attention_mask=k.Dense(5)(five) > -0.5)",
    "k.MultiHeadAttention(1, 2)(image, image), k.MultiHeadAttention(2, 2, attention_axes=2)(image, image)",
    "[k.MultiHeadAttention(2, 2, attention_axes=axes)(image, image, return_attention_scores=True) for axes in "
    "(-2, -3, (2, 1), 3)], k.MultiHeadAttention(2, 2, attention_axes=2)(five, five2)",
    "k.MultiHeadAttention(2, 2, dropout=0.5)(five, five2, attention_mask=k.Dense(5, 'hard_sigmoid')(five) * 0 + 1)",
    NEW + "[layer(five, five2, **{name: five[..., 0] > -1}) for name in ('query_mask', 'value_mask', 'key_mask') "
    "for layer in (k.MultiHeadAttention(2, 2), k.GroupQueryAttention(2, 2, 1))]",
    NEW + "k.MultiHeadAttention(2, 2, use_gate=True, sliding_window=2)(five, five2)",
    NEW + "k.GroupQueryAttention(3, 4, 2)(seq, five, use_causal_mask=True)",
    "k.Attention()([seq, five]), k.Attention(True, score_mode='concat')([seq, five, five2], use_causal_mask=True)",
    "k.AdditiveAttention()([seq, five], return_attention_scores=True)",
]

FUNCTIONS = [
    "row + row2, 2.0 - row, row * np.arange(4, dtype='f'), 1 / (row2 * row2 + 1), -row, abs(row) ** 1.5, row > row2",
    "five[:, 0], five[..., ::-2], five[:, None, 1:-1], five[0], five @ np.eye(4, dtype='f')",
    "(-abs(row) - 1) ** (row2 * 0 + 2)",
    OLD + "tf.compat.v1.where(row[:, 0] > 0, row, row2)",
    "ids // 2, ids % 3, ids / 2",
    NEW + "k.ops.floor(ids), k.ops.ceil(ids), k.ops.cumsum(row > 0, 1)",
    NEW + "[getattr(k.ops, name)(k.ops.sigmoid(row)) for name in 'arccos arcsin arcsinh arctan arctanh cos cosh erf "
    "erfc exp expm1 log log10 log1p log2 reciprocal rsqrt sin sinh sqrt square tan tanh'.split()]",
    NEW
    + "[getattr(k.ops, name)(row * 3) for name in 'ceil floor round sign relu relu6 gelu silu hard_sigmoid hard_silu "
    "leaky_relu softmax stop_gradient zeros_like ones_like isnan ravel'.split()], k.ops.softmax(five, None)",
    NEW + "[getattr(k.ops, name)(five, 1) for name in 'sum prod mean max min var std logsumexp argmax argmin cumsum "
    "flip expand_dims'.split()], k.ops.mean(five), k.ops.sum(five > 0, (1, 2), True), k.ops.any(five > 1, -1)",
    NEW + "[getattr(k.ops, name)(row, row2) for name in 'maximum minimum divide_no_nan arctan2 less_equal not_equal "
    "logical_and'.split()], k.ops.maximum(row, 0), k.ops.clip(row, -0.5, 1), k.ops.where(row > 0, row2, 2.0)",
    NEW + "k.ops.reshape(five, (-1, 2, 10)), k.ops.transpose(five, (0, 2, 1)), k.ops.swapaxes(five, 1, 2), "
    "k.ops.moveaxis(image, 1, 3), k.ops.squeeze(five[:, :1], 1), k.ops.tile(row, (1, 2)), k.ops.repeat(five, 2, 1)",
    NEW + "k.ops.concatenate([row, row2], 1), k.ops.stack([row, row2], -1), k.ops.split(five, 2, 2), "
    "k.ops.split(five, [1, 3], 1), k.ops.unstack(row, axis=1), k.ops.pad(five, ((0, 0), (1, 2), (0, 1)), 'reflect')",
    NEW + "k.ops.einsum('abc,adc->abd', five, five2), k.ops.normalize(five), k.ops.one_hot(ids, 7), k.ops.tril(five), "
    "k.ops.roll(row, 1, 1), k.ops.cast(ids, 'float32'), k.ops.take(five, [2, 0], 1), k.activations.relu(row, 0.1, 1.0)",
    OLD + "[getattr(tf.math, name)(tf.sigmoid(row)) for name in 'acos asin atan cos erf exp log log1p reciprocal rsqrt "
    "sqrt square tanh softplus'.split()], tf.nn.relu6(row * 5), tf.nn.gelu(row), tf.nn.softmax(five, 1)",
    OLD + "[getattr(tf.math, name)(five, 1) for name in 'reduce_sum reduce_mean reduce_max reduce_std reduce_logsumexp "
    "argmax cumsum l2_normalize'.split()], tf.reduce_mean(five), tf.reduce_min(five, (1, 2), keepdims=True)",
    OLD + "tf.maximum(row, 0.0), tf.clip_by_value(row, -0.5, 1), tf.where(row > 0, row2, 2.0), tf.add_n([row, row2]), "
    "tf.where(row > 0, x=1.0, y=row2), tf.matmul(five, five2, transpose_b=True), tf.cast(ids, tf.float32), "
    "tf.nn.swish(row), tf.stop_gradient(row)",
    OLD + "tf.reshape(seq, [tf.shape(seq)[0], -1]), tf.transpose(five, (0, 2, 1)), tf.expand_dims(row, 1), "
    "tf.squeeze(five[:, :1], 1), tf.concat([row, row2], 1), tf.stack([row, row2]), seq[:, : tf.shape(seq)[1] - 1]",
    OLD + "tf.split(five, 2, 2), tf.split(five, [1, -1], 1), tf.unstack(row, axis=1), tf.gather(five, [2, 0], axis=1), "
    "tf.pad(five, [[0, 0], [1, 2], [0, 1]], 'SYMMETRIC'), tf.one_hot(ids, 7), tf.tile(row, (1, 2))",
]

# Any activation but tanh spares tf_keras seconds of tracing.
# `m` masks the steps that are zero, and `mean` shows which mask has come through.
MASKED = [
    "m(seq), mean(k.Dense(2)(k.Dropout(0.5)(k.LayerNormalization()(m(seq))))), mean(k.Conv1D(2, 1)(m(seq)))",
    "mean(k.Embedding(7, 3, mask_zero=True)(ids)), mean(k.Activation('tanh')(k.Rescaling(2.0, 1.0)(m(seq))))",
    "k.LSTM(3, 'elu', return_sequences=True, return_state=True)(m(five)), k.GRU(2, 'elu', go_backwards=True)(m(five))",
    "k.GRU(4, 'elu', return_sequences=True, go_backwards=True)(m(five), initial_state=row), "
    "k.SimpleRNN(2, zero_output_for_mask=True)(m(five))",
    "k.SimpleRNN(2, 'gelu', return_sequences=True, go_backwards=True, return_state=True)(m(five))",
    "k.Bidirectional(k.LSTM(2, 'elu', return_sequences=True))(m(five)), k.Bidirectional(k.SimpleRNN(2))(m(five))",
    "k.SimpleRNN(2)(k.TimeDistributed(k.Dense(2))(k.SimpleRNN(2, return_sequences=True)(m(five))))",
    "k.SimpleRNN(4, return_sequences=True)(five, initial_state=row, mask=five2[:, :, 0] > 0)",
    "k.MultiHeadAttention(2, 2)(m(five), m(five2)), k.MultiHeadAttention(2, 2, dropout=0.5)(m(five), five, m(five2))",
    "k.Attention()([m(five), m(five2)], mask=[None, five[:, :, 0] > -9])",
    "k.Attention()([m(five), m(five2)]), k.AdditiveAttention()([five, m(five2)], return_attention_scores=True)",
    "[k.SimpleRNN(2)(layer()([m(five), m(five2)])) for layer in (k.Add, k.Multiply, k.Maximum, k.Concatenate)]",
    "[mean(layer()([m(five), five2])) for layer in (k.Average, k.Multiply, k.Minimum, k.Concatenate)]",
    "mean(k.Concatenate(1)([m(five), m(seq)]))",
    NEW + "[mean(k.ops.cast(m(five), dtype)) for dtype in ('float32', 'float64')]",
    OLD + "[mean(tf.cast(m(five), dtype)) for dtype in ('float32', 'float64')]",
    NEW + "(lambda x: [mean(k.MultiHeadAttention(1, 2, dtype='float64')(x, x)), mean(x)])(m(five))",
    NEW + "mean(k.Concatenate(1)([five, m(seq)]))",
    "(lambda x: mean(k.Add()([x, k.MultiHeadAttention(1, 2)(x, x)])))(m(five))",
]
# No mean here, since that of a sequence without steps is NaN.
WHOLLY_MASKED = ["k.SimpleRNN(4, return_state=True)(m(five), initial_state=row), k.Attention()([five, m(five2)])"]

TRAINED = [
    "k.BatchNormalization(momentum=0.6)(image), k.BatchNormalization(1, 0.8)(five), k.BatchNormalization()(row)",
    "k.BatchNormalization(momentum=0.5)(m(five)), k.BatchNormalization(trainable=False)(row)",
    "(lambda norm: norm(norm(row) * 2))(k.BatchNormalization(momentum=0.5))",
    "k.Dropout(0.5)(row, training=False)",
    "k.TimeDistributed(k.BatchNormalization(momentum=0.6))(film), k.TimeDistributed(k.BatchNormalization())(m(five))",
    "(lambda norm: [norm(row), norm(row2), norm(k.Dense(4)(row))])(k.BatchNormalization(momentum=0.5))",
]


def cases(table):
    """For each package that a case suits. The containers take turns, since a layer is described alike in both."""
    for i, case in enumerate(table):
        for k, package in enumerate(PACKAGES):
            only, _, expression = case.rpartition("keras: ")
            if expression == case or only + "keras" == package:
                yield pytest.param(package, expression, SUFFIXES[(i + k) % 2], id=f"{package}-{expression[:50]}")


def make(package, expression, rng):
    k = Keras(package)
    used = [name for name in SHAPES if re.search(rf"\b{name}\b", expression)]
    inputs = {name: k.Input(SHAPES[name], name=name, dtype="int32" if name == "ids" else None) for name in used}
    helpers = {"m": lambda x: k.Masking()(x), "mean": lambda x: k.GlobalAveragePooling1D()(x)}
    outputs = eval(expression, {"k": k, "np": np, "tf": tf, **helpers, **inputs})
    return randomize(k.Model(list(inputs.values()), tf.nest.flatten(outputs)), rng)


@pytest.mark.parametrize("package, expression, suffix", list(cases(LAYERS + FUNCTIONS)))
def test_values_and_gradients(package, expression, suffix, rng, tmp_path):
    model = make(package, expression, rng)
    assert_agrees(load(model, tmp_path / f"model{suffix}"), model, samples(model, rng), rng)


@pytest.mark.parametrize("package, expression, suffix", list(cases(MASKED + WHOLLY_MASKED)))
def test_masks(package, expression, suffix, rng, tmp_path):
    model = make(package, expression, rng)
    arrays = samples(model, rng, padded="wholly" if expression in WHOLLY_MASKED else True)
    assert_agrees(load(model, tmp_path / f"model{suffix}"), model, arrays, rng)


@pytest.mark.parametrize("package, expression, suffix", list(cases(TRAINED)))
def test_training_mode(package, expression, suffix, rng, tmp_path):
    model = make(package, expression, rng)
    assert_agrees(load(model, tmp_path / f"model{suffix}"), model, samples(model, rng, True), rng, training=True)


@pytest.mark.parametrize(
    "expression, name",
    [
        ("k.BatchNormalization()(row, training=tf.shape(row)[0] > 1)", "training"),
        ("k.Sequential([k.Dense(2)])(row, training=tf.shape(row)[0] > 1)", "training"),
        ("k.TimeDistributed(k.Dense(2))(five, training=tf.shape(five)[0] > 1)", "training"),
        ("tf.cumsum(row, tf.shape(row)[1] - 3)", "axis"),
        ("tf.math.l2_normalize(row, 1, tf.reduce_mean(row))", "epsilon"),
        ("tf.gather(five, [0], axis=tf.shape(five)[1] - 4)", "axis"),
    ],
)
def test_no_default_stands_in_for_an_argument_that_is_a_tensor(expression, name, rng, tmp_path):
    model = make("tf_keras", expression, rng)
    with pytest.raises(rg.UnsupportedError, match=f"argument '{name}'"):
        graph = load(model, tmp_path / "model.h5")
        graph.run(graph.outputs, dict(zip(graph.inputs, samples(model, rng))))


@pytest.mark.parametrize("expression", ["tf.einsum('ab,ab->a', row, row2)", "row == 5", "row != row2"])
def test_operands_that_keras_2_does_not_save_are_not_guessed(expression, rng, tmp_path):
    with pytest.raises(rg.UnsupportedError, match="left the operands.*model.export"):
        load(make("tf_keras", expression, rng), tmp_path / "model.h5")
    with pytest.raises((TypeError, ValueError)):
        Keras("tf_keras").models.load_model(tmp_path / "model.h5")


def test_a_negative_id_counts_from_the_end_only_in_keras_3(rng, tmp_path):
    ids = np.int32([[1, -2]])
    new, old = (make(package, "k.Embedding(7, 3)(ids)", rng) for package in PACKAGES)
    assert_agrees(load(new, tmp_path / "new.keras"), new, [ids], rng)
    with pytest.raises(tf.errors.InvalidArgumentError):
        old(ids)
    graph = load(old, tmp_path / "old.keras")
    with pytest.raises(rg.Error, match="Embedding.*negative"):
        graph.run(graph.outputs, {"ids": ids})
