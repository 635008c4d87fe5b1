"""Chats with the pretrained SmolLM2-135M-Instruct. Its key/value cache stays in the context.

    pip install ".[examples]" torch transformers
    python examples/chat.py "Why is the sky blue?"    # with no question, it reads them line by line

The first run downloads the model (270 MB, Apache-2.0) from Hugging Face, and exports it to ONNX.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import glassrt

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_TOKENS = 2048  # in the whole conversation
LONGEST_CHUNK = 256  # of a prompt, in one run


class Decoder(torch.nn.Module):
    """Takes and gives flat tensors, as the exporter needs."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)

    def forward(self, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
            # update() concatenates with an empty tensor, which is no part of the model.
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        logits = self.inner(ids, None, None, cache, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(path: Path) -> None:
    decoder = Decoder().eval()
    config = decoder.inner.config
    caches = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in caches]
    axes = {"input_ids": {1: "tokens"}} | {f"past.{name}": {2: "past"} for name in caches}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, torch.no_grad():
        torch.onnx.export(
            decoder,
            (torch.zeros(1, 3, dtype=torch.int64), *past),
            f"{folder}/model.onnx",
            input_names=list(axes),
            output_names=["logits", *(f"present.{name}" for name in caches)],
            dynamic_axes=axes,
            dynamo=False,
        )
        Path(folder, "model.onnx").replace(path)


def build(arguments: argparse.Namespace) -> glassrt.Engine:
    if not arguments.model.exists():
        export(arguments.model)
    return glassrt.build(
        arguments.model,
        precision=arguments.precision,
        weight_precision=arguments.weight_precision,
        shapes={
            "input_ids": [(1, tokens) for tokens in (1, 32, LONGEST_CHUNK)],
            "past.*": [(1, 3, past, 64) for past in (0, 128, MOST_TOKENS)],
        },
        state="auto",
        target=arguments.target,
        opt_level=arguments.opt_level,
    )


def generate(
    context: glassrt.Context, unread: Sequence[int], ends: Container[int]
) -> Iterator[int]:
    """Greedy tokens. The model has read all of them but the last."""
    while True:
        for first in range(0, len(unread), LONGEST_CHUNK):
            logits = context.run({"input_ids": [unread[first : first + LONGEST_CHUNK]]})["logits"]
        unread = [int(np.argmax(logits))]
        yield unread[0]
        if unread[0] in ends:
            return


def chat(engine: glassrt.Engine, questions: Iterator[str], most_new_tokens: int) -> None:
    tokenizer, context = AutoTokenizer.from_pretrained(REPOSITORY), engine.context()
    messages: list[dict[str, str]] = []
    read: list[int] = []  # what the cache holds
    for question in questions:
        messages.append({"role": "user", "content": question.strip()})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        if prompt[: len(read)] != read:  # the last answer's text has other tokens than it had
            context.reset_state()
            read = []
        streamer, answer = TextStreamer(tokenizer, skip_special_tokens=True), []
        tokens = generate(context, prompt[len(read) :], {tokenizer.eos_token_id})
        for _, token in zip(range(most_new_tokens), tokens):
            answer.append(token)
            streamer.put(np.array([token]))
        streamer.end()
        read = prompt + answer[:-1]
        text = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", metavar="QUESTION")
    parser.add_argument("--target", default="auto", help="auto, cuda or cpu")
    parser.add_argument("--precision", default="fp32", help="fp32, fp16 or bf16")
    parser.add_argument("--weight-precision", help="int8, fp8 or int4")
    parser.add_argument("--opt-level", default=3, type=int, choices=range(6))
    parser.add_argument("--max-new-tokens", default=256, type=int, metavar="N")
    parser.add_argument(
        "--model",
        default=Path.home() / ".cache" / "glassrt-examples" / "smollm2.onnx",
        type=Path,
        metavar="FILE",
        help="where the exported model is kept",
    )
    arguments = parser.parse_args()
    chat(build(arguments), iter(arguments.questions or sys.stdin), arguments.max_new_tokens)


if __name__ == "__main__":
    try:
        main()
    except glassrt.GlassError as failure:
        sys.exit(f"error: {failure}")
