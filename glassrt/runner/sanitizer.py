"""Runs a step that went out of bounds again under compute-sanitizer, which knows the line."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import linecache
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from glassrt.plan.lines import SOURCE_NAME, SourceLine, source_line
from glassrt.runner.case import Case
from glassrt.runner.findings import Finding, out_of_bounds
from glassrt.runner.process import worker_environment

_DEADLINE = 300.0
_PADDING = 1 << 19  # after each allocation, so that an overrun does not land in the next one
_ACCESS = re.compile(r"Invalid __global__ (read|write|atomic) of size (\d+)")
_ADDRESS = re.compile(r"(0x[0-9a-f]+) is out of bounds")
_PLACE = re.compile(r"^=+\s+(?:at|Device Frame:)(.*?) in (\S.*?):(\d+)", re.MULTILINE)


def find_sanitizer() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    wheels = importlib.util.find_spec("nvidia")
    homes += [f"{root}/cu13" for root in (wheels and wheels.submodule_search_locations) or ()]
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def locate(case: Case, gpu: int, finding: Finding) -> Finding:
    if not case.step.plugin:
        return dataclasses.replace(
            finding, advice="This kernel is GlassRT's own, so this is a bug in GlassRT."
        )
    program = find_sanitizer()
    if program is None:
        advice = (
            "For the source line, install compute-sanitizer, which is part of the CUDA toolkit."
        )
        return dataclasses.replace(finding, advice=advice)
    return refine(case, finding, *_run(program, case, gpu))


def refine(case: Case, finding: Finding, log: str, addresses: Mapping[int, int]) -> Finding:
    """The finding, with what the first report in compute-sanitizer's log adds to it."""
    reports = re.split(r"^=+\s*$", log, flags=re.MULTILINE)
    report = next((text for text in reports if _ACCESS.search(text) or _PLACE.search(text)), "")
    access, address = _ACCESS.search(report), _ADDRESS.search(report)
    if access and address and addresses:
        finding = _overrun(case, finding, access, int(address[1], 16), addresses)
    if line := _line(case, report):
        return dataclasses.replace(finding, line=line)
    if report:
        advice = "For the source line, compile the library with nvcc -lineinfo."
    else:
        said = " ".join(word for word in log.split() if word.strip("="))[-400:]
        advice = f"compute-sanitizer gave no source line. It said: {said}"
    return dataclasses.replace(finding, advice=advice)


def _overrun(
    case: Case, finding: Finding, access: re.Match[str], address: int, starts: Mapping[int, int]
) -> Finding:
    def distance(buffer: int) -> int:
        return max(starts[buffer] - address, address - starts[buffer] - case.tensor(buffer).nbytes)

    nearest = min(starts, key=distance)
    # Far from every tensor, the nearest may not be the one that was meant.
    buffer = (
        nearest if finding.buffer is None or distance(nearest) < _PADDING // 2 else finding.buffer
    )
    if distance(buffer) >= _PADDING // 2:
        detail = f"{finding.detail} (a {access[1]} at {address:#x}, far from its tensors)"
        return dataclasses.replace(finding, detail=detail)
    tensor = case.tensor(buffer)
    offset = address - starts[buffer]
    if offset >= 0:  # a vector may straddle the end
        offset = max(offset, tensor.nbytes)
    return out_of_bounds(
        tensor, "read" if access[1] == "read" else "wrote", offset // tensor.dtype.itemsize
    )


def _line(case: Case, report: str) -> SourceLine | None:
    """The innermost frame in the plugin's own source, or else the innermost of all."""
    places = [(file, int(line)) for _, file, line in _PLACE.findall(report)]
    kernels = case.plan.kernels
    named = [k for k in kernels if re.search(rf"\b{re.escape(k.name.partition('<')[0])}\b", report)]
    for file, line in places:
        if Path(file).stem == SOURCE_NAME and kernels:
            return source_line((named or kernels)[0], line)
    for file, line in sorted(places, key=lambda place: "/include/" in place[0]):
        text = linecache.getline(file, line).strip() if Path(file).is_file() else ""
        return SourceLine(file, line, text)
    return None


def _run(program: str, case: Case, gpu: int) -> tuple[str, dict[int, int]]:
    with tempfile.TemporaryDirectory(prefix="glassrt-") as name:
        request, addresses, log = (Path(name) / file for file in ("request", "addresses", "log"))
        with request.open("wb") as file:
            case.dump((os.getpid(), gpu, case), file)
        options = {
            "tool": "memcheck",
            "padding": _PADDING,
            "print-limit": 1,
            "report-api-errors": "no",  # cuda-bindings asks for functions that a driver may lack
            "show-backtrace": "device",
            "strip-paths": "no",
            "launch-timeout": 120,
        }
        command = [program, *(f"--{option}={value}" for option, value in options.items())]
        command += [sys.executable, "-P", "-m", "glassrt.runner.worker", "once", name]
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=worker_environment({}),
                    start_new_session=True,
                )
            except OSError as error:
                return str(error), {}
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_DEADLINE)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        placed = pickle.loads(addresses.read_bytes()) if addresses.exists() else {}
        return log.read_text(errors="replace"), placed
