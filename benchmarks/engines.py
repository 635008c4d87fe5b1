"""GlassRT's side of the comparison. It runs in a process of its own, which keeps the engines."""

import functools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import glassrt
from benchmarks import bfloat16, floor, timing
from benchmarks.rows import feed_for, is_heavy, model_name
from tests.support.models import oracle, relative_error
from zoo import reference, zoo

RANGE = (1, 8, 32)
ROUNDS = 3


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def model_of(model):
    """A ModelProto, or the path of a heavy model."""
    return zoo.write(model, _folder().name) if is_heavy(model) else zoo.make(model)


@functools.cache
def twin_in_bf16(model):
    return zoo.write_filled(bfloat16.twin_of(model), Path(_folder().name, f"{model}-bf16.onnx"))


@functools.cache
def answers_for(name, batch, device="cuda"):
    if not is_heavy(name):
        return oracle(model_of(name))(feed_for(name, batch))
    answers = reference.answers(model_name(name), feed_for(name, batch), device)
    torch.cuda.empty_cache()
    return answers


def build(name, batches, cache, opt_level=3, precision="fp16", samples=None, device="cuda"):
    """The engine, and the seconds it took."""
    half = "bf16" if precision == "bf16" else "fp16"
    model = (twin_in_bf16 if is_heavy(name) and half == "bf16" else model_of)(model_name(name))
    feeds = [feed_for(name, batch) for batch in batches]
    halves = None
    if not is_heavy(name):
        floats = [key for key, array in feeds[0].items() if array.dtype == np.float32]
        halves = dict.fromkeys([*floats, *zoo.manifest()[name]["outputs"]], half)
    shapes = {key: [feed[key].shape for feed in feeds] for key in feeds[0]}
    start = time.perf_counter()
    options = {"io_dtypes": halves, "cache_dir": cache, "opt_level": opt_level, "samples": samples}
    engine = glassrt.build(model, precision, shapes, device, **options)
    return engine, time.perf_counter() - start


def largest_error(outputs, answers):
    errors = [relative_error(outputs[key].float().cpu().numpy(), answers[key]) for key in answers]
    return float(f"{np.max(errors):.1e}")  # unlike max, np.max keeps a NaN


def timed_steps(engine, feed):
    times = engine.context().time_steps(feed, 3)
    return [step | {"us": times.get(step["name"])} for step in engine.describe()["steps"]]


class Side:
    """Each method that takes a row builds its engine, unless this process already has it."""

    def __init__(self, cache, opt_level, device):
        self._device, self._cache, self._built = device, cache, {}
        self._build = functools.partial(build, cache=cache, opt_level=opt_level, device=device)
        if device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())

    def _engine(self, name, batch):
        """The engine, its seconds to build, its launch and the tensors that it fills."""
        if (name, batch) not in self._built:
            engine, seconds = self._build(name, [batch])
            launcher = timing.LAUNCHERS[self._device](engine, feed_for(name, batch))
            self._built[name, batch] = engine, seconds, *launcher
        return self._built[name, batch]

    def build(self, name, batch):
        engine, seconds, _, _ = self._engine(name, batch)
        described = engine.describe()
        return {
            "launches": len(described["steps"]),
            "memory_mib": round((described["weight_bytes"] + described["arena_bytes"]) / 2**20),
            "build_s": round(seconds, 1),
        }

    def synchronize(self):
        """Raises if a fault has left the GPU's context unusable."""
        if self._device == "cuda":
            torch.cuda.synchronize()

    def card(self):
        return {
            "card": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "ceilings": timing.ceilings(),
        }

    def microseconds(self, name, batch):
        _, _, launch, _ = self._engine(name, batch)
        return timing.TIMERS[self._device](launch)

    def error(self, name, batch):
        _, _, launch, outputs = self._engine(name, batch)
        launch()
        return {"error": largest_error(outputs, answers_for(name, batch, self._device))}

    def work(self, name, batch):
        shapes = {key: array.shape for key, array in feed_for(name, batch).items()}
        return {"work": floor.least_work(model_of(model_name(name)), shapes)}

    def steps(self, name, batch):
        return {"steps": timed_steps(self._engine(name, batch)[0], feed_for(name, batch))}

    def rebuild(self, name, batch):
        first, (second, seconds) = self._engine(name, batch)[0], self._build(name, [batch])
        paths = [Path(self._cache, f"{number}.engine") for number in range(2)]
        first.save(paths[0])
        second.save(paths[1])
        start = time.perf_counter()
        glassrt.load(paths[0], self._device, rebuild=False)
        return {
            "warm_build_s": round(seconds, 1),
            "load_s": round(time.perf_counter() - start, 2),
            "identical": paths[0].read_bytes() == paths[1].read_bytes(),
        }

    def release(self, name, batch):
        self._built.pop((name, batch), None)

    def ranges(self, name):
        """One engine for a range of batch sizes, against a fixed one at each of its points."""
        ranged, rows = self._build(name, RANGE)[0], []
        for batch in RANGE:
            fixed, _ = self._build(name, [batch])
            sides = [timing.engine_launcher(e, feed_for(name, batch)) for e in (ranged, fixed)]
            rounds = [[timing.microseconds(launch) for launch, _ in sides] for _ in range(ROUNDS)]
            ranged_us, fixed_us = (round(statistics.median(times), 1) for times in zip(*rounds))
            row = {"model": name, "batch": batch, "range_us": ranged_us, "fixed_us": fixed_us}
            rows.append(row | {"error": largest_error(sides[0][1], answers_for(name, batch))})
        return rows
