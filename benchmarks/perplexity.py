"""SmolLM2-135M's perplexity on a fixed text, with float weights and with each `weight_precision`.

python -m benchmarks.perplexity [WEIGHT_PRECISION ...] [--target cpu] [--precision fp32]

The text is the start of Python's own manual. Exporting the model needs torch and transformers.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import glassrt

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH = 8, 256


def export(path):
    import torch
    from transformers import AutoModelForCausalLM

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)

        def forward(self, ids):
            return self.inner(ids, torch.ones_like(ids), use_cache=False).logits

    names = {"input_names": ["ids"], "output_names": ["logits"]}
    example = (torch.zeros(1, LENGTH, dtype=torch.int64),)
    with torch.no_grad():
        torch.onnx.export(Logits().eval(), example, str(path), dynamo=False, **names)


def windows():
    from transformers import AutoTokenizer

    text = re.sub(r"\s+", " ", " ".join(topics[name] for name in sorted(topics)))
    tokens = AutoTokenizer.from_pretrained(REPOSITORY)(text[: 10 * WINDOWS * LENGTH]).input_ids
    return np.array(tokens[: WINDOWS * LENGTH]).reshape(WINDOWS, 1, LENGTH)


def perplexity(engine, texts):
    losses = []
    for ids in texts:
        logits = engine.run({"ids": ids})["logits"][0, :-1]
        logits = logits - logits.max(1, keepdims=True)
        chosen = logits[np.arange(LENGTH - 1), ids[0, 1:]]
        losses.append(np.log(np.exp(logits).sum(1)) - chosen)
    return float(np.exp(np.mean(losses)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["int8", "fp8", "int4"], metavar="NAME")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--model", type=Path, help="where the exported model is kept")
    arguments, texts, plain = parser.parse_args(), windows(), None
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.model or Path(folder, "model.onnx")
        if not path.exists():
            export(path)
        for weights in (None, *arguments.rows):
            options = {"target": arguments.target, "weight_precision": weights, "opt_level": 0}
            with glassrt.build(path, arguments.precision, **options) as engine:
                found = perplexity(engine, texts)
            plain = plain or found
            row = {"weights": weights or arguments.precision, "perplexity": round(found, 3)}
            print(json.dumps(row | {"change": f"{found / plain - 1:+.1%}"}), flush=True)


if __name__ == "__main__":
    main()
