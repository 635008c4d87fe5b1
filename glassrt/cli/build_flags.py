"""The options of a build, which every command that may build a model takes as a whole."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from glassrt.cli.flags import (
    Device,
    OptLevel,
    Plugins,
    Precision,
    TargetName,
    checking,
    usage_error,
    values_by_name,
)
from glassrt.container.timing_cache import TimingCache, was_a_timing_cache
from glassrt.plan.options import DEFAULT_OPT_LEVEL, BuildOptions, Profile, parse_memory_limit
from glassrt.support.errors import GlassError
from glassrt.support.files import explaining, write_bytes


def _memory_limit(text: str | None) -> str | None:
    with checking("--memory-limit"):
        parse_memory_limit(text)
    return text


def _weight_precision(text: str | None) -> str | None:
    with checking("--weight-precision"):
        BuildOptions.parse(weight_precision=text)
    return text


def _tactic_sources(text: str | None) -> str | None:
    with checking("--tactic-sources"):
        BuildOptions.parse(tactic_sources=text)
    return text


@dataclasses.dataclass(frozen=True)
class BuildFlags:
    """The keywords of `glassrt.build`. None means that the flag was not given."""

    precision: Precision = None
    weight_precision: Annotated[
        str | None,
        typer.Option(
            callback=_weight_precision,
            metavar="NAME",
            help="int4, int8 or fp8: rounds the weights of matmuls, and keeps them packed.",
        ),
    ] = None
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=SHAPE",
            help="An input's shape (x=1x3x8x8) or range of shapes (x=LOW:OPT:HIGH), by name or "
            "wildcard. Repeatable.",
        ),
    ] = None
    target: TargetName = None
    device: Device = 0
    io_dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=TYPE", help="fp32, fp16 or bf16 for an input or output. Repeatable."
        ),
    ] = None
    io_layout: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=LAYOUT",
            help="linear or channels_last for an input or output. Repeatable.",
        ),
    ] = None
    opt_level: OptLevel = None
    memory_limit: Annotated[
        str | None,
        typer.Option(
            callback=_memory_limit,
            metavar="SIZE",
            help="The most GPU memory to use, such as 14GiB. By default, what is free.",
        ),
    ] = None
    tactic_sources: Annotated[
        str | None,
        typer.Option(
            callback=_tactic_sources,
            metavar="NAMES",
            help="The libraries that may compete, where installed: cublaslt,cudnn or none.",
        ),
    ] = None
    cache_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where compiled kernels and timings are kept."),
    ] = None
    progress: Annotated[
        bool | None, typer.Option(help="Draw a progress bar. By default, on a terminal.")
    ] = None
    force_64bit_indices: Annotated[
        bool, typer.Option("--force-64bit-indices", help="Index with 64 bits in every kernel.")
    ] = False
    timing_cache: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Timings to build with. It is written again afterwards."),
    ] = None
    refittable: Annotated[
        bool, typer.Option("--refittable", help="No effect: every engine can be refitted.")
    ] = False
    plugin: Plugins = None
    samples: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="Typical inputs: a .npz file, or a folder of them. Repeatable."
        ),
    ] = None
    promote: Annotated[
        bool, typer.Option(help="Whether values that outgrow FP16 on the samples stay in FP32.")
    ] = True
    node_precision: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NODE=NAME", help="The precision of nodes, by name or wildcard. Repeatable."
        ),
    ] = None
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For 8 bits: max (the default), percentile, entropy or per-token."
        ),
    ] = None
    calibration_cache: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keeps what the samples show, and stands in for them."),
    ] = None
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="ERROR", help="The relative error allowed on the samples, such as 0.02."
        ),
    ] = None
    check_plugins: Annotated[
        bool,
        typer.Option(
            help="Whether the build runs each format of a plugin, and drops those that fail."
        ),
    ] = True
    extra_output: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TENSOR", help="A tensor of the model to have as an output too. Repeatable."
        ),
    ] = None
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=OUTPUT",
            help="An input that is the last run's output, or auto to go by names. Repeatable.",
        ),
    ] = None

    @property
    def state_pairs(self) -> dict[str, str] | str | None:
        if [text.strip().lower() for text in self.state or ()] == ["auto"]:
            return "auto"
        return values_by_name("--state", "INPUT=OUTPUT or auto", self.state) or None

    @property
    def profiles(self) -> dict[str, Profile]:
        texts = values_by_name("--shape", "NAME=1x3x8x8 or NAME=LOW:OPT:HIGH", self.shape)
        with checking("--shape"):
            return BuildOptions.parse(shapes=texts).shapes

    @property
    def io_dtypes(self) -> dict[str, str]:
        texts = values_by_name("--io-dtype", "NAME=fp16", self.io_dtype)
        with checking("--io-dtype"):
            return BuildOptions.parse(io_dtypes=texts).io_dtypes

    @property
    def io_layouts(self) -> dict[str, str]:
        texts = values_by_name("--io-layout", "NAME=channels_last", self.io_layout)
        with checking("--io-layout"):
            return BuildOptions.parse(io_layouts=texts).io_layouts

    @functools.cached_property
    def timings(self) -> TimingCache | None:
        path = self.timing_cache
        if path is None:
            return None
        with explaining(f"cannot read {path}"):
            data = path.read_bytes() if path.exists() else b""
        if not was_a_timing_cache(data):
            raise GlassError(f"{path} is not a timing cache of GlassRT's, and would be overwritten")
        return TimingCache(data)

    def save_timings(self) -> None:
        if self.timing_cache is not None and self.timings is not None:
            write_bytes(self.timing_cache, self.timings.serialize())

    def build_keywords(self) -> dict[str, Any]:
        if self.target == "stored":
            raise usage_error("--target", "stored applies to an engine, not to a model")
        return self.common_keywords("auto") | {
            "precision": self.precision or "fp32",
            "weight_precision": self.weight_precision,
            "shapes": self.profiles,
            "io_dtypes": self.io_dtypes,
            "io_layouts": self.io_layouts,
            "opt_level": DEFAULT_OPT_LEVEL if self.opt_level is None else self.opt_level,
            "force_64bit_indices": self.force_64bit_indices,
            "tactic_sources": self.tactic_sources,
            "timing_cache": self.timings,
            "refittable": self.refittable,
            "samples": self.samples or None,
            "promote": self.promote,
            "node_precisions": values_by_name("--node-precision", "NODE=fp32", self.node_precision),
            "calibration": self.calibration,
            "calibration_cache": self.calibration_cache,
            "tolerance": self.tolerance,
            "check_plugins": self.check_plugins,
            "extra_outputs": self.extra_output or [],
            "state": self.state_pairs,
        }

    def load_keywords(self, default_target: str = "auto") -> dict[str, Any]:
        """Flags that a saved engine cannot obey are refused, not ignored."""
        fixed_by_the_build = {
            "--precision": self.precision,
            "--weight-precision": self.weight_precision,
            "--io-dtype": self.io_dtype,
            "--io-layout": self.io_layout,
            "--opt-level": self.opt_level is not None,
            "--force-64bit-indices": self.force_64bit_indices,
            "--tactic-sources": self.tactic_sources is not None,
            "--samples": self.samples,
            "--no-promote": not self.promote,
            "--node-precision": self.node_precision,
            "--calibration": self.calibration,
            "--calibration-cache": self.calibration_cache,
            "--tolerance": self.tolerance is not None,
            "--timing-cache": self.timing_cache,
            "--no-check-plugins": not self.check_plugins,
            "--extra-output": self.extra_output,
            "--state": self.state,
            "--shape": any(low != high for low, _, high in self.profiles.values()),
        }
        for flag, given in fixed_by_the_build.items():
            if given:
                raise usage_error(flag, "this was fixed when the engine was built; give the model")
        return self.common_keywords(default_target)

    def common_keywords(self, default_target: str) -> dict[str, Any]:
        """Those that both `build` and `load` take."""
        return {
            "target": self.target or default_target,
            "device": self.device,
            "cache_dir": self.cache_dir,
            "progress": self.progress,
            "plugins": self.plugin or [],
            "memory_limit": self.memory_limit,
        }


def with_build_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a command's `flags` parameter as the options that BuildFlags lists."""
    own = dict(inspect.signature(command, eval_str=True).parameters)
    if own.pop("flags", None) is None:
        return command
    shared = inspect.signature(BuildFlags, eval_str=True).parameters

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        flags = BuildFlags(**{name: given.pop(name) for name in shared})
        try:
            command(flags=flags, **given)
        except typer.Exit:  # how `compare` gives its verdict
            flags.save_timings()
            raise
        flags.save_timings()

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own.values(), *shared.values())]
    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather
