"""One peer: frozen torch.compile, channels last, under a CUDA graph, in a process of its own.

Peers compile side by side, but each first runs, and so tunes its kernels, with the GPU to itself.
"""

import contextlib
import functools
import os
import select
import subprocess
import sys


class Peer:
    def __init__(self, name, batch, device="cuda"):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.peer", name, str(batch), device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={"TORCHINDUCTOR_COMPILE_THREADS": "2", "OMP_NUM_THREADS": "1", **os.environ},
        )
        self._compiled = False

    def is_compiled(self):
        """Without waiting. It is also true once the peer has failed."""
        return self._compiled or bool(select.select([self._process.stdout], [], [], 0)[0])

    def wait_until_compiled(self):
        if not self._compiled:
            self._process.stdout.readline()
            self._compiled = True

    def microseconds(self):
        """None if the peer has failed; its traceback is on standard error."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        reply = self._process.stdout.readline()
        return float(reply) if reply else None

    def close(self):
        self._process.kill()
        self._process.wait()


def make(name, batch, device):
    """The module, in FP16 on the device, and its arguments."""
    import torch

    from benchmarks import peer_heavy, peer_models, rows

    if rows.is_heavy(name):
        return peer_heavy.make(name, batch, device)
    module, arguments = peer_models.make(name, batch)
    layout = torch.channels_last_3d if arguments[0].ndim == 5 else torch.channels_last
    return module.to(device).half().eval().to(memory_format=layout), arguments


def serve(name, batch, device):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import torch
    import torch._inductor.config

    from benchmarks import timing

    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch._inductor.config.freezing = True
    waited = []

    def inductor_then_wait(graph, examples):
        compiled = torch._dynamo.lookup_backend("inductor")(graph, examples)
        if not waited:
            print("compiled", file=replies)
            waited.append(sys.stdin.readline())
        return compiled

    with torch.no_grad():
        module, arguments = make(name, batch, device)
        compiled = torch.compile(module, backend=inductor_then_wait, dynamic=False)
        for _ in range(3):
            compiled(*arguments)
        launch = functools.partial(compiled, *arguments)
        if device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                launch()
            launch = graph.replay
        print(timing.TIMERS[device](launch), file=replies)
        for _ in sys.stdin:
            print(timing.TIMERS[device](launch), file=replies)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), sys.argv[3])
