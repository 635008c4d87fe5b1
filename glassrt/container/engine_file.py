"""The engine file: a zip of JSON and safetensors, each member with the zip's CRC-32.

The model, its weights and the build options last. The plan is a cache of them, which a release
with another PLAN_FORMAT makes again.
"""

from __future__ import annotations

import dataclasses
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from glassrt.container.codec import Decoder, Encoder, stored_dtype
from glassrt.container.consistency import check_plan
from glassrt.container.engine_archive import (
    Table,
    check_sizes,
    read_arrays,
    read_member,
    write_arrays,
    write_member,
)
from glassrt.container.foreign_files import what_else_it_is, without_prefix
from glassrt.container.old_plans import old_classes
from glassrt.plan import bit_packing
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import Plan
from glassrt.plan.source import SourceModel
from glassrt.support import progress
from glassrt.support.errors import EngineFileError, GlassError
from glassrt.support.files import cause_of, replacing
from glassrt.support.scratch import NoRoom, as_bytes
from glassrt.version import __version__

FILE_FORMAT = 1
PLAN_FORMAT = 3
# Its plan holds tuned tactics and plugins' kernels, which the graph alone cannot give again.
_PREVIOUS_PLAN_FORMAT = 2
ZIP_MAGIC = b"PK\x03\x04"
_LONGEST_HEADER = 1 << 24
_DAMAGE = (
    zipfile.BadZipFile,
    struct.error,
    zlib.error,
    EOFError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    NotImplementedError,
    RuntimeError,
    ArithmeticError,
    OSError,
    GlassError,
)


@dataclass
class Contents:
    source: SourceModel
    options: BuildOptions
    built_for: str  # cpu, emulator or sm_NN
    plan: Plan | None
    metadata: dict[str, Any] = field(default_factory=dict)
    stale: str | None = None  # why a stored plan was left out


@dataclass
class _Manifest:
    format: int
    written_by: str
    built_for: Annotated[str, msgspec.Meta(pattern=r"^(cpu|emulator|sm_\d{2,3})\Z")]
    options: dict[str, Any]
    weight_names: list[str]
    weights: Table
    plan_format: int | None
    metadata: Any = field(default_factory=dict)
    # The type and shape of each weight whose elements share bytes. The table has those bytes.
    bit_packed: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)  # names with another's entry in the table


def write(path: Path, contents: Contents) -> None:
    try:
        with replacing(path) as file:
            _write_contents(file, contents)
    except (OSError, ValueError) as error:
        raise EngineFileError(f"cannot write {path}: {cause_of(error)}") from None


def to_bytes(contents: Contents) -> bytes:
    file = io.BytesIO()
    _write_contents(file, contents)
    return file.getvalue()


def read(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            return _read_file(file, str(path))
    except (OSError, ValueError) as error:
        raise EngineFileError(f"cannot read {path}: {cause_of(error)}") from None


def written_by(path: Path) -> str:
    """The release, from the manifest alone. It works for the formats of later releases too."""
    try:
        with zipfile.ZipFile(path) as archive:
            return str(json.loads(read_member(archive, "manifest.json"))["written_by"])
    except _DAMAGE:
        read(path)  # which says what is wrong
        raise EngineFileError(f"{path} does not say what wrote it") from None


def from_bytes(data: bytes) -> Contents:
    return _read_file(io.BytesIO(data), "the data")


def _write_contents(file: BinaryIO, contents: Contents) -> None:
    try:
        json.dumps(contents.metadata)
    except (TypeError, ValueError) as error:
        raise EngineFileError(f"the engine's metadata is not JSON-ready: {error}") from None
    weights, encoder = contents.source.weights, Encoder()
    narrow = {name: x for name, x in weights.items() if bit_packing.is_packed(x.dtype)}
    arrays = {name: bit_packing.packed(x) if name in narrow else x for name, x in weights.items()}
    tied = _tied(arrays)
    stored = {name: array for name, array in arrays.items() if name not in tied}
    plan = {"plan": encoder.encode(contents.plan), "atoms": encoder.atoms}
    total = sum(array.nbytes for array in [*stored.values(), *encoder.arrays])
    with zipfile.ZipFile(file, "w") as archive, progress.counting_bytes("Saving weights", total):
        manifest = _Manifest(
            FILE_FORMAT,
            f"glassrt {__version__}",
            contents.built_for,
            dataclasses.asdict(contents.options),
            list(weights),
            write_arrays(archive, "weights", list(stored.values())),
            PLAN_FORMAT if contents.plan else None,
            contents.metadata,
            {name: (x.dtype.name, list(x.shape)) for name, x in narrow.items()},
            tied,
        )
        write_member(archive, "graph.onnx", [contents.source.graph])
        if contents.plan:
            plan["arrays"] = write_arrays(archive, "plan", encoder.arrays)
            write_member(archive, "plan.json", [json.dumps(plan).encode()])
        write_member(archive, "manifest.json", [json.dumps(vars(manifest), indent=1).encode()])


def _tied(arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """For each that lies where an earlier one does, the name of that one."""
    firsts: dict[Hashable, str] = {}
    tied = {}
    for name, x in arrays.items():
        if isinstance(x, np.ndarray) and x.size:
            first = firsts.setdefault((x.ctypes.data, x.dtype, x.shape, x.strides), name)
            if first != name:
                tied[name] = first
    return tied


def first_bytes(file: BinaryIO) -> bytes:
    """After the header that Ultralytics puts before an engine, if there is one."""
    start = file.read(5)
    if start[4:] == b"{" and not start.startswith(ZIP_MAGIC):
        start += file.read(min(int.from_bytes(start[:4], "little"), _LONGEST_HEADER) + 3)
    return bytes(without_prefix(start)[:4])


def _read_file(file: BinaryIO, label: str) -> Contents:
    start = first_bytes(file)
    if start != ZIP_MAGIC:
        file.seek(0)
        what = what_else_it_is(start) or what_else_it_is(file.read(64))
        problem = f"{label} is not a GlassRT engine"
        if what:
            problem += f": it is {what}"
        elif start[:1] == b"\x08":
            problem += ": it looks like an ONNX model, which has to be built first"
        raise EngineFileError(problem)
    try:
        size = file.seek(0, io.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            check_sizes(archive, size)
            manifest = json.loads(read_member(archive, "manifest.json"))
            if manifest["format"] == FILE_FORMAT:
                return _read_contents(archive, msgspec.convert(manifest, _Manifest))
            if not isinstance(manifest["format"], int) or manifest["format"] < FILE_FORMAT:
                raise ValueError("it has no valid format number")
    except NoRoom:
        raise
    except _DAMAGE as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise EngineFileError(
            f"{label} is truncated, damaged or not an engine: {why[:300] or 'it ends too early'}"
        ) from None
    raise EngineFileError(
        f"{label} has format {manifest['format']}, from a newer GlassRT than this one"
    )


def _read_contents(archive: zipfile.ZipFile, manifest: _Manifest) -> Contents:
    msgspec.convert(manifest.options, BuildOptions)
    options, built_for = BuildOptions.parse(**manifest.options), manifest.built_for
    own = [name for name in manifest.weight_names if name not in manifest.tied]
    arrays = dict(zip(own, read_arrays(archive, manifest.weights), strict=True))
    weights = {name: arrays[manifest.tied.get(name, name)] for name in manifest.weight_names}
    for name, (dtype, shape) in manifest.bit_packed.items():
        weights[name] = bit_packing.from_bytes(as_bytes(weights[name]), stored_dtype(dtype), shape)
    source = SourceModel(read_member(archive, "graph.onnx"), weights)
    contents = Contents(source, options, built_for, None, manifest.metadata)
    has_plugins = manifest.plan_format == 1 and options.plugins
    if manifest.plan_format in (PLAN_FORMAT, _PREVIOUS_PLAN_FORMAT) or has_plugins:
        stored = json.loads(read_member(archive, "plan.json"))
        classes = {} if manifest.plan_format == PLAN_FORMAT else old_classes()
        decoder = Decoder(stored["atoms"], read_arrays(archive, stored["arrays"]), classes)
        plan = contents.plan = decoder.decode(stored["plan"])
        check_plan(plan, weights)
        if built_for != f"sm_{plan.architecture}":
            raise ValueError(f"it was built for {built_for}, its plan for sm_{plan.architecture}")
    elif manifest.plan_format is not None:
        contents.stale = f"was built by {manifest.written_by}"
    return contents
