"""What the cost models and templates know about a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from glassrt.support.errors import BuildError

# Multiprocessors of a typical card, and KiB of shared memory for one block.
_ARCHITECTURES = {
    70: (80, 96),
    75: (40, 64),
    80: (108, 163),
    86: (82, 99),
    87: (16, 163),
    89: (128, 99),
    90: (132, 227),
    100: (148, 227),
    103: (148, 227),
    120: (170, 99),
    121: (48, 99),
}
RESERVED_SHARED_BYTES = 1024  # that the driver adds to each block's


@dataclass(frozen=True)
class Hardware:
    architecture: int
    multiprocessors: int
    shared_bytes: int
    window_bytes: int = 320 << 20  # the most that a step should need on the GPU, if streamed
    hopper_kernels: bool = False  # whether sm_90's kernels in CUDA C++ can be compiled and loaded
    libraries: bool = False  # whether calls of cuBLASLt and cuDNN can be timed
    driver: int | None = None  # the CUDA version that has to load the kernels, such as 12040

    @classmethod
    def typical(cls, architecture: int) -> Hardware:
        if architecture not in _ARCHITECTURES:
            known = ", ".join(f"sm_{number}" for number in _ARCHITECTURES)
            raise BuildError(f"sm_{architecture} is not supported; choose from {known}")
        multiprocessors, kib = _ARCHITECTURES[architecture]
        return cls(architecture, multiprocessors, kib * 1024)

    @property
    def tensor_cores(self) -> bool:
        """Volta and Turing have them, but Triton compiles tl.dot to FP32 multiply-adds there."""
        return self.architecture >= 80

    @property
    def dependent_launch(self) -> bool:
        return self.architecture >= 90
