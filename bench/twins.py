"""Twenty kinds of network, each written once and built in both PyTorch and Keras, as their users would."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import torch
from keras import layers
from torch import nn
from torch.nn import functional as F

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "regraft" / "bench"


class KerasLayers:
    """The channels are last."""

    def enter(self, x: Any) -> Any:
        return x

    leave = enter

    def conv(self, x: Any, width: int, window: int, stride: int = 1, dilation: int = 1, groups: int = 1) -> Any:
        rank, options = len(x.shape) - 2, {"strides": stride, "padding": "same", "dilation_rate": dilation}
        if groups == width:
            return getattr(layers, f"DepthwiseConv{rank}D")(window, **options)(x)
        return getattr(layers, f"Conv{rank}D")(width, window, **options)(x)

    def deconv(self, x: Any, width: int) -> Any:
        return layers.Conv2DTranspose(width, 4, 2, "same")(x)

    def batch_norm(self, x: Any) -> Any:
        return layers.BatchNormalization()(x)

    def group_norm(self, x: Any, groups: int) -> Any:
        return layers.GroupNormalization(groups)(x)

    def layer_norm(self, x: Any) -> Any:
        return layers.LayerNormalization()(x)

    def act(self, x: Any, name: str = "relu") -> Any:
        return layers.Activation({"hardswish": "hard_silu"}.get(name, name))(x)

    def pool(self, x: Any, kind: str = "Max") -> Any:
        return getattr(layers, f"{kind.replace('Avg', 'Average')}Pooling{len(x.shape) - 2}D")(2)(x)

    def squeeze(self, x: Any) -> Any:
        return getattr(layers, f"GlobalAveragePooling{len(x.shape) - 2}D")(keepdims=True)(x)

    def upsample(self, x: Any, mode: str) -> Any:
        return layers.UpSampling2D(interpolation=mode)(x)

    def join(self, *parts: Any) -> Any:
        return layers.Concatenate()(list(parts))

    def flatten(self, x: Any) -> Any:
        return layers.Flatten()(x)

    def tokens(self, x: Any) -> Any:
        return layers.Reshape((-1, x.shape[-1]))(x)

    def swap(self, x: Any) -> Any:
        return layers.Permute((2, 1))(x)

    def dense(self, x: Any, width: int) -> Any:
        return layers.Dense(width)(x)

    def attention(self, x: Any, heads: int, causal: bool) -> Any:
        return layers.MultiHeadAttention(heads, x.shape[-1] // heads)(x, x, use_causal_mask=causal)

    def recur(self, x: Any, kind: str, units: int, both_ways: bool = False) -> Any:
        layer = getattr(layers, kind.replace("RNN", "SimpleRNN"))(units, return_sequences=True)
        return (layers.Bidirectional(layer) if both_ways else layer)(x)


class TorchLayers(nn.Module):
    """The channels are first between `enter` and `leave`. The first call makes the layers for all others."""

    def __init__(self, network: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.network, self.made = network, nn.ModuleList()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.unused = list(self.made)
        return self.network(self, x)

    def layer(self, kind: str, *arguments: Any, **options: Any) -> nn.Module:
        if self.unused:
            return self.unused.pop(0)
        return self.made.append(getattr(nn, kind)(*arguments, **options).eval())[-1]

    def enter(self, x: Any) -> Any:
        return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1))

    def leave(self, x: Any) -> Any:
        return x.permute(0, *range(2, x.ndim), 1)

    def conv(self, x: Any, width: int, window: int, stride: int = 1, dilation: int = 1, groups: int = 1) -> Any:
        padding = 0 if stride == window else dilation * (window // 2)
        return self.layer(f"Conv{x.ndim - 2}d", int(x.shape[1]), width, window, stride, padding, dilation, groups)(x)

    def deconv(self, x: Any, width: int) -> Any:
        return self.layer("ConvTranspose2d", int(x.shape[1]), width, 4, 2, 1)(x)

    def batch_norm(self, x: Any) -> Any:
        return self.layer(f"BatchNorm{x.ndim - 2}d", int(x.shape[1]))(x)

    def group_norm(self, x: Any, groups: int) -> Any:
        return self.layer("GroupNorm", groups, int(x.shape[1]))(x)

    def layer_norm(self, x: Any) -> Any:
        return self.layer("LayerNorm", int(x.shape[-1]))(x)

    def act(self, x: Any, name: str = "relu") -> Any:
        return getattr(F, name)(x)

    def pool(self, x: Any, kind: str = "Max") -> Any:
        return self.layer(f"{kind}Pool{x.ndim - 2}d", 2)(x)

    def squeeze(self, x: Any) -> Any:
        return self.layer(f"AdaptiveAvgPool{x.ndim - 2}d", 1)(x)

    def upsample(self, x: Any, mode: str) -> Any:
        return F.interpolate(x, scale_factor=2, mode=mode)

    def join(self, *parts: Any) -> Any:
        return torch.cat(parts, 1)

    def flatten(self, x: Any) -> Any:
        return x.flatten(1)

    def tokens(self, x: Any) -> Any:
        return x.flatten(2).transpose(1, 2)

    def swap(self, x: Any) -> Any:
        return x.transpose(1, 2)

    def dense(self, x: Any, width: int) -> Any:
        return self.layer("Linear", int(x.shape[-1]), width)(x)

    def attention(self, x: Any, heads: int, causal: bool) -> Any:
        width = int(x.shape[-1])
        q, k, v = (self.dense(x, width).unflatten(2, (heads, width // heads)).transpose(1, 2) for _ in "qkv")
        return self.dense(F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2), width)

    def recur(self, x: Any, kind: str, units: int, both_ways: bool = False) -> Any:
        return self.layer(kind, int(x.shape[-1]), units, batch_first=True, bidirectional=both_ways)(x)[0]


def block(n: Any, x: Any, width: int, window: int = 3, act: str = "relu", **options: int) -> Any:
    return n.act(n.batch_norm(n.conv(x, width, window, **options)), act)


def classify(n: Any, x: Any) -> Any:
    return n.dense(n.flatten(n.squeeze(x)), 100)


def vgg(n: Any, x: Any) -> Any:
    x = n.enter(x)
    for width in (32, 64, 128, 256):
        x = n.pool(n.act(n.conv(n.act(n.conv(x, width, 3)), width, 3)))
    return n.dense(n.act(n.dense(n.flatten(x), 256)), 100)


def resnet(n: Any, x: Any) -> Any:
    x = n.pool(block(n, n.enter(x), 64, 7, stride=2))
    for width in (64, 128, 256):
        x = block(n, x, width, stride=2)
        x = n.act(x + n.batch_norm(n.conv(block(n, x, width), width, 3)))
    return classify(n, x)


def inverted_residuals(n: Any, x: Any, act: str, excites: bool) -> Any:
    x = block(n, n.enter(x), 16, act=act, stride=2)
    for width in (24, 40, 80):
        x = block(n, x, width, act=act, stride=2)
        for _ in range(2):
            y = block(n, block(n, x, 6 * width, 1, act), 6 * width, act=act, groups=6 * width)
            if excites:
                y = y * n.act(n.conv(n.act(n.conv(n.squeeze(y), width, 1)), 6 * width, 1), "sigmoid")
            x = x + n.batch_norm(n.conv(y, width, 1))
    return classify(n, x)


def densenet(n: Any, x: Any) -> Any:
    x = n.conv(n.enter(x), 64, 7, 2)
    for _ in range(2):
        x = n.pool(x, "Avg")
        for _ in range(4):
            x = n.join(x, n.conv(n.act(n.batch_norm(x)), 32, 3))
    return classify(n, x)


def convnext(n: Any, x: Any) -> Any:
    x = n.conv(n.enter(x), 96, 4, 4)
    for _ in range(3):
        y = n.layer_norm(n.leave(n.conv(x, 96, 7, groups=96)))
        x = x + n.enter(n.dense(n.act(n.dense(y, 384), "gelu"), 96))
    return classify(n, x)


def unet(n: Any, x: Any) -> Any:
    def level(x: Any, width: int) -> Any:
        x = block(n, x, width)
        return x if width == 128 else block(n, n.join(x, n.upsample(level(n.pool(x), 2 * width), "bilinear")), width)

    return n.leave(n.conv(level(n.enter(x), 16), 2, 1))


def atrous(n: Any, x: Any) -> Any:
    x = block(n, block(n, n.enter(x), 32, stride=2), 64, stride=2)
    return n.leave(n.conv(n.join(*(block(n, x, 64, dilation=rate) for rate in (1, 6, 12, 18))), 21, 1))


def generator(n: Any, x: Any) -> Any:
    x = n.enter(x)
    for width in (128, 64, 32):
        x = n.act(n.batch_norm(n.deconv(x, width)), "leaky_relu")
    return n.leave(n.act(n.deconv(x, 3), "tanh"))


def denoiser(n: Any, x: Any) -> Any:
    x = n.conv(n.enter(x), 64, 3)
    for _ in range(3):
        x = x + n.conv(n.act(n.group_norm(x, 8), "silu"), 64, 3)
    return n.leave(n.conv(n.upsample(x, "nearest"), 3, 3))


def video(n: Any, x: Any) -> Any:
    return classify(n, block(n, n.pool(block(n, n.enter(x), 16)), 32))


def wavenet(n: Any, x: Any) -> Any:
    x = n.conv(n.enter(x), 64, 1)
    for rate in (1, 2, 4, 8, 16, 32):
        gated = n.act(n.conv(x, 64, 3, dilation=rate), "tanh") * n.act(n.conv(x, 64, 3, dilation=rate), "sigmoid")
        x = x + n.conv(gated, 64, 1)
    return n.leave(x)


def transformer(n: Any, x: Any, causal: bool = False) -> Any:
    for _ in range(3):
        x = x + n.attention(n.layer_norm(x), 4, causal)
        x = x + n.dense(n.act(n.dense(n.layer_norm(x), 1024), "gelu"), 256)
    return x


def mixer(n: Any, x: Any) -> Any:
    x = n.tokens(n.conv(n.enter(x), 256, 16, 16))
    for _ in range(3):
        x = x + n.swap(n.dense(n.act(n.dense(n.swap(n.layer_norm(x)), 256), "gelu"), 196))
        x = x + n.dense(n.act(n.dense(n.layer_norm(x), 512), "gelu"), 256)
    return x


PICTURE = (1, 224, 224, 3)
#: Each with the shape of its input.
NETWORKS: dict[str, tuple[Callable[[Any, Any], Any], tuple[int, ...]]] = {
    "VGG": (vgg, (1, 96, 96, 3)),
    "ResNet": (resnet, PICTURE),
    "MobileNet": (lambda n, x: inverted_residuals(n, x, "relu6", False), PICTURE),
    "EfficientNet": (lambda n, x: inverted_residuals(n, x, "silu", True), PICTURE),
    "DenseNet": (densenet, PICTURE),
    "ConvNeXt": (convnext, PICTURE),
    "U-Net": (unet, (1, 128, 128, 3)),
    "atrous pyramid": (atrous, PICTURE),
    "generator": (generator, (4, 4, 4, 256)),
    "denoiser": (denoiser, (1, 64, 64, 4)),
    "3D convolutions": (video, (1, 16, 48, 48, 3)),
    "WaveNet": (wavenet, (1, 4000, 1)),
    "encoder": (transformer, (4, 128, 256)),
    "decoder": (lambda n, x: transformer(n, x, causal=True), (1, 512, 256)),
    "ViT": (lambda n, x: transformer(n, n.tokens(n.conv(n.enter(x), 256, 16, 16))), PICTURE),
    "MLP-Mixer": (mixer, PICTURE),
    "MLP": (lambda n, x: n.dense(n.act(n.dense(n.act(n.dense(x, 512)), 512)), 10), (64, 784)),
    "LSTM": (lambda n, x: n.recur(n.recur(x, "LSTM", 128), "LSTM", 128), (1, 200, 40)),
    "bidirectional GRU": (lambda n, x: n.dense(n.recur(x, "GRU", 128, both_ways=True), 30), (8, 100, 80)),
    "convolutions and RNN": (lambda n, x: n.recur(n.leave(block(n, n.enter(x), 64, 5)), "RNN", 128), (8, 200, 40)),
}


def files_of(name: str) -> tuple[Path, Path]:
    """The ONNX file and the SavedModel, each from its library's own exporter and with an open batch."""
    exported, saved_model = CACHE / f"twin-{name}.onnx", CACHE / f"twin-{name}"
    if not saved_model.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        network, shape = NETWORKS[name]
        module, example = TorchLayers(network).eval(), torch.randn(2, *shape[1:])
        module(example)
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 20, "dynamo": False}
        torch.onnx.export(module, (example,), exported, **options)
        x = keras.Input(shape[1:], name="x")
        keras.Model(x, network(KerasLayers(), x)).export(str(saved_model), verbose=False)
    return exported, saved_model
