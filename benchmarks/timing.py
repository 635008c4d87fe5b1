"""The one way in which both sides are timed."""

import statistics
import timeit

import torch

REPLAYS = 5


def microseconds(launch, samples=20):
    """The median over samples of a few launches in a row, on PyTorch's current stream."""
    for _ in range(REPLAYS):
        launch()
    times = []
    for _ in range(samples):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        launch()  # keeps the GPU busy while the timed ones are queued
        start.record()
        for _ in range(REPLAYS):
            launch()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / REPLAYS)
    return statistics.median(times)


def host_microseconds(launch):
    """One launch on the CPU: enough to try the benchmark out, not to measure."""
    return timeit.timeit(launch, number=1) * 1e6


TIMERS = {"cuda": microseconds, "cpu": host_microseconds}


def host_launcher(engine, feed):
    """As `engine_launcher`, for the cpu target."""
    outputs = {}
    inputs = {spec.name: feed[spec.name].astype(spec.dtype) for spec in engine.inputs}

    def launch():
        outputs.update({key: torch.tensor(array) for key, array in engine.run(inputs).items()})

    return launch, outputs


def engine_launcher(engine, feed):
    """Binds the engine to GPU tensors. Returns the launch, and the tensors that it fills."""

    def dtype(spec):
        return getattr(torch, spec.dtype.name)

    context = engine.context()
    inputs = {s.name: torch.from_numpy(feed[s.name]).to("cuda", dtype(s)) for s in engine.inputs}
    shapes = context.output_shapes({name: array.shape for name, array in feed.items()})
    outputs = {
        s.name: torch.empty(shapes[s.name], dtype=dtype(s), device="cuda") for s in engine.outputs
    }
    binding = context.bind(inputs, outputs)
    stream = torch.cuda.current_stream().cuda_stream
    return lambda: binding.launch(stream), outputs


LAUNCHERS = {"cuda": engine_launcher, "cpu": host_launcher}


def ceilings():
    """FP16 operations and bytes per microsecond, from a large matmul and a large copy."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.half)
    source, target = torch.empty(2, 1 << 30, device="cuda", dtype=torch.uint8)
    return {
        "operations": 2 * 8192**3 / microseconds(lambda: a @ b, 3),
        "bytes": 2 * source.numel() / microseconds(lambda: target.copy_(source), 3),
    }
