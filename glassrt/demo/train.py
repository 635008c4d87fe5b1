"""Trains the demo's classifier with NumPy, in a few seconds.

pip install scikit-learn
python -m glassrt.demo.train
"""

from __future__ import annotations

import math

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from glassrt.demo import HELD_OUT, MODEL

Weights = dict[str, np.ndarray]

HELD_OUT_COUNT = 200
EPOCHS = 30
BATCH = 32
LEARNING_RATE = 5e-3
LAYERS = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "dense1": (32, 512), "dense2": (10, 32)}
GRAPH = """
<ir_version: 8, opset_import: ["" : 17], producer_name: "glassrt.demo.train">
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] probabilities) <float brightest = {16}> {
    scale = Div(image, brightest)
    conv1 = Conv<pads = [1, 1, 1, 1]>(scale, conv1_weight, conv1_bias)
    relu1 = Relu(conv1)
    conv2 = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(relu1, conv2_weight, conv2_bias)
    relu2 = Relu(conv2)
    flatten = Flatten(relu2)
    dense1 = Gemm<transB = 1>(flatten, dense1_weight, dense1_bias)
    relu3 = Relu(dense1)
    dense2 = Gemm<transB = 1>(relu3, dense2_weight, dense2_bias)
    probabilities = Softmax(dense2)
}
"""


def patches(images: np.ndarray, stride: int) -> np.ndarray:
    """The 3x3 window around each output position: [batch, channel, y, x, 3, 3]."""
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return sliding_window_view(padded, (3, 3), axis=(2, 3))[:, :, ::stride, ::stride]


def convolve(images: np.ndarray, weights: Weights, layer: str, stride: int) -> np.ndarray:
    windows, filters = patches(images, stride), weights[f"{layer}_weight"]
    sums = np.einsum("nchwij,ocij->nohw", windows, filters, optimize=True)
    return sums + weights[f"{layer}_bias"][:, None, None]


def forward(weights: Weights, images: np.ndarray) -> list[np.ndarray]:
    """Each layer's input, and last the probabilities."""
    scaled = images / 16
    first = convolve(scaled, weights, "conv1", 1).clip(min=0)
    second = convolve(first, weights, "conv2", 2).clip(min=0).reshape(len(images), -1)
    third = (second @ weights["dense1_weight"].T + weights["dense1_bias"]).clip(min=0)
    scores = third @ weights["dense2_weight"].T + weights["dense2_bias"]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return [scaled, first, second, third, odds / odds.sum(axis=1, keepdims=True)]


def gradients(weights: Weights, images: np.ndarray, labels: np.ndarray) -> Weights:
    """Of the mean cross-entropy."""
    scaled, first, second, third, probabilities = forward(weights, images)
    found: Weights = {}
    error = (probabilities - np.eye(10, dtype=np.float32)[labels]) / len(labels)
    for layer, taken in (("dense2", third), ("dense1", second)):
        found[f"{layer}_weight"], found[f"{layer}_bias"] = error.T @ taken, error.sum(axis=0)
        error = (error @ weights[f"{layer}_weight"]) * (taken > 0)
    error = error.reshape(len(labels), -1, 4, 4)
    for layer, taken, stride in (("conv2", first, 2), ("conv1", scaled, 1)):
        windows = patches(taken, stride)
        found[f"{layer}_weight"] = np.einsum("nohw,nchwij->ocij", error, windows, optimize=True)
        found[f"{layer}_bias"] = error.sum(axis=(0, 2, 3))
        shares = np.einsum("nohw,ocij->ijnchw", error, weights[f"{layer}_weight"], optimize=True)
        padded = np.zeros((*taken.shape[:2], 10, 10), np.float32)
        for i, j in np.ndindex(3, 3):
            padded[:, :, i : i + 8 : stride, j : j + 8 : stride] += shares[i, j]
        error = padded[:, :, 1:-1, 1:-1] * (taken > 0)
    return found


def train(images: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> Weights:
    """Adam, with a rate that falls linearly to zero."""
    weights: Weights = {}
    for layer, shape in LAYERS.items():
        spread = math.sqrt(2 / math.prod(shape[1:]))
        weights[f"{layer}_weight"] = spread * random.standard_normal(shape, np.float32)
        weights[f"{layer}_bias"] = np.zeros(shape[0], np.float32)
    means = {name: np.zeros_like(weight) for name, weight in weights.items()}
    squares = {name: np.zeros_like(weight) for name, weight in weights.items()}
    orders = np.concatenate([random.permutation(len(labels)) for _ in range(EPOCHS)])
    batches = np.array_split(orders, len(orders) // BATCH)
    for step, batch in enumerate(batches, 1):
        rate = LEARNING_RATE * (1 - step / len(batches))
        rate *= math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        for name, gradient in gradients(weights, images[batch], labels[batch]).items():
            means[name] += 0.1 * (gradient - means[name])
            squares[name] += 0.001 * (gradient**2 - squares[name])
            weights[name] -= rate * means[name] / (np.sqrt(squares[name]) + 1e-8)
    return weights


def export(weights: Weights) -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    for node in model.graph.node:
        node.name = "softmax" if node.op_type == "Softmax" else node.output[0]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    random = np.random.default_rng(0)
    images, labels = digits.images[:, None].astype(np.float32), digits.target.astype(np.uint8)
    held_out, training = np.split(random.permutation(len(labels)), [HELD_OUT_COUNT])
    weights = train(images[training], labels[training], random)
    onnx.save(export(weights), MODEL)
    np.savez_compressed(HELD_OUT, images=images[held_out].astype(np.uint8), labels=labels[held_out])
    predictions = forward(weights, images[held_out])[-1].argmax(axis=1)
    print(
        f"{(predictions == labels[held_out]).sum()} of {HELD_OUT_COUNT} held-out digits are right"
    )


if __name__ == "__main__":
    main()
