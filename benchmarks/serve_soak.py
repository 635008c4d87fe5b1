"""`glassrt serve` at twice its capacity, with clients that hang up, dawdle or send too much.

    python -m benchmarks.serve_soak --target cpu

It exits with 1 if a request gets anything but its own right answer or a documented status, or if
the server's memory grows. The server and its clients are on loopback.
"""

import argparse
import asyncio
import collections
import contextlib
import gzip
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import tritonclient.grpc.aio as grpc
import tritonclient.http.aio as http
from tritonclient.utils import InferenceServerException

import glassrt
from tests.serving.live.harness import Server, descendants, lookup_request
from tests.serving.models import RUNNING_SUM
from tests.support.models import model, normal

TIMEOUT, IDLE, LARGEST = 8, 30, 1 << 20
TOKENS, LAYERS = 32, 8
MOST_GROWTH = 0.05  # from the second quarter of the time to the last
BUSY = {"503", "504", "UNAVAILABLE", "DEADLINE_EXCEEDED"}
TABLE, WEIGHT = normal(1000, 512), normal(512, 512, seed=1, scale=512**-0.5)
HEAD = normal(512, 4, seed=2)


def slow_lookup():
    """A model that is slower than its clients, and its answer for each id."""
    layers = " ".join(f"m{n} = MatMul(h{n}, w) h{n + 1} = Tanh(m{n})" for n in range(LAYERS))
    body = f"h0 = Gather(table, ids) {layers} y = MatMul(h{LAYERS}, head)"
    hidden = TABLE
    for _ in range(LAYERS):
        hidden = np.tanh(hidden @ WEIGHT)
    proto = model(f"(int64[n,m] ids) => (y) {{ {body} }}", table=TABLE, w=WEIGHT, head=HEAD)
    return proto, hidden @ HEAD


class Clients:
    """Each method is one client's visit, and gives its outcome."""

    def __init__(self, server, answers):
        self._address, self._answers = server.address.split(":"), answers
        self._random, self._sequences = np.random.default_rng(0), itertools.count(1)
        self.http = http.InferenceServerClient(server.address, conn_limit=0)
        self.grpc = grpc.InferenceServerClient(server.report["grpc"])

    def _ids(self):
        return self._random.integers(0, len(TABLE), (1, TOKENS))

    def _judge(self, ids, y):
        right = np.allclose(np.reshape(y, (*ids.shape, -1)), self._answers[ids], atol=0.02)
        return "right" if right else "WRONG"

    async def _ask(self, module, ids, **options):
        inputs = [module.InferInput("ids", ids.shape, "INT64").set_data_from_numpy(ids)]
        client = self.http if module is http else self.grpc
        return self._judge(ids, (await client.infer("lookup", inputs, **options)).as_numpy("y"))

    async def _send(self, headers, pieces, pause=0, hang_up=False):
        """The status and the body."""
        reader, writer = await asyncio.open_connection(*self._address)
        with contextlib.closing(writer):
            writer.write(f"POST /v2/models/lookup/infer HTTP/1.1\r\n{headers}".encode())
            for piece in pieces:
                writer.write(piece)
                await writer.drain()
                await asyncio.sleep(pause)
            if hang_up:
                return "left", None
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = int(head.partition("Content-Length: ")[2].split()[0])
            return head.split()[1], json.loads(await reader.readexactly(length))

    async def by_http(self):
        return await self._ask(http, self._ids())

    async def by_grpc(self):
        return await self._ask(grpc, self._ids())

    async def bad_index(self):
        return await self._ask(http, self._ids() + len(TABLE))

    async def sequence(self):
        """Every other one is abandoned."""
        name, total, sent = next(self._sequences), 0, []
        for step in range(4):
            total += (value := int(self._random.integers(100)))
            inputs = [
                grpc.InferInput("x", [1, 1], "FP32").set_data_from_numpy(np.float32([[value]])),
                grpc.InferInput("index", [1], "INT64").set_data_from_numpy(np.int64([0])),
            ]
            flags = {"sequence_start": step == 0, "sequence_end": step == 3 and name % 2 == 0}
            sent.append(time.monotonic())
            try:
                result = await self.grpc.infer("sum", inputs, sequence_id=name, **flags)
            except InferenceServerException as error:
                # On a loaded machine, this client can be slow enough to lose its sequence.
                if "is not open" in str(error) and time.monotonic() - sent[step - 1] > IDLE:
                    return "was idle"
                raise
            if result.as_numpy("total").item() != total:
                return "WRONG"
        return "right"

    async def hangs_up_in_body(self):
        return (await self._send(_sized(LARGEST), [bytes(LARGEST // 2)], hang_up=True))[0]

    async def hangs_up_waiting(self):
        body = lookup_request(self._ids().tolist())
        return (await self._send(_sized(len(body)), [body], 0.05, hang_up=True))[0]

    async def gives_up_on_grpc(self):
        return await self._ask(grpc, self._ids(), client_timeout=0.05)

    async def sends_slowly(self):
        body = lookup_request((ids := self._ids()).tolist())
        pieces = [body[start : start + 20] for start in range(0, len(body), 20)]
        status, answer = await self._send(_sized(len(body)), pieces, 0.1)
        return self._judge(ids, answer["outputs"][0]["data"]) if status == "200" else status

    async def stalls_in_headers(self):
        return (await self._send("Content-", []))[0]

    async def stalls_in_body(self):
        return (await self._send(_sized(LARGEST), [bytes(LARGEST // 4)]))[0]

    async def too_long(self):
        return (await self._send(_sized(4 * LARGEST), [bytes(LARGEST)] * 4))[0]

    async def too_many_chunks(self):
        chunk = b"%x\r\n%b\r\n" % (LARGEST // 2, bytes(LARGEST // 2))
        return (await self._send("Transfer-Encoding: chunked\r\n\r\n", [chunk] * 4))[0]

    async def too_long_unpacked(self):
        body = gzip.compress(bytes(2 * LARGEST), 1)
        return (await self._send(f"Content-Encoding: gzip\r\n{_sized(len(body))}", [body]))[0]

    async def too_long_headers(self):
        return (await self._send("X: ", [b"x" * LARGEST]))[0]

    async def too_long_for_grpc(self):
        return await self._ask(grpc, np.zeros((1, LARGEST // 4), np.int64))


def _sized(length):
    return f"Content-Length: {length}\r\n\r\n"


ORDINARY = {Clients.by_http: {"right", *BUSY}, Clients.by_grpc: {"right", *BUSY}}
# Each of these comes once a second. On a loaded machine, any that sends in pieces can be late.
OTHERS = {
    Clients.bad_index: {"400", *BUSY},
    Clients.sequence: {"right", "was idle", *BUSY},
    Clients.hangs_up_in_body: {"left"},
    Clients.hangs_up_waiting: {"left"},
    Clients.gives_up_on_grpc: {"right", *BUSY},
    Clients.sends_slowly: {"right", "408", *BUSY},
    Clients.stalls_in_headers: {"408"},
    Clients.stalls_in_body: {"408"},
    Clients.too_long: {"413"},
    Clients.too_many_chunks: {"413", "408"},
    Clients.too_long_unpacked: {"413", "408"},
    Clients.too_long_headers: {"431", "408"},
    Clients.too_long_for_grpc: {"RESOURCE_EXHAUSTED"},
}


def mebibytes(server):
    """Private and shared memory, without the files that the kernel may drop."""
    total = 0
    for process in [psutil.Process(server.process.pid), *descendants(server.process.pid)]:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        total += sum(int(x.split()[1]) for x in lines if x.startswith(("RssAnon", "RssShmem")))
    return total / 1024


async def soak(server, answers, seconds):
    clients, outcomes = Clients(server, answers), collections.defaultdict(collections.Counter)

    async def visit(kind):
        try:
            outcome = await asyncio.wait_for(kind(clients), 10 * TIMEOUT)
        except InferenceServerException as error:
            outcome = str(error.status()).removeprefix("StatusCode.")
            if outcome not in (ORDINARY | OTHERS)[kind]:
                outcome += f": {error.message()}"
        except Exception as error:
            outcome = repr(error)
        outcomes[kind][outcome] += 1

    def answered():
        return sum(outcomes[kind]["right"] for kind in ORDINARY)

    async def keep_asking(kind, end):
        while time.monotonic() < end:
            await visit(kind)

    began = time.monotonic()
    await asyncio.gather(*(keep_asking(kind, began + TIMEOUT) for kind in [*ORDINARY] * 32))
    capacity = answered() / (time.monotonic() - began)
    print(f"Capacity: {capacity:.0f} requests a second\n")
    print(
        "| Seconds | Sent a second | Answered a second | MiB | Load average |\n" + "|---" * 5 + "|"
    )

    memory, rate, began = [], 2 * capacity, time.monotonic()
    async with asyncio.TaskGroup() as visits:
        for _ in range(20):
            start, before, sent, rounds = time.monotonic(), answered(), 0, 0
            while (elapsed := time.monotonic() - start) < seconds / 20:
                while sent < rate * elapsed:
                    visits.create_task(visit([*ORDINARY][sent % 2]))
                    sent += 1
                if rounds <= elapsed:
                    for kind in OTHERS:
                        visits.create_task(visit(kind))
                    rounds += 1
                await asyncio.sleep(0.01)
            got = (answered() - before) / elapsed
            rate = 2 * max(capacity, got)  # a shared machine's capacity changes
            memory.append(mebibytes(server))
            print(
                f"| {time.monotonic() - began:.0f} | {sent / elapsed:.0f} | {got:.0f} "
                f"| {memory[-1]:.1f} | {os.getloadavg()[0]:.1f} |",
                flush=True,
            )
    await clients.http.close()
    await clients.grpc.close()
    return outcomes, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    proto, answers = slow_lookup()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "lookup.onnx"), Path(folder, "sum.engine")]
        onnx.save(proto, files[0])
        glassrt.build(RUNNING_SUM, target=arguments.target, state="auto").save(files[1])
        options = ["--target", arguments.target, "--grpc-port", 0, "--frontends", 2]
        options += [
            "--timeout",
            TIMEOUT,
            "--max-body-mb",
            LARGEST >> 20,
            "--sequence-timeout",
            IDLE,
        ]
        with Server(*files, *options) as server:
            server.wait_until_ready()
            outcomes, memory = asyncio.run(soak(server, answers, arguments.seconds))
            faults = [server.errors] if server.errors else []
            if left := server.metric("requests_in_flight"):
                faults.append(f"{left:g} requests are still in flight")

    print("\n| Client | Outcomes |\n|---|---|")
    for kind, allowed in (ORDINARY | OTHERS).items():
        print(f"| {kind.__name__} | {dict(outcomes[kind])} |")
        faults += [f"{kind.__name__} got {x}" for x in (+outcomes[kind]).keys() - allowed]
    early, late = np.median(memory[5:10]), np.median(memory[15:])
    print(f"\nMemory: {early:.1f} MiB in the second quarter, and {late:.1f} MiB in the last")
    if late > early * (1 + MOST_GROWTH):
        faults.append("the memory grew")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
