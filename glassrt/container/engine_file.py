"""The engine file: a zip of JSON and safetensors, each member with the zip's CRC-32.

The model, its weights and the build options last. The plan is a cache of them, which a release
with another PLAN_FORMAT makes again.
"""

from __future__ import annotations

import dataclasses
import io
import json
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import safetensors

from glassrt.container.codec import Decoder, Encoder
from glassrt.container.consistency import check_plan
from glassrt.container.engine_archive import (
    check_checksums_if_large,
    check_sizes,
    read_arrays,
    read_member,
    write_arrays,
    write_member,
)
from glassrt.container.field_types import check_fields
from glassrt.container.foreign_files import what_else_it_is, without_prefix
from glassrt.plan.options import BuildOptions
from glassrt.plan.plan import Plan
from glassrt.plan.source import SourceModel
from glassrt.support.errors import EngineFileError, GlassError
from glassrt.support.files import cause_of, replacing
from glassrt.version import __version__

FILE_FORMAT = 1
PLAN_FORMAT = 3
_READABLE_PLANS = (1, 2, PLAN_FORMAT)  # the first has no steps that can run in slabs
ZIP_MAGIC = b"PK\x03\x04"
_LONGEST_HEADER = 1 << 24
_DAMAGE = (
    zipfile.BadZipFile,
    safetensors.SafetensorError,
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


def from_bytes(data: bytes) -> Contents:
    return _read_file(io.BytesIO(data), "the data")


def _write_contents(file: BinaryIO, contents: Contents) -> None:
    try:
        json.dumps(contents.metadata)
    except (TypeError, ValueError) as error:
        raise EngineFileError(f"the engine's metadata is not JSON-ready: {error}") from None
    with zipfile.ZipFile(file, "w") as archive:
        manifest = {
            "format": FILE_FORMAT,
            "written_by": f"glassrt {__version__}",
            "built_for": contents.built_for,
            "options": _stored_options(contents.options),
            "metadata": contents.metadata,
            "weight_names": list(contents.source.weights),
            "weights": write_arrays(archive, "weights", list(contents.source.weights.values())),
            "plan_format": PLAN_FORMAT if contents.plan else None,
        }
        write_member(archive, "graph.onnx", contents.source.graph)
        if contents.plan:
            encoder = Encoder()
            plan = {"plan": encoder.encode(contents.plan), "atoms": encoder.atoms}
            plan["arrays"] = write_arrays(archive, "plan", encoder.arrays)
            write_member(archive, "plan.json", json.dumps(plan).encode())
        write_member(archive, "manifest.json", json.dumps(manifest, indent=1).encode())


def _stored_options(options: BuildOptions) -> dict[str, Any]:
    """Later options are left out while unused, so that such files open in earlier releases too."""
    stored = dataclasses.asdict(options)
    return {
        k: v
        for k, v in stored.items()
        if v or k not in ("extra_outputs", "plugins", "memory_limit")
    }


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
        hint = (
            ": it looks like an ONNX model, which has to be built first"
            if start[:1] == b"\x08"
            else ""
        )
        raise EngineFileError(
            f"{label} is not a GlassRT engine{f': it is {what}' if what else hint}"
        )
    try:
        size = file.seek(0, io.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            check_sizes(archive, size)
            manifest = json.loads(read_member(archive, "manifest.json"))
            if manifest["format"] == FILE_FORMAT:
                check_checksums_if_large(archive)
                return _read_contents(archive, manifest)
            if not isinstance(manifest["format"], int) or manifest["format"] < FILE_FORMAT:
                raise ValueError("it has no valid format number")
    except _DAMAGE as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise EngineFileError(
            f"{label} is truncated, damaged or not an engine: {why[:300] or 'it ends too early'}"
        ) from None
    raise EngineFileError(
        f"{label} has format {manifest['format']}, from a newer GlassRT than this one"
    )


def _read_contents(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> Contents:
    options, built_for = BuildOptions.parse(**manifest["options"]), manifest["built_for"]
    check_fields(options)
    check_fields(options.precisions)
    if not re.fullmatch(r"cpu|emulator|sm_\d{2,3}", str(built_for)):
        raise ValueError(f"it was built for the unknown target {built_for!r}")
    weights = dict(
        zip(manifest["weight_names"], read_arrays(archive, manifest["weights"]), strict=True)
    )
    source = SourceModel(read_member(archive, "graph.onnx"), weights)
    contents = Contents(source, options, built_for, None, manifest.get("metadata", {}))
    if manifest["plan_format"] in _READABLE_PLANS:
        stored = json.loads(read_member(archive, "plan.json"))
        decoder = Decoder(stored["atoms"], read_arrays(archive, stored["arrays"]))
        plan = contents.plan = decoder.decode(stored["plan"])
        check_plan(plan, weights)
        if built_for != f"sm_{plan.architecture}":
            raise ValueError(f"it was built for {built_for}, its plan for sm_{plan.architecture}")
    elif manifest["plan_format"] is not None:
        contents.stale = f"was built by {manifest['written_by']}"
    return contents
