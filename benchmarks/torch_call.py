"""The host's time for a call through torch.compile, beyond PyTorch's guards, and a bound launch's.

python -m benchmarks.torch_call
With --mock it needs no GPU, and the driver's calls take no time.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import time
from unittest import mock

import torch
from cuda.bindings import driver as cu
from torch import nn

from glassrt.api.pytorch import backend, runner
from glassrt.runtime.cuda import contexts
from glassrt.runtime.device_arrays import DeviceView


class Layers(nn.Module):
    """As many inputs and outputs as BERT has."""

    def __init__(self, weights):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(weights // 2)))

    def forward(self, x, scale, shift):
        y = self.layers(x) * scale + shift
        return y, y.sum(1)


def microseconds(call, wait):
    """Few enough at a time that the stream's queue never fills."""
    times = []
    for _ in range(200):
        wait()
        start = time.perf_counter()
        for _ in range(4):
            call()
        times.append((time.perf_counter() - start) * 1e6 / 4)
    return round(statistics.median(times), 1)


def bound_launch(engine, inputs, outputs):
    def view(spec, x):
        strides = tuple(stride * x.itemsize for stride in x.stride())
        return DeviceView(x.data_ptr(), spec.dtype, tuple(x.shape), strides, None, x)

    context = engine.context()
    with mock.patch.object(context, "_array", lambda spec, x, in_place: view(spec, x)):
        pairs = (engine.inputs, inputs), (engine.outputs, outputs)
        binding = context.bind(*({s.name: x for s, x in zip(*pair)} for pair in pairs))
    return lambda: binding.launch(0)


@contextlib.contextmanager
def instant_driver():
    calls = dict.fromkeys(["cuGraphLaunch", "cuEventRecord", "cuMemcpyDtoDAsync"], (0,))
    calls |= {"cuStreamIsCapturing": (0, 0), "cuCtxGetId": cu.cuCtxGetId(0)}
    with mock.patch.multiple(cu, **{name: lambda *a, r=r: r for name, r in calls.items()}):
        yield


@torch.no_grad()
def measure(weights, dynamic, freeze, device, timing):
    seen = {}

    def noting(graph, examples):
        options = {"target": "cuda", "opt_level": 0, "freeze": freeze}
        run = backend.compile_graph(graph, examples, options=options)
        return lambda *args: seen.update(run=run, args=args) or run(*args)

    torch.compiler.reset()
    inputs = [torch.randn(4, 16, device=device) for _ in range(3)]
    for x in inputs if dynamic else ():
        torch._dynamo.mark_dynamic(x, 0)
    model = Layers(weights).to(device).eval()
    outputs = torch.compile(model, backend=noting)(*inputs)
    run, args = seen["run"], seen["args"]
    others = torch.randn(2000, 4, 16, device=device)
    moving = itertools.cycle([[y if x is inputs[0] else x for x in args] for y in others])
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    engine = backend.engines()[-1]
    named = dict(zip(["x", "scale", "shift"], inputs)) | model.state_dict()
    with timing():
        calls = {
            "bound_launch_us": bound_launch(
                engine, [named[x.name] for x in engine.inputs], outputs
            ),
            "same_addresses_us": lambda: run(*args),
            "new_addresses_us": lambda: run(*next(moving)),
        }
        times = {name: microseconds(call, wait) for name, call in calls.items()}
    return {"weights": weights, "dynamic": dynamic, "freeze": freeze} | times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mock", action="store_true")
    parser.add_argument("--weights", type=int, nargs="+", default=[2, 200])
    parser.add_argument("--freeze", action="store_true")
    given = parser.parse_args()
    device, timing = ("cpu", instant_driver) if given.mock else ("cuda", contextlib.nullcontext)
    with contextlib.ExitStack() as stack:
        if given.mock:
            from tests.mock_driver import MockDriver

            stack.enter_context(MockDriver().installed())
            stack.enter_context(contexts.current(0))
            on_host = {"gpu_device": lambda n: torch.device("cpu"), "current_stream": lambda n: 0}
            stack.enter_context(mock.patch.multiple(runner, **on_host))
        for weights, dynamic in itertools.product(given.weights, (False, True)):
            print(json.dumps(measure(weights, dynamic, given.freeze, device, timing)), flush=True)


if __name__ == "__main__":
    main()
