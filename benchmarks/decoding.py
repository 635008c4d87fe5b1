"""One token of a decoder with state: its time, the share of the copy rate, and the host's time.

python -m benchmarks.decoding [--model llama-3.2-1b] [--past 2047] [--prompt 2048]

The bytes are those of the weights that a token reads, and of the cache. Each launch appends a
token, so the timed ones lie on both sides of `--past`.
"""

import argparse
import json
import statistics
import tempfile

import torch

import glassrt
from benchmarks import timing
from benchmarks.runtime import host_microseconds
from tests.support.models import relative_error
from zoo import reference, zoo

TIMED = 5 + 20 * (timing.REPLAYS + 1)  # the launches of one `timing.microseconds`


def build(name, folder, past, prompt, target):
    points = [(1, 0), (1, past), (prompt, past + prompt + TIMED)]
    feeds = [zoo.inputs(name, batch=1, sequence=n, past=0) for n, _ in points]
    shapes = {key: [feed[key].shape for feed in feeds] for key in ("input_ids", "position_ids")}
    _, heads, _, width = feeds[0]["past_key_values.0.key"].shape
    shapes["past_key_values.*"] = [(1, heads, length, width) for _, length in points]
    return glassrt.build(zoo.write(name, folder), "fp16", shapes, target, state="auto")


def token_bytes(description, past):
    """A table that is only looked up in does not count."""
    tables = {n for n, step in enumerate(description["steps"]) if step["name"].startswith("gather")}
    weights = (t for t in description["tensors"] if t["place"] == "weight")
    cache = sum(x["bytes"] * past // x["shape"][x["axis"]] for x in description["state"])
    return cache + sum(t["bytes"] for t in weights if not tables & set(t["read_by"][:1]))


def timed(engine, feed, state):
    """The launch, and the context after `state`. The mask is as long as the state can get."""
    context = engine.context()
    context.reset_state(state)
    room = engine.describe()["state"][0]["shape"][2]
    inputs = {spec.name: torch.from_numpy(feed[spec.name]).cuda() for spec in engine.inputs}
    inputs["attention_mask"] = torch.ones(1, room, dtype=torch.int64, device="cuda")
    shapes = context.output_shapes({name: tuple(x.shape) for name, x in inputs.items()})
    outputs = {
        s.name: torch.empty(shapes[s.name], dtype=getattr(torch, s.dtype.name), device="cuda")
        for s in engine.outputs
    }
    binding, stream = context.bind(inputs, outputs), torch.cuda.current_stream().cuda_stream
    return lambda: binding.launch(stream), context


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.2-1b")
    parser.add_argument("--past", default=2047, type=int)
    parser.add_argument("--prompt", default=2048, type=int)
    parser.add_argument("--target", default="cuda", help="cpu only tries the benchmark out")
    parser.add_argument("--steps", action="store_true", help="also time each step of a token")
    arguments = parser.parse_args()
    name, past = arguments.model, arguments.past
    with tempfile.TemporaryDirectory() as folder:
        engine = build(name, folder, past, arguments.prompt, arguments.target)
    feed = zoo.inputs(name, batch=1, sequence=1, past=past, padded=False)
    inputs = {spec.name: feed[spec.name] for spec in engine.inputs}
    context, description = engine.context(), engine.describe()
    context.reset_state({key: feed[key] for key in engine.state})
    steps = context.time_steps(inputs, 3) if arguments.steps else {}
    wanted = reference.answers(name, feed, arguments.target)["logits"]
    row = {"error": relative_error(context.run(inputs)["logits"], wanted)}
    row |= {"bytes": token_bytes(description, past), "steps": len(description["steps"])}
    if arguments.target == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
        shorter = {key: feed[key][:, :, : max(0, past - TIMED // 2)] for key in engine.state}
        rounds = [timing.microseconds(timed(engine, feed, shorter)[0]) for _ in range(3)]
        row["token_us"] = statistics.median(rounds)
        row["share_of_copy_rate"] = row["bytes"] / row["token_us"] / timing.ceilings()["bytes"]
        launch, context = timed(engine, feed, None)
        row["host_us"] = host_microseconds(launch)
        context.result_shapes()
        context.reset_state()
        prompt = zoo.inputs(name, batch=1, sequence=arguments.prompt, past=0, padded=False)
        times = context.time({spec.name: prompt[spec.name] for spec in engine.inputs}, 20)
        row["prompt_us"] = statistics.median(times)
    print(json.dumps(row | {"step_us": steps}))


if __name__ == "__main__":
    main()
