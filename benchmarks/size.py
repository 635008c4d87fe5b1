"""The memory that building, saving and loading a large model holds, and how long they take.

python -m benchmarks.size [--gib 1] [--models fp32 fp16 ...] [--targets sm_90 cuda mock cpu]

Each step runs in a new process, and another samples RssAnon + RssShmem every 5 ms. `held` is the
peak of that process, and `with_workers` the peak of its sum with the workers that it starts. On
the target `mock`, the memory of the mock driver's card is left out.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper

import glassrt

WIDTH = 4096
_BITS = {TensorProto.FLOAT: 32, TensorProto.FLOAT16: 16, TensorProto.INT4: 4, TensorProto.UINT8: 8}
# Each model's element type, its layers, and what `build` is given.
MODELS = {
    "fp32": (TensorProto.FLOAT, "chain", {}),
    "inline": (TensorProto.FLOAT, "chain", {}),  # inside the .onnx file, so under 2 GiB
    "fp16": (TensorProto.FLOAT16, "chain", {}),
    "siblings": (TensorProto.FLOAT, "gated", {}),
    "embedding": (TensorProto.FLOAT, "table", {}),
    "int8": (TensorProto.FLOAT, "chain", {"precision": "int8", "calibration": "per-token"}),
    "int4": (TensorProto.FLOAT16, "blocks", {}),
    "nbits": (TensorProto.FLOAT16, "nbits", {}),
    "quantized": (TensorProto.FLOAT16, "chain", {"weight_precision": "int4"}),
}


class Writer:
    """Writes random weights to an external file, without holding them."""

    def __init__(self, file):
        self.file, self.tensors, self.nodes = file, [], []
        self.noise = np.random.default_rng(0).normal(0, WIDTH**-0.5, 1 << 20)

    def weight(self, kind, *shape):
        start, nbytes = self.file.tell(), int(np.prod(shape)) * _BITS[kind] // 8
        dtype = np.float32 if kind == TensorProto.FLOAT else np.float16
        noise = self.noise.astype(dtype).tobytes()
        for done in range(0, nbytes, len(noise)):
            self.file.write(noise[: nbytes - done])
        tensor = TensorProto(name=f"w{len(self.tensors)}", dims=shape, data_type=kind)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": "model.data", "offset": start, "length": nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors.append(tensor)
        return tensor.name

    def node(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def layer(self, x, kind, form, nbytes):
        if form == "table":  # which the output layer shares
            table = self.weight(kind, nbytes // (4 * WIDTH), WIDTH)
            return self.node("Gemm", self.node("Gather", table, x), table, transB=1)
        x = self.node("LayerNormalization", x, self.weight(kind, WIDTH))
        if form == "gated":
            gate, up = (self.node("MatMul", x, self.weight(kind, WIDTH, 14336)) for _ in range(2))
            both = self.node("Mul", self.node("Sigmoid", gate), up)
            return self.node("MatMul", both, self.weight(kind, 14336, WIDTH))
        if form == "nbits":
            codes = self.weight(TensorProto.UINT8, WIDTH, WIDTH // 32, 16)
            sizes = {"K": WIDTH, "N": WIDTH, "block_size": 32, "domain": "com.microsoft"}
            return self.node(
                "MatMulNBits", x, codes, self.weight(kind, WIDTH, WIDTH // 32), **sizes
            )
        if form == "blocks":
            codes = self.weight(TensorProto.INT4, WIDTH, WIDTH)
            scales = self.weight(kind, WIDTH // 32, WIDTH)
            weight = self.node("DequantizeLinear", codes, scales, axis=0, block_size=32)
        else:
            weight = self.weight(kind, WIDTH, WIDTH)
        return self.node("Relu", self.node("MatMul", x, weight))


def write_model(folder, name, nbytes):
    kind, form, _ = MODELS[name]
    with (folder / "model.data").open("wb") as file:
        writer, x = Writer(file), "x"
        while file.tell() < 0.97 * nbytes:
            x = writer.layer(x, kind, form, nbytes)
    given = (TensorProto.INT64, [8]) if form == "table" else (kind, [8, WIDTH])
    inputs, outputs = [helper.make_tensor_value_info("x", *given)], [onnx.ValueInfoProto(name=x)]
    graph = helper.make_graph(writer.nodes, name, inputs, outputs, writer.tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    proto = helper.make_model(graph, opset_imports=opsets)
    if name == "inline":
        onnx.load_external_data_for_model(proto, str(folder))
        (folder / "model.data").unlink()
    (folder / "model.onnx").write_bytes(proto.SerializeToString())


def run_step(step, folder, name, target, opt_level):
    with contextlib.ExitStack() as stack:
        if target == "mock":
            stack.enter_context(_mock_card())
            target, opt_level = "cuda", 0
        start = time.perf_counter()
        if step == "build":
            options = {"precision": "fp16", "opt_level": int(opt_level)} | MODELS[name][2]
            engine = glassrt.build(f"{folder}/model.onnx", target=target, **options)
            engine.save(f"{folder}/model.engine")
        else:
            engine = glassrt.load(f"{folder}/model.engine", target, rebuild=False)
        print(round(time.perf_counter() - start, 1))
        engine.close()


def _mock_card():
    """Its large allocations are files, since a real card's memory is not the host's."""
    from tests.mock_driver import MockDriver

    class Card(MockDriver):
        def _block(self, kind, nbytes):
            if kind != "allocation" or nbytes < 1 << 20:
                return super()._block(kind, nbytes)
            with tempfile.TemporaryFile(dir="/var/tmp") as file:
                block = np.asarray(np.memmap(file, np.uint8, "w+", shape=nbytes))
            self._buffer_ids[block.ctypes.data] = next(self._numbers)
            return self._keep(kind, block.ctypes.data, block)

    return Card(memory_bytes=80 << 30).installed()


def held_by(pid):
    with contextlib.suppress(OSError):  # it has ended
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return sum(int(x.split()[1]) << 10 for x in lines if x.startswith(("RssAnon", "RssShmem")))
    return 0


def measure(*arguments):
    command = [sys.executable, "-m", "benchmarks.size", "--step", *map(str, arguments)]
    own = together = 0
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        workers, found = [], 0.0
        while process.poll() is None:
            if time.monotonic() > found + 0.2:
                workers, found = process.children(recursive=True), time.monotonic()
            now = held_by(process.pid)
            own = max(own, now)
            together = max(together, now + sum(held_by(worker.pid) for worker in workers))
            time.sleep(0.005)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed")
        seconds = float(process.stdout.read())
    return {"held_mib": own >> 20, "with_workers_mib": together >> 20, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=1)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--targets", nargs="+", default=["cuda"])
    parser.add_argument("--opt-level", type=int, default=0)
    parser.add_argument("--folder", default="/var/tmp", help="on a disk, for the model and engine")
    parser.add_argument("--step", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        return run_step(*options.step)
    for name in options.models:
        with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
            folder = Path(temporary)
            write_model(folder, name, int(options.gib * (1 << 30)))
            nbytes = sum(path.stat().st_size for path in folder.iterdir())
            for target in options.targets:
                row = {"model": name, "gib": round(nbytes / (1 << 30), 2), "target": target}
                for step in ("build", "load"):
                    row[step] = measure(step, folder, name, target, options.opt_level)
                engine = folder / "model.engine"
                row["engine_over_model"] = round(engine.stat().st_size / nbytes, 3)
                engine.unlink()
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
