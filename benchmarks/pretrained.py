"""Pretrained models and real inputs for them. Exporting needs torch and transformers."""

import re
from pydoc_data.topics import topics

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from examples import embed_sentences

MINILM = embed_sentences.REPOSITORY
# Photographs that scikit-image and scikit-learn ship.
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "china", "flower", "camera", "coins")


def sentences(count, skip=0):
    """From Python's own manual, which every installation has."""
    prose = re.sub(r"\s+", " ", " ".join(topics[name] for name in sorted(topics)))
    found = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{50,200}\.", prose))
    return list(found)[skip : skip + count]


def tokenized(repository, texts, batch=8):
    vocabulary = hf_hub_download(repository, "tokenizer.json")
    starts = range(0, len(texts), batch)
    return [embed_sentences.tokenize(vocabulary, texts[i : i + batch]) for i in starts]


def crops(name, count):
    """Random square crops at 224x224, with ImageNet's normalization."""
    from skimage import color, data, transform
    from sklearn.datasets import load_sample_image

    image = getattr(data, name)() if hasattr(data, name) else load_sample_image(f"{name}.jpg")
    image, rng = color.gray2rgb(image) if image.ndim == 2 else image, np.random.default_rng(0)
    pictures = []
    for _ in range(count):
        side = int(min(image.shape[:2]) * rng.uniform(0.6, 1))
        top, left = (rng.integers(size - side + 1) for size in image.shape[:2])
        pictures.append(transform.resize(image[top : top + side, left : left + side], (224, 224)))
    normalized = (np.stack(pictures) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"x": normalized.transpose(0, 3, 1, 2).astype(np.float32)}


def resnet50(folder):
    import transformers

    inner = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    example = {"x": np.zeros((2, 3, 224, 224), np.float32)}
    return _exported(inner, example, {0: "batch"}, folder / "resnet50.onnx")


def flan_t5_encoder(folder):
    import transformers

    inner = transformers.T5EncoderModel.from_pretrained("google/flan-t5-small")
    example = {"input_ids": np.ones((2, 9), np.int64), "attention_mask": np.tri(2, 9, 7, np.int64)}
    return _exported(inner, example, {0: "batch", 1: "tokens"}, folder / "flan-t5-encoder.onnx")


def _exported(inner, example, axes, path):
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, *arguments):
            return self.inner(*arguments)[0]

    if not path.exists():
        torch.onnx.export(
            FirstOutput().eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=["y"],
            dynamic_axes=dict.fromkeys(example, axes),
            opset_version=17,
            dynamo=False,
        )
    return onnx.load(path)
