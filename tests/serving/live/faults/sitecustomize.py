"""On a server's PYTHONPATH, this makes two ids stand for what only a GPU can do."""

import os
import sys
import time
from pathlib import Path

if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    import glassrt

    run, load, gate = glassrt.Context.run, glassrt.api.engine.load, Path(os.environ["GATE_FILE"])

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

    glassrt.Context.run, glassrt.api.engine.load = faulty, slow_load
