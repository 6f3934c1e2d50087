from contextlib import contextmanager

import pytest

import regraft as rg


@pytest.fixture
def load(tmp_path):
    """Loads an ONNX ModelProto or a TensorFlow GraphDef."""

    def through_file(message, **options):
        path = tmp_path / "model"
        path.write_bytes(message.SerializeToString())
        return rg.load(path, **options)

    return through_file


@pytest.fixture
def unchanged():
    """`with unchanged(graph):` checks that the block leaves every node, edge, name and type as it was."""

    def describe(graph):
        def of(tensor):
            sizes = tensor.shape and [size if isinstance(size, int) else None for size in tensor.shape]
            return tensor, tensor.name, tensor.dtype, sizes

        nodes = [(n, n.name, n.op, repr(n.attrs), n.inputs, list(map(of, n.outputs))) for n in graph.nodes]
        return nodes, graph.inputs, dict(graph.outputs), graph.weights

    @contextmanager
    def check(graph):
        before = describe(graph)
        yield
        assert describe(graph) == before

    return check
