"""Throughput and latency of `glassrt serve`, with and without batching.

    python -m benchmarks.serve --target cpu

Each client sends one sentence to MiniLM through tritonclient, and the next when it has the answer.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families

from examples.embed_sentences import model_files

WARMUP_SECONDS = 3


@contextlib.contextmanager
def server(*options):
    command = [sys.executable, "-m", "glassrt", "serve", model_files(None)[0], "--json"]
    process = subprocess.Popen([*command, "--port", "0", *options], stdout=subprocess.PIPE)
    try:
        report = b""
        while not report.endswith(b"\n}\n"):
            report += process.stdout.readline() or sys.exit("error: the server did not start")
        yield json.loads(report)["url"]
    finally:
        process.terminate()
        process.wait()


def requests_and_runs(url):
    with urllib.request.urlopen(f"{url}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return np.array([values[f"glassrt_batch_requests_{part}"] for part in ("sum", "count")])


def latencies(url, clients, tokens, seconds):
    """Of all requests, and the time until the last was answered."""
    start = time.perf_counter()

    def client(number):
        ids = np.random.default_rng(number).integers(1000, 20_000, (1, tokens))
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        inputs = [
            triton.InferInput(name, [1, tokens], "INT64").set_data_from_numpy(x)
            for name, x in feed.items()
        ]
        times = []
        with triton.InferenceServerClient(url.removeprefix("http://")) as connection:
            while (sent := time.perf_counter()) < start + seconds:
                connection.infer("model", inputs)
                times.append(time.perf_counter() - sent)
        return times

    with ThreadPoolExecutor(clients) as pool:
        times = np.concatenate(list(pool.map(client, range(clients))))
    return times, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other options go to glassrt serve."
    )
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=15)
    arguments, options = parser.parse_known_args()
    print(f"{os.cpu_count()} cores; load average before the start: {os.getloadavg()[0]:.1f}\n")
    print("| Batching | Clients | Requests a second | Median | 99th percentile | Requests a run |")
    print("|---|---|---|---|---|---|")
    for batching, more in (("off", ["--max-batch-size", "1"]), ("on", [])):
        with server(*options, *more) as url:
            for clients in arguments.clients:
                latencies(url, clients, arguments.tokens, WARMUP_SECONDS)
                before = requests_and_runs(url)
                times, elapsed = latencies(url, clients, arguments.tokens, arguments.seconds)
                requests, runs = requests_and_runs(url) - before
                median, tail = np.percentile(times, [50, 99]) * 1000
                print(
                    f"| {batching} | {clients} | {len(times) / elapsed:.0f} | {median:.0f} ms "
                    f"| {tail:.0f} ms | {requests / runs:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
