"""Recurrent layers in FP16, against cuDNN's through PyTorch, both as CUDA graphs.

python -m benchmarks.recurrent [LSTM:1 GRU:32 ...] [--width 512] [--times 128] [--steps]

A row is KIND:BATCH. The model has two bidirectional layers.
"""

import argparse
import json
import statistics

import numpy as np
import torch

import glassrt
from benchmarks import timing
from tests.support.models import model, normal, relative_error

ROUNDS = 3
LAYERS = 2
GATE_ORDERS = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}  # ONNX's, among PyTorch's


def as_onnx(kind, module, times, batch):
    """The nodes that PyTorch's exporter would write."""
    width, weights, nodes = module.hidden_size, {"joined": np.int64([0, 0, -1])}, []

    def stacked(name, layer):
        parts = [getattr(module, f"{name}_l{layer}{suffix}") for suffix in ("", "_reverse")]
        gates = torch.stack(parts).detach().half().unflatten(1, (-1, width))
        return gates[:, GATE_ORDERS[kind]].flatten(1, 2).numpy()

    more = ", linear_before_reset = 1" if kind == "GRU" else ""
    for n in range(LAYERS):
        weights[f"w{n}"], weights[f"r{n}"] = stacked("weight_ih", n), stacked("weight_hh", n)
        weights[f"b{n}"] = np.hstack([stacked("bias_ih", n), stacked("bias_hh", n)])
        nodes.append(
            f'y{n} = {kind} <hidden_size = {width}, direction = "bidirectional"{more}> '
            f"(x{n}, w{n}, r{n}, b{n}) t{n} = Transpose <perm = [0, 2, 1, 3]> (y{n}) "
            f"x{n + 1} = Reshape(t{n}, joined)"
        )
    signature = f"(float16[{times},{batch},{width}] x0) => (x{LAYERS})"
    return model(f"{signature} {{ {' '.join(nodes)} }}", **weights)


def graphed(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def measure(kind, batch, arguments):
    device, timer = arguments.device, timing.TIMERS[arguments.device]
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(arguments.width, arguments.width, LAYERS, bidirectional=True)
    feed = {"x0": normal(arguments.times, batch, arguments.width).astype(np.float16)}
    engine = glassrt.build(as_onnx(kind, module, arguments.times, batch), "fp16", target=device)
    launch, outputs = timing.LAUNCHERS[device](engine, feed)
    launch()
    got, x = outputs[f"x{LAYERS}"].cpu().numpy(), torch.from_numpy(feed["x0"]).to(device)
    expected = module.to(device)(x.float())[0].cpu().numpy()
    module.half().flatten_parameters()
    peer = graphed(lambda: module(x)) if device == "cuda" else lambda: module(x)
    rounds = [[timer(launch), timer(peer)] for _ in range(ROUNDS)]
    ours, theirs = (round(statistics.median(times), 1) for times in zip(*rounds))
    row = {"kind": kind, "batch": batch, "us": ours, "cudnn_us": theirs}
    row["error"] = float(f"{relative_error(got, expected):.1e}")
    row["repeats"] = np.array_equal(got, outputs[f"x{LAYERS}"].cpu().numpy())
    if arguments.steps:
        row["steps"] = {
            step["name"]: {x["tactic"]: x["failure"] or x["microseconds"] for x in step["tried"]}
            for step in engine.describe()["steps"]
        }
    return row


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["LSTM:1", "LSTM:32", "GRU:1", "GRU:32"])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--times", type=int, default=128)
    parser.add_argument("--steps", action="store_true", help="adds each step's trials")
    parser.add_argument("--device", choices=timing.TIMERS, default="cuda")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    for kind, _, batch in (row.partition(":") for row in arguments.rows):
        print(json.dumps(measure(kind, int(batch), arguments)), flush=True)


if __name__ == "__main__":
    main()
