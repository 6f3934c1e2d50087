"""LoRA steps on SmolLM2-135M with batches of mixed lengths, beside PEFT on PyTorch: losses, time and peak memory.

It needs tests/pretrained/requirements.txt. Each rival has a process of its own, and they take turns on each batch.
"""

import argparse
import logging
import multiprocessing
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from timing import peak_mib, wait_for_idle_threads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-3
#: Takes the ids and their mask, and gives the loss.
Step = Callable[[np.ndarray, np.ndarray], float]

# The imports are local, so that no rival's memory holds the other's libraries.


def pretrained():
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def export(path: Path) -> None:
    """As Optimum does: with a cache, and with the head tied to the embedding."""
    import onnx
    import torch
    from transformers import DynamicCache

    model = pretrained()
    config, forward = model.config, model.forward
    caches = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]

    def flat(ids, mask, positions, *past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        logits = forward(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    model.forward = flat
    steps = {0: "batch", 1: "length"}
    inputs = {"input_ids": steps, "attention_mask": {0: "batch", 1: "total"}, "position_ids": steps}
    inputs |= {f"past_key_values.{name}": {0: "batch", 2: "past"} for name in caches}
    outputs = {"logits": steps} | {f"present.{name}": {0: "batch", 2: "total"} for name in caches}
    example = [torch.ones(2, length, dtype=torch.int64) for length in (3, 7, 3)]
    example += [torch.ones(2, config.num_key_value_heads, 4, config.head_dim) for _ in caches]
    names = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": inputs | outputs}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, tuple(example), path, dynamo=False, opset_version=17, **names)

    exported = onnx.load(path)
    graph = exported.graph
    copy = next(node.input[1] for node in graph.node if node.output[0] == "logits")
    graph.initializer.remove(next(each for each in graph.initializer if each.name == copy))
    graph.node.insert(0, onnx.helper.make_node("Transpose", ["model.embed_tokens.weight"], [copy], "tie"))
    onnx.save(exported, path)


def model_files() -> tuple[Path, Path]:
    """In float32, and with its linear layers in 4 bits."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from workloads import CACHE

    full, int4 = CACHE / "smollm2.onnx", CACHE / "smollm2-int4.onnx"
    if not int4.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        export(full)
        quantizer = MatMulNBitsQuantizer(str(full), block_size=32, is_symmetric=True)
        quantizer.process()
        quantizer.model.save_model_to_file(str(int4))
    return full, int4


def write_first_adapters(folder: str, rank: int) -> None:
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    peft.get_peft_model(pretrained(), config).save_pretrained(folder)


def draw_batches(count: int, size: int, longest: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Stretches of this project's manual. Like lengths share a batch, as in `fit`, and are padded at the end."""
    from tokenizers import Tokenizer

    manual = Path(__file__).parents[1] / "docs" / "architecture.md"
    tokens = np.array(Tokenizer.from_pretrained(MODEL).encode(manual.read_text()).ids)
    rng, batches = np.random.default_rng(0), []
    for lengths in rng.permutation(np.sort(rng.integers(longest // 8, longest + 1, count * size)).reshape(count, size)):
        steps = np.arange(lengths.max())
        mask = (steps < lengths[:, None]).astype("int64")
        batches.append((tokens[rng.integers(len(tokens) - longest, size=(size, 1)) + steps] * mask, mask))
    return batches


def with_peft(adapters: str, checkpointed: bool = False) -> Step:
    import peft
    import torch

    model = peft.PeftModel.from_pretrained(pretrained(), adapters, is_trainable=True).train()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)

    def step(*batch: np.ndarray) -> float:
        ids, mask = map(torch.tensor, batch)
        loss = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask > 0, -100), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def with_regraft(adapters: str, path: Path, budget: str | None = None) -> Step:
    import regraft as rg

    g = rg.load(path)
    weights = rg.lora.load(g, adapters).weights
    loss = rg.losses.next_token(g)
    update = rg.optim.AdamW(LEARNING_RATE).minimize(loss, weights=weights)
    function = g.compile([loss, update], ["input_ids", "attention_mask"], budget)
    return lambda *batch: float(function(*batch)[0])


def start(rival: Callable[[str], Step], adapters: str) -> None:
    global own_step
    own_step = rival(adapters)


def take_step(batch: tuple[np.ndarray, np.ndarray]) -> tuple[float, float, float]:
    """The loss, the seconds, and the process's peak so far in MiB."""
    begin = time.perf_counter()
    loss = own_step(*batch)
    seconds = time.perf_counter() - begin
    wait_for_idle_threads()
    return loss, seconds, peak_mib()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--longest", type=int, default=256, help="in tokens; the shortest has an eighth of that")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--budget", default="200MiB")
    parser.add_argument("--only", default="", help="a regular expression for the rivals beside PEFT")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    full, int4 = model_files()
    rivals = {
        "PEFT": with_peft,
        "PEFT, checkpointed": partial(with_peft, checkpointed=True),
        "float32": partial(with_regraft, path=full),
        f"float32 in {options.budget}": partial(with_regraft, path=full, budget=options.budget),
        "int4": partial(with_regraft, path=int4),
        f"int4 in {options.budget}": partial(with_regraft, path=int4, budget=options.budget),
    }
    rivals = {name: rival for name, rival in rivals.items() if name == "PEFT" or re.search(options.only, name)}
    batches = draw_batches(options.steps, options.batch_size, options.longest)
    print("lengths:", *(ids.shape[1] for ids, _ in batches))

    with tempfile.TemporaryDirectory() as adapters:
        write_first_adapters(adapters, options.rank)
        pools = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in rivals}
        for started in [pools[name].submit(start, rival, adapters) for name, rival in rivals.items()]:
            started.result()
    results = np.array([[pool.submit(take_step, batch).result() for pool in pools.values()] for batch in batches])

    losses, seconds, peaks = results.T
    for name, loss, times, peak in zip(rivals, losses, seconds, peaks[:, -1]):
        print(
            f"{name:18} {times.mean():5.2f} s a step, {seconds[0].mean() / times.mean():.2f} times as fast;",
            f"peak {peak:4.0f} MiB, {peak / peaks[0, -1]:.2f} of PEFT's; losses {loss[0]:.4f} to {loss[-1]:.4f},",
            f"within {np.abs(loss - losses[0]).max():.0e} of PEFT's",
        )
        if "int4" not in name and not np.allclose(loss, losses[0], rtol=1e-3):
            raise SystemExit(f"{name}: the losses differ")


if __name__ == "__main__":
    main()
