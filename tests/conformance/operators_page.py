"""Writes docs/operators.md from the registry: `python -m tests.conformance.operators_page`."""

import itertools
import textwrap
from pathlib import Path

import onnx

import glassrt.compiler.frontend.ops  # noqa: F401 (fills the registry)
from glassrt.compiler.frontend.function_bodies import standard_schema
from glassrt.compiler.frontend.ops.packed import FORMATS
from glassrt.compiler.frontend.registry import (
    ANY_DOMAIN,
    CONVERTERS,
    NEWEST_KNOWN_OPSET,
    REFUSED_DOMAINS,
    REFUSED_IN_MICROSOFT,
    why_refused,
)
from tests.conformance.known_failures import FAILURES, TEST_COUNTS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
SOURCES = "../glassrt/compiler/frontend/ops"
# What follows this heading depends on the installed onnx. The stored page is for this version.
LAST_HEADING, ONNX_VERSION = "## The rest of the standard", "1.24"
COUNTS = " and ".join(f"{count:,} in onnx {version}" for version, count in TEST_COUNTS.items())
PACKED = textwrap.fill(
    "DequantizePacked decodes these `gguf:` formats, and refuses the others: "
    + ", ".join(f"`{name.removeprefix('gguf:')}`" for name in FORMATS)
    + ".",
    100,
)

INTRODUCTION = f"""\
# Operators

`python -m tests.conformance.operators_page` generates this page from the importer's registry.

GlassRT imports ONNX opsets 7 to {NEWEST_KNOWN_OPSET}. \
Each operator is a function over a few core ops, so it
runs on every target, takes dynamic dims, and fuses with its neighbours. In a `cuda` engine, no
operator runs on the host. An attribute that GlassRT does not understand is an error. A model's own
functions are inlined. An operator from a later opset is imported through its function body if ONNX
gives one, and otherwise as opset {NEWEST_KNOWN_OPSET} defines it, with a notice.

## Types

| Types | Where |
|---|---|
| float32, float16, bfloat16, float64, bool, 8- to 64-bit integers | Everywhere ONNX allows them. \
Half types compute in float32. Integer arithmetic is exact. |
| float8, float6, float4, int4, int2 | Casts, quantization, and operators that only move elements. \
An element takes one byte, as in `ml_dtypes`, unless it is a \
[packed weight](precision.md#packed-weights). |
| Sequences and optionals | Inside a model, but not as its inputs or outputs. \
[A run may decide a sequence's length](#loops-and-branches). |
| Strings, complex numbers | Refused. |

[precision.md](precision.md) says which quantized operators multiply in 8 bits. A float that is out
of range for int4 or int2, which ONNX leaves undefined, converts as the installed `ml_dtypes`
converts it.

{PACKED}

## Operands given at run time

Sizes and positions may be inputs or computed values. Examples are a Reshape's shape, a Slice's
bounds and steps, a Pad's pads and a Tile's repeats. An input that decides a rank or an axis, such
as the `axes` of a reduction, specializes the engine by value at first use, with a notice.

A Squeeze without `axes` may meet a size that only the GPU knows, such as the number of boxes found.
In a run where that size is 1, the axis is dropped, in the results of `run` and in
`result_shapes()`. `engine.outputs` shows the shape with the axis. If a later operator depends on
the rank, as a Softmax does, `run` specializes the engine, with a notice. A launch cannot do that,
and reports an error.

## Loops and branches

A Loop that carries a sequence runs on the GPU for any number of trips, and the items may differ in
shape. If the body only appends items of one shape, each is written once. If it also reads the
sequence, or the shapes change, the sequence is copied in each trip. A Loop is unrolled only if it
changes a rank, mixes ranks in a sequence, carries an empty optional, or needs its trip's values at
build time. So is one of at most 32 trips over a list of different shapes, such as a feature
pyramid, because its shapes then stay known.

An If whose branches differ in rank is replaced by one of them, if its condition follows from the
inputs' shapes. PyTorch exports `squeeze` in this way. The build takes the branch of the typical
shapes, unless only the other one fits the nodes that follow. If both fit, the other one is compiled
once, with a notice, when shapes first need it.

## Models from ONNX Runtime's tools and from scikit-learn

GlassRT takes what `onnxruntime.quantization` writes, static or dynamic, and what
`onnxruntime.transformers.optimizer` writes. It also takes a session's `optimized_model_filepath` up
to the extended level. A quantized result that lies halfway between two steps may round the other
way than in ONNX Runtime. The QOrdered operators take the orders by row and by column, but not the
tiled ones. MatMulBnb4's weights become floats at build time, and the packed attention operators pad
their tokens again, so neither saves the work that it saves in ONNX Runtime.

GroupQueryAttention has its whole schema, so models from onnxruntime-genai's builder run, also with
[state](state.md). Sequences of a batch may have different lengths in any run. Attention reads a
cache of 8 bits as it is. One of 4 bits is first expanded to 8, and a `sliding_window_cache` is
copied in every run, so those two save memory but not time.

The `ai.onnx.ml` operators run on numeric tensors. Convert a classifier with
`options={{"zipmap": False}}` and with integer labels. Scores are those of ONNX Runtime. It
applies no softmax to the single score of two classes, only PROBIT to a LinearRegressor with one
target, and no `post_transform` to an SVMRegressor.

## Differences from the standard or ONNX Runtime

| Case | GlassRT | Differs from |
|---|---|---|
| Slice backwards to INT32_MAX or INT64_MAX | A constant bound means "to the end", as in ONNX \
Runtime | The standard, where the result is empty |
| Pooling with `ceil_mode` and `auto_pad="VALID"` | Keeps the partial window, as ONNX Runtime \
does | The standard's formula |
| Loop with a trip count and no condition input | Stops when the body's condition is false, as \
ONNX Runtime does | The standard, which ignores it |
| Pooling with `auto_pad="SAME_*"` | Allows for dilations, and never pads by less than 0 | \
ONNX Runtime |
| Resize to the same size, with a scale or a `roi` | Resamples, as the standard does | \
ONNX Runtime, which copies |
| An imaginary part of exactly 0 from an STFT whose length is no power of two | \
Becomes the least positive number, so that an \
exported `atan2` gives PyTorch's phase | The standard, which gives 0, and ONNX Runtime, \
which gives a rounding error |
| A NaN in ReduceMax, ReduceMin or a scatter's `max` | Gives NaN | ONNX Runtime |
| An infinity or a NaN in Resize, RoiAlign, DeformConv or LRN | Reaches only outputs that read it \
| ONNX Runtime, which can also spoil others, as along an axis that keeps its size |
| MultiHeadAttention with `unidirectional`, and more keys than queries | A query sees the past and \
the keys up to its own place, and the last query sees all, as on ONNX Runtime's CPU | \
A mask that is aligned at the last key |
| MultiHeadAttention with a past, but no present outputs | Attends to the past | \
ONNX Runtime, which ignores it |
| GroupQueryAttention with a window, for a query that is padding | Moves the window on, past the \
sequence's end | Some of ONNX Runtime's kernels, which stop it there |
| DynamicQuantizeLSTM | Measures the state's range over the whole batch | ONNX Runtime, where each \
thread measures its own rows |
| QAttention with `do_rotary` | Rotates, as Attention does | ONNX Runtime's CPU, which ignores it |
| MatMulNBits with `g_idx` and packed zero points | Uses the zero points | ONNX Runtime's CPU \
kernel, which ignores them |
| MatMulNBits with `weight_prepacked` | Refused | ONNX Runtime on CUDA |
| FusedMatMul with `transA` and a vector B | Transposes A | ONNX Runtime |
| Clip with a bound left out | Keeps an infinity on that side | ONNX Runtime, which gives the \
largest float |

## ONNX's node tests

```sh
python -m tests.conformance --target emulator --jobs 2   # or cpu, cuda; sm_90 only compiles
```

This runs the node tests of the standard operators whose inputs and outputs are numeric tensors,
except those of random operators and ImageDecoder. There are {COUNTS}.
Each test keeps its own tolerance, except that DFT and STFT get an absolute tolerance of 1e-3. These
tests fail on at least one target:
"""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + "\n"


def code_list(names):
    return ", ".join(f"`{name}`" for name in names)


def grouped(reasons):
    pairs = sorted((reason, name) for name, reason in reasons.items())
    groups = itertools.groupby(pairs, key=lambda pair: pair[0])
    return [(code_list(name for _, name in group), reason) for reason, group in groups]


def implemented(domain):
    """Operators, by the module that implements them."""
    modules = {}
    for (own_domain, name), versions in sorted(CONVERTERS.items()):
        if own_domain == domain:
            module = versions[0].function.__module__.removeprefix("glassrt.compiler.frontend.ops.")
            modules.setdefault(module, []).append(name)
    rows = [
        (f"[{module}]({SOURCES}/{module.replace('.', '/')}.py)", ", ".join(names))
        for module, names in sorted(modules.items())
    ]
    return table(("Source", "Operators"), rows)


def rest_of_the_standard():
    defined, missing, refused = [], [], {}
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: schema.name):
        domain, name = schema.domain, schema.name
        if (domain, name) in CONVERTERS or domain in REFUSED_DOMAINS:
            continue
        if reason := why_refused(domain, name):
            refused[name] = reason
        else:
            has_body = standard_schema(domain, name, schema.since_version)
            (defined if has_body else missing).append(f"{domain}.{name}".lstrip("."))
    text = f"In onnx {ONNX_VERSION}, these are imported through ONNX's own function bodies: "
    text += f"{code_list(defined)}. So is any operator that a newer onnx defines by a function."
    if missing:
        text += f" These are not implemented: {code_list(missing)}."
    refused |= {f"com.microsoft.{name}": why for name, why in REFUSED_IN_MICROSOFT.items()}
    refused |= {f"{domain}.*": reason for domain, reason in REFUSED_DOMAINS.items()}
    return f"{textwrap.fill(text, 100)}\n\n{table(('Refused', 'Reason'), grouped(refused))}"


def page():
    failures = {
        name: f"In onnx {only} only. {reason}" if only else reason
        for name, (reason, only) in FAILURES.items()
    }
    parts = [INTRODUCTION, table(("Tests", "Reason"), grouped(failures))]
    for domain in sorted({domain for domain, _ in CONVERTERS} - {ANY_DOMAIN}):
        parts += [f"## {domain or 'The standard domain'}\n", implemented(domain)]
    about = (
        "TensorRT's plugins; [tensorrt-operators.md](tensorrt-operators.md) has their schemas.\n"
    )
    parts += ["## Any domain\n", about, implemented(ANY_DOMAIN)]
    return "\n".join([*parts, f"{LAST_HEADING}\n", rest_of_the_standard()])


if __name__ == "__main__":
    PAGE.write_text(page())
