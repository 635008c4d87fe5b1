"""Which tactics are timed. Times come from a formula, so that the best tactic is known."""

import contextlib
import gc
import math
import signal
import sys
import threading

import pytest

from glassrt.compiler import pipeline
from glassrt.compiler.autotune.autotuner import Autotuner, Card
from glassrt.compiler.autotune.search import EFFORTS, Search
from glassrt.compiler.autotune.tactic_workload import DISAGREES, TacticWorkload
from glassrt.compiler.codegen.hardware import Hardware
from glassrt.compiler.frontend.importer import import_model
from glassrt.compiler.frontend.model_file import read_model
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import Trial
from glassrt.runner.process import Worker
from glassrt.runner.runner import Runner
from glassrt.support.busy_python import busy_python
from glassrt.targets import resolve_target
from tests.support.models import model

LARGE = "float16[4096,4096] a, float16[4096,512] b"
ONE = model(f"({LARGE}) => (y) {{ y = MatMul(a, b) }}")
TWO = model(
    f"({LARGE}, float16[64,64] c) => (y, z) {{ y = MatMul(a, b) z = MatMul(c, c) }}",
)


def microseconds(tactic):
    """Least for a tile of 64x64x128, which the cost model does not expect."""
    sides = zip((tactic.m, tactic.n, tactic.k), (64, 64, 128))
    return math.prod(1.1 ** abs(math.log2(own / best)) for own, best in sides)


@pytest.fixture
def rounds(monkeypatch):
    """The labels of each round that is run. Those in `rounds.wrong` give other results."""

    class Rounds(list):
        wrong = frozenset()

    def run(self, runner, candidates):
        found.append([x.label for x in candidates])
        wrong = [x.label in found.wrong for x in candidates]
        winners = max(wrong, key=wrong.count)
        scale = 1 + self.choice.step.step.work.multiply_adds / 1e6
        return [
            Trial("opt", x.label, scale * microseconds(x.tactic))
            if side == winners
            else Trial("opt", x.label, None, DISAGREES)
            for x, side in zip(candidates, wrong)
        ]

    found = Rounds()
    monkeypatch.setattr(TacticWorkload, "run", run)
    monkeypatch.setattr(Runner, "prepare", lambda self: None)
    monkeypatch.setattr("glassrt.compiler.autotune.autotuner.finalists", lambda *arguments: {})
    return found


def tuned(proto, folder, level=3):
    options = BuildOptions.parse("fp16")
    with contextlib.closing(Autotuner(resolve_target("emulator", cache_dir=folder), 1)) as tuner:
        tuner.card, tuner.level = Card(0, "a card", 1 << 30), level
        builder = pipeline.start_plan(
            import_model(read_model(proto), options), options, tuner.hardware
        )
        return pipeline.finish_plan(builder, options, tuner.choose).steps


def test_later_rounds_find_what_the_cost_model_ranks_low(rounds, tmp_path):
    (step,) = tuned(ONE, tmp_path)
    (thorough,) = tuned(ONE, tmp_path, level=5)
    times = [trial.microseconds for trial in thorough.trials]
    assert len(step.trials) <= EFFORTS[3].most
    assert min(trial.microseconds for trial in step.trials) <= min(times)
    assert min(times) < min(times[: len(step.trials)])
    assert step.variants[0].tactic == min(step.trials, key=lambda t: t.microseconds).tactic


def test_a_step_that_hardly_matters_gets_one_round(rounds, tmp_path):
    small, large = sorted(tuned(TWO, tmp_path), key=lambda step: step.work.multiply_adds)
    assert len(small.trials) == EFFORTS[3].first < len(large.trials)


def test_rounds_are_cached_and_shared_between_models(rounds, tmp_path):
    first = tuned(ONE, tmp_path)
    rounds.clear()
    assert tuned(ONE, tmp_path)[0].trials == first[0].trials and not rounds
    tuned(TWO, tmp_path)
    assert len(rounds) == 1


@pytest.mark.parametrize("number", [0, 1])
def test_wrong_candidates_that_outnumber_their_round_are_outvoted(number, rounds, tmp_path):
    tuned(ONE, tmp_path / "first")
    rounds.wrong = set(rounds[number][-3:])
    (step,) = tuned(ONE, tmp_path / "second")
    assert {trial.tactic for trial in step.trials if trial.failure} == rounds.wrong


def test_one_triton_kernel_checks_a_first_round_of_hoppers(rounds, tmp_path, monkeypatch):
    hopper = Hardware(90, 132, 227 << 10, hopper_kernels=True)
    monkeypatch.setattr("glassrt.compiler.autotune.autotuner.EMULATED_HARDWARE", hopper)
    monkeypatch.setattr(f"{__name__}.microseconds", lambda tactic: 1 + tactic.portable)
    tuned(model("(float16[4096,1024] a) => (y) { y = Gemm<transB=1>(a, a) }"), tmp_path)
    assert [label.startswith("Hopper") for label in rounds[0]] == [True, False, True, True]
    assert all(later[0] == rounds[0][1] for later in rounds[1:]) and rounds[1:]


def test_other_steps_kernels_are_written_while_a_round_is_timed(rounds, tmp_path, monkeypatch):
    run, first_round, written = TacticWorkload.run, Search._first_round, threading.Semaphore(0)
    monkeypatch.setattr(Search, "_first_round", lambda x: [first_round(x), written.release()][0])

    def run_once_both_are_written(self, runner, candidates):
        assert rounds or all(written.acquire(timeout=60) for _ in range(2))
        return run(self, runner, candidates)

    monkeypatch.setattr(TacticWorkload, "run", run_once_both_are_written)
    assert all(step.trials for step in tuned(TWO, tmp_path))


def test_ctrl_c_ends_the_round_that_is_being_timed(tmp_path, monkeypatch, ctrl_c):
    """The emulator would take hours over it."""
    workers, send = [], Worker.send

    def interrupting(self, request, *arguments):
        send(self, request, *arguments)
        if request[0] == "run":
            workers.append(self._process)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(Worker, "send", interrupting)
    settings = sys.getswitchinterval(), gc.get_threshold()
    with pytest.raises(KeyboardInterrupt), busy_python():
        tuned(ONE, tmp_path)
    (worker,) = workers
    assert worker.poll() is not None
    assert (sys.getswitchinterval(), gc.get_threshold()) == settings
