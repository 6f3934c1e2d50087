"""Pretrained models, as exported and as optimised, against PyTorch: outputs, and gradients of inputs and weights."""

import functools

import pytest

import regraft as rg
from pretrained.oracle import Expected, errors_of
from pretrained.rewrites import contributed_ops, extended, fused, rewritten
from pretrained.zoo import MODELS

WITH_RELUS = {"resnet50", "t5", "detr"}
# PyTorch's own float32 gradient of DETR is 4e-4 away from its float64 one.
GRADIENT_TOLERANCES = {"detr": 5e-3}


@functools.lru_cache(maxsize=1)
def build(name):
    return MODELS[name]()


def form(name, weights, *rewrite, ops=""):
    """At least this many of the parameters are among the file's `weights`. Exporters fold or pack the others."""
    return pytest.param(name, weights, rewrite, ops, id=f"{name}-{rewrite[0].__name__ if rewrite else 'exported'}")


FORMS = [
    form("minilm", 101),
    form("minilm", 101, extended, ops="BiasGelu FusedMatMul"),
    form("minilm", 65, fused, "bert", 12, 384, ops="Attention BiasGelu EmbedLayerNormalization SkipLayerNormalization"),
    form("resnet50", 2),
    form("resnet50", 2, extended, ops="FusedConv"),
    form("t5", 131),
    form("t5", 131, fused, "t5", 8, 512, ops="SkipSimplifiedLayerNormalization"),
    form("detr", 318),
    form("detr", 265, extended, ops="FusedConv FusedMatMul"),
    form("gpt2", 148),
    form("gpt2", 148, extended, ops="FastGelu FusedMatMul SkipLayerNormalization"),
    form("gpt2", 148, fused, "gpt2", 12, 768, ops="FastGelu SkipLayerNormalization"),
    form("whisper", 167),
    form("whisper", 166, fused, "bart", 6, 384, ops="BiasGelu SkipLayerNormalization"),
    form("vit", 200),
    form("vit", 200, fused, "vit", 12, 768, ops="BiasGelu SkipLayerNormalization"),
]


@pytest.mark.parametrize(("name", "weights", "rewrite", "ops"), FORMS)
def test_agrees_with_pytorch(name, weights, rewrite, ops):
    model = build(name)
    path = rewritten(model.path, *rewrite) if rewrite else model.path
    assert contributed_ops(path) >= set(ops.split())
    graph = rg.load(path)
    for sizes in model.sizes[1:]:
        of_outputs, of_inputs, of_weights = errors_of(graph, Expected(model, sizes), name in WITH_RELUS)
        assert not above(1e-4, of_outputs)
        assert not above(GRADIENT_TOLERANCES.get(name, 5e-4), of_inputs | of_weights)
        assert len(of_weights) >= weights


def above(tolerance, errors):
    return {name: error for name, error in errors.items() if not error < tolerance}
