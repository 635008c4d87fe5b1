"""Small models of many families through torch.compile, against eager PyTorch, at two batch sizes.

python -m benchmarks.torch_models --device cuda
It needs timm, transformers and diffusers. The weights are random.
"""

import argparse
import json
import time

import torch
from torch.utils import _pytree as pytree

from glassrt.api.pytorch.backend import engines

BATCH_SIZES = (2, 3)
MOST_ERROR = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
TEXT = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96}
TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 4}


def from_timm(name, side=64, **settings):
    def make():
        import timm

        model = timm.create_model(name, num_classes=10, **settings)
        for key, parameter in model.named_parameters():
            if not parameter.any() or "gamma" in key:  # these start by switching a branch off
                torch.nn.init.normal_(parameter, std=0.2)
        return model, lambda rows: {"x": torch.randn(rows, 3, side, side)}

    return make


def tokens(rows):
    mask = torch.ones(rows, 12, dtype=torch.long)
    mask[0, 9:] = 0
    return {"input_ids": torch.randint(3, 128, (rows, 12)), "attention_mask": mask}


def translation(rows):
    return tokens(rows) | {"decoder_input_ids": torch.randint(3, 128, (rows, 5))}


def speech(rows):
    ids = torch.randint(3, 128, (rows, 5))
    return {"input_features": torch.randn(rows, 16, 40), "decoder_input_ids": ids}


def captioned(rows):
    return tokens(rows) | {"pixel_values": torch.randn(rows, 3, 32, 32)}


def from_transformers(name, inputs, **settings):
    def make():
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings)), inputs

    return make


def from_diffusers(name, inputs, **settings):
    def make():
        import diffusers

        return getattr(diffusers, name)(**settings), inputs

    return make


def denoising(rows):
    text = torch.randn(rows, 7, 32)
    return {"sample": torch.randn(rows, 4, 16, 16), "timestep": 10, "encoder_hidden_states": text}


def patches(rows):
    return {
        "hidden_states": torch.randn(rows, 16, 8),
        "encoder_hidden_states": torch.randn(rows, 7, 32),
        "pooled_projections": torch.randn(rows, 32),
        "timestep": torch.rand(rows),
        "img_ids": torch.randint(4, (16, 3)).float(),
        "txt_ids": torch.zeros(7, 3),
    }


MODELS = {
    "resnet": from_timm("resnet10t"),
    "efficientnet": from_timm("test_efficientnet"),
    "convnext": from_timm("convnext_atto", depths=(1, 1, 1, 1)),
    "vit": from_timm("vit_tiny_patch16_224", img_size=64, depth=2),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=64,
        window_size=4,
        embed_dim=24,
        depths=(2, 1),
        num_heads=(2, 4),
    ),
    "bert": from_transformers("BertModel", tokens, **TEXT),
    "gpt2": from_transformers("GPT2LMHeadModel", tokens, **TEXT, bos_token_id=1, eos_token_id=2),
    "llama": from_transformers("LlamaForCausalLM", tokens, **TEXT, num_key_value_heads=2),
    "t5": from_transformers(
        "T5Model", translation, vocab_size=128, d_model=32, d_kv=8, d_ff=64, num_layers=1
    ),
    "whisper": from_transformers(
        "WhisperModel",
        speech,
        d_model=48,
        encoder_layers=1,
        decoder_layers=1,
        num_mel_bins=16,
        max_source_positions=20,
    ),
    "clip": from_transformers(
        "CLIPModel",
        captioned,
        text_config=TEXT | {"bos_token_id": 1, "eos_token_id": 2},
        vision_config=TEXT | {"image_size": 32, "patch_size": 8},
    ),
    "unet": from_diffusers(
        "UNet2DConditionModel",
        denoising,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    ),
    "vae": from_diffusers(
        "AutoencoderKL",
        lambda rows: {"sample": torch.randn(rows, 3, 16, 16)},
        block_out_channels=(32, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    ),
    "flux": from_diffusers(
        "FluxTransformer2DModel",
        patches,
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    ),
}


def tensors_in(result):
    """With those of a decoder's cache."""
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif hasattr(leaf, "get_seq_length"):
            yield from tensors_in([*leaf])


def worst_error(got, wanted):
    pairs = list(zip(tensors_in(got), tensors_in(wanted), strict=True))
    assert all((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) for a, b in pairs)
    errors = [(a.double() - b.double()).norm() / b.double().norm().clamp(1e-30) for a, b in pairs]
    return torch.stack(errors).max().item()  # which keeps a NaN


@torch.no_grad()
def compare(name, device, dtype=torch.float32, options=None):
    def placed(x):
        return x.to(device, dtype if x.is_floating_point() else None)

    torch.backends.cudnn.allow_tf32 = False
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    model = model.eval().to(device, dtype)
    fast = torch.compile(model, backend="glassrt", options=options)
    earlier, errors, start = engines(), [], time.perf_counter()
    # On a GPU an engine's first run waits, the next ones copy, and later ones are in place.
    for rows in BATCH_SIZES:
        for _ in range(6 if device == "cuda" else 1):
            given = pytree.tree_map_only(torch.Tensor, placed, inputs(rows))
            errors.append(worst_error(fast(**given), model(**given)))
    steps = [engine.describe()["steps"] for engine in engines() if engine not in earlier]
    return {
        "model": name,
        "error": torch.tensor(errors).max().item(),
        "steps_of_each_engine": list(map(len, steps)),
        "seconds": round(time.perf_counter() - start, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--opt-level", type=int, default=0)
    given = parser.parse_args()
    dtype, passed = getattr(torch, given.dtype), True
    for name in given.models or MODELS:
        try:
            row = compare(name, given.device, dtype, {"opt_level": given.opt_level})
        except Exception as error:
            row = {"model": name, "failure": f"{type(error).__name__}: {error}"}
        passed &= row.get("error", 1) <= MOST_ERROR[dtype]
        print(json.dumps(row), flush=True)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
