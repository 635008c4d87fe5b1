"""Hopper's kernels under compute-sanitizer, at sizes that no tile divides."""

import subprocess
import sys
from unittest import mock

import pytest

import glassrt
from glassrt.compiler.autotune.autotuner import Autotuner
from glassrt.compiler.autotune.tactic_workload import TacticWorkload
from glassrt.compiler.templates.hopper import attention, few_rows, matmul
from glassrt.runner.sanitizer import find_sanitizer
from tests.compiler.calibration.test_eight_bit import residual_net
from tests.compiler.templates import test_short_matmul
from tests.compiler.templates.test_hopper_tokens import PACKED, normed_projection
from tests.support.hopper_models import ATTENTIONS, PRODUCTS, build, rounded

pytestmark = pytest.mark.thorough
TACTICS_OF_A_SOURCE = 3


def at(make, cut=lambda feed: feed, **options):
    proto, feeds = make()
    feed = cut(feeds[0])
    build(proto, [feed], "sm_90", samples=[feed] if options else None, **options)


def heads(count, queries=None):
    return lambda feed: {
        name: x[:, :count, : queries if name in ("q", "mask") else None] for name, x in feed.items()
    }


def in_8_bits(precision):
    proto, feeds = residual_net()
    glassrt.build(proto, precision, {"x": feeds[0]["x"].shape}, "sm_90", samples=feeds)


def few_tokens(proto, **shapes):
    build(proto, [{name: rounded(*shape) for name, shape in shapes.items()}], "sm_90")


BUILDS = {
    **{
        name: lambda name=name: at(PRODUCTS[name])
        for name in ("odd-columns", "long-sum", "conv-strided", "conv-moments", "rotary-rms")
    },
    "shortcut": lambda: at(PRODUCTS["conv-shortcut-uneven"]),
    "traded-pairs": lambda: at(PRODUCTS["rotary-96"]),
    **{
        f"short-{name}": lambda name=name: at(test_short_matmul.MODELS[name])
        for name in ("ragged-columns", "conv", "conv-concatenated")
    },
    "persistent-attention": lambda: at(ATTENTIONS["width-40"]),
    **{name: lambda name=name: at(ATTENTIONS[name], heads(2)) for name in ("causal", "holes")},
    "short-attention": lambda: at(ATTENTIONS["shared-keys"], lambda f: {x: f[x][:1] for x in f}),
    "decoding": lambda: at(ATTENTIONS["width-80"], heads(3, 5)),
    "int8-scores": lambda: at(ATTENTIONS["width-80"], heads(2), node_precisions={"*": "int8"}),
    "fp8": lambda: in_8_bits("fp8"),
    "int8": lambda: in_8_bits("int8"),
    "few-rows": lambda: few_tokens(normed_projection("RMS"), x=(3, 1000), r=(3, 4400)),
    "packed": lambda: few_tokens(PACKED["zeros"][0]()[0], x=(13, 4200)),
}


def tactics_of(source, sizes):
    found = list(unlike(source.tactics(sizes)))
    if found and isinstance(source, attention.HopperAttention):
        found[0] = source.clustered(found[0])
    return found


def unlike(tactics):
    """A few, each with the most traits that those before it lack."""

    def traits(tactic):
        return {(k, min(v, 4) if isinstance(v, int) else v) for k, v in vars(tactic).items()}

    seen, left = set(), list(tactics)
    for _ in range(min(TACTICS_OF_A_SOURCE, len(left))):
        left.remove(tactic := max(left, key=lambda x: len(traits(x) - seen)))
        seen |= traits(tactic)
        yield tactic


@pytest.fixture
def cases(request, monkeypatch, tmp_path):
    """A file with cases of each of Hopper's sources that serves a step of the model."""
    monkeypatch.setattr(matmul, "_LEAST_WORK", 0)
    monkeypatch.setattr(attention, "_LEAST_SCORES", 0)
    monkeypatch.setattr(few_rows, "_FEWEST_WEIGHTS", 0)
    choose, path = Autotuner.choose, tmp_path / "cases"

    def writing(autotuner, choices):
        for choice in (x for x in choices if x.timed):
            tactics = [x for own in choice.step.sources for x in tactics_of(own, choice.sizes)]
            made = filter(None, map(choice.make, tactics))
            candidates = [x for x in made if x.kernels[-1].language == "cuda"]
            assert not any(autotuner.compile(candidates))
            workload = TacticWorkload(choice, candidates)
            for case in map(workload._case, candidates):
                case.dump(case, file)
        choose(autotuner, choices)

    with path.open("wb") as file, mock.patch.object(Autotuner, "choose", writing):
        BUILDS[request.param]()
    return path


@pytest.mark.parametrize("cases", BUILDS, indirect=True)
def test_each_model_has_cases(cases):
    assert b"griddepcontrol" in cases.read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("cases", BUILDS, indirect=True)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_it_finds_nothing(tool, cases, hopper):
    program = find_sanitizer() or pytest.skip("this needs compute-sanitizer")
    command = [program, f"--tool={tool}", "--error-exitcode=1", "--print-limit=6"]
    command += ["--report-api-errors=no"]  # the runtime asks questions that may fail
    command += ["--padding=65536"] if tool == "memcheck" else []
    command += [sys.executable, "-m", "tests.support.run_cases", cases]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and "SUMMARY: 0 " in done.stdout
