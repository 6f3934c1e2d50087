"""Training an export of PyTorch's changes the model's parameters, each by itself, and nothing else."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import regraft as rg
from support import assert_close
from support.onnx_export import run, saved


def sinusoids(positions, size):
    angles = torch.arange(positions)[:, None] / 10000 ** (torch.arange(0, size, 2) / size)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class Fresh(nn.Module):
    """All its ones are equal, and all its zeros."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.norms = nn.ModuleList(
            [nn.BatchNorm1d(4), nn.LayerNorm(4), nn.BatchNorm1d(4, affine=False), nn.LayerNorm(4)]
        )
        self.gain = nn.Parameter(torch.ones(4))
        for layer in (self.first, self.second, self.head):
            nn.init.zeros_(layer.bias)

    def forward(self, x):
        x = self.norms[1](self.second(self.norms[0](self.first(x).tanh())))
        return self.head(self.norms[3](self.norms[2](x.tanh())) * self.gain)


class Copied(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4))
        self.layers = nn.ModuleList([layer, copy.deepcopy(layer)])

    def forward(self, x):
        x = self.layers[0](x)
        return self.layers[1](self.layers[1](x) + x).sin()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)
        self.head.weight, self.second.weight = self.table.weight, self.first.weight

    def forward(self, x):
        h = self.norm(self.first(x + self.table(x.argmax(-1))))
        return self.head(self.norm(self.second(h.tanh())))


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.tensor([0.1, 0.2, 0.3, 0.4]))
        self.register_buffer("inverse", torch.tensor([0.5, 0.6, 0.7, 0.8]))
        self.register_buffer("waves", sinusoids(20, 8))
        self.register_buffer("target_std", torch.tensor([1.5, 0.5]))
        self.looked_up = nn.Embedding.from_pretrained(sinusoids(4, 8), padding_idx=0)
        self.learnt = nn.Parameter(torch.rand(6, 8))
        self.first, self.head = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        h = self.first((x - self.centre) * self.inverse) + self.waves[: x.shape[1]] + self.learnt
        return self.head((h + self.looked_up(x.argmax(-1))).tanh()) * self.target_std


class Radial(nn.Module):
    def __init__(self):
        super().__init__()
        self.at, self.reach, self.head = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4) + 1), nn.Linear(4, 2)

    def forward(self, x):
        return self.head((-((x - self.at) / self.reach).square()).exp())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [(Fresh, (6, 4)), (Copied, (2, 6, 4)), (Tied, (6, 4)), (Tied, (2, 6, 4)), (Buffers, (2, 6, 4)), (Radial, (6, 4))],
)
def test_training_follows_pytorch(kind, shape, dynamo, tmp_path):
    torch.manual_seed(0)
    model, x, path = kind().eval(), torch.randn(shape), tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, dynamo=dynamo, input_names=["x"], output_names=["y"], verbose=False)
    graph, feeds = rg.load(path), {"x": x.numpy()}
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert sorted(weight.value.size for weight in graph.weights.values()) == sorted(map(torch.numel, parameters))
    before, after = onnx.load(path).graph, saved(graph).graph
    assert list(after.node) == list(before.node)
    assert [tensor.name for tensor in after.initializer] == [tensor.name for tensor in before.initializer]

    target = torch.randn_like(model(x))
    step = rg.optim.SGD(0.1).minimize(rg.losses.mean_squared_error(target.numpy(), graph["y"]), training=True)
    optimizer = torch.optim.SGD(parameters, 0.1)
    for _ in range(3):
        graph.run(step, feeds)
        optimizer.zero_grad()
        (model.train()(x) - target).square().mean().backward()
        optimizer.step()
    expected = model.eval()(x).detach().numpy()
    assert_close(graph.run("y", feeds), expected, 1e-4)
    graph.save(path)
    assert_close(run(path, feeds)[0], expected, 1e-4)
    assert sorted(rg.load(path).weights) == sorted(graph.weights)


def test_an_export_without_its_identities_is_separated_too(tmp_path):
    model, path = (
        nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Tanh(), nn.LayerNorm(4)),
        tmp_path / "m.onnx",
    )
    torch.onnx.export(model.eval(), (torch.ones(2, 3),), path, dynamo=False)
    message = onnx.load(path)
    for identity in [node for node in message.graph.node if node.op_type == "Identity"]:
        message.graph.node.remove(identity)
        for node in message.graph.node:
            node.input[:] = [identity.input[0] if name == identity.output[0] else name for name in node.input]
    onnx.save(message, path)
    graph = rg.load(path)
    assert (len(graph.weights), len(graph.state)) == (len(list(model.parameters())), 2)


def test_a_checkpoint_from_when_merged_tensors_were_one_still_opens(tmp_path):
    model, x = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4)).eval(), torch.randn(3, 4)
    torch.onnx.export(model, (x,), tmp_path / "apart.onnx", dynamo=False, input_names=["x"], output_names=["y"])
    message = onnx.load(tmp_path / "apart.onnx")
    # In any other file, an Identity is a tie.
    message.producer_name = "someone"
    onnx.save(message, tmp_path / "one.onnx")
    one, apart = rg.load(tmp_path / "one.onnx"), rg.load(tmp_path / "apart.onnx")
    assert len(one.weights) < len(apart.weights)
    steps = [rg.optim.Adam(0.1).minimize((graph["y"] ** 3).mean()) for graph in (one, apart)]
    one.run(steps[0], {"x": x.numpy()})
    rg.train.save_checkpoint(one, tmp_path / "checkpoint")
    rg.train.load_checkpoint(apart, tmp_path / "checkpoint")
    assert_close(apart.run("y", {"x": x.numpy()}), one.run("y", {"x": x.numpy()}))


def test_a_checkpoint_from_when_a_tied_head_was_apart_opens_whole(tmp_path):
    x = torch.randn(2, 6, 4)
    torch.onnx.export(Tied().eval(), (x,), tmp_path / "tied.onnx", dynamo=False, input_names=["x"], output_names=["y"])
    message = onnx.load(tmp_path / "tied.onnx")
    message.producer_name = "someone"
    onnx.save(message, tmp_path / "apart.onnx")
    apart, tied, late = (rg.load(tmp_path / name) for name in ("apart.onnx", "tied.onnx", "tied.onnx"))
    feeds = {"x": x.numpy()}
    step = rg.optim.Adam(0.1).minimize((apart["y"] ** 2).mean())
    apart.run(step, feeds)
    rg.train.save_checkpoint(apart, tmp_path / "checkpoint")
    apart.run(step, feeds)

    rg.train.load_checkpoint(tied, tmp_path / "checkpoint")
    step = rg.optim.Adam(0.1).minimize((tied["y"] ** 2).mean())
    rg.train.load_checkpoint(tied, tmp_path / "checkpoint")
    tied.run(step, feeds)
    assert_close(tied.run("y", feeds), apart.run("y", feeds))
    rg.optim.Adam(0.1).minimize(late["y"].mean())
    with pytest.raises(rg.Error, match="before making the step"):
        rg.train.load_checkpoint(late, tmp_path / "checkpoint")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_tables_of_positions(dtype, rng, tmp_path):
    line = sinusoids(600, 16).numpy()
    grid = np.concatenate([np.repeat(line[:5], 5, 0), np.tile(line[:5], (5, 1))], 1)
    fixed = {
        "line": line[None],
        "cosines": line[:, 1::2],
        "grid": np.concatenate([0 * grid[:1], grid]),
        "turned": line.T,
    }
    learnt = {"tuned": line * 0.98 + rng.normal(0, 0.004, line.shape), "drawn": rng.uniform(-1, 1, (4, 4))}
    graph = rg.Graph()
    for name, table in (fixed | learnt).items():
        graph.outputs[f"{name}_y"] = graph.input(f"{name}_x", table.shape, dtype) + graph.variable(
            name, table.astype(dtype)
        )
    message = saved(graph)
    for tensor in message.graph.initializer:
        del tensor.metadata_props[:]
    onnx.save(message, tmp_path / "model.onnx")
    assert set(rg.load(tmp_path / "model.onnx").weights) == set(learnt)
