"""What samples show of each node's values, and the file that keeps it."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from glassrt.compiler.calibration import simulation
from glassrt.compiler.calibration.histogram import Histogram
from glassrt.compiler.calibration.samples import Feed
from glassrt.compiler.evaluator import PreparedSchedule
from glassrt.compiler.frontend.model_file import graph_of
from glassrt.compiler.frontend.order import node_name
from glassrt.compiler.passes.quantize import why_not_quantized
from glassrt.compiler.passes.quantize_attention import OPERAND_SUFFIXES, can_quantize_scores
from glassrt.ir import Node
from glassrt.plan.source import SourceModel
from glassrt.support import dtypes
from glassrt.support.errors import BuildError, InputError
from glassrt.support.files import write_bytes
from glassrt.support.text_files import as_text

_FORMAT = "GlassRT calibration 1"
_LARGEST_FILE = 64 << 20
# Leading zeros may be left out, but no scale that has any is of use except 0 itself.
_TENSORRT_ENTRY = re.compile(r"(.*):(?:\s*([0-9a-fA-F]{8})|\s+0)\s*")
_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    struct.error,
)


@dataclass
class Measurements:
    """See Precisions for `peaks` and `reaches`. The rest says what they were measured on."""

    peaks: dict[str, float]
    reaches: dict[str, float]
    method: str | None = None
    model: str | None = None
    samples: str | None = None


def measure(reference: PreparedSchedule, feeds: Sequence[Feed], method: str | None) -> Measurements:
    """With no method, only the peaks."""
    peaks: dict[str, float] = defaultdict(float)
    histograms: dict[str, Histogram] = defaultdict(Histogram)

    def note(name: str, array: np.ndarray) -> None:
        if dtypes.is_float(array.dtype):
            peaks[name] = max(peaks[name], simulation.finite_peak(array))

    def watch(node: Node, operands: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        if node.origins:
            for result in results:
                note(node.origins[-1], result)
            if method and not why_not_quantized(node):
                histograms[node.origins[0]].add(operands[0])
            if method and can_quantize_scores(node):
                for suffix, operand in zip(OPERAND_SUFFIXES, operands):
                    histograms[node.origins[0] + suffix].add(operand)

    for feed in feeds:
        for name, array in feed.items():
            note(name, array)
        try:
            simulation.run(reference, feed, watch)
        except InputError as error:
            # A sample that needs another program, as for another rank, counts up to that node.
            reference.signature.guess_again(error, [frozenset()])
    reaches = {name: found.reach(method or "max") for name, found in histograms.items()}
    return Measurements(dict(peaks), {name: x for name, x in reaches.items() if x > 0}, method)


def fingerprint(arrays: Iterable[np.ndarray], start: bytes = b"") -> str:
    checksum = zlib.crc32(start)
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def model_fingerprint(source: SourceModel) -> str:
    return fingerprint(source.weights.values(), source.graph)


def first_operands(source: SourceModel) -> dict[str, str]:
    """The tensors that TensorRT's caches have ranges for, by the nodes that read them."""
    nodes = (node for node in graph_of(source).node if node.op_type in ("Conv", "MatMul", "Gemm"))
    return {node_name(node): node.input[0] for node in nodes}


def layers_without_range(source: SourceModel, reaches: Mapping[str, float]) -> list[str]:
    """Of those that multiply by stored weights."""
    graph = graph_of(source)
    stored = {tensor.name for tensor in graph.initializer}
    lacking = first_operands(source).keys() - reaches.keys()
    weighted = (node for node in graph.node if not stored.isdisjoint(node.input[1:2]))
    return [name for name in map(node_name, weighted) if name in lacking]


def write_file(path: Path, measurements: Measurements) -> None:
    header = {"format": _FORMAT, "checksum": _checksum(measurements)}
    text = json.dumps(header | dataclasses.asdict(measurements), indent=1)
    write_bytes(path, text.encode() + b"\n", BuildError)


def read_file(path: Path, source: SourceModel, renamed: Mapping[str, str] = {}) -> Measurements:
    """Ours, or TensorRT's. `renamed` has other names for any of `first_operands`."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError(f"it has more than {_LARGEST_FILE >> 20} MiB")
        text = as_text(data)
        if text.startswith("TRT-"):
            found = _from_tensorrt(text, [*first_operands(source).items(), *renamed.items()])
        else:
            fields = json.loads(text)
            if fields.pop("format") != _FORMAT:
                raise ValueError("it has another format")
            checksum = fields.pop("checksum", None)
            found = msgspec.convert(fields, Measurements)
            if checksum not in (None, _checksum(found)):
                raise ValueError('its checksum differs. If you edited it, delete "checksum" too')
        numbers = (*found.peaks.values(), *found.reaches.values())
        if not all(math.isfinite(number) and number >= 0 for number in numbers):
            raise ValueError("a range is negative or not finite")
        return found
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}") from None
    except _DAMAGE as error:
        raise BuildError(f"{path} is damaged or not a calibration cache: {error}") from None


def _checksum(measurements: Measurements) -> str:
    """Of the values, so that other line endings or indentation leave it as it is."""
    return fingerprint([], json.dumps(dataclasses.astuple(measurements), sort_keys=True).encode())


def _from_tensorrt(text: str, operands: Iterable[tuple[str, str]]) -> Measurements:
    """Each line has a tensor's name, and the bits of its INT8 scale."""
    scales = {}
    for number, line in enumerate(text.splitlines()[1:], 2):
        if entry := _TENSORRT_ENTRY.fullmatch(line):
            scales[entry[1]] = struct.unpack(">f", bytes.fromhex(entry[2] or "0" * 8))[0]
        elif line.strip():
            raise ValueError(f"line {number} is cut short, or is not a name and 8 hex digits")
    reaches = {node: 127 * scales[tensor] for node, tensor in operands if tensor in scales}
    if not reaches:
        raise ValueError("it names no input of this model's convolutions and matmuls")
    return Measurements({}, reaches)
