"""GlassRT against compiled PyTorch, in one run on one card.

python -m benchmarks.compare [MODEL:BATCH ...] [--ranges] [-o FOLDER]
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import statistics
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import chart, rows
from benchmarks.peer import Peer

ROUNDS = 3


@functools.cache
def _side(*settings):
    from benchmarks.engines import Side

    return Side(*settings)


def _call(settings, method, *arguments):
    return getattr(_side(*settings), method)(*arguments)


class Worker:
    """GlassRT's process. It is replaced after a crash or a GPU fault, which outlast a row."""

    def __init__(self, *settings):
        self._settings, self._pool = settings, None

    def __call__(self, method, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._pool.submit(_call, self._settings, method, *arguments).result()

    @contextlib.contextmanager
    def noting_failure(self, row):
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            row.setdefault("failures", []).append(f"{type(error).__name__}: {error}")
            try:
                self("synchronize")
            except Exception:
                self.close()

    def close(self):
        if self._pool:
            self._pool.shutdown()
            self._pool = None


def time_both(key, peer, worker):
    rounds = [(peer and peer.microseconds(), worker("microseconds", *key)) for _ in range(ROUNDS)]
    theirs, ours = (statistics.median(times) if all(times) else None for times in zip(*rounds))
    return {
        "glassrt_us": round(ours, 1),
        "peer_us": theirs and round(theirs, 1),
        "speedup": theirs and round(theirs / ours, 3),
    }


def measure(row, peer, worker, ceilings, steps):
    """Adds to the row what can be measured of it."""
    key = row["model"], row["batch"]
    if "failures" not in row:
        with worker.noting_failure(row):
            row |= time_both(key, peer, worker)
    if "failures" in row:
        return
    methods = ["error", "work"]
    if key in (("resnet50", 1), ("bert-base", 1)):
        methods.append("rebuild")
    if steps:
        methods.append("steps")
    for method in methods:
        with worker.noting_failure(row):
            row |= worker(method, *key)
    work = row.pop("work", None)
    if work and ceilings:
        row["floor_us"] = round(max(work[kind] / ceilings[kind] for kind in work), 1)
    with worker.noting_failure(row):
        worker("release", *key)


def run(arguments, peers, worker):
    """Builds while the peers compile, and measures what is built as soon as they all have."""
    report, waiting = {"rows": [], "ranges": []}, []

    def record(section, row):
        print(json.dumps({key: row[key] for key in row if key != "steps"}), flush=True)
        report[section].append(row)
        (arguments.output / "results.json").write_text(json.dumps(report, indent=1) + "\n")

    def wait_for_peers():
        for peer in peers.values():
            peer.wait_until_compiled()

    def measure_waiting():
        wait_for_peers()
        if arguments.device == "cuda" and "ceilings" not in report:
            with worker.noting_failure(report):
                report.update(worker("card"))
        while waiting:
            row = waiting.pop(0)
            peer = peers.get(peer_key(row["model"], row["batch"]))
            measure(row, peer, worker, report.get("ceilings"), arguments.steps)
            record("rows", row)

    if arguments.peers_first:
        wait_for_peers()
    for name, batch in arguments.rows:
        row = {"model": name, "batch": batch}
        with worker.noting_failure(row):
            row |= worker("build", name, batch)
            print(f"built {name}:{batch} in {row['build_s']} s", file=sys.stderr, flush=True)
        waiting.append(row)
        if all(peer.is_compiled() for peer in peers.values()):
            measure_waiting()
    measure_waiting()
    for name in ("bert-base", "resnet50") if arguments.ranges else ():
        with worker.noting_failure(report):
            for row in worker("ranges", name):
                record("ranges", row)
    return report


def peer_key(name, batch):
    return name.removesuffix("-dynamo"), batch


def problems(report):
    from tests.test_zoo import tolerance

    yield from report.get("failures", ())
    for row in report["rows"] + report["ranges"]:
        label = f"{row['model']}:{row['batch']}"
        yield from (f"{label}: {failure}" for failure in row.get("failures", ()))
        if not row.get("error", 0) <= tolerance(row["model"], "fp16"):
            yield f"{label}: its error against FP32 is {row['error']}"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=rows.ROWS, metavar="MODEL:BATCH")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-results"))
    parser.add_argument("--ranges", action="store_true", help="also time engines for batch 1 to 32")
    parser.add_argument(
        "--steps", action="store_true", help="also record each step's time and trials"
    )
    parser.add_argument("--no-peer", action="store_true", help="time only GlassRT")
    parser.add_argument(
        "--peers-first",
        action="store_true",
        help="build only once the peers have compiled, for true build times",
    )
    parser.add_argument("--opt-level", type=int, default=3)
    parser.add_argument("--cache", help="a cache folder to keep; by default, an empty one")
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        default="cuda",
        help="cpu tries the benchmark out on the heavy models' small versions",
    )
    arguments = parser.parse_args()
    try:
        arguments.rows = [rows.parse(row) for row in arguments.rows]
    except ValueError as error:
        parser.error(str(error))
    return arguments


def main():
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        cache = arguments.cache or stack.enter_context(tempfile.TemporaryDirectory())
        worker = Worker(cache, arguments.opt_level, arguments.device)
        stack.callback(worker.close)
        peers = {}
        for key in {peer_key(*row) for row in arguments.rows if not arguments.no_peer}:
            peers[key] = Peer(*key, arguments.device)
            stack.callback(peers[key].close)
        report = run(arguments, peers, worker)
    if "card" in report:
        chart.draw(report, arguments.output / "chart.png")
    if found := list(problems(report)):
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main()
