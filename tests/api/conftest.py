import numpy as np
import pytest

from support.models import write_onnx

CLASSIFIER = """
classifier (float[batch, 2, 5, 5] image) => (float[batch, 3] logits) {
    filtered = Conv<pads = [1, 1, 1, 1]>(image, kernel)
    active = Tanh(filtered)
    pooled = GlobalAveragePool(active)
    features = Flatten(pooled)
    logits = Gemm(features, dense, bias)
}
"""


@pytest.fixture
def weights():
    rng = np.random.default_rng(0)
    shapes = {"kernel": (4, 2, 3, 3), "dense": (4, 3), "bias": (3,)}
    return {name: rng.standard_normal(shape, "float32") / 2 for name, shape in shapes.items()}


@pytest.fixture
def classifier_path(tmp_path, weights):
    return write_onnx(tmp_path / "classifier.onnx", CLASSIFIER, **weights)


@pytest.fixture
def images(rng):
    return rng.standard_normal((2, 2, 5, 5), "float32")
