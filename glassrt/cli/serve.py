"""glassrt serve"""

import contextlib
import dataclasses
import json
import math
import operator
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from glassrt.cli import output
from glassrt.cli.build_flags import BuildFlags
from glassrt.cli.flags import Json, Rebuild, usage_error
from glassrt.cli.opening import check_files, is_engine
from glassrt.plan.precisions import matches
from glassrt.serving.cluster import require
from glassrt.serving.settings import Settings
from glassrt.support.files import read_bytes

if TYPE_CHECKING:
    from glassrt.serving.frontend.listening import Ports
    from glassrt.serving.models import Model, ModelFile

_BY_TENSOR = {
    "shapes": "--shape",
    "io_dtypes": "--io-dtype",
    "io_layouts": "--io-layout",
    "extra_outputs": "--extra-output",
}
_RAY_WORDS = {"local": None, "auto": "auto"}


def _number(metavar: str, meaning: str, low: float, high: float | None = None) -> Any:
    def finite(value: float | None) -> float | None:
        if value is not None and not math.isfinite(value):
            raise typer.BadParameter(f"{value} is not a finite number")
        return value

    return typer.Option(min=low, max=high, metavar=metavar, help=meaning, callback=finite)


def serve(
    flags: BuildFlags,
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="Engines or ONNX models. Each is named after its file's stem."
        ),
    ],
    port: Annotated[int, _number("N", "0 takes any free port.", 0, 65535)] = Settings.port,
    grpc_port: Annotated[
        int | None, _number("N", "Also serve gRPC, on this port. 0 takes any free one.", 0, 65535)
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. 0.0.0.0 is every interface.")
    ] = Settings.host,
    frontends: Annotated[
        int | None, _number("N", "Processes that take in requests. Not with Ray.", 1, 256)
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Run the replicas on this Ray cluster."),
    ] = None,
    replicas: Annotated[
        int, _number("N", "Replicas of each model; with --max-replicas, the fewest.", 0)
    ] = Settings.replicas,
    max_replicas: Annotated[
        int | None, _number("N", "Let Ray add replicas under load, up to this many.", 1)
    ] = None,
    autoscaling: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A field of Ray's AutoscalingConfig. Repeatable."),
    ] = None,
    gpus_per_replica: Annotated[
        float | None, _number("SHARE", "A whole GPU, or a fraction such as 0.25.", 0.0001, 1)
    ] = None,
    cpus_per_replica: Annotated[
        float | None, _number("N", "The cores that a replica gets.", 0)
    ] = None,
    max_batch_size: Annotated[
        int | None,
        _number("ROWS", "The most rows to join: the profile's, else 32. 1 turns it off.", 1),
    ] = None,
    batch_wait_ms: Annotated[
        float, _number("MS", "The longest wait for a fuller batch. A lone request never waits.", 0)
    ] = Settings.batch_wait_ms,
    max_queue: Annotated[
        int, _number("N", "Requests that may wait for a replica; more get a 503.", 1)
    ] = Settings.max_queue,
    max_body_mb: Annotated[
        float, _number("MIB", "Larger requests get a 413.", 0.001)
    ] = Settings.max_body_mb,
    timeout: Annotated[
        float, _number("SECONDS", "A request that takes longer gets a 504.", 0.001)
    ] = Settings.timeout,
    max_sequences: Annotated[
        int, _number("N", "Sequences that an engine with state keeps at once.", 1)
    ] = Settings.max_sequences,
    sequence_timeout: Annotated[
        float, _number("SECONDS", "A sequence that is idle for longer is ended.", 0.001)
    ] = Settings.sequence_timeout,
    rebuild: Rebuild = True,
    as_json: Json = False,
) -> None:
    """Serve engines over the Open Inference Protocol (KServe v2), by HTTP and gRPC."""
    settings = Settings(
        host=host,
        port=port,
        grpc_port=grpc_port,
        frontends=frontends,
        ray_address=_RAY_WORDS.get((ray_address or "").lower(), ray_address),
        replicas=replicas,
        max_replicas=max_replicas,
        autoscaling=dict(map(_setting, autoscaling or ())),
        gpus_per_replica=gpus_per_replica,
        cpus_per_replica=cpus_per_replica,
        max_batch_size=max_batch_size,
        batch_wait_ms=batch_wait_ms,
        max_queue=max_queue,
        max_body_mb=max_body_mb,
        timeout=timeout,
        max_sequences=max_sequences,
        sequence_timeout=sequence_timeout,
    )
    _check(settings, flags, files)
    check_files(files, flags)
    if settings.uses_ray:
        require("ray", "serving on a cluster or with several replicas")
    require("serve", "serving")
    from glassrt.serving import server

    with contextlib.ExitStack() as until_ready:

        def announce(ports: "Ports", target: str, models: list["Model"]) -> None:
            until_ready.close()
            _report(ports, target, models, settings, as_json)
            sys.stdout.flush()

        read = _read(files, flags, rebuild)
        until_ready.callback(flags.save_timings)  # also if a later model fails
        server.serve(read, flags.target or "auto", settings, announce)


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise usage_error("--autoscaling", f"write KEY=VALUE, not {text!r}")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _check(settings: Settings, flags: BuildFlags, files: list[Path]) -> None:
    names = [file.stem for file in files]
    for name in names:
        if names.count(name) > 1:
            raise usage_error("FILE", f'two files would both be served as "{name}"')
        if name in (".", "..") or not name.isprintable():
            raise usage_error("FILE", f"{name!r} cannot be a model's name in a URL")
    if flags.target not in (None, "auto", "cuda", "cpu", "emulator"):
        raise usage_error("--target", "a server runs on auto, cuda, cpu or emulator")
    if flags.device:
        raise usage_error(
            "--device", "the server assigns the GPUs; limit them with CUDA_VISIBLE_DEVICES"
        )
    if settings.max_replicas is None and settings.replicas == 0:
        raise usage_error("--replicas", "0 needs --max-replicas")
    if settings.max_replicas is None and settings.autoscaling:
        raise usage_error("--autoscaling", "it needs --max-replicas")
    if settings.most_replicas < settings.replicas:
        raise usage_error("--max-replicas", f"it is less than --replicas, {settings.replicas}")
    if settings.grpc_port and settings.grpc_port == settings.port:
        raise usage_error("--grpc-port", "it must differ from --port")
    if settings.frontends and settings.uses_ray:
        raise usage_error("--frontends", "with Ray, the command's own process is the only one")
    if settings.ray_address is not None and (
        "://" in settings.ray_address or not settings.ray_address
    ):
        raise usage_error("--ray-address", "give the head node's HOST:PORT, or auto")


def _read(paths: list[Path], flags: BuildFlags, rebuild: bool) -> list["ModelFile"]:
    """Build options go to the models, and those that name a tensor to the models that have it."""
    from glassrt.compiler.frontend.model_file import graph_of, read_model
    from glassrt.serving.models import ModelFile

    engines = [path for path in paths if is_engine(path)]
    if engines == paths:
        flags.load_keywords()  # refuses what only a build can obey
    timings = flags.timings  # the caller's own, which it saves
    # Replicas read a plugin's file themselves, and may have another working folder.
    flags = dataclasses.replace(flags, plugin=[path.absolute() for path in flags.plugin or ()])
    for_builds: dict[str, Any] = flags.build_keywords() | {"timing_cache": timings}
    unused = {(key, name) for key in _BY_TENSOR for name in for_builds[key]}
    files = []
    for path in paths:
        if path in engines:
            keywords = flags.common_keywords("auto") | {"rebuild": rebuild}
            files.append(ModelFile(path.stem, read_bytes(path), keywords))
            continue
        source, keywords = read_model(path), dict(for_builds)
        graph = graph_of(source)
        inputs = {info.name for info in graph.input}
        made = {name for node in graph.node for name in node.output}
        outputs = {info.name for info in graph.output} | (made & set(for_builds["extra_outputs"]))
        for key in _BY_TENSOR:
            names, given = inputs if key == "shapes" else inputs | outputs, for_builds[key]
            fits = matches if key == "shapes" else operator.eq
            kept = [pattern for pattern in given if any(fits(name, pattern) for name in names)]
            keywords[key] = (
                {name: given[name] for name in kept} if isinstance(given, dict) else kept
            )
            unused -= {(key, name) for name in kept}
        files.append(ModelFile(path.stem, source, keywords))
    for key, name in sorted(unused):
        raise usage_error(_BY_TENSOR[key], f'no ONNX model among the files has a tensor "{name}"')
    return files


def _report(
    ports: "Ports", target: str, models: list["Model"], settings: Settings, as_json: bool
) -> None:
    url = f"http://{ports.address(ports.http)}"
    grpc = ports.address(ports.grpc) if ports.grpc else None
    rows = [
        {
            "name": model.name,
            "max_batch_size": model.batching.most_rows if model.batching else None,
            "why_no_batching": model.why_no_batching,
        }
        for model in models
    ]
    if as_json:
        output.print_json({"url": url, "grpc": grpc, "target": target, "models": rows})
        return
    count = str(settings.replicas)
    if settings.max_replicas:
        count += f" to {settings.max_replicas}"
    output.table(
        ["model", "target", "replicas", "batching"],
        ([model.name, target, count, model.batching_in_words] for model in models),
    )
    output.say(f"Serving on {url}" + (f", and gRPC on {grpc}" if grpc else ""))
