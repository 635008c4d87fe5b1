"""The cpu target against ONNX Runtime with its default settings, in FP32 at batch 1.

python -m benchmarks.cpu
"""

import functools
import statistics
import time

import onnxruntime

import glassrt
from glassrt.runtime.device import wall_times
from zoo import zoo


def milliseconds(run):
    time.sleep(1)  # lets the other side's threads stop spinning
    run()
    return statistics.median(wall_times(run, 15)) / 1000


def main():
    for name in ("resnet50", "bert-base"):
        proto, feed = zoo.make(name), zoo.inputs(name, batch=1)
        session = onnxruntime.InferenceSession(proto.SerializeToString())
        theirs = milliseconds(functools.partial(session.run, None, feed))
        ours = milliseconds(functools.partial(glassrt.build(proto, target="cpu").run, feed))
        print(f"{name}: GlassRT {ours:.0f} ms, ONNX Runtime {theirs:.0f} ms, {ours / theirs:.1f}x")


if __name__ == "__main__":
    main()
