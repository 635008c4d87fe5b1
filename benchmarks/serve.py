"""`glassrt serve` against its engine's own speed, through tritonclient with binary tensors.

    python -m benchmarks.serve                                            # on a GPU
    python -m benchmarks.serve --target cpu --models token-embedding

A client sends one row, and the next when it has the answer. Ray with two replicas is measured too,
if it is installed and can have a network namespace of its own.
"""

import argparse
import asyncio
import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

import glassrt
from tests.serving.live.harness import Server, descendants
from tests.support.models import relative_error
from zoo import zoo

PROTOCOLS = ["http", "grpc", "grpc-stream"]
CHECKED = 50  # one answer in so many is compared with the engine's own
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]


def prepare(name, folder, arguments):
    """Saves the engine. Gives some requests with their answers, and its seconds by batch size."""
    proto = zoo.make(name)
    if "pooler_output" in zoo.manifest()[name]["outputs"]:
        del proto.graph.output[0]
    batched = "batch" in zoo.manifest()[name]["dims"]
    sizes = [1, min(8, arguments.batch), arguments.batch] if batched else [1]
    feeds = [zoo.inputs(name, **({"batch": n} if batched else {})) for n in sizes]
    options = {"target": arguments.target, "opt_level": arguments.opt_level}
    if batched:
        options["shapes"] = {key: [feed[key].shape for feed in feeds] for key in feeds[0]}
    if arguments.target == "cuda":
        floats = [key for key, x in feeds[0].items() if x.dtype == np.float32]
        options |= {"precision": "fp16", "io_dtypes": dict.fromkeys(floats, "fp16")}
    with glassrt.build(proto, **options) as engine:
        examples = []
        for seed in range(4):
            feed = zoo.inputs(name, seed, **({"batch": 1} if batched else {}))
            feed = {x.name: feed[x.name].astype(x.dtype) for x in engine.inputs}
            examples.append((feed, engine.run(feed)))
        runs = 200 if arguments.target == "cuda" or not batched else 2
        context = engine.context()
        times = {n: statistics.median(context.time(x, runs)) / 1e6 for n, x in zip(sizes, feeds)}
        engine.save(folder / f"{name}.engine")
    return examples, times


class Client:
    """Its requests, and the times at which it sent them and had their answers."""

    def __init__(self, name, module, example):
        self.name, (feed, self._expected) = name, example
        self.inputs = [
            module.InferInput(key, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for key, x in feed.items()
        ]
        self.times = []

    def answered(self, sent, result):
        outputs = {key: result.as_numpy(key) for key in self._expected}
        self.times.append((sent, time.monotonic()))
        for key, x in self._expected.items() if len(self.times) % CHECKED == 1 else ():
            assert relative_error(outputs[key], x) < 0.02, f"a wrong {key}"

    def ask(self, module, address, end):
        with module.InferenceServerClient(address) as connection:
            while (sent := time.monotonic()) < end:
                self.answered(sent, connection.infer(self.name, self.inputs))

    async def ask_by_grpc(self, address, end, streaming):
        connection = tritonclient.grpc.aio.InferenceServerClient(
            address, channel_args=OWN_CONNECTION
        )
        async with connection:
            while not streaming and (sent := time.monotonic()) < end:
                self.answered(sent, await connection.infer(self.name, self.inputs))
            ready = asyncio.Semaphore()

            async def requests():
                nonlocal sent
                while await ready.acquire() and (sent := time.monotonic()) < end:
                    yield {"model_name": self.name, "inputs": self.inputs}

            if streaming:
                async for result, error in connection.stream_infer(requests()):
                    assert not error, error
                    self.answered(sent, result)
                    ready.release()


def run_clients(name, protocol, address, examples, count, end):
    """In a client process."""
    module = tritonclient.http if protocol == "http" else tritonclient.grpc
    clients = [Client(name, module, examples[n % len(examples)]) for n in range(count)]
    if protocol == "http":
        import gevent

        greenlets = [gevent.spawn(one.ask, module, address, end) for one in clients]
        gevent.joinall(greenlets, raise_error=True)
    elif protocol == "grpc" and count == 1:
        clients[0].ask(module, address, end)
    else:

        async def together():
            streaming = protocol == "grpc-stream"
            await asyncio.gather(*(one.ask_by_grpc(address, end, streaming) for one in clients))

        asyncio.run(together())
    return np.array([pair for one in clients for pair in one.times])


def cpu_seconds(server):
    """Of the engine's process, of the rest of the server, and of the clients."""
    totals = np.zeros(3)
    serving = {psutil.Process(server.process.pid), *descendants(server.process.pid)}
    for process in descendants(os.getpid()):
        with contextlib.suppress(psutil.Error):
            is_engine = "engine_process" in " ".join(process.cmdline())
            totals[0 if is_engine else 1 if process in serving else 2] += sum(
                process.cpu_times()[:2]
            )
    return totals


def measure(pool, server, name, protocol, examples, processes, each, seconds):
    """The latencies after a warm-up, the requests in a run, and the CPU seconds that were used."""
    address = server.address if protocol == "http" else server.report["grpc"]
    start = time.monotonic() + 0.6 * seconds  # each batch size makes its CUDA graphs
    call = name, protocol, address, examples, each, start + seconds
    results = pool.starmap_async(run_clients, [call] * processes, chunksize=1)
    readings = []
    for moment in (start, start + seconds):
        time.sleep(max(0, moment - time.monotonic()))
        counts = [server.metric(f"batch_requests_{part}") for part in ("sum", "count")]
        readings.append(np.array([*counts, *cpu_seconds(server)]))
    sent, answered = np.concatenate(results.get()).T
    requests, runs, *used = readings[1] - readings[0]
    inside = (answered >= start) & (answered < start + seconds)
    return (answered - sent)[inside], requests / max(runs, 1), np.array(used)


def report(pool, engine, examples, times, arguments, options):
    name, rows, began = engine.stem, max(times), time.monotonic()
    with Server(engine, "--target", arguments.target, "--grpc-port", 0, *options) as server:
        server.wait_until_ready()
        print(
            f"\n{' '.join([name, *options])}: ready in {time.monotonic() - began:.1f} s. The "
            f"engine takes {1000 * times[1]:.3f} ms for one row, and gives "
            f"{rows / times[rows]:.0f} rows a second at batch {rows}.\n\n"
            "| Protocol | Clients | Requests a second | Of the engine's | Median | Above the "
            "engine's | 99th percentile | Requests a run | CPU us a request: engine, front ends, "
            "clients |\n" + "|---" * 9 + "|"
        )
        loads = [(1, 1), (arguments.processes, arguments.clients)]
        for protocol, (processes, each) in itertools.product(arguments.protocols, loads):
            seconds = arguments.seconds / (2 if processes * each == 1 else 1)
            latencies, joined, used = measure(
                pool, server, name, protocol, examples, processes, each, seconds
            )
            if not len(latencies):
                sys.exit("error: nothing was answered in time; raise --seconds")
            rate, (median, tail) = len(latencies) / seconds, np.percentile(latencies, [50, 99])
            print(
                f"| {protocol} | {processes} x {each} | {rate:.0f} "
                f"| {rate * times[rows] / rows:.0%} | {1000 * median:.2f} ms "
                f"| {1000 * (median - times[1]):.2f} ms | {1000 * tail:.2f} ms | {joined:.1f} "
                f"| {', '.join(f'{1e6 * x / len(latencies):.0f}' for x in used)} |",
                flush=True,
            )


def report_all(folder, arguments, options):
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        pool.map(time.sleep, [0.5] * arguments.processes, chunksize=1)
        for name in arguments.models:
            examples, times = pickle.loads((folder / f"{name}.pickle").read_bytes())
            report(pool, folder / f"{name}.engine", examples, times, arguments, options)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other options go to glassrt serve."
    )
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--models", nargs="+", default=["bert-base", "resnet50"])
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--opt-level", type=int, default=3)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=PROTOCOLS)
    parser.add_argument("--processes", type=int, default=max(1, cores // 2), help="of clients")
    parser.add_argument("--clients", type=int, default=20, help="in each process")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--on-ray", type=Path, help=argparse.SUPPRESS)  # the engines' folder
    arguments, options = parser.parse_known_args()
    if arguments.on_ray:
        return report_all(arguments.on_ray, arguments, [*options, "--replicas", "2"])
    if any(word.startswith(("--replicas", "--max-replicas", "--ray")) for word in options):
        parser.error("the benchmark starts Ray itself, in a network namespace")

    print(f"{cores} cores; load average before the start: {os.getloadavg()[0]:.1f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            prepared = prepare(name, Path(folder), arguments)
            Path(folder, f"{name}.pickle").write_bytes(pickle.dumps(prepared))
        report_all(Path(folder), arguments, options)
        if not arguments.no_ray and importlib.util.find_spec("ray"):
            from tests.serving.test_servers import isolated_python

            if python := isolated_python():
                again = ["-m", "benchmarks.serve", *sys.argv[1:], "--on-ray", folder]
                return subprocess.run([*python, *again], check=True)
    return print("\nRay was not measured.")


if __name__ == "__main__":
    main()
