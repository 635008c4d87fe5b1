"""Runs ONNX's node tests on one target, in worker processes, and reports each failure."""

import argparse
import collections
import json
import os
import random
import re
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.conformance import cases
from tests.conformance.judge import Outcome

_ONE_CORE = {"GLASSRT_JOBS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Worker:
    """A process that is replaced after a hang or a crash, which may have broken its GPU context."""

    def __init__(self, target, timeout):
        self.target, self.timeout = target, timeout
        self.process = None

    def judge(self, name):
        process = self.process = self.process or subprocess.Popen(
            [sys.executable, "-m", "tests.conformance.judge", self.target],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ | _ONE_CORE,
            start_new_session=True,
        )
        print(name, file=process.stdin, flush=True)
        if not select.select([process.stdout], [], [], self.timeout)[0]:
            outcome = Outcome(name, "timeout", f"over {self.timeout:g} s", seconds=self.timeout)
        elif line := process.stdout.readline():
            outcome = Outcome(*json.loads(line))
            if outcome.verdict != "crashed" or self.target != "cuda":
                return outcome
        else:
            outcome = Outcome(name, "crashed", f"the process ended with status {process.wait()}")
        self.stop()
        return outcome

    def stop(self):
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.wait()


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.conformance", description=__doc__)
    add = parser.add_argument
    add("--target", default="cpu", help="cpu, emulator, cuda, or sm_NN to compile only")
    add("--jobs", type=int, default=1, help="worker processes")
    add("-k", default="", metavar="REGEX", help="run only tests whose names match")
    add("--timeout", type=float, default=60, help="seconds allowed for each test")
    add("--stop-after", type=float, default=1e9, help="seconds after which to stop and report")
    add("--json", type=Path, metavar="FILE", help="write every outcome there")
    return parser.parse_args()


def run(names, arguments):
    pending, outcomes = collections.deque(names), []
    stopping = threading.Event()

    def work(worker):
        while not stopping.is_set():
            try:
                name = pending.popleft()
            except IndexError:
                return
            outcomes.append(worker.judge(name))

    workers = [Worker(arguments.target, arguments.timeout) for _ in range(arguments.jobs)]
    threads = [threading.Thread(target=work, args=[worker], daemon=True) for worker in workers]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    deadline = time.monotonic() + arguments.stop_after
    for thread in threads:
        thread.start()
    while any(t.is_alive() for t in threads) and time.monotonic() < deadline:
        if stopping.wait(0.05):
            break
    stopping.set()
    finished = sorted(outcomes)
    for worker in workers:
        worker.stop()
    return finished


def report(outcomes, selected, target, seconds):
    for outcome in sorted(outcomes, key=lambda outcome: outcome.verdict):
        if outcome.verdict != "passed":
            print(f"{outcome.verdict:8}{outcome.name}: {' '.join(outcome.reason.split())[:200]}")
    slowest = sorted(outcomes, key=lambda outcome: -outcome.seconds)[:5]
    print("slowest:", ", ".join(f"{outcome.name} {outcome.seconds:.1f} s" for outcome in slowest))
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    passed = counts.pop("passed", 0)
    counts["not run"] = selected - len(outcomes)
    if target != "cpu":
        counts["with host steps"] = sum(outcome.host_steps > 0 for outcome in outcomes)
    verb = "compiled" if target.startswith("sm_") else "passed"
    print(
        f"{target}: {passed} of {selected} {verb} ({passed / max(selected, 1):.1%}) "
        f"in {seconds:.0f} s; " + ", ".join(f"{n} {what}" for what, n in sorted(counts.items()))
    )
    return passed == selected


def main():
    arguments = parse_arguments()
    names = [name for name in cases.names() if re.search(arguments.k, name)]
    random.Random(0).shuffle(names)  # a run that is stopped early is then a fair sample
    start = time.monotonic()
    outcomes = run(names, arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps([o._asdict() for o in outcomes], indent=1))
    return 0 if report(outcomes, len(names), arguments.target, time.monotonic() - start) else 1


if __name__ == "__main__":
    sys.exit(main())
