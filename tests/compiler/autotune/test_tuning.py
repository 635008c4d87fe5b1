"""The autotuner's defences, and the cache."""

import contextlib
import re

import numpy as np
import pytest

import glassrt
from glassrt.compiler import pipeline as compiler
from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.autotune.digest import digest_kernel, majority
from glassrt.compiler.autotune.tactic_workload import TacticWorkload
from glassrt.compiler.frontend.importer import import_model
from glassrt.compiler.frontend.model_file import read_model
from glassrt.compiler.templates.contraction_tactics import ContractionTactic
from glassrt.compiler.templates.plane_tactics import PlaneTactic
from glassrt.plan.options import BuildOptions
from glassrt.runner.runner import Runner
from glassrt.support import dtypes
from glassrt.targets import resolve_target
from glassrt.targets.emulator import EmulatorDevice
from tests.support.models import check, model, normal
from tests.support.template_models import MODELS
from tests.support.volume_models import conv_then_norm

# Each spoils the kernel's last line, which is its store.
SABOTAGE = {
    "differs": lambda store: store.replace(", mask=", " * 1.01, mask="),
    "unwritten": lambda store: store.replace("mask=", "mask=(item != 77) & "),
    "stray": lambda store: store.replace("out0 +", "out0 + (1 << 42) +"),
    # Bounded: about 20 s on a GPU, and until it is killed in the emulator's loop.
    "slow": lambda store: (
        "    for _ in range(40_000_000):\n"
        "        tl.store(out0, tl.load(out0, volatile=True) + 1)\n" + store
    ),
}


def trials_with(sabotage, target):
    """The trials of three good candidates, and of a spoiled one that runs before them."""
    options = BuildOptions.parse(shapes={"x": [1000]})
    imported = import_model(read_model(model("(float[n] x) => (y) { y = Tanh(x) }")), options)
    trials = []

    def choose(choices):
        (choice,) = choices
        bad, *good = choice.candidates(4)
        (kernel,) = bad.kernels
        *head, store = kernel.source.splitlines()
        assert SABOTAGE[sabotage](store) != store
        kernel.source = "\n".join([*head, SABOTAGE[sabotage](store), ""])
        workload = TacticWorkload(choice, [bad, *good])
        workload.deadline, choice.winner = 5, good[0]
        trials.extend(*autotuner.measure([workload]))

    with autotuner_for(target) as autotuner:
        builder = compiler.start_plan(imported, options, autotuner.hardware)
        compiler.finish_plan(builder, options, lambda choices: choices and choose(choices))
    return trials


@contextlib.contextmanager
def autotuner_for(target):
    """With no timings in its cache."""
    with contextlib.closing(Autotuner(resolve_target(target), level=1)) as autotuner:
        autotuner._cache.get = autotuner._cache.put = lambda *arguments: None
        yield autotuner


def test_float8_results_are_compared_by_value():
    def digest_of(numbers):
        data = np.array(numbers, dtypes.FLOAT8).view(np.uint8)
        result = np.zeros(3, np.float32)
        function = EmulatorDevice().load(digest_kernel(dtypes.FLOAT8))
        function.run("digest", (1, 1, 1), [data, result.view(np.uint8), data.size, 1])
        return [result.tolist()]

    digests = [digest_of([1, -3, last]) for last in (0.0, -0.0, 0.002, 2)]
    assert digests[0][0][1] == 10  # the sum of squares
    assert majority(digests, [dtypes.FLOAT8], in_8_bits=True) == [True, True, True, False]


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        ("differs", "output differs"),
        ("unwritten", "output differs"),
        ("stray", "^(out-of-bounds write|fault): "),
        ("slow", "did not finish within 5 s"),
    ],
)
def test_a_bad_candidate_costs_only_itself(sabotage, reason, kernel_target):
    bad, *good = trials_with(sabotage, kernel_target)
    assert bad.microseconds is None and re.search(reason, bad.failure)
    assert len(good) == 3 and all(trial.microseconds > 0 for trial in good)


def test_a_large_step_is_timed_and_checked_on_a_slab():
    """The candidates' slabs end at different elements, and the emulator guards every buffer."""
    options = BuildOptions.parse("fp16", {"x": [1, 16, 24, 128]}, memory_limit="1GiB")
    imported = import_model(read_model(conv_then_norm(2, count=16)), options)
    found = []

    def choose(choices):
        for choice in choices:
            (choice.winner,) = choice.candidates(1)
            if "conv" in choice.step.step.name:
                tactics = [PlaneTactic(128, 16, 64, planes=3), ContractionTactic(256, 16, 256)]
                candidates = list(map(choice.make, tactics))
                whole, slab = (TacticWorkload(choice, candidates, share) for share in (1, 0.1))
                found.extend([*autotuner.measure([slab]), slab, whole])

    with autotuner_for("emulator") as autotuner:
        builder = compiler.start_plan(imported, options, autotuner.hardware)
        compiler.finish_plan(builder, options, choose)
    trials, slab, whole = found
    assert [trial.failure for trial in trials] == [None, None]
    assert slab.nbytes < whole.nbytes / 3
    (output,) = [buffer for buffer in slab.buffers if buffer["role"] == "output"]
    assert 0 < output["whole"] < output["count"]


def test_a_damaged_cache_is_made_again_with_a_warning(tmp_path):
    proto, _ = MODELS["pointwise"]()
    glassrt.build(proto, target="sm_90", cache_dir=tmp_path).save(tmp_path / "first")
    entries = list(tmp_path.rglob("*.json"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-9])
    with pytest.warns(glassrt.GlassWarning, match="damaged"):
        glassrt.build(proto, target="sm_90", cache_dir=tmp_path).save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_variants_cover_a_range_of_shapes(kernel_target):
    proto = model("(float[n,64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 96))
    feeds = [{"x": normal(rows, 64)} for rows in (1, 7, 64, 300, 2000)]
    shapes = {"x": ((1, 64), (64, 64), (2000, 64))}
    engine = check(proto, *feeds, target=kernel_target, shapes=shapes)
    *guarded, last = engine.describe()["steps"][0]["variants"]
    assert guarded and all(variant["guard"] for variant in guarded) and not last["guard"]


def test_an_unbounded_dim_falls_back_to_64_bit_indices():
    steps = glassrt.build(MODELS["pointwise"]()[0], target="emulator").describe()["steps"]
    narrow, wide = steps[0]["variants"]
    assert narrow["guard"] and "64-bit" not in narrow["tactic"]
    assert not wide["guard"] and "64-bit" in wide["tactic"]


def test_a_damaged_timing_cache_is_made_again():
    data = glassrt.TimingCache().serialize()
    assert glassrt.TimingCache(data).serialize() == data
    with pytest.warns(glassrt.GlassWarning, match="damaged"):
        assert len(glassrt.TimingCache(data[:-1] + b"!")) == 0


@pytest.mark.gpu
def test_a_timing_cache_gives_the_same_engine_with_no_timing(tmp_path, monkeypatch):
    proto = model("(float[70, 96] x) => (y) { y = MatMul(x, w) }", w=normal(96, 80))
    options = {"precision": "fp16", "target": "cuda", "opt_level": 1}
    cache = glassrt.TimingCache()
    first = glassrt.build(proto, **options, timing_cache=cache)
    monkeypatch.setattr(Runner, "run", None)
    carried = glassrt.TimingCache(cache.serialize())
    second = glassrt.build(proto, **options, timing_cache=carried, cache_dir=tmp_path)
    assert first.serialize() == second.serialize()
