"""Puts a hand-written kernel and what was generated for it together, as one source and launch."""

from __future__ import annotations

import functools
import re
import textwrap
from dataclasses import dataclass, field
from importlib import resources

from glassrt.compiler.codegen.candidate import Candidate
from glassrt.compiler.codegen.cuda.writer import CudaWriter
from glassrt.compiler.codegen.source import AFTER_WAIT, BEFORE_WAIT
from glassrt.compiler.codegen.template import Tactic
from glassrt.compiler.codegen.tensor_maps import Mapped
from glassrt.compiler.codegen.writer import STATE, Duty, Scratch
from glassrt.ir import Value
from glassrt.plan.plan import EARLY_STATUS, Argument, Kernel, TensorMap
from glassrt.symbolic import Dim

_HOLE = re.compile(r"^( *)\$(\w+)\n", re.MULTILINE)


@functools.cache
def source_file(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")


@dataclass
class CudaModule:
    """`text` is the kernel. Each line of it that holds only `$name` is a hole.

    $signature, $sizes and $after_wait are filled here, and the others by the writer. $sizes may
    wait, so a kernel with holes ahead of it also has $before_wait, for what those share.
    """

    name: str
    text: str
    definitions: list[str] = field(default_factory=list)  # they go in front of the text
    constants: dict[str, int | bool] = field(default_factory=dict)
    sizes: dict[str, Dim] = field(default_factory=dict)
    maps: dict[str, Mapped] = field(default_factory=dict)

    def candidate(
        self, writer: CudaWriter, tactic: Tactic, blocks: Dim, shared_bytes: int
    ) -> Candidate:
        sizes = [f"const int {name} = {writer.format(n).text};" for name, n in self.sizes.items()]
        writer.extents.update(self.sizes.values())
        holes = writer.holes | {"after_wait": _duty(writer)}
        holes["sizes"] = [*writer.blocks[AFTER_WAIT].lines, *sizes]
        first = "before_wait" if "$before_wait" in self.text else "sizes"
        holes[first] = [*writer.blocks[BEFORE_WAIT].lines, *holes.get(first, [])]

        candidate = Candidate(tactic, writer.guard_dims())
        # Each parameter's declaration, its kind in the plan, and its argument.
        parameters: list[tuple[str, str, Argument]] = []
        for name, x in self.maps.items():
            argument = TensorMap(candidate.buffer(x.value), x.offset, x.sizes, x.strides)
            parameters.append((f"const __grid_constant__ TensorMap {name}", "tensormap", argument))
        for target in writer.pointers:
            declaration = _pointer(writer, target)
            parameters.append((declaration, writer.pointer_type(target), candidate.pointer(target)))
        for (dim, wide), name in writer.host_dims.items():
            kind = "i64" if wide else "i32"
            parameters.append((f"{kind} {name}", kind, dim))
        parameters += [(f"i32 {name}", "i32", fault) for fault, name in writer.faults.items()]
        declarations, kinds, arguments = map(list, zip(*parameters))
        holes["signature"] = (f"{self.name}(\n    " + ",\n    ".join(declarations) + ")").split(
            "\n"
        )

        def filling(hole: re.Match[str]) -> str:
            return textwrap.indent("".join(f"{line}\n" for line in holes.get(hole[2], [])), hole[1])

        constants = "\n".join(f"constexpr int {n} = {int(x)};" for n, x in self.constants.items())
        parts = [source_file(__package__, "prelude.cuh"), *self.definitions, constants]
        source = "\n\n".join(part.strip() for part in (*parts, _HOLE.sub(filling, self.text)))
        kernel = Kernel(
            self.name,
            source + "\n",
            kinds,
            tactic.warps,
            dependent_launch=True,
            language="cuda",
            shared_bytes=shared_bytes,
            tma_tiles=[x.tile for x in self.maps.values()],
            options=["-std=c++20"],
        )
        candidate.launch(kernel, (blocks,), arguments)
        return candidate


def _pointer(writer: CudaWriter, target: Value | Scratch) -> str:
    if isinstance(target, Scratch):
        return f"{writer.renderer.type_name(target.dtype)}* {writer.pointer(target)}"
    kind = writer.renderer.type_name(writer.precision.storage(target))
    qualifier = "" if target in writer.group.stores else "const "
    restrict = " __restrict__" if writer.restricts_pointers else ""
    return f"{qualifier}{kind}*{restrict} {writer.pointer(target)}"


def _duty(writer: CudaWriter) -> list[str]:
    if writer.duty is None:
        return []
    state = writer.pointer(STATE)
    relay = f"relay_fault({state}, {state} + {EARLY_STATUS})"
    action = f"*{state} = 0" if writer.duty is Duty.CLEAR else relay
    return [f"if (blockIdx.x == 0 && threadIdx.x == 0) {action};"]
