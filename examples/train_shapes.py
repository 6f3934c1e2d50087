"""Makes the demo's classifier, shapes.onnx, and its sample picture, star.png, beside this file.

Needs PyTorch, onnx, onnxscript and Pillow, and about two minutes on one core. The demo itself needs none of them.
"""

import math
from pathlib import Path

import onnx
import torch
from PIL import Image
from torch import Tensor, nn

HERE = Path(__file__).parent
LABELS = ["circle", "triangle", "square", "star", "flower"]
SIZE, STEPS, BATCH = 64, 1200, 32


def outline(label: int, angle: Tensor) -> Tensor:
    """How far a shape's edge is from its centre in each direction."""

    def polygon(corners: int, bend: float) -> Tensor:
        sector = 2 * math.pi / corners
        from_corner = ((angle + sector / 2) % sector - sector / 2).abs()
        return math.cos(bend) / torch.cos(from_corner - bend)

    match LABELS[label]:
        case "circle":
            return torch.full_like(angle, 0.85)
        case "triangle":
            return polygon(3, math.pi / 3)
        case "square":
            return polygon(4, math.pi / 4)
        case "star":
            return polygon(5, math.radians(66))
        case _:
            return 0.6 + 0.35 * torch.cos(3 * angle).abs()


def draw(label: int, size: int, pose: Tensor, colours: Tensor) -> Tensor:
    """A [3, size, size] picture. `pose` is x, y, radius and turn; `colours` are the fill, then the sky's two ends."""
    line = torch.linspace(-1, 1, size)
    x, y = line[None, :] - pose[0], line[:, None] - pose[1]
    depth = pose[2] * outline(label, torch.atan2(x, -y) - pose[3]) - torch.hypot(x, y)
    fill, top, foot = colours[:, :, None, None]
    background = torch.lerp(top, foot, (line[:, None] + 1) / 2)
    return torch.lerp(background, fill, (depth * size / 3 + 0.5).clamp(0, 1))


def random_batch(count: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(len(LABELS), (count,))
    low, high = torch.tensor([[-0.2, -0.2, 0.5, 0], [0.2, 0.2, 0.8, 2 * math.pi]])
    poses = torch.lerp(low, high, torch.rand(count, 4))
    colours = torch.rand(count, 3, 3)
    images = torch.stack([draw(int(labels[i]), SIZE, poses[i], colours[i]) for i in range(count)])
    return (images - 0.5) / 0.25, labels


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    """MobileNet's inverted residual: widen, filter each channel alone, narrow."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 2 * inputs
        self.residual = inputs == outputs and stride == 1
        self.layers = nn.Sequential(
            conv(inputs, wide), nn.ReLU(), conv(wide, wide, 3, stride, wide), nn.ReLU(), conv(wide, outputs)
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if self.residual else y


def classifier() -> nn.Module:
    stem = [conv(3, 16, 3, 2), nn.Hardswish()]
    blocks = [Block(16, 24, 2), Block(24, 32, 2), Block(32, 32, 1), Block(32, 48, 2)]
    head = [conv(48, 96), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, len(LABELS))]
    return nn.Sequential(*stem, *blocks, *head)


def train(model: nn.Module) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
    for _ in range(STEPS):
        images, labels = random_batch(BATCH)
        logits = model(images.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(logits, labels))
        optimizer.step()
        schedule.step()


def export(model: nn.Module, path: Path) -> None:
    example = (random_batch(2)[0],)
    torch.onnx.export(
        model,
        example,
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )
    # The exporter's notes hold stack traces, which would double the file.
    proto = onnx.load(path)
    graph = proto.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    onnx.save(proto, path)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = classifier()
    train(model)
    model.eval()
    images, labels = random_batch(1000)
    with torch.no_grad():
        print(f"accuracy on 1000 new pictures: {(model(images).argmax(1) == labels).float().mean():.1%}")
    export(model, HERE / "shapes.onnx")

    gold_on_dusk = torch.tensor([[0.98, 0.78, 0.25], [0.16, 0.24, 0.52], [0.62, 0.36, 0.55]])
    star = draw(LABELS.index("star"), 256, torch.tensor([0, 0.05, 0.72, 0.15]), gold_on_dusk)
    Image.fromarray((star.permute(1, 2, 0) * 255).round().byte().numpy()).save(HERE / "star.png", optimize=True)


if __name__ == "__main__":
    main()
