"""Lookup tables of numbers, however a file fills them."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf_keras

import regraft as rg
from support.compare import assert_close
from support.exports import assert_converts
from support.tf_models import building, load_graph_def, run_in_tensorflow, v1

IDS = np.int64([[40, 7, 10], [-(2**62), 2**40 + 1, 30]])
KEYS = np.int64([40, 2**40 + 1, 10, -5, 30])


def static(keys=KEYS, values=None, default=-1):
    values = np.arange(len(keys)) * 3 if values is None else values
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def saved(path, function, dtype="int64", **parts):
    """Returns the function, as it was saved."""
    module = tf.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    signature = [tf.TensorSpec([None, 3], dtype, "ids")]
    module.call = tf.function(lambda ids: {"y": function(ids)}, input_signature=signature, autograph=False)
    tf.saved_model.save(module, path, module.call)
    return lambda ids: module.call(ids)["y"].numpy()


def from_file(folder, text, *columns):
    (folder / "words.txt").write_text(text)
    return tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(folder / "words.txt"), *columns), -1)


def mutable(default):
    table = tf.lookup.experimental.MutableHashTable("int64", "float32", default)
    table.insert(KEYS, np.float32([np.add(default, i) / 7 for i in range(5)]))
    return table


TABLES = {
    "sparse": lambda _: static(),
    "dense": lambda _: static(np.int64([12, 10, 7, 11])),
    "extreme": lambda _: static(np.int64([2**63 - 1, -(2**63), 7, -(2**62), 10])),
    "floats": lambda _: static(values=np.float32([0.1, -np.inf, 3, 4, 5]), default=0.5),
    "empty": lambda _: tf.lookup.experimental.MutableHashTable("int64", "int64", 9),
    "mutable": lambda _: mutable(2.0),
    "vectors": lambda _: mutable([1.0, -1.0]),
    "lines": lambda folder: from_file(folder, "10\r\n 30\n40", tf.int64, -2, tf.int64, -1),
    "columns": lambda folder: from_file(folder, "1.5\t7\n2\t40\n9\t10\n", tf.int64, 1, tf.float32, 0),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_saved_table(kind, tmp_path):
    table = TABLES[kind](tmp_path)
    function = saved(tmp_path / "model", table.lookup, table=table)
    (tmp_path / "words.txt").unlink(missing_ok=True)
    graph = rg.load(tmp_path / "model")
    assert not graph.weights
    assert_close(graph.run("y", {"ids": IDS}), function(IDS))
    fixed = rg.load(tmp_path / "model", input_shapes={"ids": IDS.shape})
    assert_converts(fixed, {"ids": IDS}, {"y": function(IDS)}, tmp_path)
    for name in ("copy", "frozen.pb", "graph.meta"):
        graph.save(tmp_path / name)
        assert_close(run_in_tensorflow(tmp_path / name, ["y"], ids=IDS)[0], function(IDS))


def test_a_table_in_loops_branches_and_a_model_that_was_saved_twice(rng, tmp_path):
    keys = rng.choice(10**6, 1000, replace=False).astype("int32")
    table = static(keys, np.roll(keys, 1), 0)

    def chase(ids):
        ids = tf.cond(table.size() > tf.cast(ids[0, 0], tf.int64), lambda: ids, lambda: table.lookup(ids))
        return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, table.lookup(x)), (0, ids))[1]

    function = saved(tmp_path / "inner", chase, "int32", table=table)
    inner = tf.saved_model.load(tmp_path / "inner")
    saved(tmp_path / "outer", lambda ids: inner.call(ids)["y"], "int32", inner=inner)
    ids = np.concatenate([keys, keys + 1, keys - 1]).reshape(-1, 3)
    for name in ("inner", "outer"):
        graph = rg.load(tmp_path / name)
        assert_close(graph.run("y", {"ids": ids}), function(ids))
        assert_converts(graph, {"ids": ids}, {"y": function(ids)}, tmp_path, ["saved_model"])


def test_tensorflow_1_computes_the_entries(tmp_path):
    with building() as session:
        ids = v1.placeholder("int64", [None, 3], "ids")
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(KEYS, tf.range(5, dtype="int64") + 2), 0)
        with tf.control_dependencies([v1.tables_initializer()]):
            y = table.lookup(ids) + table.size() + tf.reduce_sum(table.export()[1])
        graph = load_graph_def(session.graph.as_graph_def(), tmp_path)
        assert_close(graph.run(y.name, {"ids": IDS}), session.run(y, {ids: IDS}))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_integer_lookup_before_an_embedding(library, tmp_path):
    ids = library.Input((3,), dtype="int64", name="ids")
    lookup = library.layers.IntegerLookup(num_oov_indices=2, mask_token=0)
    lookup.adapt(KEYS)
    counts = library.layers.IntegerLookup(vocabulary=[10, 30], output_mode="count")(ids)
    features = [library.layers.Flatten()(library.layers.Embedding(8, 2)(lookup(ids))), counts]
    model = library.Model(ids, library.layers.Dense(2)(library.layers.Concatenate()(features)))
    (model.export if library is keras else model.save)(str(tmp_path / "model"))
    graph = rg.load(tmp_path / "model")
    (y,) = graph.outputs.values()
    with tf.GradientTape() as tape:
        expected = model(IDS)
    (embedding,) = (weight for weight in graph.weights.values() if weight.shape == (8, 2))
    actual, gradient = graph.run([y, *graph.gradients(y, embedding)], {"ids": IDS})
    assert_close(actual, expected.numpy())
    assert_close(gradient, tf.convert_to_tensor(tape.gradient(expected, model.trainable_variables)[0]).numpy())


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_hashed_integers(library, tmp_path):
    function = saved(tmp_path, library.layers.Hashing(1009, mask_value=7))
    graph = rg.load(tmp_path)
    assert graph.obstacles() == []
    ids = np.int64([[-7, 7, 1234567], [12345678, -123456789012, 2**62 + 7], [-(2**63), 10**15, 10**16 + 1]])
    assert_close(graph.run("y", {"ids": ids}), function(ids))
    assert_close(onnxruntime.InferenceSession(graph.to_bytes("onnx")).run(None, {"ids": ids})[0], function(ids))


CROSSES = {
    "layer": lambda ids: keras.layers.HashedCrossing(1009)((ids[:, :1], ids[:, 2:])),
    "several columns": lambda ids: tf.sparse.to_dense(tf.sparse.cross_hashed([ids, ids[:, :1], ids[:, 1:] + 1], 1009)),
}


@pytest.mark.parametrize("kind", CROSSES)
def test_crossed_integers(kind, tmp_path):
    function = saved(tmp_path, CROSSES[kind])
    graph = rg.load(tmp_path)
    assert_close(graph.run("y", {"ids": IDS}), function(IDS))
    assert_close(onnxruntime.InferenceSession(graph.to_bytes("onnx")).run(None, {"ids": IDS})[0], function(IDS))


def test_a_vocabulary_with_buckets_for_other_keys(tmp_path):
    table = tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(KEYS, KEYS % 5), 1009)
    function = saved(tmp_path, table.lookup, table=table)
    graph = rg.load(tmp_path)
    assert_close(graph.run("y", {"ids": IDS}), function(IDS))
    assert_close(onnxruntime.InferenceSession(graph.to_bytes("onnx")).run(None, {"ids": IDS})[0], function(IDS))


@pytest.mark.parametrize("spell", [lambda x: tf.as_string(x, width=4), lambda x: tf.as_string(x / 2)])
def test_other_spellings_are_not_hashed(spell, tmp_path):
    saved(tmp_path, lambda ids: tf.strings.to_hash_bucket_fast(spell(ids), 9))
    with pytest.raises(rg.UnsupportedError, match="AsString"):
        rg.load(tmp_path).run("y", {"ids": IDS})


def test_a_model_with_a_table_of_strings_too_keeps_both_when_it_is_edited(tmp_path):
    numbers, words = static(), static(["40", "7"], np.int64([100, 200]))
    look_up = lambda ids: numbers.lookup(ids) + words.lookup(tf.as_string(ids))  # noqa: E731
    function = saved(tmp_path / "model", look_up, numbers=numbers, words=words)
    graph = rg.load(tmp_path / "model")
    graph.outputs["y"] = graph["y"] * 2
    graph.save(tmp_path / "edited")
    assert_close(run_in_tensorflow(tmp_path / "edited", ["y"], ids=IDS)[0], 2 * function(IDS))


def test_a_table_that_cannot_be_read_says_why(tmp_path):
    table = TABLES["lines"](tmp_path)
    saved(tmp_path / "model", table.lookup, table=table)
    (tmp_path / "model/assets/words.txt").write_text("10\nthirty\n")
    with pytest.raises(rg.Error, match=r"HashTableV2.*words\.txt: line 2 has 'thirty' in place of a number"):
        rg.load(tmp_path / "model").run("y", {"ids": IDS})

    changing = mutable(0.0)
    saved(tmp_path / "changing", lambda ids: (changing.remove(ids[0]), changing.lookup(ids))[1], table=changing)
    with pytest.raises(rg.UnsupportedError, match="LookupTableRemoveV2"):
        rg.load(tmp_path / "changing").run("y", {"ids": IDS})
