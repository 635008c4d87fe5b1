"""Models from timm, transformers and diffusers, where those are installed."""

import pytest
import torch

from benchmarks.torch_models import MODELS, MOST_ERROR, compare


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_a_compiled_model_matches_eager_at_two_batch_sizes(name, device):
    try:
        row = compare(name, device, options={"opt_level": 0})
    except ModuleNotFoundError as missing:
        if missing.name not in ("timm", "transformers", "diffusers", "torchvision"):
            raise
        pytest.skip(str(missing))
    assert row["steps_of_each_engine"]
    assert row["error"] <= MOST_ERROR[torch.float32]
