"""Convolution, pooling, normalisation, resizing, colours and boxes."""

import numpy as np
import tensorflow as tf

from support.tf_cases.case import family, op, raw


def spatial(sizes):
    return [1, *sizes, 1]


def image_shape(r, rank, channels=None):
    return [r.integer(1, 2), *r.sizes(rank, 5, 7), channels or r.integer(1, 3)]


def padding(r, explicit=False, most=2):
    kind = r.pick("SAME", "VALID", *["EXPLICIT"] * explicit)
    return {"padding": kind} | ({"explicit_paddings": [0, 0, *r.sizes(4, 0, most), 0, 0]} if kind == "EXPLICIT" else {})


def channels_first(name, x, *more, **attributes):
    """The op in the other data format, for which TensorFlow lacks most CPU kernels."""
    order = [0, x.ndim - 1, *range(1, x.ndim - 1)]
    moved = {
        key: np.reshape(value, [x.ndim, -1])[order].ravel().tolist() if isinstance(value, list) else value
        for key, value in attributes.items()
    }

    def oracle(x, *rest):
        y, *others = tf.nest.flatten(raw(name, tf.transpose(x, np.argsort(order)), *rest, **attributes))
        return [tf.transpose(y, order), *others]

    data_format = "NCHW" if x.ndim == 4 else "NCDHW"
    return op(name, x.transpose(order), *more, data_format=data_format, **moved).but(oracle=oracle)


@family
def convolutions(r):
    for name, rank in [("Conv2D", 2), ("Conv3D", 3), ("DepthwiseConv2dNative", 2)]:
        x = r.floats(image_shape(r, rank), -1, 1)
        w = r.floats([*r.sizes(rank, 1, 3), x.shape[-1], r.integer(1, 3)], -1, 1)
        strides = [r.integer(1, 3)] * 2 if name.startswith("Depthwise") else r.sizes(rank, 1, 3)
        settings = {"strides": spatial(strides), **padding(r, explicit=rank == 2)}
        yield op(name, x, w, **settings).and_backward()
        yield channels_first(name, x, w, **settings)

    x, w = r.floats(image_shape(r, 2, 4), -1, 1), r.floats([*r.sizes(2, 1, 3), 4, 2], -1, 1)
    dilated = {"strides": [1] * 4, "dilations": spatial(r.sizes(2, 1, 2)), **padding(r, explicit=True)}
    # TensorFlow has no CPU kernel for its gradient.
    case = op("Conv2D", x, w, **dilated)
    yield case.but(differences=True), channels_first("Conv2D", x, w, **dilated).but(differences=True)
    settings = {"strides": spatial(r.sizes(2, 1, 2)), **padding(r)}

    def in_groups(x, w):
        return tf.concat([raw("Conv2D", *pair, **settings) for pair in zip(tf.split(x, 2, 3), tf.split(w, 2, 3))], 3)

    yield op("Conv2D", x, w[:, :, :2], **settings).but(oracle=in_groups, needs_sizes=True)
    yield op("Conv", x, w, **settings)
    yield op("Conv", x[None], w, batch_dims=2, **settings)
    grad = r.floats(raw("Conv2D", x, w, **settings).shape)
    yield op("Conv2DBackpropInput", list(x.shape[1:3]), w, grad, **settings)
    for name in ["Conv2DBackpropInput", "Conv2DBackpropFilter"]:

        def by_shape(x, w, grad, name=name):
            return raw(name, *((x.shape, w) if name.endswith("Input") else (x, w.shape)), grad, **settings)

        yield op(f"{name}V2", x, w, grad, **settings).but(oracle=by_shape)


@family
def pools(r):
    for name, rank in [("MaxPool", 2), ("AvgPool", 2), ("MaxPool3D", 3), ("AvgPool3D", 3)]:
        settings = {"ksize": spatial(r.sizes(rank, 2, 3)), "strides": spatial(r.sizes(rank, 1, 3)), **padding(r)}
        case = op(name, r.distinct(image_shape(r, rank)), **settings)
        yield case, case.backward(), case.backward().backward().values_only()
        # In three dimensions TensorFlow's CPU kernel gives each of equal maxima the whole gradient, which is no slope.
        yield channels_first(name, (r.ties if rank == 2 else r.distinct)(image_shape(r, rank)), **settings)
    x = r.floats(image_shape(r, 2))
    kernel, strides = spatial(r.sizes(2, 2, 3)), spatial(r.sizes(2, 1, 3))
    yield op("MaxPool", x, ksize=kernel, strides=strides, **padding(r, explicit=True, most=1))
    yield op("MaxPool", r.ints(x.shape), ksize=kernel, strides=strides, **padding(r))
    case = op("MaxPoolV2", x, kernel, strides, **padding(r))
    yield case, case.backward().backward().values_only()
    settings = {"ksize": kernel, "strides": strides, "include_batch_in_index": r.flag(), **padding(r)}
    yield op("MaxPoolWithArgmax", x, **settings).and_backward()

    rates = spatial(r.sizes(2, 1, 2))
    yield op("ExtractImagePatches", x, ksizes=kernel, strides=strides, rates=rates, **padding(r))
    settings = {"ksizes": spatial(r.sizes(3, 1, 3)), "strides": spatial(r.sizes(3, 1, 3)), **padding(r)}
    yield op("ExtractVolumePatches", r.floats(image_shape(r, 3)), **settings)
    sparse = {"ksizes": [1] * 5, "strides": spatial([2, 3, 4]), "padding": "SAME"}
    yield op("ExtractVolumePatches", r.floats([1, 6, 6, 8, 1]), **sparse)
    case = op("Dilation2D", x, r.floats([*kernel[1:3], x.shape[3]]), strides=strides, rates=rates, **padding(r))
    yield case, case.backward().values_only()


@family
def normalizations(r):
    x = r.floats(image_shape(r, 2))
    scale, offset, mean, variance = (r.floats(x.shape[-1], 0.5, 2) for _ in range(4))
    for name in ["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"]:
        for training in [False, True]:
            settings = {
                "is_training": training,
                "epsilon": r.pick(1e-4, 0.1),
                "exponential_avg_factor": r.pick(1.0, 0.25),
            }
            case = op(name, x, scale, offset, mean, variance, **settings).but(wrt=(0, 1, 2))
            # TensorFlow differentiates only the first output, and the last ones are scratch space.
            yield case.outputs(0), case.outputs(1, 2).values_only(), case.backward().but(tolerance=1e-3)
    for data in [x, r.floats(image_shape(r, 3, x.shape[-1]))]:
        settings = {"is_training": r.flag(), "data_format": "NCHW" if data.ndim == 4 else "NCDHW"}
        case = op("FusedBatchNormV3", np.moveaxis(data, -1, 1), scale, offset, mean, variance, **settings)
        yield case.outputs(0).but(wrt=(0, 1, 2))
    settings = {"depth_radius": r.integer(0, 3), "bias": 1.5, "alpha": r.pick(0.1, 1.0), "beta": r.pick(0.5, 0.75)}
    case = op("LRN", r.floats(image_shape(r, 2, 5)), **settings)
    yield case, case.backward().values_only()


@family
def resizes(r):
    for name in ["ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic"]:
        for settings in [{}, {"align_corners": True}, {"half_pixel_centers": True}]:
            case = op(name, r.floats(image_shape(r, 2)), r.sizes(2, 1, 13), **settings)
            yield case
        yield case.backward().values_only()
        yield op(name, r.ints(image_shape(r, 2), 0, 255, "uint8"), np.array(r.sizes(2, 1, 13), "int32"))
    x = r.floats(image_shape(r, 2))
    yield op("ResizeArea", x, r.sizes(2, 1, 13), align_corners=r.flag())
    for kernel in ["lanczos1", "lanczos3", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "mitchellcubic"]:
        moves = r.floats([2], 0.4, 2).tolist(), r.floats([2], -1, 1).tolist()
        case = op("ScaleAndTranslate", x, r.sizes(2, 2, 9), *moves, kernel_type=kernel, antialias=r.flag())
        yield case
    yield case.backward().values_only()
    for method in ["nearest", "bilinear"]:
        boxes = r.floats([3, 4], -0.2, 1.2), r.ints([3], 0, len(x) - 1)
        case = op("CropAndResize", x, *boxes, r.sizes(2), method=method, extrapolation_value=3.0)
        # TensorFlow gives boxes the gradient of bilinear crops even for the nearest pixel.
        yield case.but(wrt=(0,)) if method == "nearest" else [case, case.backward().values_only()]


@family
def colours(r):
    x = r.floats(image_shape(r, 2, 3), 0, 1)
    greys_and_primaries = r.ties([2, 9, 3], 0, 1)
    for name, *more in [
        ["RGBToHSV"],
        ["HSVToRGB"],
        ["AdjustHue", r.floats([], -1, 1)],
        ["AdjustSaturation", r.floats([], 0, 2)],
    ]:
        yield op(name, x[:1, :2, :2], *more).but(tolerance=1e-4)
        yield op(name, greys_and_primaries, *more).values_only()
    yield op("AdjustContrastv2", x, r.floats([]))


@family
def detections(r):
    count = r.integer(5, 12)
    boxes, scores, limit = r.floats([count, 4], 0, 1), r.floats([count], 0, 1), r.pick(3, 20)
    overlap, least = r.pick(0.1, 0.3), r.pick(0.0, 0.4)
    yield op("NonMaxSuppression", boxes, scores, limit, iou_threshold=overlap)
    yield op("NonMaxSuppressionV2", boxes, scores, limit, overlap)
    yield op("NonMaxSuppressionV3", boxes, r.ties([count], 0, 3), limit, overlap, least)
    yield op("NonMaxSuppressionV3", boxes[:0], scores[:0], limit, overlap, least)
    yield op("NonMaxSuppressionV4", boxes, scores, limit, overlap, least, pad_to_max_output_size=r.flag())
    for softness in [0.0, 0.3]:
        settings = {"pad_to_max_output_size": r.flag()}
        yield op("NonMaxSuppressionV5", boxes, scores, limit, overlap, least, softness, **settings).values_only()
    for sets in [1, 3]:
        batch = r.floats([2, count, sets, 4], -0.2, 1.2), r.floats([2, count, 3], 0, 1)
        settings = {"pad_per_class": r.flag(), "clip_boxes": r.flag()}
        yield op("CombinedNonMaxSuppression", *batch, r.integer(1, 4), limit, overlap, least, **settings).values_only()


@family
def retired(r):
    x, w = r.floats(image_shape(r, 3, 2)), r.floats([2, 3, 1, 2, 3])
    settings = {"strides": spatial(r.sizes(3, 1, 2)), **padding(r)}
    grad = r.floats(raw("Conv3D", x, w, **settings).shape)
    statistics = [r.floats([2], 0.5, 2) for _ in range(4)]
    scaled = r.flag()

    def batch_norm(x, mean, variance, offset, scale):
        return tf.nn.batch_normalization(x, mean, variance, offset, scale if scaled else None, 0.01)

    for case, oracle in [
        (op("TopK", x, k=2), lambda x: tf.math.top_k(x, 2)),
        (
            op("Conv3DBackpropInput", x, w, grad, **settings),
            lambda x, w, grad: raw("Conv3DBackpropInputV2", x.shape, w, grad, **settings),
        ),
        (
            op("Conv3DBackpropFilter", x, w, grad, **settings),
            lambda x, w, grad: raw("Conv3DBackpropFilterV2", x, w.shape, grad, **settings),
        ),
        (
            op(
                "BatchNormWithGlobalNormalization",
                x[0],
                *statistics,
                variance_epsilon=0.01,
                scale_after_normalization=scaled,
            ),
            batch_norm,
        ),
    ]:
        yield case.but(oracle=oracle, producer=6)


@family
def projective_transforms(r):
    """TensorFlow's derivative warps the gradient back, which is not the slope."""
    images = r.floats([2, 5, 4, 2])
    spread = np.float32([0.5, 0.5, 6, 0.5, 0.5, 6, 0.03, 0.03])
    transforms = np.float32([1, 0, 0, 0, 1, 0, 0, 0]) + spread * r.floats([r.pick(1, 2), 8], -1, 1)
    for method in ("NEAREST", "BILINEAR"):
        for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST"):
            size, settings = r.sizes(2, 3, 7), {"interpolation": method, "fill_mode": mode}
            case = op("ImageProjectiveTransformV3", images, transforms, size, r.floats([]), **settings)
            yield case.but(differences=True, wrt=(0, 2))
    halves = np.float32([[1, 0, -0.5, 0, 1, 0.5, -0.5, 0]])
    yield op("ImageProjectiveTransformV2", r.ints([1, 4, 4, 1]), halves, [4, 4], interpolation="NEAREST").values_only()


@family
def fused_paddings(r):
    """TensorFlow's kernel is wrong for all images but the first."""
    x, kernel, paddings = r.floats([1, 4, 5, 2]), r.floats([3, 2, 2, 3]), [[0, 0], [1, 2], [2, 0], [0, 0]]
    settings = {"mode": r.pick("REFLECT", "SYMMETRIC"), "strides": spatial(r.sizes(2, 1, 2)), "padding": "VALID"}
    yield op("FusedPadConv2D", x, paddings, kernel, **settings)
    yield op("FusedResizeAndPadConv2D", x, [6, 7], paddings, kernel, resize_align_corners=r.flag(), **settings)
