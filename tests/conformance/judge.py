"""Runs one test. As a program: runs each test named on standard input, and answers in JSON."""

import json
import os
import sys
import time
import traceback
import warnings
from typing import NamedTuple

import numpy as np

import glassrt
from glassrt import backend
from glassrt.support import dtypes
from tests.conformance import cases


class Outcome(NamedTuple):
    name: str
    verdict: str  # passed, refused (a GlassError), wrong, crashed or timeout
    reason: str = ""
    host_steps: int = 0
    seconds: float = 0.0


class MismatchError(Exception):
    pass


def judge(name, target):
    """An sm_NN target only compiles: its test passes if that works."""
    start, host_steps = time.perf_counter(), 0
    try:
        with warnings.catch_warnings(action="ignore", category=glassrt.GlassWarning):
            host_steps = _run(cases.load(name), target)
        verdict, reason = "passed", ""
    except MismatchError as error:
        verdict, reason = "wrong", str(error)
    except (glassrt.DeviceError, glassrt.BuildError) as error:  # a valid model never causes these
        verdict, reason = "crashed", f"{type(error).__name__}: {error}"
    except glassrt.GlassError as error:
        verdict, reason = "refused", str(error)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = [f for f in frames if "site-packages" not in f.filename][-1]
        where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        verdict, reason = "crashed", f"{type(error).__name__} at {where}: {error}"
    return Outcome(name, verdict, reason, host_steps, time.perf_counter() - start)


def _run(case, target):
    prepared = backend.prepare(case.model, target=target, opt_level=0, progress=False)
    with prepared.engine as engine:
        for inputs, expected in case.data_sets:
            if target.startswith("sm_"):
                feed = {spec.name: x for spec, x in zip(engine.inputs, inputs)}
                engine._programs.select({n: x.shape for n, x in feed.items()}, feed.__getitem__)
                continue
            outputs = prepared.run(inputs)
            if len(outputs) != len(expected):
                raise MismatchError(f"{len(outputs)} outputs, not {len(expected)}")
            for number, (got, wanted) in enumerate(zip(outputs, expected)):
                _compare(f"output {number}", got, wanted, case)
        steps = engine.describe()["steps"]
    return 0 if target == "cpu" else sum(step["place"] == "host" for step in steps)


def _compare(label, got, wanted, case):
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        raise MismatchError(f"{label} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}")
    if wanted.dtype.kind in "biu":
        close = got == wanted
    else:
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if wanted.dtype == dtypes.BFLOAT16 else case.rtol
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        close = np.isclose(got, wanted, rtol, case.atol, equal_nan=True)
    if not close.all():
        raise MismatchError(
            f"{label} differs in {(~close).sum()} of {close.size}: "
            f"{got[~close][:3].tolist()} should be {wanted[~close][:3].tolist()}"
        )


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing a library prints is taken for an answer
    for line in sys.stdin:
        print(json.dumps(judge(line.strip(), sys.argv[1])), file=answers, flush=True)
