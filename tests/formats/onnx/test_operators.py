"""Old opsets, rare attributes and onnxruntime's own ops, which the backend suite leaves out."""

import numpy as np
import pytest
from onnx import numpy_helper

import regraft as rg
from support import assert_close
from support.onnx_models import (
    assert_gradients_match_differences,
    assert_matches_onnxruntime,
    load,
    one_node,
    parse,
    refusal,
    run,
    run_onnxruntime,
)

_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.standard_normal(shape).astype("float32")


def positive(*shape):
    return _rng.uniform(0.5, 1.5, shape).astype("float32")


def floats(*values):
    return np.array(values, "float32")


def ints(values, dtype="int32"):
    return np.array(values, dtype)


def levels(*shape, dtype="uint8"):
    # onnxruntime's kernels saturate on some processors if the weights use all 8 bits.
    return (
        _rng.integers(0, 256, shape).astype(dtype) if dtype == "uint8" else _rng.integers(-60, 60, shape).astype(dtype)
    )


def case(op, opset, *arrays, held=(), **attributes):
    """`held` are the float inputs that get no gradient, or True if none does."""
    return pytest.param(op, opset, arrays, held, attributes, id=f"{op.rpartition('.')[2]}-{opset}")


def recurrent(op, gates, directions, *more, **attributes):
    """Five steps of two samples, with three features and four units."""
    weights = normal(directions, gates * 4, 3), normal(directions, gates * 4, 4) / 2, normal(directions, gates * 8)
    outputs = 3 if op == "LSTM" else 2
    return case(op, 14, normal(5, 2, 3), *weights, *more, hidden_size=4, outputs=outputs, **attributes)


def resize(opset, *arrays, mode, coordinates, **attributes):
    attributes |= {"mode": mode, "coordinate_transformation_mode": coordinates}
    return case("Resize", opset, normal(1, 2, 5, 7), *arrays, held=("x1", "x2"), **attributes)


MS = "com.microsoft."
BOXES = floats([0.3, 1.1, 5.2, 6.4], [2.6, 0.2, 3.1, 2.9], [-3.3, 4.2, 9.7, 11.1])
SCALE = np.float32(0.0371)

CASES = [
    case("Softmax", 11, normal(2, 3, 4)),
    case("LogSoftmax", 11, normal(2, 3, 4), axis=0),
    case("Hardmax", 11, normal(2, 3, 4), axis=-2),
    case("Clip", 9, normal(3, 4), min=-0.5),
    case("Clip", 13, normal(3, 4), None, np.float32(0.2)),
    case("Celu", 12, normal(3, 4), alpha=0.4),
    case("PRelu", 9, normal(2, 3, 4), normal(3, 1)),
    case("Affine", 8, normal(3, 4), alpha=0.5, beta=2.0),
    case("ScaledTanh", 8, normal(3, 4), alpha=0.5, beta=2.0),
    case("ParametricSoftplus", 8, normal(3, 4), alpha=0.5, beta=2.0),
    case("Scale", 8, normal(3, 4), scale=0.5),
    case("ImageScaler", 8, normal(2, 2, 3, 4), scale=0.5, bias=[1.0, -2.0]),
    case("Crop", 8, normal(1, 2, 6, 7), border=[1, 2, 3, 0]),
    case("Crop", 8, normal(1, 2, 6, 7), border=[1, 2, 0, 0], scale=[2, 3]),
    case("DynamicSlice", 9, normal(4, 5), ints([1], "int64"), ints([-1], "int64"), [1]),
    case("Div", 14, ints([-7, 7, -7, 7]), ints([2, -2, -2, 2])),
    case("Pow", 15, positive(3, 2), ints([2, -3], "int64")),
    case("Dropout", 10, normal(3, 4), ratio=0.3),
    case("Slice", 9, normal(4, 5, 6), starts=[1, -4], ends=[100, -1], axes=[2, 0]),
    case("Slice", 13, normal(4, 5), [-1, -9], [-(2**63), -100], [0, -1], [-2, -1]),
    case("Pad", 9, normal(3, 4), pads=[1, -1, 0, 2], value=1.5),
    case("Pad", 9, normal(3, 4), pads=[2, 1, 0, 3], mode="reflect"),
    case("Pad", 19, normal(3, 4), [2, 3], None, [-1], mode="wrap"),
    case("Split", 11, normal(2, 7), split=[2, 0, 5], axis=-1, outputs=3),
    case("Squeeze", 11, normal(1, 3, 1, 2)),
    case("Squeeze", 11, normal(1, 3, 1, 2), axes=[-2]),
    case("Unsqueeze", 11, normal(3, 2), axes=[3, 0]),
    case("Reshape", 13, normal(2, 3, 4), [0, -1, 2]),
    case("Expand", 13, normal(2, 3, 1), [1, 4]),
    case("Expand", 13, normal(3, 1), ints([2, 1, 4], "int64")),
    case("Tile", 13, normal(2, 3), [2, 0]),
    case("TopK", 9, normal(3, 5), k=2, outputs=2),
    case("ReduceSum", 11, normal(2, 3, 4), axes=[0, -1], keepdims=0),
    case("ReduceMean", 13, ints([[-7, 2], [9, 4]]), axes=[1]),
    case("ReduceL2", 13, normal(2, 3, 4), axes=[1]),
    case("ReduceProd", 13, normal(2, 3, 2), axes=[0, 2]),
    case("Scatter", 9, normal(3, 3), [[1, 0, 2]], normal(1, 3)),
    case("OneHot", 11, ints([[0, -1], [7, 2]], "int64"), np.int64(3), floats(2, 5), axis=1),
    case("Unique", 11, ints([[2, 1], [0, 5], [2, 1], [0, 3]], "int64"), axis=0, sorted=0, outputs=4),
    case("Det", 11, normal(2, 4, 4)),
    case("Gemm", 9, normal(3, 2), normal(4, 3), normal(2, 1), transA=1, transB=1, alpha=0.5, beta=-2.0),
    case("BatchNormalization", 7, normal(2, 3, 4), *(positive(3, 4) for _ in range(4)), spatial=0),
    case("BatchNormalization", 9, normal(5, 3), *(positive(3) for _ in range(4)), epsilon=0.1),
    case("LRN", 13, normal(2, 6, 2, 3), size=3, alpha=0.5),
    case("LpNormalization", 13, normal(3, 4), p=1, axis=0),
    case("Conv", 11, normal(2, 4, 7), normal(6, 2, 3), normal(6), group=2, auto_pad="SAME_LOWER", strides=[2]),
    case("Conv", 11, normal(1, 2, 6, 5), normal(3, 2, 2, 3), pads=[3, 0, 1, 2], dilations=[2, 1]),
    case(
        "ConvTranspose",
        11,
        normal(1, 4, 3, 4),
        normal(4, 3, 3, 2),
        normal(6),
        group=2,
        strides=[2, 3],
        pads=[1, 0, 0, 1],
        output_padding=[1, 2],
    ),
    case("ConvTranspose", 11, normal(1, 2, 4), normal(2, 3, 3), strides=[2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", 11, normal(1, 2, 4), normal(2, 3, 4), strides=[3], output_shape=[10]),
    case(
        "AveragePool",
        19,
        normal(1, 2, 7, 6),
        kernel_shape=[3, 2],
        strides=[2, 3],
        pads=[1, 1, 0, 1],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("MaxPool", 12, normal(2, 2, 4, 5, 3), kernel_shape=[2, 2, 2], strides=[1, 2, 1], storage_order=1, outputs=2),
    case("LpPool", 18, normal(1, 2, 6, 5), kernel_shape=[3, 2], strides=[2, 2], p=3, ceil_mode=1),
    case("GlobalLpPool", 18, normal(2, 3, 4, 2), p=3),
    case("Upsample", 7, normal(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 1.5]),
    case("Upsample", 9, normal(1, 2, 3, 4), floats(1, 1, 2, 3), mode="linear", held=("x1",)),
    case("Resize", 10, normal(1, 2, 7, 4), floats(1, 1, 0.6, 1.7), held=("x1",)),
    resize(11, floats(), floats(), [1, 2, 8, 3], mode="nearest", coordinates="tf_half_pixel_for_nn"),
    resize(13, None, floats(1, 1, 0.7, 1.6), mode="linear", coordinates="align_corners"),
    resize(13, None, floats(1, 1, 1.5, 0.2), mode="cubic", coordinates="pytorch_half_pixel"),
    case("RoiAlign", 10, normal(2, 2, 8, 7), BOXES, [1, 0, 1], output_height=2, output_width=3),
    case("RoiAlign", 16, normal(2, 2, 8, 7), BOXES, [1, 0, 1], output_height=3, spatial_scale=0.75, sampling_ratio=2),
    case(
        "MaxRoiPool",
        13,
        normal(2, 2, 8, 7),
        np.hstack([floats([1], [0], [1]), BOXES]),
        pooled_shape=[2, 3],
        held=("x1",),
    ),
    case("NonMaxSuppression", 11, positive(2, 30, 4), normal(2, 3, 30), [4], floats(0.2), floats(-0.5), held=True),
    case("DFT", 17, normal(2, 3, 67, 1), np.int64(70), axis=2, onesided=1),
    case("STFT", 17, normal(2, 40), np.int64(5), None, np.int64(8), onesided=0),
    case("STFT", 17, normal(2, 40, 1), np.int64(7), positive(12)),
    recurrent("RNN", 1, 2, ints([5, 2]), direction="bidirectional", activations=["Softsign", "Relu"]),
    recurrent("GRU", 3, 1, ints([3, 5]), normal(1, 2, 4), direction="reverse", linear_before_reset=1),
    recurrent(
        "GRU", 3, 1, activations=["HardSigmoid", "ScaledTanh"], activation_alpha=[0.3, 1.2], activation_beta=[0.4, 0.7]
    ),
    recurrent("LSTM", 4, 2, None, normal(2, 2, 4), normal(2, 2, 4), normal(2, 12), direction="bidirectional"),
    recurrent("LSTM", 4, 1, input_forget=1, clip=0.8),
    case("MatMulInteger", 10, levels(2, 3, 700), levels(700, 4, dtype="int8"), np.uint8(3), levels(4, dtype="int8")),
    case("ConvInteger", 10, levels(1, 40, 5, 5), levels(2, 40, 3, 3), np.uint8(9), np.uint8(200), pads=[1, 1, 1, 1]),
    case(
        "QLinearConv",
        10,
        levels(1, 3, 6),
        SCALE,
        np.uint8(120),
        levels(4, 3, 2, dtype="int8"),
        positive(4) / 99,
        np.zeros(4, "int8"),
        SCALE,
        np.uint8(99),
        ints([5, -900, 0, 70]),
        held=True,
    ),
    case("SimplifiedLayerNormalization", 18, normal(2, 3, 4), normal(4), axis=-1),
    case(MS + "Gelu", 18, normal(3, 4)),
    case(MS + "BiasGelu", 18, normal(3, 4), normal(4)),
    case(MS + "FastGelu", 18, normal(3, 4), normal(4)),
    case(MS + "QuickGelu", 18, normal(3, 4), alpha=1.3),
    case(MS + "FusedMatMul", 18, normal(2, 4, 3), normal(2, 5, 4), transA=1, transB=1, alpha=0.25),
    case(MS + "FusedMatMul", 18, normal(3, 2, 4), normal(5, 2, 4), transBatchA=1, transBatchB=1, transB=1),
    case(
        MS + "FusedGemm",
        18,
        normal(2, 3),
        normal(4, 3),
        normal(4),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.2,
    ),
    case(
        MS + "FusedConv",
        18,
        normal(1, 2, 4, 4),
        normal(3, 2, 2, 2),
        normal(3),
        normal(1, 3, 3, 3),
        activation="Clip",
        activation_params=[0.0, 2.0],
    ),
    case(
        MS + "SkipLayerNormalization",
        18,
        normal(2, 3, 8),
        normal(2, 3, 8),
        normal(8),
        normal(8),
        normal(8),
        outputs=["y", "", "", "sum"],
    ),
    case(MS + "SkipSimplifiedLayerNormalization", 18, normal(2, 3, 8), normal(2, 3, 8), normal(8), epsilon=0.01),
    case(
        MS + "EmbedLayerNormalization",
        18,
        ints([[1, 4, 2], [0, 3, 3]]),
        ints([[0, 0, 1], [0, 1, 1]]),
        normal(5, 8),
        normal(6, 8),
        normal(2, 8),
        normal(8),
        normal(8),
        ints([[1, 1, 0], [1, 1, 1]]),
        outputs=3,
    ),
    case(MS + "Attention", 18, normal(2, 3, 8), normal(8, 24) / 3, normal(24), ints([2, 3]), num_heads=2),
    case(MS + "Attention", 18, normal(2, 3, 8), normal(8, 24) / 3, normal(24), ints([3, 2, 1, 0]), num_heads=2),
    case(
        MS + "Attention",
        18,
        normal(2, 3, 8),
        normal(8, 20) / 3,
        normal(20),
        None,
        None,
        normal(2, 2, 3, 3),
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 4],
    ),
    case(
        MS + "Attention",
        18,
        normal(2, 2, 8),
        normal(8, 24) / 3,
        normal(24),
        ints([[1, 0, 1, 1, 1], [1, 1, 1, 1, 0]]),
        normal(2, 2, 2, 3, 4),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case(
        MS + "MultiHeadAttention",
        18,
        normal(2, 3, 8),
        normal(2, 4, 8),
        normal(2, 4, 6),
        normal(22),
        ints([[1, 1, 0, 1], [0, 1, 1, 1]]),
        num_heads=2,
        scale=0.3,
    ),
    case(
        MS + "MultiHeadAttention",
        18,
        normal(2, 2, 8),
        normal(2, 2, 8),
        normal(2, 2, 8),
        None,
        None,
        None,
        normal(2, 2, 3, 4),
        normal(2, 2, 3, 4),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case(
        MS + "GroupQueryAttention",
        18,
        normal(2, 4, 32),
        normal(2, 4, 16),
        normal(2, 4, 16),
        None,
        None,
        ints([3, 3]),
        np.int32(4),
        num_heads=4,
        kv_num_heads=2,
        local_window_size=2,
        softcap=2.0,
        outputs=3,
    ),
    case(
        MS + "GroupQueryAttention",
        18,
        normal(2, 1, 64),
        None,
        None,
        normal(2, 1, 3, 16),
        normal(2, 1, 3, 16),
        ints([3, 3]),
        np.int32(4),
        normal(6, 8),
        normal(6, 8),
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
        outputs=3,
    ),
    case(MS + "RotaryEmbedding", 18, normal(2, 3, 16), ints([2], "int64"), normal(6, 4), normal(6, 4), interleaved=1),
    case(
        MS + "RotaryEmbedding",
        18,
        normal(1, 2, 3, 8),
        [[4, 0, 1]],
        normal(6, 2),
        normal(6, 2),
        rotary_embedding_dim=4,
        num_heads=2,
    ),
    case(MS + "MatMulNBits", 18, normal(2, 40), levels(3, 3, 8), positive(3, 3) / 8, K=40, N=3, bits=4, block_size=16),
    case(
        MS + "MatMulNBits",
        18,
        normal(2, 48),
        levels(3, 3, 8),
        positive(3, 3) / 8,
        levels(3, 2),
        None,
        normal(3),
        K=48,
        N=3,
        bits=4,
        block_size=16,
    ),
    case(
        MS + "DynamicQuantizeMatMul",
        18,
        normal(2, 9),
        levels(9, 4, dtype="int8"),
        positive(4) / 50,
        None,
        normal(4),
        held=("x0",),
    ),
    case(
        MS + "MatMulIntegerToFloat", 18, levels(2, 9), levels(9, 4, dtype="int8"), SCALE, positive(4) / 50, np.uint8(7)
    ),
    case(
        MS + "QGemm",
        18,
        levels(2, 9),
        SCALE,
        np.uint8(7),
        levels(4, 9, dtype="int8"),
        SCALE,
        np.int8(0),
        ints([1, 2, 3, 4]),
        transB=1,
    ),
    case(
        MS + "QLinearAdd",
        18,
        levels(2, 9),
        SCALE,
        np.uint8(7),
        levels(9),
        SCALE / 3,
        np.uint8(90),
        SCALE * 1.3,
        np.uint8(20),
        held=True,
    ),
    case(
        MS + "QLinearMul",
        18,
        levels(2, 9),
        SCALE,
        np.uint8(70),
        levels(9),
        SCALE,
        np.uint8(90),
        SCALE * 3,
        np.uint8(99),
        held=True,
    ),
    case(MS + "QLinearSigmoid", 18, levels(2, 9), SCALE, np.uint8(120), np.float32(1 / 256), np.uint8(0), held=True),
    case(
        MS + "QLinearLeakyRelu",
        18,
        levels(2, 9),
        SCALE,
        np.uint8(120),
        SCALE * 0.7,
        np.uint8(30),
        alpha=0.21,
        held=True,
    ),
    case(
        MS + "QLinearGlobalAveragePool",
        18,
        levels(1, 3, 3, 2),
        SCALE,
        np.uint8(9),
        SCALE * 0.9,
        np.uint8(3),
        channels_last=1,
        held=True,
    ),
    case(
        MS + "QLinearConcat",
        18,
        SCALE,
        np.uint8(9),
        levels(2, 3),
        SCALE * 0.77,
        np.uint8(1),
        levels(1, 3),
        SCALE,
        np.uint8(9),
        axis=0,
        held=True,
    ),
]


@pytest.mark.parametrize(("op", "opset", "arrays", "held", "attributes"), CASES)
def test_values_match_onnxruntime_and_gradients_match_differences(op, opset, arrays, held, attributes):
    model, feeds = one_node(op, arrays, opset, **attributes)
    assert_matches_onnxruntime(model, feeds, tolerance=1e-4)
    if held is not True and any(array.dtype.kind == "f" for array in feeds.values()):
        assert_gradients_match_differences(model, feeds, held, order=1, directions=1)


A, ROW, COLUMN = normal(2, 3, 4), normal(3), normal(4)

# onnxruntime has no kernels this old, so NumPy spells out the standard.
OLD = [
    ("Add", 6, [A, ROW], {"broadcast": 1, "axis": 1}, A + ROW[:, None]),
    ("Mul", 1, [A, COLUMN], {"broadcast": 1, "consumed_inputs": [0, 0]}, A * COLUMN),
    ("Less", 1, [A, A[:, :, 0]], {"broadcast": 1, "axis": 0}, np.less(A, A[:, :, :1])),
    ("PRelu", 6, [A, ROW], {}, np.where(A > 0, A, A * ROW[:, None])),
    ("Cast", 1, [A], {"to": "DOUBLE"}, A.astype("float64")),
    ("Concat", 1, [A, A], {}, np.concatenate([A, A], 1)),
    ("Reshape", 1, [A], {"shape": [0, -1]}, A.reshape(2, 12)),
    ("Pad", 1, [ROW], {"paddings": [1, 2]}, np.pad(ROW, (1, 2))),
    ("Tile", 1, [A, np.float32(2), np.float32(1)], {}, np.tile(A, (1, 2, 1))),
    ("Upsample", 1, [A[None]], {"height_scale": 2.0, "width_scale": 3.0}, A[None].repeat(2, 2).repeat(3, 3)),
    ("Dropout", 6, [A], {"is_test": 1}, A),
    ("GlobalLpPool", 1, [A], {"p": 1.0}, np.abs(A).sum(2, keepdims=True)),
]


@pytest.mark.parametrize(("op", "opset", "arrays", "attributes", "expected"), OLD, ids=[row[0] for row in OLD])
def test_first_opsets(op, opset, arrays, attributes, expected):
    assert_close(run(*one_node(op, arrays, opset, **attributes))[0], expected)


def test_a_transposed_convolution_may_pad_its_output_by_more_than_its_stride():
    """The standard allows that with a dilation, and onnxruntime refuses it. The padding gives back what was cropped."""
    arrays = [normal(1, 2, 4), normal(2, 1, 3)]
    (whole,) = run_onnxruntime(*one_node("ConvTranspose", arrays, dilations=[3]))
    (padded,) = run(*one_node("ConvTranspose", arrays, dilations=[3], pads=[1, 1], output_padding=[2]))
    assert_close(padded, np.pad(whole[..., 1:], [(0, 0), (0, 0), (0, 1)]))


@pytest.mark.parametrize("length", [150, 4100])
def test_long_fourier_transforms(length):
    x = normal(2, length, 2).astype("float64")
    spectrum = np.fft.fft(x[..., 0] + 1j * x[..., 1])
    assert_close(run(*one_node("DFT", [x]))[0], np.stack([spectrum.real, spectrum.imag], -1), 1e-9)


def test_the_gradient_of_a_singular_determinant():
    matrices = normal(3, 3, 3)
    matrices[0, :, 0] = matrices[1, 1] = matrices[2, :2] = 0
    assert_gradients_match_differences(*one_node("Det", [matrices]), order=1)


def test_random_ops_have_their_distributions():
    def draw(op, *arrays, **attributes):
        return run(*one_node(op, arrays, **attributes))[0]

    count = 40_000
    uniform = draw("RandomUniform", shape=[count], low=2.0, high=6.0, seed=1.0)
    assert 2 <= uniform.min() < 2.01 and 5.99 < uniform.max() <= 6 and abs(uniform.mean() - 4) < 0.03
    gaussian = draw("RandomNormalLike", np.zeros(count, "int32"), dtype=11, mean=3.0, scale=0.5)
    assert gaussian.dtype == "float64" and abs(gaussian.mean() - 3) < 0.02 and abs(gaussian.std() - 0.5) < 0.02
    assert abs(draw("Bernoulli", np.full(count, 0.2, "float32")).mean() - 0.2) < 0.01
    classes = draw("Multinomial", np.log(floats([0.1, 0.6, 0.3])) + 5, sample_size=count)
    assert classes.dtype == "int32"
    np.testing.assert_allclose(np.bincount(classes[0]) / count, [0.1, 0.6, 0.3], atol=0.015)


@pytest.mark.parametrize(
    ("opset", "arrays", "attributes", "training"),
    [(10, [], {"ratio": 0.25}, True), (13, [np.float32(0.25), np.True_], {}, False)],
)
def test_dropout_scales_what_it_keeps_and_its_gradient_uses_the_same_mask(opset, arrays, attributes, training):
    model, feeds = one_node("Dropout", [positive(10_000), *arrays], opset, outputs=2, **attributes)
    g = load(model)
    y, mask, gradient = g.run(["y0", "y1", g.gradients(g["y0"], g["x0"])[0]], feeds, training=training)
    assert abs(mask.mean() - 0.75) < 0.02
    assert_close(y, feeds["x0"] * mask / 0.75)
    assert_close(gradient, mask.astype("float32") / 0.75)


@pytest.mark.parametrize("stored", [False, True])
def test_fake_quantisation_passes_the_gradient_straight_through_unless_it_saturates(stored):
    x = floats(-9, -0.33, 0.01, 0.77, 30)
    body = "{ q = QuantizeLinear(x, scale, zero) \n y = DequantizeLinear(q, scale, zero) }"
    model = parse(
        f"g (float[5] x) => (float[5] y) {body}",
        scale=np.float32(0.1),
        zero=np.uint8(10),
        **({"x": x} if stored else {}),
    )
    g = load(model)
    y, gradient = g.run([g["y"], g.gradients(g["y"], g["x"])[0]], {} if stored else {"x": x})
    assert_close(y, floats(-1, -0.3, 0, 0.8, 24.5))
    assert_close(gradient, floats(0, 1, 1, 1, 0))


def test_no_gradient_leads_through_shapes_comparisons_and_integers():
    g = load(
        parse("""g (float[3] x) => (float[3] y) {
            i = Cast<to=7>(x)
            s = Shape(x)
            top = ArgMax(x)
            total = Sum(i, s, top)
            y = Cast<to=1>(total)
        }""")
    )
    assert g.gradients(g["y"], g["x"]) == [None]


def test_a_split_may_have_hundreds_of_parts():
    lengths = [1 + i % 3 for i in range(300)]
    assert_matches_onnxruntime(*one_node("Split", [normal(sum(lengths), 2), lengths], outputs=len(lengths)))


REFUSED = [
    ("Relu", [A], {"tables": [numpy_helper.from_array(A)]}, rg.UnsupportedError, "'tables' is a list of tensors"),
    ("Pad", [A, [0] * 6], {"mode": "mirror"}, rg.UnsupportedError, "'mirror' of the attribute 'mode'"),
    ("Relu", [A], {"slope": 0.5}, rg.UnsupportedError, "the attribute 'slope' is not supported"),
    ("Relu", [A, A], {}, rg.UnsupportedError, "input 1 is not supported"),
    ("Gelu", [A], {}, rg.UnsupportedError, "not supported in opset 18 of 'ai.onnx'"),
    ("my.company.Fancy", [A], {}, rg.UnsupportedError, "not supported in opset 1 of 'my.company'"),
    ("Cast", [A], {"to": 8}, rg.UnsupportedError, "STRING"),
    ("Add", [A], {}, rg.InvalidError, "input 1 is missing"),
    ("Concat", [A, A], {}, rg.InvalidError, "the attribute 'axis' is missing"),
    ("Softmax", [A], {"axis": 1.5}, rg.InvalidError, "the attribute 'axis' has the wrong type"),
    ("Softmax", [A], {"axis": 3}, rg.InvalidError, "axis 3 is out of range"),
    ("MaxPool", [A], {"kernel_shape": [2], "pads": [1]}, rg.InvalidError, "expected 2 pads"),
    ("MaxPool", [A], {"kernel_shape": [2], "strides": [0]}, rg.InvalidError, "strides"),
    ("Conv", [A, normal(1, 3, 2)], {"kernel_shape": [3]}, rg.InvalidError, "kernel_shape"),
    ("Split", [A, [1, 2]], {"outputs": 2}, rg.InvalidError, "do not add up"),
    ("Gather", [A, ints([2])], {}, rg.InvalidError, "out of range"),
    ("Resize", [A], {}, rg.InvalidError, "exactly one of 'scales' and 'sizes'"),
]


@pytest.mark.parametrize(("op", "arrays", "attributes", "error", "words"), REFUSED, ids=[row[4] for row in REFUSED])
def test_refusals_name_the_file_the_node_and_the_op(op, arrays, attributes, error, words):
    message = refusal(*one_node(op, arrays, **attributes), error)
    assert f"<bytes>: node 'it' ({op.rpartition('.')[2]}): " in message
    assert words in message


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("shape", [(2,), (3, 30)])
def test_n_grams_of_token_ids(mode, shape, rng):
    pool = {"pool_int64s": [0, 2, 1, 1, 2, 0, 0, 1, 2], "ngram_counts": [0, 2, 6], "ngram_indexes": [4, 0, 3, 1, 2]}
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    tokens, weights = rng.integers(0, 3, shape), [0.5, 1.5, 2.5, 3.5, 4.5]
    assert_matches_onnxruntime(*one_node("TfIdfVectorizer", [tokens], mode=mode, weights=weights, **pool, **lengths))
