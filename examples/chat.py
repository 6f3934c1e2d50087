"""Tunes a chat model's ONNX file on a JSONL file of chats with LoRA, saves it, and generates from it.

    pip install "tokenizers<1"
    python examples/chat.py model.onnx tokenizer.json examples/chats.jsonl -o tuned.onnx

The model is an export with a key-value cache, such as Optimum's of HuggingFaceTB/SmolLM2-135M-Instruct. Each line of
the chats is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import regraft as rg

# ChatML, the template of SmolLM and Qwen. Change `Template` for a model that has another.
START, END = "<|im_start|>", "<|im_end|>"


class Template:
    def __init__(self, path: Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(path))
        self.start, self.end = self.tokenizer.token_to_id(START), self.tokenizer.token_to_id(END)
        if self.start is None or self.end is None:
            raise SystemExit(f"{path} has no {START} and {END}; adapt Template to this model")
        # A message that quotes a special token stays text.
        self.tokenizer.encode_special_tokens = True

    def text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def heading(self, role: str) -> list[int]:
        return [self.start, *self.text(f"{role}\n")]

    def encode(self, messages: list[dict[str, str]]) -> tuple[list[int], list[bool]]:
        """The tokens, and for each whether the assistant says it."""
        ids, said = [], []
        for message in messages:
            heading, body, gap = (
                self.heading(message["role"]),
                [*self.text(message["content"]), self.end],
                self.text("\n"),
            )
            ids += heading + body + gap
            said += [False] * len(heading) + [message["role"] == "assistant"] * len(body) + [False] * len(gap)
        return ids, said


def tune(model: Path, chats: list[tuple[list[int], list[bool]]], epochs: int, output: Path) -> None:
    g = rg.load(model)
    adapters = rg.lora.add(g, rank=8)
    loss = rg.losses.next_token(g, mask=g.input("said", (None, None), "bool"))
    step = rg.optim.AdamW(1e-3).minimize(loss, weights=adapters.weights, clip_norm=1.0)
    data = {"input_ids": [ids for ids, _ in chats], "said": [said for _, said in chats]}
    rg.train.fit(step, loss, data, epochs=epochs, batch_size=4, progress=True)
    adapters.merge()
    g.save(output)


def answer(model: Path, template: Template, question: str, limit: int = 40) -> str:
    """Takes the likeliest token each time."""
    g = rg.load(model)
    caches = [name for name in g.inputs if name.startswith("past_key_values")]
    fetches = ["logits", *(name.replace("past_key_values", "present") for name in caches)]
    # An open size of the heads is of no account while the cache is empty.
    shapes = [[size if isinstance(size, int) else 0 for size in g[name].shape[1:]] for name in caches]
    past = [np.zeros((1, *shape), g[name].dtype) for name, shape in zip(caches, shapes)]
    fresh = template.encode([{"role": "user", "content": question}])[0] + template.heading("assistant")
    length, tokens = 0, []
    while len(tokens) < limit:
        length += len(fresh)
        feeds = {"input_ids": [fresh], "attention_mask": [[1] * length], **dict(zip(caches, past))}
        if "position_ids" in g.inputs:
            feeds["position_ids"] = [list(range(length - len(fresh), length))]
        logits, *past = g.run(fetches, feeds)
        fresh = [int(logits[0, -1].argmax())]
        if fresh == [template.end]:
            break
        tokens += fresh
    return template.tokenizer.decode(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "tokenizer", "chats"):
        parser.add_argument(name, type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("tuned.onnx"))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--ask", default="When should I pick my pears?")
    arguments = parser.parse_args()

    template = Template(arguments.tokenizer)
    lines = arguments.chats.read_text(encoding="utf-8-sig").split("\n")
    chats = [template.encode(json.loads(line)["messages"]) for line in lines if line.strip()]
    print("before:", answer(arguments.model, template, arguments.ask))
    tune(arguments.model, chats, arguments.epochs, arguments.output)
    print("after:", answer(arguments.output, template, arguments.ask))


if __name__ == "__main__":
    main()
