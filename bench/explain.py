"""Times integrated gradients and measures the peak memory, beside Captum. Each runs in a process of its own."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from timing import peak_mib

NETWORKS = ["ResNet-18", "ViT-B/16", "MiniLM"]


def build(name: str) -> tuple[Any, Any]:
    """A model that gives logits, and one example. MiniLM starts from the embeddings of 32 tokens."""
    import torch
    from torchvision import models

    torch.manual_seed(0)
    if name != "MiniLM":
        model = models.resnet18() if name == "ResNet-18" else models.vit_b_16()
        if name != "ResNet-18":
            model.heads.head.reset_parameters()
        return model.eval(), torch.randn(1, 3, 224, 224)
    from transformers import BertConfig, BertForSequenceClassification

    class FromEmbeddings(BertForSequenceClassification):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return super().forward(inputs_embeds=x).logits

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return FromEmbeddings(config).eval(), torch.randn(1, 32, 384)


def with_regraft(folder: Path) -> Callable[[], Any]:
    import regraft as rg

    graph, x = rg.load(folder / "model.onnx"), np.load(folder / "x.npy")
    attributions = rg.explain.integrated_gradients(graph["y"][:, 1], graph["x"])
    return lambda: graph.run(attributions, {"x": x})


def with_captum(name: str, at_once: int | None) -> Callable[[], Any]:
    from captum.attr import IntegratedGradients

    model, x = build(name)
    method = IntegratedGradients(model.requires_grad_(False))
    return lambda: method.attribute(x, target=1, internal_batch_size=at_once).detach().numpy()


def measure(call: Callable[[], Any], result: Path) -> dict[str, float]:
    """The fastest of the calls after the first, over about five seconds."""
    np.save(result, call())
    times: list[float] = []
    while sum(times) < 5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return {"seconds": min(times), "peak": peak_mib()}


def compare(name: str, folder: Path) -> None:
    import torch

    model, x = build(name)
    torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], output_names=["y"], dynamo=False)
    np.save(folder / "x.npy", x.numpy())
    runs = {}
    for rival in ("regraft", "Captum", "Captum, 5 at once"):
        command = [sys.executable, __file__, name, "--one", rival, "--folder", str(folder)]
        runs[rival] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        ours, theirs = np.load(folder / "regraft.npy"), np.load(folder / f"{rival}.npy")
        if not np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs):
            raise SystemExit(f"{name}: the attributions differ")
        seconds, peak = runs[rival]["seconds"], runs[rival]["peak"]
        ratios = f"{seconds / runs['regraft']['seconds']:.2f} and {peak / runs['regraft']['peak']:.2f} times regraft's"
        print(f"{name:10} {rival:18} {seconds:6.3f} s, {peak:5.0f} MiB: {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for name in arguments.networks:
        if not arguments.one:
            with tempfile.TemporaryDirectory() as folder:
                compare(name, Path(folder))
            continue
        at_once = None if arguments.one == "Captum" else 5
        call = with_regraft(arguments.folder) if arguments.one == "regraft" else with_captum(name, at_once)
        print(json.dumps(measure(call, arguments.folder / f"{arguments.one}.npy")))


if __name__ == "__main__":
    main()
