"""Triton's copies of ptxas. A driver loads no code from an assembler of a later major version."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

# With the variables that replace them. Triton picks one of the two by the architecture.
VARIABLES = {"ptxas": "TRITON_PTXAS_PATH", "ptxas-blackwell": "TRITON_PTXAS_BLACKWELL_PATH"}
_NEWEST_PTX_OF_CUDA_12 = 88


class Assembler(NamedTuple):
    path: str
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"ptxas {'.'.join(map(str, self.version))}"

    @property
    def ptx_version(self) -> int:
        """The newest that it reads, times ten."""
        major, minor = self.version[:2]
        if major == 12:
            return min(80 + minor - (minor >= 6), _NEWEST_PTX_OF_CUDA_12)
        return 10 * (major - 4) + minor

    def assemble(self, ptx: bytes, options: list[str], target: str = "") -> bytes | str:
        """A cubin, or what is wrong. Newer PTX passes if it uses nothing that is new."""
        version = b".version %d.%d" % divmod(self.ptx_version, 10)
        ptx = re.sub(rb"(?m)^\.version \d+\.\d+", version, ptx.rstrip(b"\0"))
        target = target or re.findall(rb"(?m)^\.target (\w+)", ptx)[0].decode()
        with tempfile.TemporaryDirectory(prefix="glassrt-") as folder:
            source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            source.write_bytes(ptx)
            command = [self.path, f"-arch={target}", *options, str(source), "-o", str(cubin)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            first = done.stderr.replace(folder, "").strip().partition("\n")[0]
            return f"{self} refuses it: {first}" if done.returncode else cubin.read_bytes()


def installed() -> list[Assembler]:
    """Those that Triton would use. Finding them does not import it."""
    try:
        spec = importlib.util.find_spec("triton")
    except ValueError:
        spec = None
    roots = (spec and spec.submodule_search_locations) or ()
    found = []
    for name, variable in VARIABLES.items():
        paths = [os.environ.get(variable), *(f"{x}/backends/nvidia/bin/{name}" for x in roots)]
        found += [*filter(None, map(_at, filter(None, paths)))][:1]
    return found


def fits(major: int, driver: int | None) -> bool:
    return driver is None or major <= driver // 1000


def for_driver(driver: int | None) -> Assembler | None:
    """One whose code a driver of this CUDA version loads."""
    return next((x for x in installed() if fits(x.version[0], driver)), None)


@functools.cache
def _at(path: str) -> Assembler | None:
    try:
        done = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace")
    except OSError:
        return None
    match = re.search(r"release .*V(\d+)\.(\d+)\.(\d+)", done.stdout)
    return Assembler(path, tuple(map(int, match.groups()))) if match else None
