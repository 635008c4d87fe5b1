"""Exports a heavy model in FP16, and adds its skeleton and its entry to a zoo.

python -m zoo.export NAME [--as NAME] [--layers N] [--heads N] [--exporter E] [--root DIR]
"""

from __future__ import annotations

import argparse
import json
import lzma
import math
import re
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn

from zoo import architectures, zoo

Entry = dict[str, Any]

OPSETS = {"torchscript": 17, "dynamo": 20}
# Name -> architecture, exporter, sizes.
MODELS = {
    "llama-3.2-1b": ("Llama", "torchscript", {}),
    "llama-3.2-1b-small": ("Llama", "torchscript", {"layers": 2, "heads": 8, "vocabulary": 1000}),
    "flux-single-blocks": ("FluxSingleBlocks", "dynamo", {}),
    "flux-single-blocks-small": ("FluxSingleBlocks", "dynamo", {"layers": 2, "heads": 2}),
    "sd15-unet": ("StableDiffusionUNet", "torchscript", {}),
    "sd15-unet-small": ("StableDiffusionUNet", "torchscript", {"layers": 1, "heads": 2}),
}
# A prime, so that no two rows or columns of a weight are equal.
PERIOD = 262139
MARK = 2.0**-20


# Interfaces


def _input(name: str, dtype: str, shape: list[int | str], kind: str, **more: Any) -> Entry:
    return {"name": name, "dtype": dtype, "shape": shape, "kind": kind, **more}


def _dims(**sizes: tuple[int, int, int]) -> Entry:
    """Each dim has its least, usual and largest size."""
    points = [dict(zip(sizes, point)) for point in zip(*sizes.values())]
    profile = dict(zip(("min", "opt", "max"), points))
    return {"dims": profile["opt"], "profile": profile, "multiple_of": {}, "limits": {}}


def decoder_interface(module: nn.Module) -> Entry:
    config = module.inner.config
    caches = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    cache_shape = ["batch", config.num_key_value_heads, "past", config.head_dim]
    tokens = ["batch", "sequence"]
    return {
        "outputs": ["logits", *(f"present.{cache}" for cache in caches)],
        "inputs": [
            _input("input_ids", "int64", tokens, "tokens", low=0, high=config.vocab_size),
            _input("attention_mask", "int64", ["batch", "past+sequence"], "left_mask"),
            _input("position_ids", "int64", tokens, "positions", mask="attention_mask"),
            *(_input(f"past_key_values.{c}", "float16", cache_shape, "normal") for c in caches),
        ],
        **_dims(batch=(1, 1, 4), sequence=(1, 128, 2048), past=(0, 128, 2048)),
        "note": "Rows are padded on the left. The logits are those of the last token.",
    }


def flux_interface(module: nn.Module) -> Entry:
    width = module.blocks[0].proj_out.out_features
    return {
        "outputs": ["out_hidden_states", "out_encoder_hidden_states"],
        "inputs": [
            _input("hidden_states", "float16", ["batch", "image", width], "normal"),
            _input("encoder_hidden_states", "float16", ["batch", "text", width], "normal"),
            _input("temb", "float16", ["batch", width], "normal"),
            _input("rotary_cos", "float32", ["text+image", 128], "cosines"),
            _input("rotary_sin", "float32", ["text+image", 128], "sines"),
        ],
        **_dims(batch=(1, 1, 2), image=(1, 4096, 4096), text=(1, 512, 512)),
    }


def unet_interface(module: nn.Module) -> Entry:
    width = module.inner.config.cross_attention_dim
    return {
        "outputs": ["out_sample"],
        "inputs": [
            _input("sample", "float16", ["batch", 4, "height", "width"], "signal"),
            _input("timestep", "float16", ["batch"], "tokens", low=0, high=1000),
            _input("encoder_hidden_states", "float16", ["batch", 77, width], "normal"),
        ],
        **_dims(batch=(1, 2, 4), height=(8, 64, 96), width=(8, 64, 96)),
        "multiple_of": {"height": 8, "width": 8},
    }


# Architecture -> its interface, and the dims to trace at: short, distinct, and more than 1.
INTERFACES = {
    "Llama": (decoder_interface, {"batch": 2, "sequence": 3, "past": 5}),
    "FluxSingleBlocks": (flux_interface, {"batch": 2, "image": 5, "text": 3}),
    "StableDiffusionUNet": (unet_interface, {"batch": 2, "height": 8, "width": 16}),
}


def trace(module: nn.Module, entry: Entry, dims: dict[str, int], exporter: str, path: Path) -> None:
    """Write the module to `path`, with the entry's names for its inputs, outputs and dims."""
    feed = zoo.draw_inputs(entry, dims)
    axes = {
        spec["name"]: {axis: dim for axis, dim in enumerate(spec["shape"]) if isinstance(dim, str)}
        for spec in entry["inputs"]
    }
    if exporter == "dynamo":
        shapes: list[Any] = list(axes.values())
        if isinstance(module, architectures.Decoder):
            shapes[3:] = [tuple(shapes[3:])]  # the cache is one variadic argument
        options = {"dynamo": True, "dynamic_shapes": tuple(shapes), "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes}
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, feed.values())),
        str(path),
        input_names=list(feed),
        output_names=entry["outputs"],
        opset_version=OPSETS[exporter],
        **options,
    )


# Skeletons


def recipe(name: str, shape: torch.Size) -> dict[str, float]:
    """Weights that keep activations near 1, with attention that is far from uniform."""
    gain = 2.0 if re.search(r"(q_proj|to_q|norm_q)\.weight", name) else 1.0
    if name.endswith(".bias"):
        return {"mean": 0.0, "std": 0.1}
    if len(shape) == 1:
        return {"mean": gain, "std": 0.1}
    if "embed_tokens" in name:
        return {"mean": 0.0, "std": 1.0, "period": PERIOD}
    return {"mean": 0.0, "std": gain / math.sqrt(math.prod(shape[1:])), "period": PERIOD}


def mark(module: nn.Module) -> dict[float, tuple[str, torch.Size]]:
    """Fill each parameter with a value of its own, by which it is known after any renaming.

    Its second element is negated, which shows whether it has been transposed.
    """
    marks = {}
    for number, (name, parameter) in enumerate(module.named_parameters(), 1):
        parameter.fill_(number * MARK).view(-1)[1].neg_()
        marks[number * MARK] = name, parameter.shape
    return marks


def strip(path: Path, marks: dict[float, tuple[str, torch.Size]]) -> onnx.ModelProto:
    """Return the model at `path` with a recipe in place of each marked tensor."""
    model = onnx.load(path, load_external_data=False)
    found = []
    for _, tensor in zoo.tensors(model.graph):
        if tensor.external_data:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        values = onnx.numpy_helper.to_array(tensor).ravel()
        if values.size < 2 or float(values[0]) not in marks:
            continue
        name, shape = marks[float(values[0])]
        found.append(name)
        entries = recipe(name, shape) | {"parameter": name, "transposed": int(values[1] > 0)}
        tensor.ClearField("raw_data")
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
    if sorted(found) != sorted(name for name, _ in marks.values()):
        raise ValueError("the exported tensors are not the module's parameters, one for one")
    for node in model.graph.node:  # stack traces, with the paths of the exporting machine
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    return model


def _filled_mib(model: onnx.ModelProto) -> int:
    sizes = (
        math.prod(tensor.dims) * zoo.dtype_of(tensor).itemsize
        for _, tensor in zoo.tensors(model.graph)
    )
    return round(sum(sizes) / 2**20)


def _as_json(value: Any, depth: int = 0) -> str:
    """JSON with a line for each input, and for each list or table of plain values."""
    if not isinstance(value, dict | list):
        return json.dumps(value)
    items = list(value.values()) if isinstance(value, dict) else value
    if depth > 1 and not any(isinstance(item, dict) for item in items):
        return json.dumps(value)
    lines, indent = [_as_json(item, depth + 1) for item in items], " " * depth
    opening, closing = "[]"
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {line}" for key, line in zip(value, lines)]
        opening, closing = "{}"
    body = ",\n".join(f"{indent} {line}" for line in lines)
    return f"{opening}\n{body}\n{indent}{closing}"


def export(name: str, architecture: str, exporter: str, sizes: dict[str, int], root: Path) -> None:
    module = architectures.empty(architecture, sizes, "cpu", torch.float16)
    describe, dims = INTERFACES[architecture]
    interface, marks = describe(module), mark(module)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        trace(module, interface, dims, exporter, path)
        del module
        model = strip(path, marks)
    library = "transformers" if architecture == "Llama" else "diffusers"
    entry = {
        "skeleton": f"skeletons/{name}.onnx.xz",
        "origin": {
            "architecture": architecture,
            "sizes": sizes,
            "exporter": exporter,
            "opset": OPSETS[exporter],
            "versions": {key: version(key).partition("+")[0] for key in ("torch", library)},
        },
        "nodes": len(model.graph.node),
        "filled_mib": _filled_mib(model),
        **interface,
    }
    (root / "skeletons").mkdir(parents=True, exist_ok=True)
    (root / entry["skeleton"]).write_bytes(lzma.compress(model.SerializeToString()))
    models = zoo.manifest(root) if (root / "zoo.json").exists() else {}
    (root / "zoo.json").write_text(_as_json(models | {name: entry}) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--as", dest="name", help="another name for the entry")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--heads", type=int, help="widths follow it; head sizes stay")
    parser.add_argument("--exporter", choices=OPSETS)
    parser.add_argument("--root", type=Path, default=zoo.ROOT, help="the zoo's folder")
    args = parser.parse_args()
    architecture, exporter, sizes = MODELS[args.model]
    sizes = sizes | {key: size for key in ("layers", "heads") if (size := getattr(args, key))}
    export(args.name or args.model, architecture, args.exporter or exporter, sizes, args.root)


if __name__ == "__main__":
    main()
