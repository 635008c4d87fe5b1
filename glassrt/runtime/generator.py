"""The state behind a context's random numbers. All of the context's programs share it."""

from __future__ import annotations

import secrets

from glassrt.plan.generator import OFFSET, RUNS, seeded_words
from glassrt.runtime.device import Arena, Device


class Generator:
    """Runs count themselves on the device, so each replay of a CUDA graph gets new numbers."""

    def __init__(self, seed: int | None = None) -> None:
        self.words = seeded_words(secrets.randbits(64) if seed is None else seed)
        if seed is None:
            self.words[OFFSET] = 0
        self._memory: Arena | None = None
        self._address = 0

    def address_on(self, device: Device) -> int:
        """From the first call on, the state lies there and no longer in `words`."""
        if self._memory is None:
            memory = device.new_arena()
            self._address, self._memory = memory.reserve(self.words.nbytes), memory
            self._upload(device)
        return self._address

    def restart(self, seed: int, device: Device | None) -> None:
        self.words[:] = seeded_words(seed)
        if self._memory is not None and device is not None:
            device.wait_for_all_streams()
            self._upload(device)

    def take_back_run(self, device: Device | None) -> None:
        """For a run that has failed, and is to be repeated with the same numbers."""
        if self._memory is None or device is None:
            self.words[RUNS] -= 1
            return
        self.words[:] = device.download(self._address, self.words.dtype, self.words.shape)
        self.words[RUNS] -= 1
        self._upload(device)

    def _upload(self, device: Device) -> None:
        device.upload(self._address, self.words)
        device.execute([])
