"""Text to speech: errors against ONNX Runtime, launches, and the time to compile and to run.

python -m benchmarks.speech piper --target cpu      # the errors
python -m benchmarks.speech piper --target sm_90    # launches, and CPU seconds with a cold cache
python -m benchmarks.speech kokoro --target cuda    # all of those, and the time of a run
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import glassrt
from glassrt.compiler.autotune.compiler import _workers

FLOAT = onnx.TensorProto.FLOAT
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
PHASES = "/decoder/decoder/generator/Where_1_output_0"
SENTENCES = [
    "həlˈoʊ wˈɜːld.",  # noqa: RUF001
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",  # noqa: RUF001
    "ɐ ɹˈeɪnboʊ ɪz ɐ mˌiːɾɪˌoːɹəlˈɑːdʒɪkəl fɪnˈɑːmɪnən.",  # noqa: RUF001
    "pɹˈɪntɪŋ, ɪnðɪ ˈoʊnli sˈɛns wɪð wˌɪtʃ wiː ɑːɹ æt pɹˈɛzənt kənsˈɜːnd.",  # noqa: RUF001
]


def piper(noise):
    """With noise "input", both runtimes can be given the same numbers."""
    model = onnx.load(hf_hub_download(*PIPER))
    settings = json.loads(Path(hf_hub_download(PIPER[0], PIPER[1] + ".json")).read_text())
    if noise == "input":
        take_noise_as_inputs(model.graph)
    scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    feeds, random = [], np.random.default_rng(0)
    for sentence in SENTENCES:
        ids = [settings["phoneme_id_map"][mark][0] for mark in f"^{'_'.join(['', *sentence])}_$"]
        own = {
            "input": np.int64([ids]),
            "input_lengths": np.int64([len(ids)]),
            "scales": np.float32(scales) * np.float32([0, 1, 0] if noise == "off" else 1),
        }
        if noise == "input":
            own["durations"] = random.standard_normal((1, 2, len(ids)), np.float32)
            own["frames"] = random.standard_normal((1, 192, 1024), np.float32)
        feeds.append(own)
    return model, feeds


def kokoro(noise):
    """The tokens and the style are made up.

    This export draws nothing, but takes the phases of bins that hold only rounding errors. Unless
    noise is "on", both runtimes are given ONNX Runtime's phases.
    """
    random = np.random.default_rng(0)
    feed = {
        "input_ids": np.int64([[0, *random.integers(43, 69, 12), 0]]),
        "style": np.float32(0.1 * random.standard_normal((1, 256))),
        "speed": np.float32([1]),
    }
    model = onnx.load(hf_hub_download(*KOKORO))
    if noise != "on":
        describe, graph = onnx.helper.make_tensor_value_info, model.graph
        graph.output.append(describe(PHASES, FLOAT, None))
        session = onnxruntime.InferenceSession(model.SerializeToString())
        (feed[PHASES],) = session.run([PHASES], feed)
        graph.output.pop()
        graph.input.append(describe(PHASES, FLOAT, [1, 11, "frames"]))
        next(node for node in graph.node if PHASES in node.output).output[0] = "own phases"
    return model, [feed]


def take_noise_as_inputs(graph):
    """The durations' noise has a known shape. That of the frames is cut from a longer input."""
    make, describe = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    graph.input.append(describe("durations", FLOAT, ["batch_size", 2, "phonemes"]))
    graph.input.append(describe("frames", FLOAT, ["batch_size", 192, "most_frames"]))
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(3, np.int64), "corner"))
    first, second = (i for i, x in enumerate(graph.node) if x.op_type == "RandomNormalLike")
    like, noise = list(graph.node[second].input), graph.node[second].output
    graph.node[first].CopyFrom(make("Identity", ["durations"], graph.node[first].output))
    graph.node[second].CopyFrom(make("Slice", ["frames", "corner", "frames_shape"], noise))
    graph.node.insert(second, make("Shape", like, ["frames_shape"]))


def cpu_seconds():
    _workers.retire_idle()  # a child's time counts only once it has ended
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["piper", "kokoro"])
    parser.add_argument("--target", default="auto")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--noise", choices=["on", "off", "input"], default="off")
    arguments = parser.parse_args()
    model, feeds = {"piper": piper, "kokoro": kokoro}[arguments.model](arguments.noise)

    with tempfile.TemporaryDirectory() as cache:
        start, used = time.perf_counter(), cpu_seconds()
        engine = glassrt.build(model, arguments.precision, target=arguments.target, cache_dir=cache)
        seconds, used = time.perf_counter() - start, cpu_seconds() - used
    facts = engine.describe()
    print(f"{len(facts['steps'])} steps and {len(facts['kernels'])} distinct kernels")
    print(f"built in {seconds:.0f} s, with {used:.0f} s of CPU")
    if engine.target not in ("cpu", "cuda"):
        return
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for feed in feeds:
        (got,), (expected,) = engine.run(feed).values(), session.run(None, feed)
        line = f"{got.size} samples (ONNX Runtime: {expected.size})"
        if got.shape == expected.shape and (arguments.noise, arguments.model) != ("on", "piper"):
            line += f", error {np.linalg.norm(got - expected) / np.linalg.norm(expected):.2e}"
        if engine.target == "cuda":
            line += f", {statistics.median(engine.context().time(feed)):.0f} µs"
        print(line)


if __name__ == "__main__":
    main()
