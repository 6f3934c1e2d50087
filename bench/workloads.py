"""The benchmark's networks, in PyTorch with seeded weights, and their ONNX exports."""

import itertools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "regraft" / "bench"


def with_batch_norms_folded(model: nn.Module, example: Tensor) -> nn.Module:
    """Gives the norms statistics that keep activations in range, then folds each into the convolution before it."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(example)
    for parent in list(model.eval().modules()):
        for (name, first), (next_name, second) in itertools.pairwise(list(parent.named_children())):
            if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(first, second))
                setattr(parent, next_name, nn.Identity())
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    return model


class Residual(nn.Module):
    def __init__(self, filters: int):
        super().__init__()
        self.first = nn.Conv2d(filters, filters, 3, padding=1)
        self.second = nn.Conv2d(filters, filters, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + self.second(functional.relu(self.first(x))))


class Block(nn.Module):
    """A transformer layer. A causal one is GPT-2's, and the other an encoder's."""

    def __init__(self, width: int, heads: int, causal: bool):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        gelu = nn.GELU("tanh" if causal else "none")
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), gelu, nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Gpt2(nn.Module):
    """GPT-2 124M with its loss. It takes one token more than it predicts."""

    def __init__(self, run_block: Callable[[nn.Module, Tensor], Tensor] = lambda block, x: block(x)):
        super().__init__()
        self.run_block = run_block
        self.tokens, self.positions = nn.Embedding(50257, 768), nn.Parameter(0.01 * torch.randn(1024, 768))
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(768, 12, causal=True) for _ in range(12))
        self.norm = nn.LayerNorm(768)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids[:, :-1]) + self.positions[: ids.shape[1] - 1]
        for block in self.blocks:
            x = self.run_block(block, x)
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.LSTM(128, 256, num_layers=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)[0]


class Loop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 32) / 32**0.5)

    def forward(self, h: Tensor) -> Tensor:
        for _ in range(1000):
            h = h + 0.001 * torch.tanh(h @ self.weight)
        return h

    def to_onnx(self, example: Tensor) -> onnx.ModelProto:
        """By hand, since the exporter would unroll the loop."""
        state = f"float{list(example.shape)}"
        model = onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": 17]>
            loop ({state} x) => ({state} y) <int64 count = {{1000}}, bool start = {{1}}, float c = {{0.001}}> {{
                y = Loop(count, start, x) <body = once (int64 i, bool going, {state} h) => (bool on, {state} next) {{
                    on = Identity(going)
                    product = MatMul(h, weight)
                    slope = Tanh(product)
                    step = Mul(c, slope)
                    next = Add(h, step)
                }}>
            }}""")
        model.graph.initializer.append(onnx.numpy_helper.from_array(self.weight.detach().numpy(), "weight"))
        return model


def distinct(model: nn.Module) -> nn.Module:
    """The exporter merges equal weights, as fresh norms and biases have."""
    for weight in model.parameters():
        weight.data += 0.001 * torch.randn_like(weight)
    return model


@dataclass
class Workload:
    title: str
    model: nn.Module
    example: Tensor
    of_input: bool = False

    def export(self, name: str, **choices) -> Path:
        CACHE.mkdir(parents=True, exist_ok=True)
        path = CACHE / f"{name}.onnx"
        if isinstance(self.model, Loop):
            onnx.save(self.model.to_onnx(self.example), path)
            return path
        # Constant folding would rename and transpose the weights.
        options = {"input_names": ["x"], "output_names": ["y"], "opset_version": 17, "do_constant_folding": False}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(self.model, (self.example,), path, dynamo=False, **options, **choices)
        return path


def mobilenet() -> Workload:
    model = with_batch_norms_folded(torchvision.models.mobilenet_v3_large(), torch.randn(2, 3, 360, 360))
    return Workload("MobileNetV3-large, 1x3x360x360", distinct(model), torch.randn(1, 3, 360, 360), of_input=True)


def resnet() -> Workload:
    example = torch.randn(8, 3, 224, 224)
    return Workload("ResNet-18, 8x3x224x224", with_batch_norms_folded(torchvision.models.resnet18(), example), example)


def residual() -> Workload:
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), *(Residual(16) for _ in range(3)))
    return Workload("three 16-filter residual blocks, 8x3x128x128", model, torch.randn(8, 3, 128, 128))


def encoder() -> Workload:
    model = nn.Sequential(*(Block(384, 12, causal=False) for _ in range(6)))
    return Workload("6-layer encoder, width 384, 8x128 tokens", distinct(model), torch.randn(8, 128, 384))


def gpt2(tokens: int = 256) -> Workload:
    return Workload(
        f"GPT-2 124M with its loss, 1x{tokens} tokens", distinct(Gpt2()), torch.randint(50257, (1, tokens + 1))
    )


def lstm() -> Workload:
    return Workload("2-layer LSTM, 128 to 256, 100 steps x 32", Lstm(), torch.randn(100, 32, 128))


def loop() -> Workload:
    return Workload("loop of 1,000 iterations, 8x32", Loop(), torch.randn(8, 32))


WORKLOADS = {make.__name__: make for make in (mobilenet, resnet, residual, encoder, gpt2, lstm, loop)}


def build(name: str, *sizes: int) -> Workload:
    torch.manual_seed(0)
    workload = WORKLOADS[name](*sizes)
    workload.model.eval()
    return workload
