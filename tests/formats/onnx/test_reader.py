"""What a loaded graph looks like, how tensors may be stored, and how bad files are refused."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import descriptor_pb2
from onnx import TensorProto, helper, numpy_helper

import regraft as rg
import regraft.backend
from support import assert_close
from support.onnx_models import load, parse, run

X = np.float32([1, -2, 3])


def holding(tensor):
    """A model whose output is the initializer `w`, dense or sparse."""
    model = parse("g () => (y) { y = Identity(w) }")
    (model.graph.initializer if isinstance(tensor, TensorProto) else model.graph.sparse_initializer).append(tensor)
    return model


def test_the_schema_agrees_with_the_official_one(tmp_path):
    sources = Path(__file__).parents[3] / "src"
    compiled = tmp_path / "schema.desc"
    subprocess.run(["protoc", f"-I{sources}", f"-o{compiled}", sources / "formats/onnx/schema.proto"], check=True)

    def compare(ours, official):
        for field in ours.field:
            theirs = next(candidate for candidate in official.field if candidate.name == field.name)
            assert (field.number, field.type, field.label) == (theirs.number, theirs.type, theirs.label), field.name
            assert field.options.packed == theirs.options.packed
            assert field.type_name.replace(".regraft.onnx.proto", ".onnx") == theirs.type_name
        for enum in ours.enum_type:
            theirs = next(candidate for candidate in official.enum_type if candidate.name == enum.name)
            assert {(v.name, v.number) for v in enum.value} == {(v.name, v.number) for v in theirs.value}
        compare_all(ours.nested_type, official.nested_type)

    def compare_all(ours, official):
        for message in ours:
            compare(message, next(candidate for candidate in official if candidate.name == message.name))

    (ours,) = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    assert len(ours.message_type) > 10
    official = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    compare_all(ours.message_type, official.message_type)


def test_nodes_keep_their_ops_names_and_attributes():
    g = load(
        parse(
            """g (float[batch, 3] x, float[3] w) => (y) {
                [same] a = LeakyRelu<alpha=0.5>(x)
                [same] b = Clip(a, "", top)
                c = Mul(b, w)
                [w] y = Transpose<perm=[1, 0]>(c)
            }""",
            top=np.float32(2),
            w=X,
        )
    )
    assert list(g.inputs) == ["x"]
    assert g["y"].shape == (3, "batch")
    leaky = g.node("same")
    assert (leaky.op, leaky.dialect, leaky.attrs) == ("LeakyRelu", "onnx", {"alpha": 0.5})
    assert g["b"].node.inputs == [g["a"], None, g["top"]]
    assert g.node("w").op == "Transpose"
    assert len({node.name for node in g.nodes}) == len(g.nodes) == 7
    # An initializer that is also an input is a default.
    assert_close(g.run("y", {"x": [X]}), np.float32([[1], [2], [6]]))
    assert_close(g.run("y", {"x": [X], "w": -X}), np.float32([[-1], [-2], [-6]]))


def test_nodes_may_come_in_any_order_even_in_a_long_chain():
    count = 3000
    model = parse("g (float[3] v0) => (y) {}")
    model.graph.node.append(helper.make_node("Identity", [f"v{count}"], ["y"]))
    model.graph.node.extend(helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(count)))
    assert_close(run(model, {"v0": X})[0], X)


def test_what_cannot_run_does_no_harm_until_it_is_needed():
    model = parse(
        """g (float[3] x) => (float[3] y, float[3] z, words) {
            y = Neg(x)
            [odd] strange = local.Mystery(y)
            z = Abs(strange)
            words = Constant<value_strings=["a"]>()
        }"""
    )
    model.graph.value_info.append(helper.make_tensor_value_info("strange", TensorProto.FLOAT, [3]))
    g = load(model)
    assert g["strange"].shape == (3,)
    assert_close(g.run("y", {"x": X}), -X)
    assert_close(g.run("z", {"strange": X}), np.abs(X))
    with pytest.raises(rg.UnsupportedError, match=r"node 'odd' \(Mystery\)"):
        g.gradients(g["z"], g["x"])
    with pytest.raises(rg.UnsupportedError, match="only a constant of numbers"):
        g.run("words")


NUMBERS = [code for code in helper.get_all_tensor_dtypes() if code not in (8, 14, 15)]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("code", NUMBERS, ids=TensorProto.DataType.Name)
def test_every_encoding_of_every_type(code, raw):
    # Seven elements leave the last byte of a packed type partly empty.
    values = np.array([[1, 2, 0.5, -1, 3, -2, 1]]).astype("int64" if "INT" in TensorProto.DataType.Name(code) else "f4")
    values = (np.abs(values) if code == TensorProto.FLOAT8E8M0 else values).astype(
        helper.tensor_dtype_to_np_dtype(code)
    )
    tensor = numpy_helper.from_array(values, "w") if raw else helper.make_tensor("w", code, values.shape, values)
    assert tensor.HasField("raw_data") == raw
    (result,) = run(holding(tensor), {})
    assert result.dtype == values.dtype
    assert result.tolist() == values.tolist()


@pytest.mark.parametrize("code", [c for c in NUMBERS if c >= 16 or c == 10], ids=TensorProto.DataType.Name)
def test_narrow_types_agree_with_ml_dtypes_on_every_value(code):
    import ml_dtypes

    dtype = helper.tensor_dtype_to_np_dtype(code)
    is_integer = "int" in dtype.name
    bits = (ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(dtype).bits
    every = np.arange(2**bits).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = every.astype("float32")
    np.testing.assert_array_equal(load(holding(numpy_helper.from_array(every, "w"))).run("y").astype("f4"), values)

    # Halfway points show the rounding.
    ordered = np.unique(values[np.isfinite(values)]).astype("float64")
    between = ordered if is_integer else np.concatenate([ordered, (ordered[1:] + ordered[:-1]) / 2, ordered * 0.9])
    between = between[(between == 0) | (np.abs(between) > 1e-37)].astype("float32")
    g = rg.Graph()
    rounded = g.run(rg.ops.cast(g.constant(between), dtype.name))
    np.testing.assert_array_equal(rounded.astype("float32"), between.astype(dtype).astype("float32"))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    assert_close(run(holding(sparse), {})[0], np.float32([[0, 7, 0], [0, 0, 8]]))


def save_with_external_data(path, location, **keys):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **keys}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(holding(tensor).SerializeToString())
    return path


def test_external_data_is_read_from_below_the_model_and_then_not_needed(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"odd" + X.tobytes() + b"more")
    save_with_external_data(tmp_path / "model.onnx", "./data/w.bin", offset=3)
    monkeypatch.chdir(tmp_path)
    g = rg.load("model.onnx")
    (tmp_path / "data/w.bin").write_bytes(b"")
    assert_close(g.run("y"), X)


def test_external_data_in_the_hugging_face_cache(tmp_path):
    save_with_external_data(tmp_path / "blobs/1234", "model.onnx_data")
    (tmp_path / "blobs/5678").write_bytes(X.tobytes())
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1234")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/5678")
    assert_close(rg.load(snapshot / "model.onnx").run("y"), X)


@pytest.mark.parametrize(
    ("location", "keys", "words"),
    [
        ("../outside.bin", {}, "not inside the model's folder"),
        ("sub/../../outside.bin", {}, "not inside the model's folder"),
        ("{root}/outside.bin", {}, "not inside the model's folder"),
        ("link.bin", {}, "not inside the model's folder"),
        ("", {}, "not inside the model's folder"),
        ("absent.bin", {}, "cannot open its external data 'absent.bin'"),
        ("pipe", {}, "not a regular file"),
        ("inside.bin", {"offset": 4}, "is truncated"),
        ("inside.bin", {"offset": 2**64 - 4}, "is truncated"),
        ("inside.bin", {"offset": -1}, "not a number of bytes"),
        ("inside.bin", {"length": 8}, "needs 12 bytes"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, location, keys, words):
    path = save_with_external_data(tmp_path / "model/model.onnx", location.format(root=tmp_path), **keys)
    for data in (tmp_path / "outside.bin", path.parent / "inside.bin"):
        data.write_bytes(X.tobytes())
    (path.parent / "link.bin").symlink_to("../outside.bin")
    os.mkfifo(path.parent / "pipe")
    with pytest.raises(rg.Error, match=f"model.onnx: initializer 'w': .*{words}"):
        rg.load(path)


def function(name, body):
    return f'<domain: "local", opset_import: ["": 18, "local": 1]> {name} (x) => (y) {{ {body} }}'


def floats_of_shape(dims, **data):
    return TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, **data)


def sparse_of_shape(dims, index):
    values = numpy_helper.from_array(X[:1], "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([index])), dims)


CALL = "g (float x) => (y) { y = local.F0(x) }"
DOUBLING = [function(f"F{i}", f"h = local.F{i + 1}(x) \n y = local.F{i + 1}(h)") for i in range(40)]

MALFORMED = {
    "has a cycle": parse("g (float x) => (y) { a = Add(x, y) \n y = Neg(a) }"),
    "'y' is computed from itself": parse(
        "g (bool p) => (y) { y = If(p) <then_branch = a () => (t) { t = Neg(y) }, else_branch = b () => (p) {}> }"
    ),
    "it reads 'ghost'": parse("g (float x) => (y) { y = Add(x, ghost) }"),
    "nothing computes the output 'z'": parse("g (float x) => (z) { y = Neg(x) }"),
    "'y' is defined twice": parse("g (float x) => (y) { y = Neg(x) \n y = Abs(x) }"),
    "calls itself": parse(CALL + function("F0", "y = local.F1(x)") + function("F1", "y = local.F0(x)")),
    "with its functions and loops expanded": parse(CALL + "".join(DOUBLING)),
    "is too large": holding(floats_of_shape([2**40, 2**40])),
    "has a negative size": holding(floats_of_shape([-1])),
    "needs 1099511627776 values, but it has 1": holding(floats_of_shape([2**40], float_data=[1])),
    "needs 8 bytes of data, but it has 3": holding(floats_of_shape([2], raw_data=b"abc")),
    "index 6 is outside": holding(sparse_of_shape([2, 3], 6)),
    "REGRAFT_MAX_MEMORY": holding(sparse_of_shape([2**40], 0)),
}


@pytest.mark.parametrize("words", MALFORMED)
def test_malformed_models_are_refused(words, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MALFORMED[words].SerializeToString())
    with pytest.raises(rg.Error, match=r"\A[^\n]*model.onnx: [^\n]*\Z") as caught:
        graph = rg.load(tmp_path / "model.onnx")
        graph.run(list(graph.outputs))
    assert words in str(caught.value)


def small_model():
    text = """g (float[1, 2, 4] x) => (y) {
        a = Conv<pads=[1, 0], strides=[2]>(x, w)
        y = Loop(n, "", a) <body = b (i, go, h) => (go, next) {
            flat = Reshape(h, shape)
            next = Softmax<axis=1>(flat)
        }>
    }"""
    model = parse(text, w=np.ones((2, 2, 2), "float32"), n=2, shape=[0, 2, -1])
    del model.opset_import[1:]
    return model.SerializeToString()


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = small_model()
    path = tmp_path / "cut.onnx"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(rg.Error, match="cut.onnx" + (".*truncated" if length > 8 else "")):
            rg.load(path)


def test_a_damaged_byte_gives_a_result_or_an_error(tmp_path, rng):
    whole = small_model()
    path = tmp_path / "damaged.onnx"
    refused = 0
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << rng.integers(3)]) + whole[position + 1 :])
        try:
            g = rg.load(path)
            # A damaged count of iterations could be a very large one.
            g.run(list(g.outputs.values()), {"x": np.ones((1, 2, 4), "float32"), "n": 2})
        except rg.Error:
            refused += 1
    assert len(whole) / 2 < refused < len(whole)


def test_the_format_is_told_by_content_and_refuses_tensorflow_options(tmp_path):
    path = tmp_path / "model.pb"
    path.write_bytes(small_model())
    assert rg.load(path, input_shapes={"x": ("n", 2, 6)})["a"].shape == ("n", 2, 3)
    with pytest.raises(rg.InvalidError, match="is an ONNX model"):
        rg.load(path, signature="serving_default")


def test_the_backend_api(tmp_path):
    backend = regraft.backend
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")
    outputs = backend.run_node(helper.make_node("Clip", ["x", "", "top"], ["y"]), [X, np.float32(2)])
    assert_close(outputs["y"], np.float32([1, -2, 2]))
    old = backend.run_node(helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0]), [X], opset_version=11)
    assert_close(old[0], X[None])

    onnx.save(parse("g (float[3] x) => (y) { y = Neg(x) }"), tmp_path / "model.onnx")
    prepared = backend.prepare(tmp_path / "model.onnx")
    for inputs in (X, [X], {"x": X}):
        assert_close(prepared.run(inputs).y, -X)
    with pytest.raises(ValueError, match="has the inputs"):
        prepared.run([X, X])
    with pytest.raises(ValueError, match="'CUDA' is not supported"):
        backend.prepare(tmp_path / "model.onnx", "CUDA")


def nested_loops(depth, stacks):
    """Each loop makes one iteration. A body that also stacks an output has to be built twice, to learn its type."""
    body = f"y{depth} = Sin(x{depth})"
    for i in reversed(range(depth)):
        outputs = f"go{i}, y{i + 1}" + f", row{i}" * stacks
        rows = f"row{i} = Neg(x{i + 1})" * stacks
        results = f"y{i}" + f", rows{i}" * stacks
        body = f'{results} = Loop(n, "", x{i}) <body = b (t{i}, go{i}, x{i + 1}) => ({outputs}) {{ {body} \n {rows} }}>'
    return load(parse(f"g (float x0) => (y0) {{ {body} }}", n=1))


def test_deeply_nested_loops_run_or_are_refused_in_time():
    graph = nested_loops(24, stacks=False)
    assert graph.run(graph.gradients("y0", "x0"), {"x0": 1}) == [pytest.approx(np.cos(1))]
    assert nested_loops(6, stacks=True).run("y0", {"x0": 1}) == pytest.approx(np.sin(1))
    with pytest.raises(rg.Error, match="REGRAFT_MAX_NODES"):
        nested_loops(24, stacks=True).run("y0", {"x0": 1})
