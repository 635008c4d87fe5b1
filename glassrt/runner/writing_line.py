"""Finds, by reading a plugin's source, the line that writes one of its tensors."""

from __future__ import annotations

import re

from glassrt.plan.lines import SourceLine, source_line
from glassrt.plan.plan import BufferArgument, Kernel, KernelLaunch
from glassrt.runner.case import Case


def line_that_writes(case: Case, buffer: int | None) -> SourceLine | None:
    """In the last kernel that takes the buffer. Failing that, the line that begins the kernel."""
    launches = [x for x in case.step.variants[0].launches if isinstance(x, KernelLaunch)]
    wanted = BufferArgument(-1 if buffer is None else buffer)
    takers = [launch for launch in launches if wanted in launch.arguments]
    if not case.step.plugin or not (takers or len(launches) == 1):
        return None
    launch = (takers or launches)[-1]
    kernel = case.plan.kernels[launch.kernel]
    code = re.sub(r"#.*" if kernel.language == "triton" else r"//.*", "", kernel.source)
    name = re.escape(kernel.name.partition("<")[0].rpartition("::")[2].strip())
    header = re.search(rf"(?:def|void)\s+(?:\w+\([^)]*\)\s*)?{name}\s*\(([^)]*)\)", code)
    if header is None:
        return None
    names = _parameter_names(header[1], kernel)
    position = header.start()
    if takers and len(names) == len(launch.arguments):
        store = _first_store(code[header.end() :], names[launch.arguments.index(wanted)])
        position = position if store is None else header.end() + store
    return source_line(kernel, code.count("\n", 0, position) + 1)


def _parameter_names(declarations: str, kernel: Kernel) -> list[str]:
    words = [
        found
        for text in declarations.split(",")
        if (found := re.findall(r"\w+", text.partition("=")[0]))
    ]
    if kernel.language == "cuda":
        return [found[-1] for found in words]
    return [found[0] for found in words if found[0] not in kernel.constants]


def _first_store(body: str, parameter: str) -> int | None:
    aliases = [parameter]
    for alias, value in re.findall(r"(\w+)\s*=(?!=)([^;\n]*)", body):
        if re.match(rf"\s*&?({'|'.join(aliases)})\b\s*(\+|$)", value):
            aliases.append(alias)
    name = f"(?:{'|'.join(aliases)})"
    call = rf"(?:store|atomic_\w+|atomic[A-Z]\w*)\(\s*&?{name}\b"
    assignment = rf"(?:\b{name}\[.*\]|\*\(?{name}\b[^=\n]*)\s*[-+*]?=(?!=)"
    found = re.search(f"{call}|{assignment}", body)
    return found.start() if found else None
