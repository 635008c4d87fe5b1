"""glassrt plugin"""

import ast
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from glassrt.cli import output
from glassrt.cli.flags import Device, Json, Plugins, TargetName, usage_error, values_by_name
from glassrt.plugins import INCLUDE_DIR
from glassrt.plugins.loading import PluginSet
from glassrt.support.array_files import read_arrays
from glassrt.support.errors import GlassError
from glassrt.support.files import explaining, sync

app = typer.Typer(help="Write and check plugins.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def new(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="An ONNX model, a tensorrt_plugin_generator YAML file, or an op type.",
        ),
    ],
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write into.")
    ] = Path(),
    kind: Annotated[str, typer.Option(metavar="KIND", help="triton, cuda or library.")] = "triton",
    op_types: Annotated[
        list[str] | None,
        typer.Option(
            "--op", metavar="TYPE", help="Only this operator, even if it is built in. Repeatable."
        ),
    ] = None,
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Write a working skeleton of a plugin, and its test."""
    from glassrt.tools.skeleton.writing import LANGUAGES, files_for

    if kind.lower() not in LANGUAGES:
        raise usage_error("--kind", f"choose from {', '.join(LANGUAGES)}")
    outlines = _outlines(source, op_types or [], PluginSet(plugin))
    texts = [files_for(outline, kind.lower()) for outline in outlines]
    paths = [folder / name for files in texts for name in files]
    for path in paths:
        if os.path.lexists(path) or paths.count(path) > 1:
            raise GlassError(
                f"{path} would be overwritten, so nothing was written; use --output or --op"
            )
    with explaining(f"cannot write into {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in zip(paths, (text for files in texts for text in files.values())):
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        sync(*paths, folder)
    written = [
        {"op_type": outline.op_type, "plugin": str(own), "test": str(test)}
        for outline, own, test in zip(outlines, paths[::2], paths[1::2])
    ]
    if as_json:
        output.print_json({"written": written})
        return
    output.table(["operator", "plugin", "test"], (list(entry.values()) for entry in written))
    output.say("Fill in each TODO. Then run the test, or `glassrt plugin check`.")


def _outlines(source: str, op_types: list[str], plugins: PluginSet) -> list[Any]:
    from glassrt.tools.skeleton.from_model import outlines_for_model
    from glassrt.tools.skeleton.from_yaml import outlines_in_yaml
    from glassrt.tools.skeleton.outline import bare_outline

    if source.isidentifier() and not os.path.isfile(source):
        return [bare_outline(source)]
    if Path(source).suffix.lower() not in (".yaml", ".yml"):
        return outlines_for_model(Path(source), op_types, plugins)
    outlines = outlines_in_yaml(Path(source))
    if absent := set(op_types) - {outline.op_type for outline in outlines}:
        raise GlassError(f"{source} has no entry for {sorted(absent)[0]}")
    return [outline for outline in outlines if not op_types or outline.op_type in op_types]


@app.command()
def check(
    file: Annotated[
        Path, typer.Argument(metavar="PLUGIN", help="A Python file or a shared library.")
    ],
    model: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Take the nodes, shapes and attributes from this ONNX model."
        ),
    ] = None,
    samples: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A .npz file of real inputs for that model. Repeatable."),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=N[,N]", help="The sizes to try for a name in the shapes. Repeatable."
        ),
    ] = None,
    attribute: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An attribute's value. Repeatable."),
    ] = None,
    target: TargetName = None,
    device: Device = 0,
    cache_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where compiled kernels are kept.")
    ] = None,
    reproducer_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where reproducers go; by default, the temporary folder."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run every format of a plugin at awkward sizes, between guards, against its reference."""
    from glassrt.tools.plugin_check.checking import check as check_plugin

    sizes = {
        name: text.split(",") for name, text in values_by_name("--size", "NAME=8,16", size).items()
    }
    if not all(text.strip().isdecimal() for texts in sizes.values() for text in texts):
        raise usage_error("--size", "write sizes as whole numbers, with commas between them")
    attributes = values_by_name("--attribute", "NAME=VALUE", attribute)
    arrays: list[Any] = [read_arrays(path) for path in samples or ()]
    if any(None in sample for sample in arrays):
        raise usage_error("--samples", "give a .npz file, keyed by input name")
    report = check_plugin(
        file,
        model,
        target=target or "auto",
        device=device,
        sizes={name: list(map(int, texts)) for name, texts in sizes.items()},
        attributes={name: _value(text) for name, text in attributes.items()},
        samples=arrays,
        cache_dir=cache_dir,
        reproducer_dir=reproducer_dir,
    )
    if as_json:
        output.print_json(report.as_json())
    else:
        output.table(
            ["operator", "format", "result"],
            ((r.op_type, r.format, r.summary) for r in report.results),
        )
    if not report.passed:
        raise GlassError("\n\n".join(result.failure for result in report.results if result.failure))


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


@app.command("include-dir")
def include_dir(as_json: Json = False) -> None:
    """Print the folder that holds glassrt_plugin.h."""
    if as_json:
        output.print_json({"include_dir": str(INCLUDE_DIR)})
    else:
        output.say(str(INCLUDE_DIR))
