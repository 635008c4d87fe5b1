"""The worker that runs steps, on a mock card that C++ code can reach too."""

import ctypes
import mmap
import os

from glassrt.runner import worker
from tests.mock_driver import MockDriver
from tests.native.shim import serving


def protect(address, nbytes, access):
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), access)


class Fenced(MockDriver):
    """C++ kernels go by no checks of the mock's, so what is not mapped has to fault by itself."""

    def cuMemAddressReserve(self, nbytes, *rest):
        address = super().cuMemAddressReserve(nbytes, *rest)
        protect(int(address), nbytes, 0)
        return address

    def cuMemMap(self, address, nbytes, *rest):
        protect(int(address), nbytes, mmap.PROT_READ | mmap.PROT_WRITE)
        super().cuMemMap(address, nbytes, *rest)


if __name__ == "__main__":
    card = Fenced(int(os.environ["MOCK_ARCHITECTURE"]), memory_bytes=1 << 30)
    with card.installed(), serving(card) as shim:
        os.environ["GLASSRT_CUDA_DRIVER"] = str(shim)
        worker.main()
