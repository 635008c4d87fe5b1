"""The inputs of a benchmark: from --shapes and --loadInputs, or made up."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from glassrt import trt
from glassrt.plan.axis_order import as_in_model
from glassrt.plan.signature import TensorSpec
from glassrt.support.errors import InputError
from glassrt.support.files import read_bytes
from glassrt.trt.profiles import is_within
from glassrt.trt.trtexec.building import check_names, default_shape
from glassrt.trt.trtexec.flags import Options, UsageError
from glassrt.trt.trtexec.log import Log
from glassrt.trt.trtexec.values import for_name, shape_text

Arrays = dict[str, np.ndarray]


def make_inputs(engine: trt.ICudaEngine, options: Options, log: Log) -> Arrays:
    """Arrays in the model's shapes. They are known to run, since the first run is made here."""
    index = options["useProfile"]
    if index >= engine.num_optimization_profiles:
        raise UsageError(f"--useProfile={index}: the engine has {len(engine._profiles)} profiles")
    wanted = [options["shapes"], options.profiles.get(index, {}).get("optShapes", {})]
    check_names("shapes", options["shapes"], list(engine._inputs))
    check_names("loadInputs", options["loadInputs"], list(engine._inputs))

    random = np.random.default_rng(0)
    arrays, made_up = {}, []
    for name, spec in engine._inputs.items():
        given = next((s for s in (for_name(w, name) for w in wanted) if s is not None), None)
        file = for_name(options["loadInputs"], name)
        are_values = engine.is_shape_inference_io(name)
        shape = _shape(engine, name, None if are_values else given, index, log)
        if file:
            log.info(f"Using values loaded from {file} for input {name}")
            arrays[name] = from_file(spec, shape, file)
        elif are_values:
            arrays[name] = _sizes(engine, spec, shape, given, index, log)
        else:
            log.info(f"Using random values for input {name}")
            arrays[name] = _random(spec, shape, random)
            made_up.append(name)
        _check_profile(engine, name, arrays[name], index)
    integers = [name for name in made_up if arrays[name].dtype.kind in "iu"]
    steps = engine._description["steps"]
    if integers and (options["plugins"] or any(step["kind"] == "plugin" for step in steps)):
        # A plugin's code takes its sizes and indices on trust.
        log.warning(f"Using 0 and 1 for {', '.join(integers)}, which a plugin may use as indices")
        arrays |= {name: np.asarray(arrays[name] & 1) for name in integers}
    return _runnable(engine, arrays, integers, log)


def _check_profile(engine: trt.ICudaEngine, name: str, array: np.ndarray, index: int) -> None:
    for kind, limits in engine._profiles[index].items():
        if name not in limits:
            continue
        given = list(array.shape) if kind == "shapes" else array.ravel().tolist()
        if not is_within(given, limits[name]):
            low, _, high = map(shape_text, limits[name])
            raise InputError(
                f'"{name}" cannot be {shape_text(given)}: profile {index} takes {low} to {high}'
            )


def _shape(engine: trt.ICudaEngine, name: str, given: Any, index: int, log: Log) -> tuple[int, ...]:
    dims = engine.get_tensor_shape(name)
    assert dims is not None
    if given is not None:
        if min((0, *given)):
            raise UsageError(f'the shape of "{name}" has a negative size: {shape_text(given)}')
        return given
    limits = engine._profiles[index]["shapes"].get(name)
    if limits is None or (limits[0] != limits[2] and is_within(list(map(abs, dims)), limits)):
        return default_shape(name, dims, log)
    if limits[0] != limits[2]:
        log.warning(f"No shape was given for input {name}; using {shape_text(limits[1])}")
    return tuple(limits[1])


def _sizes(
    engine: trt.ICudaEngine,
    spec: TensorSpec,
    shape: tuple[int, ...],
    given: Any,
    index: int,
    log: Log,
) -> np.ndarray:
    """For a shape input, what the flags call its shape is its values."""
    if given is None:
        given = (engine.get_tensor_profile_values(index, spec.name) or [])[1]
        log.warning(f"No values were given for shape input {spec.name}; using {shape_text(given)}")
    if len(given) != math.prod(shape):
        raise UsageError(
            f'"{spec.name}" is a shape input of {math.prod(shape)} values, '
            f"but {shape_text(given)} has {len(given)}"
        )
    try:
        return np.array(given, spec.dtype).reshape(shape)
    except OverflowError:
        raise UsageError(
            f'"{spec.name}" is {spec.dtype}, too small for {shape_text(given)}'
        ) from None


def from_file(spec: TensorSpec, shape: tuple[int, ...], path: Path) -> np.ndarray:
    data, needed = read_bytes(path), math.prod(shape) * spec.dtype.itemsize
    if len(data) != needed:
        raise InputError(
            f'{path} has {len(data)} bytes, but "{spec.name}" needs {needed} '
            f"({spec.dtype}, {shape_text(shape)})"
        )
    stored = np.frombuffer(data, spec.dtype).reshape(spec.stored(shape))
    return as_in_model(spec, stored)


def _random(spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    try:
        if spec.dtype.kind in "biu":
            low, high = {"b": (0, 2), "i": (-128, 128), "u": (0, 256)}[spec.dtype.kind]
            return np.asarray(random.integers(low, high, shape, np.int16), spec.dtype)
        return np.asarray(random.random(shape, np.float32) * 2 - 1, spec.dtype)
    except (ValueError, MemoryError):
        raise InputError(f'there is no room for "{spec.name}", {shape_text(shape)}') from None


def _runnable(engine: trt.ICudaEngine, arrays: Arrays, integers: list[str], log: Log) -> Arrays:
    """TensorRT lets an index that is out of range pass, and we do not; so integers may shrink."""
    attempts: Mapping[str, Any] = {
        "0 and 1": lambda x: x & 1,
        "0": np.zeros_like,
        "1": np.ones_like,
    }
    with engine.glassrt_engine.context() as context:
        try:
            context.run(arrays)
            return arrays
        except InputError as error:
            first = error
        for words, shrink in attempts.items() if integers else ():
            smaller = arrays | {name: np.asarray(shrink(arrays[name])) for name in integers}
            try:
                context.run(smaller)
            except InputError:
                continue
            log.warning(f"Random integers do not suit this model ({first})")
            log.warning(f"Using {words} for {', '.join(integers)}; --loadInputs gives real values")
            return smaller
    raise first
