"""Elementwise ops, reductions and linear algebra."""

import numpy as np
import tensorflow as tf

from support.tf_cases.case import call, family, op, raw

SPECIAL = np.array([-np.inf, -1, 0, 1, np.inf, np.nan], "float32")

DOMAINS = {
    (-2, 2): "Neg Abs Sign Floor Ceil Round Rint Square Exp Expm1 Erf Erfc Sin Cos Atan Sinh Cosh Asinh",
    (0.2, 3): "Log Log1p",
    (-0.9, 0.9): "Tan Asin Acos Atanh Erfinv",
    (1.1, 3): "Acosh",
    (0.01, 0.99): "Ndtri",
    (-3.9, 30): "Lgamma Digamma",
}


@family
def functions(r):
    for (low, high), names in DOMAINS.items():
        for name in names.split():
            yield op(name, r.floats(r.shape(), low, high, r.pick("float32", "float64")))
    for name in ["Sqrt", "Rsqrt", "Reciprocal", "Sigmoid", "Tanh"]:
        yield op(name, r.floats(r.shape(), 0.3, 2)).and_backward()
    yield op("Inv", r.floats(r.shape(), 0.3, 2))
    yield op("InvGrad", r.floats([5]), r.floats([5]))
    for name in ["Abs", "Sign", "Floor", "Ceil", "Round", "Rint"]:
        yield op(name, r.ties([12], -5, 5) / 2)
    for name in ["Neg", "Abs", "Sign", "Square", "Invert"]:
        yield op(name, r.ints(r.shape()))
    for name in ["IsNan", "IsInf", "IsFinite", "Exp", "Tanh", "Sigmoid", "Sqrt", "Log", "Lgamma", "Erfinv", "Ndtri"]:
        yield op(name, SPECIAL).values_only()
    for name in ["Exp", "Tanh", "Abs"]:
        yield op(name, r.floats([5], dtype="float16"))


@family
def arithmetic(r):
    def pair(first, second):
        shape = r.shape()
        return first(r.broadcastable(shape)), second(r.broadcastable(shape))

    def divisors(shape):
        return np.asarray(r.ints(shape, 1, 4) * (2 * r.ints(shape, 0, 1) - 1))

    def float_divisors(shape):
        return np.asarray(divisors(shape) * r.floats(shape, 0.6, 0.9), "float32")

    for name in ["Add", "AddV2", "Sub", "Mul", "Maximum", "Minimum", "SquaredDifference"]:
        yield op(name, *pair(r.ints, r.ints))
        yield op(name, *pair(r.ties, r.ties))
    for name in ["AddV2", "Mul", "Maximum"]:
        yield op(name, *pair(r.floats, r.floats)).backward()
    for name in ["Div", "RealDiv", "FloorDiv", "TruncateDiv", "FloorMod", "Mod", "TruncateMod", "Atan2"]:
        yield op(name, *pair(r.floats, float_divisors))
    for name in ["Div", "FloorDiv", "TruncateDiv", "FloorMod", "Mod", "TruncateMod"]:
        yield op(name, *pair(r.ints, divisors))
    for name in ["DivNoNan", "MulNoNan"]:
        yield op(name, r.ties([20], -2, 2), r.ties([20]))
    yield op("MulNoNan", SPECIAL[:, None], np.array([0, 2], "float32")).values_only()
    for name in ["Xdivy", "Xlogy", "Xlog1py"]:
        yield op(name, r.ties([20]), r.floats([20], 0.5, 2))
        yield op(name, np.zeros([1], "float32"), SPECIAL).values_only()
    for name in ["Maximum", "Minimum"]:
        yield op(name, SPECIAL[:, None], SPECIAL).values_only()
    yield op("Pow", r.floats([3, 1], 0.2, 2), r.floats([4]))
    yield op("Pow", r.ties([20], -2, 2), r.ties([20], 1, 3))
    yield op("Pow", r.floats([6]), 3.0)
    yield op("Pow", r.ints([6], -3, 3), r.ints([6], 0, 4))
    yield op("AddN", [r.floats([2, 3]) for _ in range(r.integer(1, 4))])
    bounds = np.array(-1, "float32"), np.array(1, "float32")
    yield op("ClipByValue", r.ties([20], -2, 2), *bounds).but(oracle=tf.clip_by_value)

    for name in ["Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"]:
        yield op(name, *pair(r.ints, r.ints))
        yield op(name, SPECIAL[:, None], SPECIAL)
    yield op("ApproximateEqual", r.floats([9]), r.floats([9]), tolerance=1.0)
    for name in ["LogicalAnd", "LogicalOr", "Equal"]:
        yield op(name, *pair(r.bools, r.bools))
    yield op("LogicalNot", r.bools(r.shape()))
    dtype = r.pick("int8", "uint8", "int16", "int32", "uint32", "int64")
    for name in ["BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"]:
        yield op(name, r.ints([20], -99, 99).astype(dtype), r.ints([20], 0, 70).astype(dtype))

    shape = r.shape(1)
    for condition in [[], shape[:1], shape]:
        yield op("Select", r.bools(condition), r.floats(shape), r.floats(shape))
    yield op("SelectV2", r.bools(r.broadcastable(shape)), r.floats(shape), r.floats(r.broadcastable(shape)))
    for dtype in ["float16", "float64", "int8", "int64", "bool"]:
        yield op("Cast", r.floats([6], -9, 9), DstT=dtype)
        yield op("Cast", r.ints([6]).astype(dtype), DstT="float32")
    yield op("ToBool", r.ties([]))
    yield op("ToBool", r.ties([r.integer(0, 2)]))


@family
def identities(r):
    x = r.floats(r.shape())
    for name in ["Identity", "Snapshot", "DeepCopy", "GuaranteeConst"]:
        yield op(name, x)
    yield op("DebugGradientIdentity", x).but(oracle=tf.identity)
    yield op("IdentityN", [x, r.ints([2]), r.floats([3])])
    yield call("StopGradient", lambda x: x * raw("StopGradient", x), x)
    yield op("PreventGradient", x).values_only()
    yield op("CheckNumerics", x, message="finite")
    yield op("CheckNumericsV2", x, message="finite")


@family
def activations(r):
    for name in ["Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign"]:
        yield op(name, r.floats(r.shape(), -8, 8)).and_backward()
        yield op(name, np.array([-1, 0, 1, 6, 7, -200, 200], "float32"))
    for name in ["EluGrad", "SeluGrad"]:
        yield op(name, r.floats([9]), r.floats([9]))
    yield op("LeakyRelu", r.floats([9]), alpha=r.pick(-0.5, 0.01, 2.0))
    for name in ["Softmax", "LogSoftmax"]:
        yield op(name, r.floats(r.shape(1), -9, 9)).and_backward()
    shape = r.shape(3)
    yield op("BiasAdd", r.floats(shape), r.floats(shape[-1])).and_backward()
    yield op("BiasAdd", r.floats(shape), r.floats(shape[1]), data_format="NCHW").and_backward()
    yield op("BiasAddV1", r.floats(shape), r.floats(shape[-1]))
    yield op("L2Loss", r.floats(shape))
    rows, classes = r.sizes(2)
    # These labels do not add up to 1.
    dense = op("SoftmaxCrossEntropyWithLogits", r.floats([rows, classes]), r.floats([rows, classes], 0, 1))
    sparse = op("SparseSoftmaxCrossEntropyWithLogits", r.floats([rows, classes]), r.indices([rows], classes))
    # TensorFlow leaves out how the second output depends on the labels.
    yield dense.but(wrt=(0,)), dense.outputs(0), sparse, sparse.outputs(0).backward()


@family
def reductions(r):
    for name in ["Sum", "Mean", "Prod", "Max", "Min"]:
        for values in [r.floats, r.ties, lambda shape: r.ints(shape, -2, 2)]:
            shape = r.shape(0, 3)
            yield op(name, values(shape), r.axes(shape), keep_dims=r.flag())
        yield op(name, r.floats([3, 0, 2]), [1]).values_only()
        yield op(name, r.floats([3, 4, 2], 0.5, 2), [r.integer(0, 2)], keep_dims=r.flag()).backward()
    shape = r.shape(1)
    yield op("EuclideanNorm", r.floats(shape), r.axes(shape), keep_dims=r.flag())
    for name in ["All", "Any"]:
        yield op(name, r.bools(shape), r.axes(shape), keep_dims=r.flag())
    for name in ["ArgMax", "ArgMin"]:
        yield op(name, r.ties(shape), r.axis(shape), output_type=r.pick("int32", "int64"))
    for exclusive in [False, True]:
        for name in ["Cumsum", "Cumprod"]:
            yield op(name, r.floats(shape, 0.5, 2), r.axis(shape), exclusive=exclusive, reverse=r.flag())
            yield op(name, r.ints(shape, -2, 2), r.axis(shape), exclusive=exclusive, reverse=r.flag())


@family
def products(r):
    def operands(a, b, first_batch=(), second_batch=(), values=r.floats):
        m, k, n = r.sizes(3)
        return values([*first_batch, *([k, m] if a else [m, k])]), values([*second_batch, *([n, k] if b else [k, n])])

    a, b, batch = r.flag(), r.flag(), r.shape(1, 2)
    yield op("MatMul", *operands(a, b), transpose_a=a, transpose_b=b).and_backward()
    yield op("MatMul", *operands(b, a, values=r.ints), transpose_a=b, transpose_b=a)
    yield op("SparseMatMul", *operands(a, b), transpose_a=a, transpose_b=b)
    yield op("BatchMatMul", *operands(a, b, batch, batch), adj_x=a, adj_y=b)
    mixed = operands(a, b, r.broadcastable(batch), r.broadcastable(batch))
    yield op("BatchMatMulV2", *mixed, adj_x=a, adj_y=b).and_backward()
    yield op("BatchMatMulV3", *mixed, Tout="float32", adj_x=a, adj_y=b)
    narrow = operands(a, b, batch, values=lambda shape: r.ints(shape, -99, 99, "int8"))
    yield op("BatchMatMulV3", *narrow, Tout="int32", adj_x=a, adj_y=b)
    sizes = dict(zip("abcd", r.sizes(4)))
    for equation in ["ab,bc->ac", "abc,abd->acd", "aab->ba", "ab,cd->ca", "...a,ab->...b"]:
        terms = equation.split("->")[0].replace("...", "cd").split(",")
        yield op("Einsum", [r.floats([sizes[letter] for letter in term]) for term in terms], equation=equation)
    sparse = r.coordinates([5], [3, 3], "int64"), r.floats([5]), [np.int64(3)] * 2
    yield op("SparseTensorDenseMatMul", *sparse, r.floats([2, 3] if b else [3, 2]), adjoint_a=a, adjoint_b=b)
    yield op("Cross", r.floats([*batch, 3]), r.floats([*batch, 3]))


@family
def diagonals(r):
    batch, rows, columns = r.shape(0, 2), r.integer(1, 5), r.integer(1, 5)
    x = r.floats([*batch, rows, columns])
    yield op("MatrixBandPart", x, r.integer(-1, rows), r.integer(-1, columns))
    yield op("MatrixDiagPart", x)
    yield op("MatrixDiag", x)
    yield op("MatrixSetDiag", x, r.floats([*batch, min(rows, columns)]))
    for version, align in [("V2", {}), ("V3", {"align": f"{r.pick('LEFT', 'RIGHT')}_{r.pick('LEFT', 'RIGHT')}"})]:
        k = sorted(r.sizes(2, 1 - rows, columns - 1))
        packed = r.floats(raw(f"MatrixDiagPart{version}", x, k, 0.0, **align).shape)
        # TensorFlow's derivatives of the second versions use the alignment of the third.
        how = {"differences": version == "V2", "needs_sizes": True}
        yield op(f"MatrixDiagPart{version}", x, k, 7.0, **align).but(differences=version == "V2")
        yield op(f"MatrixSetDiag{version}", x, packed, k, **align).but(**how)
        yield op(f"MatrixDiag{version}", packed, k, rows, columns, 7.0, **align).but(**how)
        yield op(f"MatrixDiag{version}", r.floats([*batch, 3]), r.integer(-2, 2), -1, -1, 0.0, **align)
    shape = r.shape(1, 2)
    yield op("Diag", r.floats(shape))
    yield op("DiagPart", r.floats(shape * 2))


@family
def linear_systems(r):
    batch, size = r.shape(0, 2), r.integer(1, 4)
    dominant = r.doubles([*batch, size, size], -1, 1) + 4 * np.eye(size)
    a, b = dominant[..., r.rng.permutation(size), :], r.doubles([*batch, size, 2])
    yield op("MatrixDeterminant", a)
    # TensorFlow has no gradient for a singular matrix.
    for singular in [np.ones([3, 3]), r.doubles([3, 3]) * [0, 1, 1], r.doubles([2, 3, 3]) * [1, 0, 1]]:
        yield op("MatrixDeterminant", singular).but(differences=True)
    yield op("LogMatrixDeterminant", a)
    yield op("MatrixInverse", a, adjoint=r.flag())
    yield op("MatrixSolve", a, b, adjoint=r.flag())
    yield op("MatrixTriangularSolve", dominant, r.doubles([size, 3]), lower=r.flag(), adjoint=r.flag())
    yield op("Cholesky", a @ np.swapaxes(a, -1, -2))


@family
def fourier(r):
    def parts(z):
        return tf.math.real(z), tf.math.imag(z)

    def on_complex(name, function, shape):
        return call(name, lambda a, b: function(tf.complex(a, b)), r.floats(shape), r.floats(shape))

    yield on_complex("ComplexAbs", tf.abs, r.shape())
    yield on_complex("Angle", tf.math.angle, r.shape())
    yield on_complex("Conj", lambda z: parts(tf.math.conj(z)), r.shape())
    for rank, suffix in enumerate(["", "2D", "3D"], 1):
        shape, lengths = [2, *r.sizes(rank, 4, 6)], r.sizes(rank, 2, 4)
        for name in [f"FFT{suffix}", f"IFFT{suffix}"]:
            yield on_complex(name, lambda z, name=name: parts(raw(name, z)), shape)
        forward, inverse = f"RFFT{suffix}", f"IRFFT{suffix}"
        # TensorFlow's derivatives do not allow for cropping.
        yield call(forward, lambda x, n=forward, k=shape[1:]: parts(raw(n, x, k)), r.floats(shape))
        yield call(forward, lambda x, n=forward, k=lengths: parts(raw(n, x, k)), r.floats(shape)).values_only()
        bins = [2, *lengths[:-1], lengths[-1] // 2 + 1]
        yield on_complex(inverse, lambda z, n=inverse, k=lengths: raw(n, z, k), bins)


@family
def fake_quantization(r):
    settings = {"num_bits": r.pick(2, 4, 8), "narrow_range": r.flag()}
    x = r.floats([5, 3], -3, 3)
    low, high = r.floats([3], -2, 0.3), r.floats([3], 0.5, 2)
    for case in [
        op("FakeQuantWithMinMaxArgs", x, min=float(low[0]), max=float(high[0]), **settings),
        op("FakeQuantWithMinMaxVars", x, low[0, ...], high[0, ...], **settings),
        op("FakeQuantWithMinMaxVarsPerChannel", x, low, high, **settings),
    ]:
        yield case, case.backward().values_only()


@family
def symmetric_quantization(r):
    x, low, high = r.floats([5, 3], -3, 3), r.floats([3], -2, 0.3), r.floats([3], 0.5, 2)
    for given in (False, True):
        settings = {"signed_input": r.flag(), "range_given": given}
        for axis, bounds in [(-1, (low[0, ...], high[0, ...])), (1, (low, high))]:
            settings |= {"axis": axis, "narrow_range": r.flag()}
            yield op("QuantizeAndDequantizeV3", x, *bounds, r.pick(3, 8), **settings)
            if given and axis == 1:
                continue  # TensorFlow's other kernels refuse it.
            more = {"num_bits": r.pick(2, 4, 8), "round_mode": r.pick("HALF_UP", "HALF_TO_EVEN")}
            yield op("QuantizeAndDequantizeV2", x, *bounds, **settings, **more)
            case = op("QuantizeAndDequantizeV4", x, *bounds, **settings, **more)
            yield case, case.backward().values_only()
    halves = np.arange(-4.5, 4, dtype="float32")
    for mode in ("HALF_UP", "HALF_TO_EVEN"):
        yield op("QuantizeAndDequantizeV2", halves, -4.0, 3.0, num_bits=3, range_given=True, round_mode=mode)
    yield op("QuantizeAndDequantizeV2", 0 * x, 0.0, 0.0)


@family
def first_symmetric_quantization(r):
    for given in (False, True):
        settings = {"signed_input": r.flag(), "range_given": given, "num_bits": r.pick(2, 8)}
        case = op("QuantizeAndDequantize", r.floats([5, 3]), input_min=-1.5, input_max=1, **settings)
        yield case.but(producer=21, oracle=lambda x, s=settings: raw("QuantizeAndDequantizeV2", x, -1.5, 1.0, **s))


@family
def stored_levels(r):
    def weigh(levels, mode):
        stored = levels.view(tf.as_dtype(f"q{levels.dtype}").as_numpy_dtype)
        return lambda x: x * raw("Dequantize", tf.constant(stored), -0.7, 1.9, mode=mode)

    for dtype, low, high in [("uint8", 0, 255), ("int8", -128, 127), ("int16", -999, 999)]:
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED"):
            yield call(f"Dequantize of {dtype}, {mode}", weigh(r.ints([3], low, high, dtype), mode), r.floats([3]))


@family
def rarer_reductions(r):
    x = r.distinct([3, 5])
    yield op("CumulativeLogsumexp", 30 * x, r.axis(x.shape), reverse=r.flag())
    yield op("CumulativeLogsumexp", x, 1, exclusive=True, reverse=r.flag()).values_only()
    yield op("ApproxTopK", x, k=2).but(oracle=lambda x: list(tf.math.top_k(x, 2)))


@family
def bit_casts(r):
    floats = np.append(r.floats([6], -1e4, 1e4), np.float32([0, -0.0, 1, np.inf, -np.inf, 1e-3])).reshape(3, 4)
    for source, target in [("float32", "int32"), ("float64", "int64"), ("float16", "int16"), ("float32", "uint8")]:
        bits = floats.astype(source).view(target).reshape(3, 4, -1)
        yield op("Bitcast", floats.astype(source), type=target).values_only()
        yield op("Bitcast", bits if target == "uint8" else bits[..., 0], type=source)
    for source, target, shape in [("int64", "int16", [3]), ("int32", "int64", [3, 2]), ("int8", "uint8", [])]:
        limits = np.iinfo(source)
        yield op("Bitcast", r.ints(shape, limits.min, limits.max - 1, source), type=target)


@family
def audio(r):
    settings = {"window_size": r.pick(6, 8, 13), "stride": r.integer(1, 5)}
    for squared in (False, True):
        yield op("AudioSpectrogram", r.floats([30, 2]), magnitude_squared=squared, **settings)
    yield op("AudioSpectrogram", r.floats([5, 1]), **settings).values_only()
    yield op("Mfcc", r.floats([1, 2, 257], 0.5, 9), np.array(16000, "int32")).but(tolerance=2e-4)
    limits = {"lower_frequency_limit": r.pick(0, 125, 300), "upper_frequency_limit": r.pick(3000, 4000)}
    yield op("Mfcc", r.floats([2, 2, 17], 0.5, 9), 8000, filterbank_channel_count=20, **limits)


@family
def stateless_random(r):
    shape, seed = r.shape(1, 3), r.ints([2], -(2**31), 2**31 - 1, r.pick("int32", "int64"))

    def counted(name, *more, **attributes):
        def function(seed):
            return raw(name, shape, *raw("StatelessRandomGetKeyCounter", seed), 1, *more, **attributes)

        return call(f"{name}{attributes}", function, seed)

    for name in ["StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal"]:
        for dtype in ["float16", "float32", "float64"]:
            yield op(name, [41], seed, dtype=dtype)
        yield counted(f"{name}V2")
    for bounds in [(np.int32(-7), np.int32(2**31 - 1)), (np.int64(-(2**62)), np.int64(2**62 + 5))]:
        yield op("StatelessRandomUniformInt", shape, seed, *bounds)
        yield counted("StatelessRandomUniformIntV2", *bounds)
    yield op("StatelessRandomUniformFullInt", shape, seed, dtype=r.pick("int32", "uint32"))
    yield counted("StatelessRandomUniformFullIntV2", dtype=r.pick("int64", "uint64"))
    yield op("StatelessMultinomial", r.floats([1, 4]), 9, seed)
    yield op("StatelessRandomGetKeyCounterAlg", seed)
    yield call("StatelessRandomGetAlg", lambda x: x + raw("StatelessRandomGetAlg"), r.ints([]))
    yield call("StatelessShuffle", tf.random.experimental.stateless_shuffle, r.floats([7, 2]), seed).values_only()
    yield call("dropout", lambda x, seed: tf.nn.experimental.stateless_dropout(x, 0.4, seed), r.floats([9]), seed)
