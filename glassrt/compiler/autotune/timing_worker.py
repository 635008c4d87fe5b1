"""The process that runs candidates. If one hangs or faults, only this process is lost."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from glassrt.compiler.autotune.digest import PARTS
from glassrt.compiler.autotune.process import serve
from glassrt.plan.plan import Kernel, aligned
from glassrt.runtime.commands import Launch, Region
from glassrt.runtime.device import Device
from glassrt.support import dtypes

_PATTERN = 1 << 18
_MOST_REPEATS = 24
_WEIGHT_POOL_BYTES = 192 << 20
_CHAIN_MICROSECONDS = 150


class Bench:
    def __init__(self) -> None:
        self.device: Device
        self.buffers: list[dict[str, Any]] = []
        self.copies: list[list[Region]] = []  # weights have several, so that they stay cold
        self.memory = Region(0, 0)
        self.patterns: dict[str, np.ndarray] = {}
        self.digest_kernels: dict[str, Any] = {}

    def handle(self, request: dict[str, Any]) -> Any:
        return getattr(self, request.pop("action"))(**request)

    def start(self, device: int | None, digest_kernels: dict[str, Any]) -> None:
        if device is None:
            from glassrt.targets.emulator import EmulatorDevice

            self.device = EmulatorDevice()
        else:
            from glassrt.runtime.cuda.device import CudaDevice

            self.device = CudaDevice(device)
        self.digest_kernels = {t: self.device.load(_kernel(k)) for t, k in digest_kernels.items()}
        self.digest = Region(self.device.allocate(12 * PARTS), 12 * PARTS)

    def prepare(self, buffers: list[dict[str, Any]]) -> None:
        self.buffers = buffers
        sizes = [b["count"] * dtypes.by_name(b["dtype"]).itemsize for b in buffers]
        counts = [
            min(_MOST_REPEATS, max(1, _WEIGHT_POOL_BYTES // max(1, size)))
            if b["role"] == "weight"
            else 1
            for b, size in zip(buffers, sizes)
        ]
        total = sum(aligned(size) * count for size, count in zip(sizes, counts))
        if total > self.memory.nbytes:
            self.device.free(self.memory.address)
            self.memory = Region(0, 0)
            self.memory = Region(self.device.allocate(total), total)
        address, self.copies = self.memory.address, []
        for buffer, size, count in zip(buffers, sizes, counts):
            self.copies.append([Region(address + i * aligned(size), size) for i in range(count)])
            self._fill(Region(address, aligned(size) * count), buffer)
            address += aligned(size) * count

    def run(self, kernel: dict[str, Any], grid: int, arguments: list[Any]) -> dict[str, Any]:
        function = self.device.load(_kernel(kernel))

        def launch(repeat: int) -> Launch:
            regions = [copies[repeat % len(copies)] for copies in self.copies]
            values = [a if isinstance(a, int) else regions[a["buffer"]] for a in arguments]
            return Launch(kernel["name"], function, grid, values)

        outputs = [(b, c[0]) for b, c in zip(self.buffers, self.copies) if b["role"] == "output"]
        for _, region in outputs:
            self.device.fill(region, 0xFF)  # NaN, so that an unwritten element shows
        self.device.execute([launch(0)])
        digest = [self._digest(buffer, region) for buffer, region in outputs]
        (rough,) = self.device.time([launch(0)], runs=1, cold=False)
        repeats = int(min(_MOST_REPEATS, max(2, _CHAIN_MICROSECONDS // max(1, rough - 4))))
        times = self.device.time([launch(i) for i in range(repeats)], runs=5, cold=True)
        empty = min(self.device.time([], runs=3, cold=True))
        self.device.unload(function)
        return {
            "microseconds": round(max(0.01, float(np.median(times)) - empty) / repeats, 2),
            "digest": digest,
        }

    def _fill(self, region: Region, buffer: dict[str, Any]) -> None:
        """Random floats, since zeros run faster than real data. Zero is always a valid index."""
        dtype = dtypes.by_name(buffer["dtype"])
        self.device.fill(region, 0)
        if buffer["role"] == "state":
            self.device.upload(region.address, np.array(buffer["words"], dtype))
        elif (dtypes.is_float(dtype) or "noise" in buffer) and buffer["role"] in (
            "input",
            "weight",
        ):
            if dtype.name not in self.patterns:
                noise = np.random.default_rng(0).uniform(-0.5, 0.5, _PATTERN - 8)
                self.patterns[dtype.name] = (noise * (16 if dtype == dtypes.INT8 else 1)).astype(
                    dtype
                )
            first = self.patterns[dtype.name][: region.nbytes // dtype.itemsize]
            self.device.upload(region.address, first)
            done = first.nbytes
            while done < region.nbytes:
                more = min(done, region.nbytes - done)
                self.device.copy(region.address + done, region.address, more)
                done += more

    def _digest(self, buffer: dict[str, Any], region: Region) -> list[float]:
        count = buffer.get("whole", buffer["count"])  # what every candidate's slab has written
        blocks = max(1, -(-count // 1024))
        parts = min(PARTS, blocks)
        arguments = [region, self.digest, count, -(-blocks // parts)]
        self.device.execute(
            [Launch("digest", self.digest_kernels[buffer["dtype"]], parts, arguments)]
        )
        return self.device.download(self.digest.address, dtypes.FLOAT32, (3 * parts,)).tolist()


def _kernel(fields: dict[str, Any]) -> Kernel:
    cubin = base64.b64decode(fields.pop("cubin"))
    return Kernel(**fields, cubin=cubin)


if __name__ == "__main__":
    serve(Bench().handle)
