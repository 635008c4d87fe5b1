"""Gets an engine, and inputs for it, from whichever kind of file a command was given."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from glassrt.api.building import build
from glassrt.api.engine import Engine
from glassrt.api.loading import load
from glassrt.cli.array_arguments import name_inputs, read_inputs
from glassrt.cli.build_flags import BuildFlags
from glassrt.cli.random_inputs import complete_shapes, random_array
from glassrt.container.engine_file import ZIP_MAGIC, first_bytes
from glassrt.container.foreign_files import is_tensorrt_engine
from glassrt.plan.precisions import EIGHT_BIT, WITH_FP8
from glassrt.plan.signature import check_names
from glassrt.plan.wildcards import expand_wildcards
from glassrt.runtime.host_arrays import as_host_array
from glassrt.support.array_files import Given, restore_dtype
from glassrt.support.errors import InputError, notice
from glassrt.support.files import explaining
from glassrt.tools.destinations import Sources, check_writable


def is_engine(path: Path) -> bool:
    """The content decides, unless it is too damaged to; then the name does."""
    with explaining(f"cannot read {path}"), path.open("rb") as file:
        if not file.seekable():  # it is opened again, which would miss what is read here
            raise OSError("it is a pipe; save it to a file first")
        start = first_bytes(file)
    if path.suffix.lower() == ".onnx" or start.startswith(b"\x08"):
        return False
    return start == ZIP_MAGIC or is_tensorrt_engine(start) or path.suffix.lower() == ".engine"


def check_files(
    subjects: Sequence[Path],
    flags: BuildFlags,
    destination: Path | None = None,
    read: Sequence[Path | None] = (),
) -> None:
    """`subjects` are engines or models, and `read` is what the command's own flags read."""
    for path in filter(None, [destination, flags.timing_cache]):
        check_writable(path)
    models = [path for path in subjects if os.path.isfile(path) and not is_engine(path)]
    sources = Sources([*subjects, *read], flags.samples or (), models, flags.plugin or ())
    calibration = flags.calibration_cache and Path(os.path.expanduser(flags.calibration_cache))
    sources.protect([calibration, flags.timing_cache, destination])


def open_with_inputs(
    path: Path,
    flags: BuildFlags,
    rebuild: bool,
    arguments: Sequence[str] | None,
    seed: int | None,
    debug: bool = False,
) -> tuple[Engine, dict[str, np.ndarray]]:
    """With a seed, inputs that were not given are random. `debug` leaves plugins unchecked."""
    profiles = flags.profiles
    given = read_inputs(arguments)
    if is_engine(path):
        engine = load(path, rebuild=rebuild, **flags.load_keywords())
    else:
        engine = _build_for(path, flags, given, complete=seed is None, debug=debug)

    names = [spec.name for spec in engine.inputs]
    profiles = expand_wildcards(profiles, [*names, *engine.state])
    shapes = {name: profile.opt for name, profile in profiles.items()}
    arrays = name_inputs(given, names)
    _check_given(names, arrays, complete=seed is None)
    check_names(engine.inputs, dict.fromkeys([*names, *shapes.keys() - engine.state]), "input")
    for name, profile in profiles.items():
        if name in arrays and profile.low == profile.high != arrays[name].shape:
            raise InputError(
                f'input "{name}" has shape {list(arrays[name].shape)}, '
                f"but --shape says {list(profile.opt)}"
            )

    shapes = {
        s.name: shapes[s.name] for s in engine.inputs if s.name in shapes and not s.follows_state
    }
    shapes = complete_shapes(engine.inputs, shapes | {n: x.shape for n, x in arrays.items()})
    if missing := [name for name in names if name not in arrays]:
        notice(f"using random values for {', '.join(missing)}")
    random = np.random.default_rng(seed)
    return engine, {
        spec.name: restore_dtype(arrays[spec.name], spec.dtype)
        if spec.name in arrays
        else random_array(spec, shapes[spec.name], random)
        for spec in engine.inputs
    }


def _build_for(path: Path, flags: BuildFlags, given: Given, complete: bool, debug: bool) -> Engine:
    """Builds for the shapes of the given arrays, once they are known to fit the model."""
    from glassrt.compiler.calibration.samples import PluginSamples
    from glassrt.compiler.frontend.inputs import declared_inputs, io_dtype
    from glassrt.compiler.frontend.model_file import graph_of, read_model

    keywords = flags.build_keywords()
    source = read_model(path)
    declared = {entry.name: entry for entry in declared_inputs(graph_of(source))}
    profiles = expand_wildcards(flags.profiles, declared)
    keywords["shapes"] = dict(profiles)
    arrays = name_inputs(given, list(declared))
    _check_given(list(declared), arrays, complete and not flags.state)
    for name, array in arrays.items():
        dims, dtype = declared[name].dims, io_dtype(name, declared[name].dtype, flags.io_dtypes)
        as_host_array(restore_dtype(array, dtype), name, dtype)
        if dims is not None and not _fits(array.shape, dims):
            takes = ", ".join("?" if dim == "" else str(dim) for dim in dims)
            raise InputError(
                f'input "{name}" has shape {list(array.shape)}, but the model takes [{takes}]'
            )
        if not flags.state:  # with it, some shapes change from run to run
            keywords["shapes"].setdefault(name, array.shape)
    for name, entry in declared.items():
        if entry.dims is None and name not in keywords["shapes"]:
            raise InputError(f'the model does not give the rank of "{name}"; pass --shape')
    exact = all(n not in profiles or profiles[n].opt == x.shape for n, x in arrays.items())
    # The inputs of one run will do to check plugins on, but not to choose precisions by.
    asked = [keywords["precision"].removesuffix(WITH_FP8), *keywords["node_precisions"].values()]
    choosing = flags.samples or flags.calibration_cache or flags.tolerance is not None
    choosing = choosing or not EIGHT_BIT.keys().isdisjoint(map(str.lower, asked))
    if not choosing and len(arrays) == len(declared) and exact:
        types = {n: io_dtype(n, entry.dtype, flags.io_dtypes) for n, entry in declared.items()}
        feed = {n: restore_dtype(x, types[n]) for n, x in arrays.items()}
        keywords["samples"] = PluginSamples([feed])
    keywords["check_plugins"] &= not debug
    return build(source, **keywords)


def _fits(shape: tuple[int, ...], dims: tuple[int | str, ...]) -> bool:
    return len(shape) == len(dims) and all(
        isinstance(d, str) or d == n for d, n in zip(dims, shape)
    )


def _check_given(names: list[str], arrays: Mapping[str, np.ndarray], complete: bool) -> None:
    if unknown := [f'"{name}"' for name in arrays if name not in names]:
        raise InputError(f"unknown input {', '.join(unknown)}; the model's inputs are {names}")
    missing = [f'"{name}"' for name in names if name not in arrays]
    if missing and complete:
        raise InputError(f"missing input {', '.join(missing)}; pass --input NAME=FILE, or --random")
