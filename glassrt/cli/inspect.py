"""glassrt inspect"""

from pathlib import Path
from typing import Annotated, Any

import typer

import glassrt
from glassrt.cli import output, summaries
from glassrt.cli.array_arguments import input_files
from glassrt.cli.build_flags import BuildFlags
from glassrt.cli.flags import Inputs, Json, Subject, usage_error
from glassrt.cli.html_report import measured_report, runs_here
from glassrt.cli.inspect_against import show_comparison
from glassrt.cli.opening import check_files, is_engine
from glassrt.support.abridging import abridged
from glassrt.support.errors import GlassError
from glassrt.support.files import write_bytes
from glassrt.support.units import in_units
from glassrt.tools.report import comparison_page, report_page, side_by_side

Step = dict[str, Any]
_LONGEST_GUARD = 200


def inspect(
    flags: BuildFlags,
    file: Subject,
    wanted: Annotated[
        list[str] | None,
        typer.Option(
            "--step",
            metavar="STEP",
            help="Show all about one step, given by its number, its name or a node. Repeatable.",
        ),
    ] = None,
    details: Annotated[
        bool,
        typer.Option("--details", help="Show each step's nodes, tactics and why fusion stopped."),
    ] = False,
    source: Annotated[bool, typer.Option("--source", help="Show every kernel's source.")] = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write all of it, with step times, as one web page."),
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Set another engine or model beside it, by ONNX node."),
    ] = None,
    measure: Annotated[
        bool, typer.Option(help="Whether to time the steps for --html and --against.")
    ] = True,
    inputs: Inputs = None,
    as_json: Json = False,
) -> None:
    """Show the steps, tactics and kernels of an engine or a model."""
    if inputs and not ((html or against) and measure):
        raise usage_error("--input", "inputs only serve to time the steps for --html or --against")
    if against and (wanted or details or source):
        raise usage_error("--against", "it does not go with --step, --details or --source")
    check_files([file, against] if against else [file], flags, html, input_files(inputs))
    if against:
        comparison = _compare([file, against], flags, inputs, measure)
        if html:
            write_bytes(html, comparison_page(comparison).encode())
        output.print_json(comparison) if as_json else show_comparison(comparison, html)
        return
    with _open(file, flags, to_run=bool(html) and measure) as engine:
        if html:
            report = measured_report(engine, file.name, inputs, measure, flags.device)
            write_bytes(html, report_page(report).encode())
        description = engine.describe()
    steps = dict(enumerate(description["steps"], 1))
    if wanted:
        nodes = description.get("nodes", [])
        steps = {number: steps[number] for text in wanted for number in _find(steps, nodes, text)}
    if as_json:
        output.print_json(description | {"steps": list(steps.values())})
        return

    summaries.show_summary(description)
    if html:
        output.say(f"Wrote {html}.")
        if not (wanted or details or source):
            return
    if wanted or details:
        for number, step in steps.items():
            _show_step(number, step)
    elif steps:
        output.heading("Steps")
        output.table([">#", "step", "tactic", "nodes"], [_row(*entry) for entry in steps.items()])
    if (wanted or source) and description["target"] == "cpu":
        output.say()
        output.say("The cpu target has no kernels. To see a GPU's without one, add --target sm_90.")
    elif wanted or source:
        _show_kernels(description["kernels"], list(steps.values()))
    elif steps and not details:
        output.say()
        output.say("Add --step N for all about one step, or --details or --source for every step.")


def _compare(
    files: list[Path], flags: BuildFlags, inputs: list[str] | None, measure: bool
) -> dict[str, Any]:
    """One after the other, so that both need not fit the GPU at once."""
    reports, has_model = [], not all(map(is_engine, files))
    for file in files:
        title = str(file) if files[0].name == files[1].name else file.name
        with _open(file, flags, measure, beside_model=has_model) as engine:
            reports.append(measured_report(engine, title, inputs, measure, flags.device))
    return side_by_side(*reports)


def _open(
    file: Path, flags: BuildFlags, to_run: bool, beside_model: bool = False
) -> glassrt.Engine:
    """An engine refuses the flags of a build, unless there is a model for them."""
    if not is_engine(file):
        return glassrt.build(file, **flags.build_keywords())
    if flags.shape and not beside_model:
        raise usage_error("--shape", "this was fixed when the engine was built; give the model")
    keywords = flags.common_keywords if beside_model else flags.load_keywords
    engine = glassrt.load(file, **keywords(default_target="stored"))
    if to_run and not flags.target and runs_here(engine.describe()["target"], flags.device):
        engine.close()
        return glassrt.load(file, **keywords(default_target="cuda"))
    return engine


def _find(steps: dict[int, Step], nodes: list[dict[str, Any]], text: str) -> list[int]:
    by_name = [n for n, step in steps.items() if text.lower() in (str(n), step["name"].lower())]
    node = next((x for x in nodes if x["name"] == text), None)
    node = node or next((x for x in nodes if text in x["outputs"]), None)
    found = by_name or [position + 1 for position in (node["steps"] if node else ())]
    if node and not found:
        near = f" See step {node['near'][0] + 1}." if node["near"] else ""
        why = node["why"] or "It is folded into a weight."
        raise GlassError(f'no step computes the node "{node["name"]}". {why}{near}')
    if not found:
        raise GlassError(
            f'no step has the number, name or node "{text}"; '
            f"the engine has {output.counted(len(steps), 'step')}"
        )
    return found


def _row(number: int, step: Step) -> tuple[object, ...]:
    name = step["name"] + (f" (in {step['inside']})" if step["inside"] else "")
    return number, name, step["tactic"], summaries.first_nodes(step["nodes"])


def _show_step(number: int, step: Step) -> None:
    output.heading(f"Step {number}: {step['name']}")
    variants = step.get("variants", [])
    facts = {
        "nodes": [", ".join(step["nodes"])],
        "inside": [step["inside"]],
        "runs on": [step["place"]],
        "tactic": [step["tactic"]],
        "grid": [step.get("grid")],
        "slabs": [step.get("slabs")],
        "variants": list(map(_variant, variants)) if len(variants) > 1 else [],
        "writes": map(abridged, step["writes"]),
        "fusion stopped": step.get("fusion_stopped", []),
    }
    output.table(
        ["", ""],
        [
            ("" if position else title, line)
            for title, lines in facts.items()
            for position, line in enumerate(filter(None, lines))
        ],
    )
    if step.get("tried"):
        output.say()
        output.table(["tried at", "tactic", "result"], map(_trial, step["tried"]))


def _variant(variant: dict[str, Any]) -> str:
    guard = " and ".join(variant["guard"])
    if len(guard) > _LONGEST_GUARD:
        guard = "the sizes pass its guard, which --json has"
    return f"{variant['tactic']}, " + (f"if {guard}" if guard else "otherwise")


def _trial(trial: dict[str, Any]) -> tuple[str, str, str]:
    timed = trial["microseconds"] is not None
    result = output.duration(trial["microseconds"]) if timed else trial["failure"] or "not timed"
    if "sustained" in trial:
        result += f", {output.duration(trial['sustained'])} sustained"
    return trial["point"], trial["tactic"], result


def _show_kernels(kernels: list[dict[str, Any]], steps: list[Step]) -> None:
    users: dict[int, dict[str, None]] = {}
    for step in steps:
        for variant in step.get("variants", []):
            users.setdefault(variant["kernel"], {})[step["name"]] = None
    for number, names in users.items():
        kernel = kernels[number]
        output.heading(
            f"Kernel {kernel['name']} ({output.counted(kernel['warps'], 'warp')}, "
            f"{in_units(kernel['shared_bytes'])} shared), for {', '.join(names)}"
        )
        output.say_lines(kernel["source"].rstrip())
