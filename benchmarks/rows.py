"""The comparison's rows, and the inputs of each.

A row is NAME:BATCH. NAME is a model of the zoo, or MODEL/CASE where it has several uses.
"""

from zoo import zoo

BOTH_BATCHES = ("resnet50", "bert-base", "bert-base-dynamo", "vit-base", "mobilenet-v2", "gpt2")
ROWS = [f"{name}:{batch}" for name in BOTH_BATCHES for batch in (1, 32)]
ROWS += ["whisper-tiny-encoder:1", "detr-resnet50:1", "deformable-detr:1"]
ROWS += ["llama-3.2-1b/prompt:1", "llama-3.2-1b/token:1", "flux-single-blocks:1", "sd15-unet:2"]
CASES = {"prompt": {"sequence": 2048, "past": 0}, "token": {"sequence": 1, "past": 2047}}
# A calibration runs on the CPU, so the heavy models get few tokens for it.
SAMPLE_DIMS = {
    "llama-3.2-1b": {"sequence": 256, "past": 0, "padded": False},
    "flux-single-blocks": {"image": 224, "text": 32},
}


def model_name(name):
    return name.partition("/")[0]


def is_heavy(name):
    """Whether the zoo has the model in FP16, and as a PyTorch module too."""
    return "sizes" in zoo.manifest()[model_name(name)]["origin"]


def feed_for(name, batch):
    model, _, case = name.partition("/")
    if case:
        return zoo.inputs(model, batch=batch, padded=False, **CASES[case])
    return zoo.inputs(name, batch=batch, **({"sequence": 1, "past": 127} if name == "gpt2" else {}))


def sample_for(name):
    dims = SAMPLE_DIMS.get(model_name(name))
    return zoo.inputs(model_name(name), batch=1, **dims) if dims else feed_for(name, 1)


def parse(row):
    """The name and the batch."""
    name, _, batch = row.partition(":")
    model, _, case = name.partition("/")
    if model not in zoo.manifest() or case not in ("", *CASES) or not batch.isdigit():
        raise ValueError(f"{row!r} is not MODEL:BATCH, MODEL/prompt:BATCH or MODEL/token:BATCH")
    return name, int(batch)
