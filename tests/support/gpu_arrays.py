"""GPU arrays with no PyTorch, on a real card or the mock one."""

import numpy as np


def gpu_copy(array):
    """A DeviceArray."""
    from glassrt.trt.cuda_device import CudaDevice  # needs cuda-bindings

    return CudaDevice(0).copy_of(np.asarray(array))._memory
