"""Ops that move elements about."""

import numpy as np
import tensorflow as tf

from support.tf_cases.case import call, family, op, raw


@family
def shapes(r):
    shape = r.shape(1)
    x = r.floats(shape)
    for name in ["Shape", "Size"]:
        yield op(name, x, out_type=r.pick("int32", "int64"))
    yield op("ShapeN", [x, r.floats(r.shape())])
    for name in ["Rank", "ZerosLike", "OnesLike"]:
        yield op(name, x)
    yield op("EnsureShape", x, shape=[r.pick(size, None) for size in shape])
    yield op("Reshape", x, [shape[-1], -1]).and_backward()
    yield op("Reshape", x, np.array(shape[::-1]))
    yield op("ExpandDims", x, r.integer(-len(shape) - 1, len(shape)))
    yield op("Squeeze", r.floats([1, 3, 1, 2]), axis=r.pick([], [0], [-2, 0]))
    for name in ["Transpose", "ConjugateTranspose"]:
        yield op(name, x, r.rng.permutation(len(shape)).tolist()).and_backward()
    yield op("BroadcastTo", r.floats(r.broadcastable(shape)), shape).and_backward()
    yield op("Tile", x, r.sizes(len(shape), 1, 3)).and_backward()
    yield op("Fill", np.array(shape), r.floats([]))
    yield op("Empty", np.array(shape, "int32"), dtype="float32", init=True)
    step = r.pick(-3, -1, 1, 2)
    for dtype in ["int32", "int64", "float32"]:
        yield op("Range", *(np.array(value, dtype) for value in [2, 2 + 7 * np.sign(step), step])).values_only()
    yield op("Range", 0, r.ints([], 0, 5), 1)
    yield op("LinSpace", r.floats([]), r.floats([]), r.integer(1, 6))
    yield op("OneHot", r.ints(shape, -1, 4), 4, r.floats([]), r.floats([]), axis=r.integer(-1, len(shape)))
    for name in ["BroadcastArgs", "BroadcastGradientArgs"]:
        yield op(name, *(np.array(r.broadcastable(shape), "int32") for _ in range(2)))
    yield op("InvertPermutation", r.rng.permutation(6))
    yield op("UnravelIndex", r.ints(r.shape(0, 1), 0, x.size - 1), shape)


def random_subscript(r, shape):
    def bound(size):
        return r.pick(None, r.integer(-size - 1, size + 1))

    items = [r.pick(r.integer(-n, n - 1), *[slice(bound(n), bound(n), r.pick(-2, -1, 1, 1, 2))] * 2) for n in shape]
    if r.flag():
        start = r.integer(0, len(items))
        items[start : r.integer(start, len(items))] = [...]
    if r.flag():
        items.insert(r.integer(0, len(items)), None)
    return tuple(items)


@family
def slices(r):
    for _ in range(8):
        shape = r.sizes(r.integer(1, 4), 2, 5)
        key = random_subscript(r, shape)
        case = call(f"StridedSlice{key}", lambda x, key=key: x[key], r.floats(shape))
        yield case
    yield case.backward()
    yield call("StridedSlice", lambda x, i: x[i, i:], r.floats([4, 5]), r.ints([], -4, 3))
    yield op("TensorStridedSliceUpdate", r.floats([4, 5]), [3, 1], [0, 5], [-1, 2], r.floats([3, 2]))

    shape = r.shape(1)
    x, axis = r.floats(shape), r.axis(shape)
    begin = [r.integer(0, size - 1) for size in shape]
    size = [r.pick(-1, r.integer(1, size - start)) for start, size in zip(begin, shape)]
    yield op("Slice", x, begin, size).and_backward()
    yield op("Slice", x, np.array(begin), np.array(size))
    lengths = r.sizes(3, 0, 3)
    parts = [r.floats([length if k == axis % len(shape) else n for k, n in enumerate(shape)]) for length in lengths]
    yield op("ConcatV2", parts, axis).and_backward()
    yield op("Concat", axis % len(shape), parts)
    yield op("ConcatOffset", axis, [np.array(part.shape, "int32") for part in parts])
    rows = [r.floats([1, 3]), r.floats([1, 3])]
    yield op("ParallelConcat", rows, shape=[2, 3]).but(oracle=lambda *xs: tf.concat(xs, 0), needs_sizes=True)
    yield op("Pack", [x, r.floats(shape)], axis=r.integer(-len(shape) - 1, len(shape)))
    yield op("Unpack", x, num=shape[axis], axis=axis)
    yield op("Split", axis, np.concatenate([x, -x], axis), num_split=2)
    yield op("SplitV", np.concatenate(parts, axis), [lengths[0], -1, lengths[2]], axis, num_split=3)
    yield op("Reverse", x, [r.flag() for _ in shape])
    yield op("ReverseV2", x, r.axes(shape))
    yield op("Roll", x, r.sizes(2, -5, 5), [r.axis(shape), r.axis(shape)])
    shape = r.shape(2)
    batch, time = r.rng.permutation(len(shape))[:2].tolist()
    yield op(
        "ReverseSequence", r.floats(shape), r.indices([shape[batch]], shape[time] + 1), seq_dim=time, batch_dim=batch
    )


@family
def paddings(r):
    shape = r.sizes(r.integer(1, 4), 3, 4)
    x, margins = r.floats(shape), [r.sizes(2, 0, 2) for _ in shape]
    yield op("Pad", x, margins).and_backward()
    yield op("PadV2", x, np.array(margins), r.floats([]))
    for mode in ["REFLECT", "SYMMETRIC"]:
        yield op("MirrorPad", x, margins, mode=mode).and_backward()

    def blocked(block, rest):
        margins = [r.sizes(2, 0, 1) for _ in block]
        return r.floats(
            [2, *(size * r.integer(3, 4) - sum(pair) for size, pair in zip(block, margins)), *rest]
        ), margins

    block = r.sizes(r.integer(1, 3), 1, 3)
    x, margins = blocked(block, r.shape(0, 1))
    yield op("SpaceToBatchND", x, block, margins)
    yield op("BatchToSpaceND", r.floats(raw("SpaceToBatchND", x, block, margins).shape), block, margins)
    size = r.integer(2, 3)
    x, margins = blocked([size, size], [2])
    yield op("SpaceToBatch", x, margins, block_size=size)
    yield op("BatchToSpace", r.floats([2 * size * size, 2, 3, 2]), margins, block_size=size)
    for name, shape in [("SpaceToDepth", [2, size, 2 * size, 3]), ("DepthToSpace", [2, 1, 3, 2 * size * size])]:
        case = op(name, r.floats(shape), block_size=size)
        yield case
        yield op(name, case.arrays[0].transpose(0, 3, 1, 2), block_size=size, data_format="NCHW").but(
            oracle=lambda x, last=case.function: tf.transpose(last(tf.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2])
        )


@family
def gathers(r):
    shape = r.shape(1)
    x, axis = r.floats(shape), r.axis(shape)
    yield op("Gather", x, r.indices(r.shape(0, 2), shape[0]))
    yield op("GatherV2", x, r.indices(r.shape(0, 2), shape[axis]), axis)
    yield op("GatherV2", r.floats([3, 4]), r.indices([5], 3), r.pick(0, 1)).backward()
    shape = r.shape(3)
    batch_dims = r.integer(1, 2)
    axis = r.integer(batch_dims, len(shape) - 1)
    indices = r.indices(shape[:batch_dims] + r.shape(0, 2), shape[axis])
    yield op("GatherV2", r.floats(shape), indices, axis, batch_dims=batch_dims)

    depth, outer = r.integer(1, len(shape)), r.shape(1, 2)
    x, coordinates = r.floats(shape), r.coordinates(outer, shape[:depth])
    updates = r.floats(outer + shape[depth:])
    yield op("GatherNd", x, coordinates)
    yield op("ScatterNd", coordinates, updates, shape)
    for name in ["TensorScatterAdd", "TensorScatterSub", "TensorScatterMax", "TensorScatterMin"]:
        yield op(name, x, coordinates, updates)
    yield op("ScatterNdNonAliasingAdd", x, coordinates, updates)
    for name in ["TensorScatterMax", "TensorScatterMin"]:
        yield op(name, r.ties([4]), r.coordinates([9], [4]), r.ties([9]))
    distinct = np.unique(coordinates.reshape(-1, depth), axis=0)
    yield op("TensorScatterUpdate", x, distinct, r.floats([len(distinct), *shape[depth:]]))
    yield op("SparseToDense", distinct, shape[:depth], r.floats([len(distinct)]), r.floats([]))
    yield op("Where", r.bools(r.shape(1)))
    yield op("Where", r.ties(r.shape(1)))
    yield op("DynamicPartition", x, r.ints(shape[: r.integer(1, 2)], 0, 2), num_partitions=3)
    places = r.rng.permutation(7).astype("int32")
    for name in ["DynamicStitch", "ParallelDynamicStitch"]:
        yield op(name, [places[0, ...], places[1:].reshape(2, 3)], [r.floats([2]), r.floats([2, 3, 2])])
