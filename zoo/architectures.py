"""The heavy models in PyTorch, as transformers and diffusers define them, with flat arguments.

The exporter traces these modules, and the benchmark runs them with the zoo's weights.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


class Decoder(nn.Module):
    """A causal language model that gives the last token's logits, and its grown cache."""

    def __init__(self, config: Any) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.inner = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor
    ) -> tuple[Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
            # update() concatenates with an empty tensor, which is no part of the model.
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        logits = self.inner(ids, mask, positions, cache, use_cache=True, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


class Llama(Decoder):
    """Llama 3.2 1B. The head has weights of its own, as in exports that fold its transpose."""

    def __init__(self, layers: int = 16, heads: int = 32, vocabulary: int = 128256) -> None:
        from transformers import LlamaConfig

        rope = {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
        config = LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=64 * heads,
            intermediate_size=256 * heads,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            max_position_embeddings=131072,
            rms_norm_eps=1e-5,
            rope_parameters=rope,
        )
        super().__init__(config)


class FluxSingleBlocks(nn.Module):
    """Single-stream blocks of FLUX.1. Text tokens come first in the rotary tables."""

    def __init__(self, layers: int = 4, heads: int = 24) -> None:
        from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock

        super().__init__()
        self.blocks = nn.ModuleList(
            FluxSingleTransformerBlock(128 * heads, heads, 128) for _ in range(layers)
        )

    def forward(
        self, image: Tensor, text: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, ...]:
        for block in self.blocks:
            text, image = block(image, text, modulation, (cos, sin))
        return image, text


class StableDiffusionUNet(nn.Module):
    """The UNet of Stable Diffusion 1.5. `layers` counts those of each level."""

    def __init__(self, layers: int = 2, heads: int = 8) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        self.inner = UNet2DConditionModel(
            block_out_channels=tuple(size * heads for size in (40, 80, 160, 160)),
            layers_per_block=layers,
            attention_head_dim=heads,  # diffusers' name for the number of heads
            cross_attention_dim=96 * heads,
            norm_num_groups=4 * heads,
        )

    def forward(self, latents: Tensor, timestep: Tensor, text: Tensor) -> tuple[Tensor, ...]:
        return self.inner(latents, timestep, text, return_dict=False)


ARCHITECTURES = {kind.__name__: kind for kind in (Llama, FluxSingleBlocks, StableDiffusionUNet)}


def empty(architecture: str, sizes: dict[str, int], device: str, dtype: torch.dtype) -> nn.Module:
    """Return the module with uninitialized parameters."""
    with torch.device("meta"):
        module = ARCHITECTURES[architecture](**sizes)
    module.to(dtype).to_empty(device=device)
    if isinstance(module, Decoder):  # its frequencies are computed, and stay in FP32
        model = module.inner.model
        model.rotary_emb = type(model.rotary_emb)(model.config).to(device)
    return module.eval().requires_grad_(False)
