"""Times, as speed.py does its six, 20 networks from many fields, or the 20 small ones of twins.py."""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable

import torch
import twins
from gradients import gradients
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models
from workloads import Workload, distinct

import regraft as rg


class Net(nn.Module):
    """Layers by name, and a function of them and the input."""

    def __init__(self, function: Callable[["Net", Tensor], Tensor], **layers: nn.Module | Tensor):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.register_buffer(name, layer) if isinstance(layer, Tensor) else self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self, x)


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [each for a, b in itertools.pairwise(widths) for each in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def skip(*layers: nn.Module) -> Net:
    return Net(lambda m, x: x + m.body(x), body=nn.Sequential(*layers))


def swapped(*layers: nn.Module) -> Net:
    return Net(lambda m, x: m.body(x.transpose(1, 2)).transpose(1, 2), body=nn.Sequential(*layers))


def self_attention(width: int) -> Net:
    attention = nn.MultiheadAttention(width, 4, batch_first=True)
    return Net(lambda m, x: m.attention(x, x, x, need_weights=False)[0], attention=attention)


def images(model: nn.Module, batch: int = 4) -> tuple[nn.Module, Tensor]:
    return model, torch.randn(batch, 3, 224, 224)


def segmenter() -> tuple[nn.Module, Tensor]:
    model = models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    return Net(lambda m, x: m.model(x)["out"], model=model), torch.randn(2, 3, 256, 256)


def dcgan() -> tuple[nn.Module, Tensor]:
    layers = [nn.ConvTranspose2d(100, 512, 4)]
    for a, b in ((512, 256), (256, 128), (128, 64), (64, 3)):
        layers += [nn.BatchNorm2d(a), nn.ReLU(), nn.ConvTranspose2d(a, b, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh()), torch.randn(16, 100, 1, 1)


def diffusion() -> tuple[nn.Module, Tensor]:
    def block(width: int) -> Net:
        halves = [(nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)) for _ in range(2)]
        return skip(*halves[0], *halves[1])

    attend = Net(lambda m, x: x + m.inner(x.flatten(2)).view_as(x), inner=swapped(self_attention(128)))
    up = (nn.Upsample(scale_factor=2), nn.Conv2d(128, 64, 3, padding=1))
    inner = skip(nn.Conv2d(64, 128, 3, 2, 1), block(128), attend, *up)
    model = nn.Sequential(nn.Conv2d(4, 64, 3, padding=1), block(64), inner, block(64), nn.Conv2d(64, 4, 3, padding=1))
    return model, torch.randn(4, 4, 32, 32)


def wav2vec() -> tuple[nn.Module, Tensor]:
    layers = [nn.Conv1d(1, 256, 10, 5), nn.GroupNorm(256, 256), nn.GELU()]
    for window in (3, 3, 3, 3, 2, 2):
        layers += [nn.Conv1d(256, 256, window, 2), nn.GELU()]
    return nn.Sequential(*layers, nn.Conv1d(256, 256, 128, padding=64, groups=16)), torch.randn(2, 1, 32000)


def conformer() -> tuple[nn.Module, Tensor]:
    def block(n: int = 144) -> list[nn.Module]:
        depthwise = nn.Conv1d(n, n, 31, padding=15, groups=n)
        convolve = swapped(nn.Conv1d(n, 2 * n, 1), nn.GLU(1), depthwise, nn.SiLU(), nn.Conv1d(n, n, 1))
        parts = (
            mlp(n, 4 * n, n, activation=nn.SiLU),
            self_attention(n),
            convolve,
            mlp(n, 4 * n, n, activation=nn.SiLU),
        )
        return [skip(nn.LayerNorm(n), part) for part in parts]

    return nn.Sequential(*block(), *block(), *block()), torch.randn(4, 300, 144)


def vocoder() -> tuple[nn.Module, Tensor]:
    layers: list[nn.Module] = [nn.Conv1d(80, 128, 7, padding=3)]
    for width, stride in ((64, 8), (32, 8), (16, 4)):
        layers += [nn.LeakyReLU(0.1), nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2)]
        layers += [skip(nn.LeakyReLU(0.1), nn.Conv1d(width, width, 7, 1, 3 * d, d)) for d in (1, 3, 5)]
    return nn.Sequential(*layers, nn.Conv1d(16, 1, 7, padding=3), nn.Tanh()), torch.randn(2, 80, 64)


def llama() -> tuple[nn.Module, Tensor]:
    width, length = 512, 2048
    angles = (torch.arange(length)[:, None] * 10000 ** -torch.linspace(0, 1, 32)).repeat(1, 2)

    def block(m: Net, x: Tensor) -> Tensor:
        def norm(x: Tensor) -> Tensor:
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

        def rotate(x: Tensor) -> Tensor:
            return x * m.cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * m.sin

        q, k, v = (layer(norm(x)).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (m.q, m.k, m.v))
        k, v = (each[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for each in (rotate(k), v))
        x = x + m.out(F.scaled_dot_product_attention(rotate(q), k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + m.down(F.silu(m.gate(norm(x))) * m.up(norm(x)))

    sizes = {"q": width, "k": width // 4, "v": width // 4, "out": width, "gate": 1408, "up": 1408}
    layers = {name: nn.Linear(width, size, bias=False) for name, size in sizes.items()}
    model = Net(block, **layers, down=nn.Linear(1408, width, bias=False), cos=angles.cos(), sin=angles.sin())
    return model, torch.randn(1, length, width)


def text_cnn() -> tuple[nn.Module, Tensor]:
    def classify(m: Net, ids: Tensor) -> Tensor:
        x = m.table(ids).transpose(1, 2)
        return m.head(torch.cat([F.relu(conv(x)).amax(2) for conv in m.convs], 1))

    convs = nn.ModuleList(nn.Conv1d(128, 100, window) for window in (3, 4, 5))
    model = Net(classify, table=nn.Embedding(20000, 128), convs=convs, head=nn.Linear(300, 4))
    return model, torch.randint(20000, (64, 120))


def tagger() -> tuple[nn.Module, Tensor]:
    layers = {"table": nn.Embedding(10000, 100), "gru": nn.GRU(100, 128, 2, bidirectional=True), "head": mlp(256, 17)}
    return Net(lambda m, ids: m.head(m.gru(m.table(ids))[0]).log_softmax(-1), **layers), torch.randint(10000, (60, 32))


def unet3d() -> tuple[nn.Module, Tensor]:
    def block(a: int, b: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv3d(a, b, 3, stride, 1), nn.InstanceNorm3d(b, affine=True), nn.LeakyReLU()]

    inner = nn.Sequential(*block(16, 32, 2), *block(32, 32), nn.ConvTranspose3d(32, 16, 2, 2))
    joined = Net(lambda m, x: torch.cat([x, m.inner(x)], 1), inner=inner)
    model = nn.Sequential(*block(1, 16), *block(16, 16), joined, *block(32, 16), nn.Conv3d(16, 3, 1))
    return model, torch.randn(1, 1, 48, 48, 48)


def pointnet() -> tuple[nn.Module, Tensor]:
    pairs = ((3, 64), (64, 128), (128, 1024))
    points = nn.Sequential(*(each for a, b in pairs for each in (nn.Conv1d(a, b, 1), nn.BatchNorm1d(b), nn.ReLU())))
    model = Net(lambda m, x: m.head(m.points(x).max(2).values), points=points, head=mlp(1024, 256, 40))
    return model, torch.randn(8, 3, 1024)


def add_at(nodes: Tensor, messages: Tensor, like: Tensor) -> Tensor:
    index = nodes.view(-1, *[1] * (messages.ndim - 1)).expand_as(messages)
    return torch.zeros_like(like).scatter_add(0, index, messages)


def gcn() -> tuple[nn.Module, Tensor]:
    def convolve(m: Net, x: Tensor) -> Tensor:
        for layer in m.layers:
            x = layer(x)
            x = F.relu(add_at(m.edges[1], x[m.edges[0]] * m.share, x))
        return x

    layers = nn.ModuleList(nn.Linear(a, b) for a, b in ((128, 64), (64, 64), (64, 40)))
    model = Net(convolve, layers=layers, edges=torch.randint(10000, (2, 100000)), share=torch.rand(100000, 1) / 5)
    return model, torch.randn(10000, 128)


def gat() -> tuple[nn.Module, Tensor]:
    def attend(m: Net, x: Tensor) -> Tensor:
        (source, target), h = m.edges, m.project(x).unflatten(1, (8, 16))
        own, other = m.score(h).unbind(-1)
        weights = F.leaky_relu(own[target] + other[source], 0.2).exp()
        weights = weights / add_at(target, weights, own)[target]
        return F.elu(add_at(target, h[source] * weights[..., None], h)).flatten(1)

    edges = torch.randint(5000, (2, 60000))
    layers = [Net(attend, project=nn.Linear(128, 128), score=nn.Linear(16, 2), edges=edges) for _ in range(2)]
    return nn.Sequential(*layers), torch.randn(5000, 128)


def nerf() -> tuple[nn.Module, Tensor]:
    def render(m: Net, points: Tensor) -> Tensor:
        angles = (points[..., None] * m.octaves).flatten(-2)
        field = m.field(torch.cat([points, angles.sin(), angles.cos()], -1))
        depth = F.softplus(field[..., :1]) / 16
        return (torch.exp(depth - depth.cumsum(1)) * (1 - torch.exp(-depth)) * field[..., 1:].sigmoid()).sum(1)

    return Net(render, field=mlp(63, 128, 128, 128, 128, 4), octaves=2.0 ** torch.arange(10)), torch.rand(512, 64, 3)


NETWORKS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "efficientnet": lambda: images(models.efficientnet_b0()),
    "convnext": lambda: images(models.convnext_tiny(), 2),
    "densenet": lambda: images(models.densenet121(), 2),
    "squeezenet": lambda: images(models.squeezenet1_1(), 8),
    "swin": lambda: images(models.swin_t(), 2),
    **{make.__name__: make for make in (segmenter, dcgan, diffusion, wav2vec, conformer, vocoder, llama, text_cnn)},
    **{make.__name__: make for make in (tagger, unet3d, pointnet, gcn, gat, nerf)},
    "pinn": lambda: (mlp(3, *[128] * 5, 1, activation=nn.Tanh).double(), torch.randn(8192, 3, dtype=torch.float64)),
}


def twin(name: str) -> tuple[nn.Module, Tensor]:
    network, shape = twins.NETWORKS[name]
    model, example = twins.TorchLayers(network), torch.randn(shape)
    # It makes its layers in the first call.
    model(example)
    return model, example


SMALL = {f"small {name}": functools.partial(twin, name) for name in twins.NETWORKS}


def build(name: str) -> Workload:
    torch.manual_seed(0)
    model, example = (NETWORKS | SMALL)[name]()
    # Statistics that keep the activations in range.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(example)
    return Workload(f"{name}, {'x'.join(map(str, example.shape))}", distinct(model).eval(), example)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NETWORKS | SMALL, default=NETWORKS)
    parser.add_argument("--small", dest="workloads", action="store_const", const=SMALL, help="those of twins.py")
    parser.add_argument("--seconds", type=float, default=4, help="for each comparison of gradients")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.set_defaults(picture=None)
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_num_threads(rg.get_threads())
    gradients(parser.parse_args(), build)


if __name__ == "__main__":
    main()
