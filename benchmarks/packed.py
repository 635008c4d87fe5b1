"""FP16 weights against packed ones at Llama 3 8B's widths, for 1, 16 and 2,048 rows.

python -m benchmarks.packed matmuls    # a layer's matmuls one by one, with every trial
python -m benchmarks.packed decoder [--layers 8] [--weights int4] [--steps]

The decoder starts from embeddings, attends to a past of 127 tokens, and gives the last token's
logits. `--target cpu --shrink 16` only tries the benchmark out.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

import glassrt
from benchmarks import timing
from tests.support.models import model, normal, relative_error
from zoo.export import PERIOD

HIDDEN, INNER, KEYS, VOCABULARY, HEAD, PAST = 4096, 14336, 1024, 128256, 128, 127
_LAYER = """
    n# = RMSNormalization(x#, gain) q# = MatMul(n#, wq#) k# = MatMul(n#, wk#) v# = MatMul(n#, wv#)
    tq# = RotaryEmbedding<num_heads=Q>(q#, cos, sin, positions)
    tk# = RotaryEmbedding<num_heads=K>(k#, cos, sin, positions)
    a#, keys#, values# = Attention<is_causal=1, q_num_heads=Q, kv_num_heads=K>(
        tq#, tk#, v#, "", past_keys#, past_values#)
    o# = MatMul(a#, wo#) h# = Add(x#, o#) m# = RMSNormalization(h#, gain)
    g# = MatMul(m#, wg#) s# = Sigmoid(g#) f# = Mul(g#, s#) u# = MatMul(m#, wu#) p# = Mul(f#, u#)
    d# = MatMul(p#, wd#) NEXT = Add(h#, d#)"""


def layer_shapes(shrink):
    hidden, inner, keys = HIDDEN // shrink, INNER // shrink, max(HEAD, KEYS // shrink)
    attention = {"wq": (hidden, hidden), "wk": (hidden, keys), "wv": (hidden, keys)}
    mlp = {"wg": (hidden, inner), "wu": (hidden, inner), "wd": (inner, hidden)}
    return attention | {"wo": (hidden, hidden)} | mlp


def saved(proto, shapes, folder):
    """With random matrices of these shapes in a file beside it."""
    with Path(folder, "weights").open("wb") as file:
        for seed, (name, (k, n)) in enumerate(shapes.items()):
            tensor = proto.graph.initializer.add(name=name, dims=(k, n))
            tensor.data_type, tensor.data_location = tensor.FLOAT16, tensor.EXTERNAL
            for key, value in {"location": "weights", "offset": file.tell()}.items():
                tensor.external_data.add(key=key, value=str(value))
            tensor.external_data.add(key="length", value=str(2 * k * n))
            period = normal(PERIOD, seed=seed, scale=k**-0.5, dtype=np.float16)
            file.writelines(period[: k * n - start] for start in range(0, k * n, PERIOD))
    onnx.save(proto, path := Path(folder, "model.onnx"))
    return path


def decoder(layers, shrink, longest, folder):
    """The model's path, and a function from rows to inputs."""
    shapes = layer_shapes(shrink)
    hidden, keys = shapes["wk"]
    text = _LAYER.replace("=Q", f"={hidden // HEAD}").replace("=K", f"={keys // HEAD}")
    body = "".join(text.replace("#", str(n)).replace("NEXT", f"x{n + 1}") for n in range(layers))
    body += f""" last = Slice(x{layers}, minus_one, end, one)
        normed = RMSNormalization(last, gain) logits = MatMul(normed, head)"""
    cache = (1, keys // HEAD, PAST, HEAD)
    pasts = [f"past_{kind}{n}" for n in range(layers) for kind in ("keys", "values")]
    inputs = [f"float16[1,s,{hidden}] x0", "int64[1,s] positions"]
    inputs += [f"float16{list(cache)} {name}" for name in pasts]
    angles = np.outer(np.arange(PAST + longest), 500000.0 ** -np.linspace(0, 1, HEAD // 2))
    tables = {"cos": np.cos(angles), "sin": np.sin(angles), "gain": np.ones(hidden)}
    constants = {name: x.astype(np.float16) for name, x in tables.items()}
    constants |= {"minus_one": np.array([-1]), "end": np.array([1 << 40]), "one": np.array([1])}
    proto = model(f"({', '.join(inputs)}) => (logits) {{ {body} }}", 23, **constants)
    matrices = {f"{name}{n}": shape for n in range(layers) for name, shape in shapes.items()}

    def feed(rows):
        tokens = {"x0": normal(1, rows, hidden, dtype=np.float16)}
        tokens["positions"] = PAST + np.arange(rows)[None]
        return tokens | dict.fromkeys(pasts, normal(*cache, dtype=np.float16))

    return saved(proto, matrices | {"head": (hidden, VOCABULARY // shrink)}, folder), feed


def matmul(k, n, folder):
    proto = model(f"(float16[m,{k}] x) => (y) {{ y = MatMul(x, w) }}")
    return saved(proto, {"w": (k, n)}, folder), lambda rows: {
        "x": normal(rows, k, dtype=np.float16)
    }


def engines(path, feed, arguments):
    feeds = list(map(feed, arguments.rows))
    shapes = {name: [each[name].shape for each in feeds] for name in feeds[0]}
    options = {"opt_level": arguments.opt_level, "cache_dir": arguments.cache}
    return {
        weights or "fp16": glassrt.build(
            path, "fp16", shapes, arguments.target, weight_precision=weights, **options
        )
        for weights in (None, arguments.weights)
    }


def errors(pair, feed):
    """Rounding to INT4 costs one layer 0.075, and to INT8 0.009. Far more is a wrong kernel."""
    plain, packed = (next(iter(engine.run(feed).values())) for engine in pair.values())
    return float(f"{relative_error(packed, plain):.2g}")


def race_matmuls(arguments, folder):
    """The times are the autotuner's, which runs each candidate on cold weights."""
    shapes = layer_shapes(arguments.shrink)
    (hidden, keys), (_, inner) = shapes["wk"], shapes["wg"]
    for k, n in ((hidden, hidden + 2 * keys), shapes["wo"], (hidden, 2 * inner), shapes["wd"]):
        path, feed = matmul(k, n, folder)
        pair = engines(path, feed, arguments)
        for point, rows in zip(("low", "opt", "high"), arguments.rows):
            row = {"k": k, "n": n, "rows": rows, "error": errors(pair, feed(rows))}
            for name, engine in pair.items():
                trials = engine.describe()["steps"][0].get("tried", [])
                times = {
                    t["tactic"]: t["failure"] or t["microseconds"]
                    for t in trials
                    if t["point"] == point
                }
                best = min((us for us in times.values() if isinstance(us, float)), default=None)
                row |= {f"{name}_us": best, f"{name}_trials": times}
            print(json.dumps(row), flush=True)


def race_decoders(arguments, folder):
    path, feed = decoder(arguments.layers, arguments.shrink, arguments.rows[-1], folder)
    pair, target = engines(path, feed, arguments), arguments.target
    rate = timing.ceilings()["bytes"] if target == "cuda" else None
    for rows in arguments.rows:
        row, inputs = {"rows": rows, "error": errors(pair, feed(rows))}, feed(rows)
        launches = [timing.LAUNCHERS[target](engine, inputs) for engine in pair.values()]
        rounds = [[timing.TIMERS[target](launch) for launch, _ in launches] for _ in range(3)]
        times = [statistics.median(each) for each in zip(*rounds)]
        for (name, engine), us in zip(pair.items(), times):
            row[f"{name}_us"] = round(us, 1)
            if rate and rows == 1:
                row[f"{name}_share_of_copy_rate"] = engine.describe()["weight_bytes"] / us / rate
            if arguments.steps:
                row[f"{name}_steps"] = engine.context().time_steps(inputs, 3)
        print(json.dumps(row | {"speedup": round(times[0] / times[1], 3)}), flush=True)


def main():
    races = {"matmuls": race_matmuls, "decoder": race_decoders}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=races)
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--rows", default=[1, 16, 2048], type=int, nargs=3)
    parser.add_argument("--layers", default=8, type=int)
    parser.add_argument("--shrink", default=1, type=int, help="divides the widths")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--opt-level", default=3, type=int)
    parser.add_argument("--cache", help="a cache folder")
    parser.add_argument("--steps", action="store_true", help="also time each step")
    arguments = parser.parse_args()
    if arguments.target == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    with tempfile.TemporaryDirectory() as folder:
        races[arguments.race](arguments, folder)


if __name__ == "__main__":
    main()
