"""On a server's PYTHONPATH, this makes two ids stand for what only a GPU can do.

With MOCK_GPU, the server gets a mock card instead, which dies of the first of them.
"""

import os
import sys
import time
from pathlib import Path

is_replica = any(word.endswith(("default_worker.py", "engine_process")) for word in sys.orig_argv)

if seconds := os.environ.get("STUCK_SECONDS"):
    from glassrt.serving.settings import Settings

    Settings.stuck_seconds = float(seconds)

if os.environ.get("MOCK_GPU") and "tests.mock_driver.worker" not in " ".join(sys.orig_argv):
    from tests.mock_driver import MockDriver

    card = MockDriver()
    installed = card.installed()
    installed.__enter__()
    copy = card.cuMemcpyHtoDAsync

    def faulty_copy(target, source, nbytes, stream):
        if card._room(source):  # pinned, as a request is
            card._dead |= 666 in card._memory(source, nbytes).view("i8")
        copy(target, source, nbytes, stream)

    if is_replica:
        card.cuMemcpyHtoDAsync = faulty_copy
elif is_replica:
    import glassrt

    run, load, gate = glassrt.Context.run, glassrt.api.loading.load, Path(os.environ["GATE_FILE"])

    def wait_at_the_gate():
        while gate.exists():
            time.sleep(0.02)

    def slow_load(*arguments, **keywords):
        wait_at_the_gate()
        return load(*arguments, **keywords)

    def faulty(context, inputs):
        ids = inputs.get("ids", ())
        if 666 in ids:
            raise glassrt.DeviceError("CUDA error 700 (illegal address)")
        if 777 in ids:  # a kernel that runs until the test removes the file
            gate.touch()
            wait_at_the_gate()
        return run(context, inputs)

    glassrt.Context.run, glassrt.api.loading.load = faulty, slow_load
