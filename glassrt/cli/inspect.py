"""glassrt inspect"""

from pathlib import Path
from typing import Annotated, Any

import typer

import glassrt
from glassrt.cli import output, summaries
from glassrt.cli.array_arguments import input_files
from glassrt.cli.build_flags import BuildFlags
from glassrt.cli.flags import Inputs, Json, Subject, usage_error
from glassrt.cli.html_report import runs_here, write_report
from glassrt.cli.opening import check_files, is_engine
from glassrt.support.abridging import abridged
from glassrt.support.errors import GlassError
from glassrt.support.units import in_units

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
    measure: Annotated[bool, typer.Option(help="Whether to time the steps for the page.")] = True,
    inputs: Inputs = None,
    as_json: Json = False,
) -> None:
    """Show the steps, tactics and kernels of an engine or a model."""
    if inputs and not (html and measure):
        raise usage_error("--input", "inputs only serve to time the steps for --html")
    check_files([file], flags, html, input_files(inputs))
    with _open(file, flags, to_run=bool(html) and measure) as engine:
        if html:
            write_report(engine, html, file.name, inputs, measure, flags.device)
        description = engine.describe()
    steps = dict(enumerate(description["steps"], 1))
    if wanted:
        steps = {number: steps[number] for text in wanted for number in _find(steps, text)}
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


def _open(file: Path, flags: BuildFlags, to_run: bool) -> glassrt.Engine:
    if not is_engine(file):
        return glassrt.build(file, **flags.build_keywords())
    if flags.shape:
        raise usage_error("--shape", "this was fixed when the engine was built; give the model")
    engine = glassrt.load(file, **flags.load_keywords(default_target="stored"))
    if to_run and not flags.target and runs_here(engine.describe()["target"], flags.device):
        engine.close()
        return glassrt.load(file, **flags.load_keywords(default_target="cuda"))
    return engine


def _find(steps: dict[int, Step], text: str) -> list[int]:
    by_name = [n for n, step in steps.items() if text.lower() in (str(n), step["name"].lower())]
    found = by_name or [n for n, step in steps.items() if text in step["nodes"]]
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
