"""Fine-tunes a pretrained model from its ONNX file, and shows PyTorch's losses on the same batches beside regraft's.

    pip install torch torchvision onnx transformers
    python examples/finetune.py distilgpt2     # on a short text
    python examples/finetune.py resnet18       # on generated pictures of stripes

The weights come from the Hugging Face hub. PyTorch only exports the model and gives the second opinion.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import regraft as rg

TEXT = (
    "A graft joins a cutting of one tree to the roots of another. The cutting keeps its own fruit, and the roots keep "
    "their own strength. Cut both on a slant, press the green layers together, bind them, and wait for the spring. "
    "When the buds open, the two have become one tree."
)


@dataclass
class Job:
    model: torch.nn.Module
    inputs: np.ndarray
    labels: np.ndarray
    rate: float
    # Whether batch normalisation is to use the statistics of the batch.
    training: bool


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, length: int) -> None:
        super().__init__()
        self.model = model
        self.mask = torch.full((1, 1, length, length), torch.finfo(torch.float32).min).triu(1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.model.transformer(tokens, attention_mask=self.mask, use_cache=False).last_hidden_state
        return hidden @ self.model.transformer.wte.weight.T


def distilgpt2() -> Job:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, length = "distilbert/distilgpt2", 32
    tokens = np.array([AutoTokenizer.from_pretrained(name)(TEXT).input_ids[: length + 1]])
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    # The two would draw different dropout masks, so it stays off.
    return Job(Logits(model, length), tokens[:, :-1], tokens[:, 1:], rate=5e-5, training=False)


def resnet18() -> Job:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision import models

    model = models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = torch.nn.Linear(512, 4)
    # A picture's class is the direction of its stripes.
    labels = np.arange(8) % 4
    angles = labels[:, None, None, None] * np.pi / 4
    rows, columns = np.mgrid[:64, :64]
    noise = np.random.default_rng(0).normal(0, 0.5, (8, 3, 64, 64))
    pictures = np.sin(0.6 * (rows * np.cos(angles) + columns * np.sin(angles))) + noise
    return Job(model, pictures.astype(np.float32), labels, rate=1e-4, training=True)


def main() -> None:
    jobs = {"distilgpt2": distilgpt2, "resnet18": resnet18}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=jobs)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    job = jobs[arguments.model]()
    inputs, labels = torch.tensor(job.inputs), torch.tensor(job.labels)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        # Folding would merge each batch normalisation into its convolution, and untie GPT-2's embedding.
        names = {"input_names": ["input"], "output_names": ["logits"]}
        torch.onnx.export(job.model.eval(), (inputs,), path, dynamo=False, do_constant_folding=False, **names)
        graph = rg.load(path)
    loss = rg.losses.softmax_cross_entropy(graph.input("labels", job.labels.shape, "int64"), graph["logits"])
    step = rg.optim.AdamW(job.rate).minimize(loss, training=job.training)

    optimizer = torch.optim.AdamW(job.model.train(job.training).parameters(), job.rate)
    print("step  regraft  PyTorch")
    for i in range(arguments.steps):
        _, ours = graph.run([step, loss], {"input": job.inputs, "labels": job.labels})
        theirs = torch.nn.functional.cross_entropy(job.model(inputs).flatten(0, -2), labels.flatten())
        theirs.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{i:4}  {ours:7.4f}  {theirs.item():7.4f}", flush=True)


if __name__ == "__main__":
    main()
