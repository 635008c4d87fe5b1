import importlib.util
import logging

import pytest

INSTALLED = all(map(importlib.util.find_spec, ["torch", "onnxscript"]))
collect_ignore_glob = [] if INSTALLED else ["test_*.py"]


@pytest.fixture(autouse=True)
def fresh_pytorch():
    import torch

    from glassrt.api.pytorch import backend

    torch.compiler.reset()
    backend._graphs.clear()
    torch.manual_seed(0)
    logging.getLogger("torch.__trace").setLevel(logging.ERROR)  # pytest would record it all
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where new tensors and modules are made."""
    import torch

    torch.backends.cudnn.allow_tf32 = False
    if request.param == "cpu":
        yield "cpu"
    elif not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    else:
        with torch.device("cuda"):
            yield "cuda"
