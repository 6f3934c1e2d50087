"""Segments, orderings, sets, ragged and sparse tensors, and recurrent cells."""

import numpy as np
import tensorflow as tf

from support.tf_cases.case import call, family, op, raw


@family
def segments(r):
    rest = r.shape(0, 2)
    for kind in ["Sum", "Prod", "Max", "Min"]:
        for values in [r.floats, r.ties]:
            outer = r.sizes(r.integer(1, 2), 2, 4)
            yield op(f"UnsortedSegment{kind}", values(outer + rest), r.ints(outer, -1, 3), 5)
        ids = np.sort(r.indices([7], 5))
        yield op(f"Segment{kind}", r.ties([7, *rest], -2, 2), ids)
        unsorted = op(f"UnsortedSegment{kind}", r.floats([7, *rest]), ids, 6)
        yield op(f"Segment{kind}V2", *unsorted.arrays, 6).but(oracle=unsorted.function)
        yield op(f"UnsortedSegment{kind}", r.ints([7, *rest], -3, 3), ids, 6)
    yield op("SegmentMean", r.floats([7, *rest]), ids)
    for kind in ["Sum", "Mean", "SqrtN"]:
        operands = r.floats([4, *rest]), r.indices([7], 4), ids
        yield op(f"SparseSegment{kind}", *operands).and_backward()
        yield op(f"SparseSegment{kind}WithNumSegments", *operands, 7)
    values = r.ints([3, 6], 0, 6)
    for weights in [r.floats([3, 6]), r.ints([0])]:
        yield op("Bincount", values, 5, weights)
        yield op("DenseBincount", values, 5, weights)
    yield op("DenseBincount", values[0], 5, r.ints([0]), binary_output=True)
    yield op("HistogramFixedWidth", r.floats([4, 9]), [-1.0, 1.5], r.integer(1, 6))


@family
def orderings(r):
    shape = [*r.shape(0, 2), r.integer(3, 9)]
    k = r.integer(1, shape[-1])
    for values in [r.floats, r.ties, r.ints]:
        yield op("TopKV2", values(shape), k)
    yield op("TopKV2", r.floats(shape), k, index_type="int64").values_only()
    for values in [r.floats, r.ties]:
        yield op("NthElement", values(shape), k - 1, reverse=r.flag())
    yield op("InTopK", r.ties([9, 4]), r.indices([9], 4), k=2)
    yield op("InTopKV2", r.ties([9, 4]), r.ints([9], -1, 4), 2)
    for name in ["LowerBound", "UpperBound"]:
        yield op(name, np.sort(r.ties([2, 6], -2, 2)), r.ties([2, 7], -3, 3), out_type=r.pick("int32", "int64"))
    yield op("Bucketize", r.ties(shape, -3, 3), boundaries=[-2.0, 0.0, 0.5, 2.0])
    x = r.ints([r.integer(0, 12)], -3, 3)
    for name in ["Unique", "UniqueWithCounts"]:
        yield op(name, x, out_idx=r.pick("int32", "int64"))
        yield op(f"{name}V2", x, [0])
    yield op("ListDiff", x, r.ints([3], -3, 3))
    for operation in ["a-b", "b-a", "intersection", "union"]:
        yield op("DenseToDenseSetOperation", r.ints([3, 4], 0, 5), r.ints([3, 2], 0, 5), set_operation=operation)


def through_variant(batched):
    def run(splits, values):
        variant = raw("RaggedTensorToVariant", splits, values, batched_input=batched)
        ragged_rank = max(len(splits), batched)
        ranks = {"input_ragged_rank": -1, "output_ragged_rank": ragged_rank}
        return raw("RaggedTensorFromVariant", variant, **ranks, Tvalues=values.dtype)

    return run


@family
def ragged_and_sparse(r):
    def splits(rows):
        return np.cumsum([0, *r.sizes(rows - 1, 0, 3), 2])

    outer = splits(4)
    inner = splits(outer[-1])
    values = r.floats([inner[-1], *r.shape(0, 1)])
    yield op("RaggedRange", r.ints([5]), r.ints([5]), r.pick(-2, 1, 3), Tsplits=r.pick("int32", "int64"))
    yield op("RaggedRange", 0.5, r.floats([4], 0, 3), r.floats([4], 0.3, 1))
    for rank in range(3):
        yield op("RaggedGather", [outer, inner], values, r.indices(r.sizes(rank), 4), OUTPUT_RAGGED_RANK=1 + rank)
    yield op("RaggedTensorToSparse", [outer, inner], values)
    shape = [np.int64(r.pick(-1, 2, 5)) for _ in range(3)] + [np.int64(-1)] * (values.ndim - 1)
    yield op(
        "RaggedTensorToTensor", shape, values, r.floats([]), [outer, inner], row_partition_types=["ROW_SPLITS"] * 2
    )
    by_ids = [np.array(5), np.sort(r.ints([len(values)], 0, 3, "int64"))]
    kinds = ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]
    yield op("RaggedTensorToTensor", np.int64(-1), values, 9.0, by_ids, row_partition_types=kinds)

    for nested in [[], [inner], [outer, inner]]:
        for batched in [False, True] if nested or values.ndim > 1 else [False]:
            for items in [values, r.ints(values.shape, dtype="int64")]:
                yield call(f"a variant, {batched=}", through_variant(batched), nested, items)

    coordinates, shape = r.coordinates([4], [6, 4], "int64"), np.array([6, 4])
    yield op("SparseReshape", coordinates, shape, np.array(r.pick([24], [2, -1, 3], [-1, 8])))
    yield op("SparseFillEmptyRows", coordinates, r.floats([4]), shape, r.floats([])).and_backward()
    settings = {"merge_repeated": r.flag(), "blank_index": r.pick(-1, 0, 1)}
    yield op("CTCGreedyDecoder", r.floats([8, 3, 3]), r.ints([3], 0, 8), **settings)


@family
def sparse_arithmetic(r):
    """A file always has the rank of a sparse tensor."""
    return [case.but(needs_sizes=True) for case in sparse_cases(r)]


def sparse_cases(r):
    def sparse(count):
        coordinates = np.stack(np.unravel_index(np.sort(r.rng.choice(24, count, False)), (2, 3, 4)), 1)
        return coordinates, r.floats([count]), np.int64([2, 3, 4])

    a, b = sparse(12), sparse(9)
    yield op("SparseReorder", a[0][::-1].copy(), *a[1:])
    yield op("SparseAdd", *a, *b, r.pick(0.0, 0.7))
    yield op("SparseTensorDenseAdd", *a, r.floats([2, 3, 4]))
    for name in ("Add", "Mul", "Div"):
        yield op(f"SparseDenseCwise{name}", *a, r.floats(r.pick([3, 1], [2, 3, 4], [4]), 1, 2)).but(differences=True)
    yield op("SparseReduceSum", *a, r.pick([1], [-1, 0]), keep_dims=r.flag()).but(differences=True)
    yield op("SparseConcat", *zip(a, b), concat_dim=r.pick(0, 1, -1))
    yield op("SparseSlice", *a, np.int64([1, 0, 1]), np.int64([5, 2, 2]))
    yield op("SparseSoftmax", *a)
    ids, weights = r.ints([12], 0, 5), r.pick(r.floats([12]), np.zeros(0, "float32"))
    rows = (np.stack([a[0][:, 0], np.arange(12)], 1), ids, np.int64([2, 12]))
    yield op("SparseBincount", *rows, 6, weights)
    yield op("RaggedBincount", np.int64([0, 5, 5, 12]), ids, 4, np.zeros(0, "float32"), binary_output=r.flag())


@family
def ctc_losses(r):
    coordinates = np.int64([[0, 0], [0, 1], [0, 2], [1, 0], [2, 0], [2, 1]])
    logits, labels = r.floats([7, 3, 4]), r.ints([6], 0, 1)
    for collapses, merges in [(False, True), (True, r.flag()), (False, False)]:
        settings = {"preprocess_collapse_repeated": collapses, "ctc_merge_repeated": merges}
        case = op("CTCLoss", logits, coordinates, labels, r.ints([3], 5, 7), **settings)
        yield case.outputs(0), case.values_only()
    # Too few steps for the repeats, none at all, and fewer than labels.
    steps, same = np.int32([4, 0, 1]), np.ones(6, "int32")
    yield op("CTCLoss", logits, coordinates, same, steps, ignore_longer_outputs_than_inputs=True).outputs(0)

    def with_blank_last(x, coordinates, labels, steps):
        return raw("CTCLoss", tf.roll(x, -1, 2), coordinates, labels - 1, steps)[0]

    yield op("CTCLossV2", logits, coordinates, labels + 1, r.ints([3], 5, 7)).outputs(0).but(oracle=with_blank_last)
    for name in ("InplaceUpdate", "InplaceAdd", "InplaceSub"):
        yield call(
            name, lambda x, *rest, name=name: raw(name, x + 1, *rest), r.floats([4, 2]), [3, 0], r.floats([2, 2])
        )


def cudnn_by_hand(mode, directions):
    """cuDNN's equations and its layout of parameters, for which TensorFlow has no CPU kernel."""
    gates = {"lstm": 4, "gru": 3}.get(mode, 1)

    def step(a, b, h, c):
        if mode == "lstm":
            i, f, g, o = tf.split(a + b, 4, 1)
            c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            return tf.sigmoid(o) * tf.tanh(c), c
        if mode == "gru":
            reset, update, _ = tf.split(tf.sigmoid(a + b), 3, 1)
            return (1 - update) * tf.tanh(tf.split(a, 3, 1)[2] + reset * tf.split(b, 3, 1)[2]) + update * h, c
        return (tf.tanh if mode == "rnn_tanh" else tf.nn.relu)(a + b), c

    def run(x, hidden, memory, parameters):
        count, _, units = hidden.shape
        widths = [w for i in range(count) for w in [x.shape[2] if i < directions else directions * units, units]]
        pieces = tf.split(parameters, [gates * units * width for width in widths + [1] * 2 * count])
        pieces = [tf.transpose(tf.reshape(piece, [gates * units, -1])) for piece in pieces]
        last, sequences = [], []
        for i in range(count):
            (w, u), (w_bias, u_bias) = pieces[2 * i :][:2], pieces[2 * (count + i) :][:2]
            order = -1 if i % directions else 1
            states = [(hidden[i], memory[i])]
            for row in x[::order]:
                states.append(step(row @ w + w_bias, states[-1][0] @ u + u_bias, *states[-1]))
            last.append(states[-1])
            sequences.append(tf.stack([h for h, _ in states[1:]][::order]))
            if len(sequences) == directions:
                x, sequences = tf.concat(sequences, 2), []
        return [x, *(tf.stack(states) for states in zip(*last))][: 3 if mode == "lstm" else 2]

    return run, gates


@family
def recurrent_cells(r):
    steps, batch, features, units = r.sizes(4, 2, 3)
    state = [r.floats([batch, units]) for _ in range(2)]
    weights = [r.floats([features + units, 4 * units]), *(r.floats([units]) for _ in range(3)), r.floats([4 * units])]
    x = r.floats([steps, batch, features])
    # TensorFlow's derivatives ignore the clipping, and all outputs but the two states. That of BlockLSTMV2 also
    # takes the gates in the order of BlockLSTM.
    for limit in [-1.0, 0.7]:
        settings = {"use_peephole": r.flag(), "cell_clip": limit}
        for case in [
            op("LSTMBlockCell", x[0], *state, *weights, forget_bias=0.5, **settings),
            op("BlockLSTM", np.int64(steps), x, *state, *weights, **settings),
            op("BlockLSTMV2", np.int64(steps), x, *state, *weights, **settings).but(differences=True),
        ]:
            yield case.values_only() if limit > 0 else case.outputs(1, 6)
    weights = [
        r.floats(shape) for shape in [[features + units, 2 * units], [features + units, units], 2 * units, units]
    ]
    yield op("GRUBlockCell", x[0], state[0], *weights)

    for name, mode in [("CudnnRNN", "gru"), ("CudnnRNNV2", r.pick("rnn_tanh", "rnn_relu")), ("CudnnRNNV3", "lstm")]:
        layers, directions = r.sizes(2, 1, 2)
        oracle, gates = cudnn_by_hand(mode, directions)
        columns = features + (layers - 1) * directions * units + layers * (units + 2)
        states = [r.floats([layers * directions, batch, units]) for _ in range(2)]
        inputs = [x, *states, r.floats([directions * gates * units * columns], -0.5, 0.5)]
        lengths = [[steps] * batch] if name.endswith("V3") else []
        case = op(name, *inputs, *lengths, rnn_mode=mode, direction=["unidirectional", "bidirectional"][directions - 1])
        yield case.outputs(*range(3 if mode == "lstm" else 2)).but(oracle=oracle)
