"""The files that flags ask to be written."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from numpy.lib.format import MAGIC_PREFIX

from glassrt.api.engine import Engine
from glassrt.container.engine_file import ZIP_MAGIC
from glassrt.support.errors import GlassError
from glassrt.support.files import explaining, read_bytes, write_bytes
from glassrt.tools.destinations import Sources, check_writable
from glassrt.trt.trtexec.flags import Options, UsageError

EXPORTS_OF_RUNS = ("exportTimes", "exportOutput", "exportProfile")
_WRITTEN = ("saveEngine", "timingCacheFile", "exportLayerInfo", *EXPORTS_OF_RUNS)


def check_files(options: Options, more: Iterable[Path] = ()) -> None:
    """`more` has the destinations whose names no flag gives."""
    written = {n: options[n] for n in _WRITTEN if options[n] and not _is_stream(options[n])}
    for name, path in written.items():
        try:
            check_writable(path)
        except GlassError as error:
            raise UsageError(f"--{name}: {error}") from None
    read = [options["loadEngine"], options["calib"], *options["loadInputs"].values()]
    read += [options["refitFromOnnx"], *options["loadRefOutputs"].values()]
    # With an engine to load, the model is not parsed, and onnx need not be there.
    models = [options["onnx"]] if options["onnx"] and not options["loadEngine"] else []
    models += [options["refitFromOnnx"]] if options["refitFromOnnx"] else []
    sources = Sources([*read, options["onnx"]], models=models, plugins=options["plugins"])
    sources.protect([*written.values(), *options["saveDebugTensors"].values(), *more])


def read_timings(path: Path) -> bytes:
    """TensorRT's cache has no mark to know it by, and is replaced. Models and arrays are not."""
    data = read_bytes(path) if path.is_file() else b""
    if data.startswith((ZIP_MAGIC, MAGIC_PREFIX)) or (data and path.suffix.lower() == ".onnx"):
        raise UsageError(f"--timingCacheFile: {path} is no timing cache, and would be overwritten")
    return data


def write_file(path: Path, data: bytes) -> None:
    if _is_stream(path):
        with explaining(f"cannot write {path}"):
            path.write_bytes(data)
    else:
        write_bytes(path, data)


def write_engine(path: Path, engine: Engine) -> int:
    """Gives its size. Only for a stream are its bytes ever in memory together."""
    if _is_stream(path):
        write_file(path, data := engine.serialize())
        return len(data)
    engine.save(path)
    return path.stat().st_size


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or a pipe, which a rename would destroy."""
    with explaining(f"cannot write {path}"):
        return path.is_char_device() or path.is_fifo()
