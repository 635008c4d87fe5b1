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

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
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
    given = with_noise_as_inputs(model, [2, 192]) if noise == "input" else {}
    scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    feeds = []
    for sentence in SENTENCES:
        ids = [settings["phoneme_id_map"][mark][0] for mark in f"^{'_'.join(['', *sentence])}_$"]
        own = {
            "input": np.int64([ids]),
            "input_lengths": np.int64([len(ids)]),
            "scales": np.float32(scales) * np.float32([0, 1, 0] if noise == "off" else 1),
        }
        feeds.append(own | given)
    return model, feeds


def kokoro(noise):
    """This export has no noise. The tokens and the style are made up."""
    random = np.random.default_rng(0)
    feed = {
        "input_ids": np.int64([[0, *random.integers(43, 69, 12), 0]]),
        "style": np.float32(0.1 * random.standard_normal((1, 256))),
        "speed": np.float32([1]),
    }
    return onnx.load(hf_hub_download(*KOKORO)), [feed]


def with_noise_as_inputs(model, channels):
    """Makes each RandomNormalLike a corner of a new input, and gives those inputs."""
    graph, make, nodes, given = model.graph, onnx.helper.make_node, [], {}
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(3, np.int64), "corner"))
    for node in graph.node:
        if node.op_type != "RandomNormalLike":
            nodes.append(node)
            continue
        name, shape = f"noise{len(given)}", [1, channels[len(given)], 2048]
        given[name] = np.random.default_rng(len(given)).standard_normal(shape, np.float32)
        graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        nodes.append(make("Shape", node.input, [f"{name} shape"]))
        nodes.append(make("Slice", [name, "corner", f"{name} shape"], node.output))
    graph.CopyFrom(onnx.helper.make_graph(nodes, "g", graph.input, graph.output, graph.initializer))
    return given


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
        if got.shape == expected.shape and arguments.noise != "on":
            line += f", error {np.linalg.norm(got - expected) / np.linalg.norm(expected):.2e}"
        if engine.target == "cuda":
            line += f", {statistics.median(engine.context().time(feed)):.0f} µs"
        print(line)


if __name__ == "__main__":
    main()
