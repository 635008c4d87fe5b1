"""How much of pretrained models' answers each precision keeps, against ONNX Runtime.

python -m benchmarks.accuracy [t5 minilm resnet quantized] [--target cuda] [--folder FOLDER]
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import glassrt
from benchmarks import pretrained
from examples.embed_sentences import pool
from tests.support.models import SampleReader, oracle, relative_error

SCHEMES = [
    ("fp8", "max"),
    *(("int8", method) for method in ("per-token", "percentile", "entropy", "max")),
]


def shares(engine):
    """Of the multiply-adds, by the type of their operands."""
    counts = Counter()
    for step in engine.describe()["steps"]:
        counts[step.get("operand_type")] += step.get("multiply_adds") or 0
    return {name: round(count / counts.total(), 3) for name, count in counts.items() if count}


def first_outputs(run, feeds):
    return [next(iter(run(feed).values())) for feed in feeds]


def mean_cosine(got, expected):
    norms = np.linalg.norm(got, axis=1) * np.linalg.norm(expected, axis=1)
    return round(float(np.mean((got * expected).sum(1) / norms)), 4)


def embedding_cosine(engine, proto, feeds):
    sides = (first_outputs(run, feeds) for run in (engine.run, oracle(proto)))
    pooled = ([pool(x, f["attention_mask"]) for x, f in zip(side, feeds)] for side in sides)
    return mean_cosine(*map(np.concatenate, pooled))


def centered_cosine(engine, proto, feeds):
    """Logits of unrelated pictures are already alike, so each row loses its mean."""
    sides = (np.concatenate(first_outputs(run, feeds)) for run in (engine.run, oracle(proto)))
    return mean_cosine(*(side - side.mean(1, keepdims=True) for side in sides))


def text_feeds(repository):
    """For calibration, and others for judging."""
    parts = pretrained.sentences(64), pretrained.sentences(64, skip=64)
    return [pretrained.tokenized(repository, part) for part in parts]


def picture_feeds():
    feeds = [pretrained.crops(name, 8) for name in pretrained.PHOTOGRAPHS]
    return feeds[::2], feeds[1::2]


def t5(build, folder):
    proto = pretrained.flan_t5_encoder(folder)
    samples, feeds = (
        [{name: feed[name] for name in ("input_ids", "attention_mask")} for feed in part]
        for part in text_feeds("google/flan-t5-small")
    )
    engine = build(proto, "fp16", samples=samples)
    pairs = zip(first_outputs(engine.run, feeds), first_outputs(oracle(proto), feeds))
    yield {"error": max(relative_error(*pair) for pair in pairs), "shares": shares(engine)}
    culprit = glassrt.compare(build(proto, "fp16", promote=False), feeds[0]).culprit
    yield {"without promotion": culprit.cause, "step": culprit.step, "nodes": culprit.nodes}


def calibrated(build, proto, samples, feeds, score):
    for precision, method in SCHEMES:
        engine = build(proto, precision, samples=samples, calibration=method)
        row = {"precision": precision, "calibration": method, "shares": shares(engine)}
        yield row | {"cosine": score(engine, proto, feeds)}


def minilm(build, folder):
    proto = onnx.load(hf_hub_download(pretrained.MINILM, "onnx/model.onnx"))
    yield from calibrated(build, proto, *text_feeds(pretrained.MINILM), embedding_cosine)


def resnet(build, folder):
    yield from calibrated(build, pretrained.resnet50(folder), *picture_feeds(), centered_cosine)


def quantized(build, folder):
    """Against ONNX Runtime on the same quantized file."""
    proto = onnx.load(hf_hub_download(pretrained.MINILM, "onnx/model_quantized.onnx"))
    engine = build(proto, "fp16")
    cosine = embedding_cosine(engine, proto, text_feeds(pretrained.MINILM)[1])
    yield {"model": "minilm", "cosine": cosine, "shares": shares(engine)}

    path, (samples, feeds) = folder / "resnet50-qdq.onnx", picture_feeds()
    if not path.exists():
        plain = pretrained.resnet50(folder)
        quantization.quantize_static(plain, path, SampleReader(samples), per_channel=True)
    engine = build(path, "fp16")
    cosine = centered_cosine(engine, onnx.load(path), feeds)
    yield {"model": "resnet", "cosine": cosine, "shares": shares(engine)}


def main():
    parts = {part.__name__: part for part in (t5, minilm, resnet, quantized)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--target", default="auto")
    parser.add_argument("--folder", type=Path, default=Path("benchmark-results"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    def build(model, precision, **options):
        return glassrt.build(model, precision, target=arguments.target, opt_level=0, **options)

    for name in arguments.parts:
        for row in parts[name](build, arguments.folder):
            print(name, json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
