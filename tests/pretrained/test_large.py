"""A model of more than 2 GiB, which no single protobuf message can hold."""

import shutil

import numpy as np
import onnx
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.onnx_export import run
from support.onnx_models import parse
from support.tf_models import building, v1

ROWS, WIDTH = 2**19 + 2**10, 2**10
# The last row starts beyond 2**31 bytes.
IDS = np.int64([3, ROWS - 1])


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_external_weights_are_read_given_a_loss_and_saved_in_both_formats(folder, rng):
    rows, head = rng.normal(size=(2, WIDTH)).astype("f4"), rng.normal(size=WIDTH).astype("f4") / 32
    with open(folder / "table.bin", "wb") as file:
        for index, row in zip(IDS, rows):
            file.seek(int(index) * row.nbytes)
            file.write(row.tobytes())
    model = parse("g (int64[n] ids) => (float[n] y) { rows = Gather(table, ids) \n y = MatMul(rows, head) }", head=head)
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[ROWS, WIDTH])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (folder / "model.onnx").write_bytes(model.SerializeToString())

    graph = rg.load(folder / "model.onnx")
    loss = rg.losses.mean_squared_error(graph.input("label", ("n",)), graph["y"])
    outputs = {"loss": loss, "slope": graph.gradients(loss, "head")[0]}
    feeds = {"ids": IDS, "label": np.float32([1, -1])}
    misses = rows @ head - feeds["label"]
    expected = {"loss": np.mean(misses**2), "slope": misses @ rows}

    graph.save(folder / "loss.onnx", outputs=outputs)
    assert (folder / "loss.onnx.data").stat().st_size > 2**31
    for actual, wanted in zip(run(folder / "loss.onnx", feeds), expected.values(), strict=True):
        assert_close(actual, wanted)

    graph.save(folder / "saved", outputs=outputs)
    results = tf.saved_model.load(folder / "saved").signatures["serving_default"](**feeds)
    for name, wanted in expected.items():
        assert_close(np.asarray(results[name]), wanted)

    with pytest.raises(rg.Error, match="2 Gi?B"):
        graph.save(folder / "frozen.pb", outputs=outputs)
    assert not (folder / "frozen.pb").exists()


def test_a_checkpoint_in_shards(folder):
    with building() as session:
        parts = []
        for shard, width in enumerate([WIDTH, 1]):
            with tf.device(f"/job:localhost/cpu:{shard}"):
                ramp = tf.range(ROWS, dtype="float32")[:, None] + shard
                parts.append(v1.Variable(tf.tile(ramp, [1, width]), use_resource=False))
        ids = v1.placeholder("int64", [None], "ids")
        y = tf.add(*(tf.gather(part, ids) for part in parts), name="y")
        with v1.Session(graph=session.graph, config=v1.ConfigProto(device_count={"CPU": 2})) as sharded:
            sharded.run(v1.global_variables_initializer())
            v1.train.Saver(sharded=True).save(sharded, str(folder / "model"))
            expected = sharded.run(y, {ids: IDS})
    sizes = [path.stat().st_size for path in folder.glob("model.data-*")]
    assert len(sizes) == 2
    assert max(sizes) > 2**31
    assert_close(rg.load(folder / "model.meta").run("y", {"ids": IDS}), expected)
