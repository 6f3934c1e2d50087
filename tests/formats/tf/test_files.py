"""The kinds of TensorFlow file, and what is said of a bad one."""

import importlib
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor, descriptor_pool, text_format
from tensorflow.core.protobuf import saved_model_pb2

import regraft as rg
from support import assert_close
from support.tf_models import assert_runs_alike, building, load, load_graph_def, save, v1

DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]


def affine(rng, resource=False):
    x = v1.placeholder("float32", [None, 3], "x")
    w = v1.Variable(rng.normal(size=(3, 2)).astype("f4"), name="w", use_resource=resource)
    b = v1.Variable([1.0, 2.0], name="b", trainable=False, use_resource=resource)
    return x, tf.add(x @ w, b, name="y")


@pytest.mark.parametrize("as_text", [False, True])
def test_constants_in_every_encoding(as_text, rng, tmp_path):
    with building() as session:
        values = [rng.uniform(0, 100, shape).astype(dtype) for dtype in DTYPES for shape in [(), (2, 3), (0, 2)]]
        fetches = [tf.constant(value) for value in values]
        fetches += [v1.constant([1, 2], dtype, [2, 3]) for dtype in ["float32", "int64", "float16"]]
        fetches += [tf.constant([np.inf, -np.inf, np.nan]), v1.constant([1.0, 2.0], shape=[3000, 2000])[::999, :3]]
        # The name says nothing of the format.
        tf.io.write_graph(session.graph, str(tmp_path), "model.bin", as_text=as_text)
        assert_runs_alike(session, rg.load(tmp_path / "model.bin"), fetches)


def test_a_text_file_that_was_written_by_hand(tmp_path):
    (tmp_path / "model.pbtxt").write_text("""
        # Nodes come in any order, and before version 22 an empty shape is an unknown one.
        node < name: 'y' op: "Mul" input: ["x", "c:0"] a_field_of_the_future: 1 >
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: 1 } }
               attr { key: "shape" value { shape {} } } }
        node { name: "c" op: "Const" attr { key: "value" value { tensor { dtype: DT_FLOAT float_val: 1.5f } } } }
    """)
    graph = rg.load(tmp_path / "model.pbtxt")
    assert (list(graph.inputs), list(graph.outputs), graph["x"].shape) == (["x"], ["y"], None)
    assert_close(graph.run("y", {"x": [2, 4]}), np.float32([3, 6]))


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("version", [v1.train.SaverDef.V1, v1.train.SaverDef.V2])
@pytest.mark.parametrize("sharded", [False, True])
def test_checkpoints(version, sharded, resource, rng, tmp_path):
    with building() as session:
        x, y = affine(rng, resource)
        for dtype in ["bool", "int8", "int32", "int64", "float16", "float64"]:
            v1.Variable(rng.uniform(0, 9, (2, 2)).astype(dtype), name=dtype, trainable=False, use_resource=resource)
        for axis in [0, 1]:
            partitioner = v1.fixed_size_partitioner(3, axis)
            v1.get_variable(f"parts{axis}", [200, 7], partitioner=partitioner, trainable=False, use_resource=resource)
        graph = rg.load(save(session, tmp_path, write_version=version, sharded=sharded))
        assert (list(graph.inputs), list(graph.outputs), list(graph.weights)) == (["x"], ["y"], ["w"])
        assert_runs_alike(session, graph, [y], {x: rng.normal(size=(4, 3))})
        for variable in v1.global_variables():
            assert_close(graph[variable.name].value, session.run(variable))


def test_a_checkpoint_in_several_shards_under_keys_of_its_own(tmp_path):
    with building(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        variables = {}
        for shard in range(2):
            with tf.device(f"/cpu:{shard}"):
                variables[f"key{1 - shard}"] = v1.Variable([shard + 1.0], name=f"v{shard}")
        graph = rg.load(save(session, tmp_path, var_list=variables, sharded=True))
    assert (tmp_path / "model.data-00001-of-00002").exists()
    assert (graph["v0"].value, graph["v1"].value) == (1, 2)


def test_a_checkpoint_elsewhere(rng, tmp_path):
    with building() as session:
        x, y = affine(rng)
        meta = shutil.move(save(session, tmp_path / "weights"), tmp_path / "model.meta")
        for checkpoint in ["weights/model", "weights/model.index", "weights"]:
            for graph in [
                rg.load(meta, checkpoint=tmp_path / checkpoint),
                load_graph_def(session.graph.as_graph_def(), tmp_path, checkpoint=tmp_path / checkpoint),
            ]:
                assert_runs_alike(session, graph, [y], {x: rng.normal(size=(4, 3))})
    with pytest.raises(rg.MissingFileError, match="model.meta: there is no checkpoint at .*'checkpoint'"):
        rg.load(meta)


def varint(number):
    return bytes([number & 0x7F | 0x80]) + varint(number >> 7) if number > 0x7F else bytes([number])


def masked_crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def test_an_index_with_snappy_blocks(rng, tmp_path):
    """The builds of TensorFlow on PyPI do not compress, so this packs an index again, as one long literal."""
    with building() as session:
        x, y = affine(rng)
        meta = save(session, tmp_path)
        index = (tmp_path / "model.index").read_bytes()
        empty_block = struct.pack("<II", 0, 1)
        entries = index[: index.rindex(empty_block + b"\0", 0, index.rindex(empty_block + b"\0")) - 5]
        packed = bytearray()

        def add_block(content, kind):
            handle = varint(len(packed)) + varint(len(content))
            packed.extend(content + kind + struct.pack("<I", masked_crc32c(content + kind)))
            return handle

        data = add_block(varint(len(entries)) + b"\xf4" + struct.pack("<H", len(entries) - 1) + entries, b"\1")
        handles = add_block(empty_block, b"\0") + add_block(bytes([0, 1, len(data)]) + b"z" + data + empty_block, b"\0")
        (tmp_path / "model.index").write_bytes(packed + handles.ljust(40, b"\0") + index[-8:])
        assert_close(tf.train.load_variable(str(tmp_path / "model"), "b"), np.float32([1, 2]))
        assert_runs_alike(session, rg.load(meta), [y], {x: rng.normal(size=(4, 3))})


def flip_a_bit(content):
    return content[:12] + bytes([content[12] ^ 1]) + content[13:]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.data-00000-of-00001", flip_a_bit, "is damaged: the checksum of 'w' is wrong"),
        ("model.data-00000-of-00001", lambda content: content[:-1], "is damaged: it ends before 'w' does"),
        ("model.data-00000-of-00001", None, "cannot read .*model.data-00000-of-00001"),
        ("model.index", flip_a_bit, "model.index' is damaged: a block's checksum is wrong"),
        ("model.index", lambda content: content[:-1], "model.index' is damaged: it is cut short"),
        ("model.meta", lambda content: content[:-9], "MetaGraphDef is damaged or cut short"),
    ],
)
def test_damaged_files(file, damage, message, rng, tmp_path):
    with building() as session:
        affine(rng)
        meta = save(session, tmp_path)
    if damage:
        (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    else:
        (tmp_path / file).unlink()
    with pytest.raises(rg.Error, match=f"model.meta: .*{message}"):
        rg.load(meta)


def test_the_checkpoint_of_another_model(rng, tmp_path):
    with building() as session:
        affine(rng)
        meta = save(session, tmp_path)
    for names, message in [("w", "has no value for 'b'"), ("wb", r"'w' is float32\[3, 2\], but .* holds float32\[2\]")]:
        with building() as session:
            for name in names:
                v1.Variable([1.0, 2.0] if names == "wb" else np.zeros((3, 2), "f4"), name=name)
            save(session, tmp_path / names)
        with pytest.raises(rg.Error, match=message):
            rg.load(meta, checkpoint=tmp_path / names)


@pytest.fixture
def tagged_model(rng, tmp_path):
    with building() as session:
        x, y = affine(rng)
        session.run(v1.global_variables_initializer())
        signatures = {
            key: v1.saved_model.predict_signature_def({"features": x}, {"scores": output})
            for key, output in [("serving_default", y), ("negated", -y)]
        }
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.add_meta_graph(["train", "gpu"], {"only": signatures["negated"]})
        builder.save()
    return tmp_path / "model"


def test_tags_and_signatures(tagged_model):
    def scores(path=tagged_model, **options):
        return rg.load(path, **options).run("scores", {"features": [[0, 0, 0]]}).tolist()

    assert scores() == scores(tagged_model / "saved_model.pb") == [[1, 2]]
    assert scores(signature="negated") == scores(tags=["gpu", "train"]) == [[-1, -2]]
    binary = tagged_model / "saved_model.pb"
    model = saved_model_pb2.SavedModel.FromString(binary.read_bytes())
    (tagged_model / "saved_model.pbtxt").write_text(text_format.MessageToString(model))
    binary.unlink()
    assert scores() == [[1, 2]]


def test_unknown_tags_and_signatures_list_those_that_exist(tagged_model):
    with pytest.raises(
        rg.NotFoundError, match="no signature 'predict'; the signatures are 'negated', 'serving_default'"
    ):
        rg.load(tagged_model, signature="predict")
    with pytest.raises(rg.NotFoundError, match=r"tags \['train'\]; the tag sets are \['serve'\], \['gpu', 'train'\]"):
        rg.load(tagged_model, tags="train")


def test_fields_may_come_in_any_order(tagged_model):
    binary = tagged_model / "saved_model.pb"
    meta_graph = saved_model_pb2.SavedModel.FromString(binary.read_bytes()).meta_graphs[0]
    fields = [type(meta_graph)(**{field.name: value}) for field, value in reversed(meta_graph.ListFields())]
    content = b"".join(field.SerializeToString() for field in fields)
    binary.write_bytes(b"\x12" + varint(len(content)) + content + b"\x08\x01")
    assert rg.load(binary).run("scores", {"features": [[0, 0, 0]]}).tolist() == [[1, 2]]


def test_a_saved_module(rng, tmp_path):
    class Model(tf.Module):
        def __init__(self):
            self.layers = {"a.b/c": [tf.Variable(rng.normal(size=(3, 3)), name="kernel") for _ in range(2)]}
            self.mean = tf.Variable(rng.normal(size=3), trainable=False, name="mean")
            self.label = tf.Variable("unused", trainable=False)
            self.scale = tf.constant(rng.normal(size=(200, 3)))

        @tf.function(input_signature=[tf.TensorSpec([None, 3], "float64")])
        def __call__(self, x):
            for kernel in self.layers["a.b/c"]:
                x = tf.tanh(x @ kernel)
            values, indices = tf.math.top_k((x - self.mean) * self.scale[7], 2)
            return {"values": values, "indices": indices}

    model = Model()
    tf.saved_model.save(model, tmp_path, model.__call__)
    graph = rg.load(tmp_path)
    assert (list(graph.inputs), list(graph.outputs), len(graph.weights)) == (["x"], ["indices", "values"], 2)
    assert (graph["values"].dtype, graph["values"].shape[1]) == (np.float64, 2)
    x = rng.normal(size=(4, 3))
    with tf.GradientTape() as tape:
        expected = model(x)
    assert_close(graph.run("indices", {"x": x}), expected["indices"].numpy())
    gradients = graph.run(graph.gradients("values", graph.weights), {"x": x})
    for kernel, gradient in zip(
        model.trainable_variables, tape.gradient(expected["values"], model.trainable_variables)
    ):
        (position,) = [i for i, w in enumerate(graph.weights.values()) if np.array_equal(w.value, kernel.numpy())]
        assert_close(gradients[position], gradient.numpy())


def test_what_the_fetches_do_not_need_does_no_harm(rng, tmp_path):
    with building() as session:
        batch = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(np.ones((2, 3), "f4"))).get_next()
        y = tf.matmul(batch, v1.Variable(rng.normal(size=(3, 2)).astype("f4"), name="w"), name="y")
        v1.summary.histogram("summary", y)
        v1.train.AdamOptimizer().minimize(y)
        unknown = v1.py_func(np.sin, [y], tf.float32, name="python")
        after = tf.negative(unknown, name="after")
        graph = load(session, tmp_path)
        assert (list(graph.inputs), list(graph.outputs)) == (["IteratorGetNext"], ["after"])
        assert_runs_alike(session, graph, [y], {batch: rng.normal(size=(2, 3))})
        assert_runs_alike(session, graph, [after], {unknown: [1, 2]})
    with pytest.raises(rg.UnsupportedError, match=r"model.meta: node 'python' \(PyFunc\).*not supported"):
        graph.run("after", {batch.name: np.ones((2, 3))})
    with pytest.raises(rg.UnsupportedError, match="'python'"):
        graph.gradients("after", "w")


def test_the_weights_of_a_frozen_graph(rng, tmp_path):
    with building() as session:
        names = ["scale", "offset", "mean", "variance"]
        x = v1.placeholder("float32", [1, 4, 4, 2]) * [0.5, 2.0]
        x = tf.nn.conv2d(x, v1.Variable(np.ones((1, 1, 2, 2), "f4"), name="filter", use_resource=False), 1, "SAME")
        y = v1.nn.fused_batch_norm(x, *(v1.Variable([1.0, 2.0], name=name) for name in names), is_training=False)[0]
        session.run(v1.global_variables_initializer())
        frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, [y.op.name])
    assert list(load_graph_def(frozen, tmp_path).weights) == ["filter", "scale", "offset"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ('node { name: "a" op: "Neg" input: "b" }', "node 'a': there is no node named 'b'"),
        ('node { name: "a" op: "NoOp" } node { name: "a" op: "NoOp" }', "already has a node named 'a'"),
        ('node { name: "a" op: "Neg" input: "b" } node { name: "b" op: "Neg" input: "a" }', "cycle that is not a loop"),
        ('node { name: "a" op: "Placeholder" } node { name: "b" op: "Neg" input: "a:1" }', "has no output 1"),
        ('node { name: "a" op: "Const" }', "a Const needs a tensor"),
        ('node { name: "a" op: "NoOp"\n oops', "text form is damaged: line 2"),
    ],
)
def test_malformed_graphs(nodes, message, tmp_path):
    (tmp_path / "model.pbtxt").write_text(nodes)
    with pytest.raises(rg.InvalidError, match=f"model.pbtxt: .*{message}"):
        rg.load(tmp_path / "model.pbtxt")


def test_our_schemas_agree_with_tensorflows():
    for module in ["protobuf.control_flow", "protobuf.tensor_bundle", "util.event", "util.saved_tensor_slice"]:
        importlib.import_module(f"tensorflow.core.{module}_pb2")
    in_keras = importlib.import_module("tf_keras.protobuf.saved_metadata_pb2").DESCRIPTOR.package
    pool = descriptor_pool.Default()
    schemas = "".join(
        path.read_text() for path in (Path(__file__).parents[3] / "src/formats/tf/schema").glob("*.proto")
    )
    scopes, checked = ["tensorflow"], 0
    for line in schemas.splitlines():
        line = line.split("//")[0].strip()
        if opened := re.fullmatch(r"(message|enum|oneof) (\w+) \{", line):
            is_of_keras = opened[2] == "SavedMetadata" or scopes[-1].startswith(in_keras)
            scopes.append(
                scopes[-1] if opened[1] == "oneof" else f"{in_keras if is_of_keras else scopes[-1]}.{opened[2]}"
            )
        elif line == "}":
            scopes.pop()
        elif value := re.fullmatch(r"(\w+) = (\d+);", line):
            assert pool.FindEnumTypeByName(scopes[-1]).values_by_name[value[1]].number == int(value[2]), line
        elif ours := re.fullmatch(r"(repeated )?(map<.*>|[\w.]+) (\w+) = (\d+);", line):
            field = pool.FindMessageTypeByName(scopes[-1]).fields_by_name[ours[3]]
            assert (field.number, field.is_repeated) == (int(ours[4]), bool(ours[1]) or "<" in ours[2]), line
            if ours[2].islower() and "<" not in ours[2]:
                assert field.type == getattr(descriptor.FieldDescriptor, f"TYPE_{ours[2].upper()}"), line
            elif "<" not in ours[2]:
                assert (field.message_type or field.enum_type).name == ours[2].split(".")[-1], line
            checked += 1
    assert checked == len(re.findall(r"^ +[^/\n]*\S \w+ = \d+;", schemas, re.MULTILINE)) > 100
