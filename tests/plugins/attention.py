"""Deformable attention as plugins of each kind, with the mistakes that people make in it."""

import numpy as np

from tests.plugins.support import EXAMPLES, changed, compile_library, model, plugin_file
from tests.support import models as support

LEVELS = np.array([[3, 4], [2, 2]])
HEADS, CHANNELS, POINTS, QUERIES = 2, 6, 2, 3

DECLARATION = """
plugin = Plugin(
    "MSDeformAttentionPlugin",
    inputs={
        "value": "N, S, M, D",
        "level_shapes": "L, 2",
        "level_starts": "L",
        "locations": "N, Q, M, L, P, 2",
        "weights": "N, Q, M, L, P",
    },
    outputs={"output": "N, Q, M * D"},
    attributes={"im2col_step": int},
    formats=["fp32 + int32 + int32 + fp32 + fp32 + fp32"],
)
"""
TRITON = """
@triton.jit
def attend(value, shapes, starts, locations, weights, output,
           S, M, D, Q, L, P, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    channel = tl.arange(0, BLOCK)
    first = value + (row // M // Q * S * M + row % M) * D + channel
    total = tl.zeros([BLOCK], tl.float32)
    for point in range(row * L * P, (row + 1) * L * P):
        level = point // P % L
        height = tl.load(shapes + 2 * level)
        width = tl.load(shapes + 2 * level + 1)
        x = tl.load(locations + 2 * point) * width - 0.5
        y = tl.load(locations + 2 * point + 1) * height - 0.5
        for corner in tl.static_range(4):
            column = tl.floor(x) + corner % 2
            line = tl.floor(y) + corner // 2
            inside = (column >= 0) & (column < width) & (line >= 0) & (line < height)
            pixel = tl.load(starts + level) + (line * width + column).to(tl.int32)
            sample = tl.load(first + pixel * M * D, mask=inside & (channel < D), other=0.0)
            share = (1 - tl.abs(x - column)) * (1 - tl.abs(y - line))
            total += tl.load(weights + point) * share * sample
    tl.store(output + row * D + channel, total, mask=channel < D)

@plugin.launch
def launch(value, shapes, starts, locations, weights, output):
    (N, S, M, D), (_, Q, _, L, P) = value.shape, weights.shape
    tensors = value, shapes, starts, locations, weights, output
    return Triton(attend, N * Q * M, *tensors, S, M, D, Q, L, P, triton.next_power_of_2(D))
"""
CUDA = '''
SOURCE = """
__global__ void attend(const float* value, const int* shapes, const int* starts,
                       const float* locations, const float* weights, float* output,
                       int S, int M, int D, int Q, int L, int P, int size) {
  int at = blockIdx.x * blockDim.x + threadIdx.x, row = at / D;
  if (at >= size) return;
  const float* first = value + (row / M / Q * S * M + row % M) * D + at % D;
  float total = 0;
  for (int point = row * L * P; point < (row + 1) * L * P; point++) {
    int level = point / P % L, height = shapes[2 * level], width = shapes[2 * level + 1];
    float x = locations[2 * point] * width - 0.5f, y = locations[2 * point + 1] * height - 0.5f;
    for (int corner = 0; corner < 4; corner++) {
      float column = floorf(x) + corner % 2, line = floorf(y) + corner / 2;
      if (!(column >= 0 && column < width && line >= 0 && line < height)) continue;
      int pixel = starts[level] + (int)line * width + (int)column;
      float sample = first[pixel * M * D];
      total += weights[point] * (1 - fabsf(x - column)) * (1 - fabsf(y - line)) * sample;
    }
  }
  output[at] = total;
}
"""

@plugin.launch
def launch(value, shapes, starts, locations, weights, output):
    (N, S, M, D), (_, Q, _, L, P) = value.shape, weights.shape
    tensors = value, shapes, starts, locations, weights, output
    grid = ceildiv(output.size, 128)
    return Cuda(SOURCE, "attend", grid, 128, *tensors, S, M, D, Q, L, P, output.size)
'''
_STORE = {"triton": "tl.store(output", "cuda": "output[at] =", "library": "output[at] ="}
# For each language: the right text, the wrong one, and something on the line to blame.
MISTAKES = {
    "out-of-bounds read": dict.fromkeys(_STORE, ("line < height", "line <= height", "sample = ")),
    "out-of-bounds write": {
        "triton": ("total, mask=channel < D", "total, mask=channel <= D", _STORE["triton"]),
        "cuda": ("output[at] = total;", "output[at + 1] = total;", "output[at + 1]"),
        "library": ("output[at] = total;", "output[at + 1] = total;", "output[at + 1]"),
    },
    "unwritten output": {
        "triton": ("total, mask=channel < D", "total, mask=channel < D - 1", _STORE["triton"]),
        "cuda": ("at >= size", "at >= size - 1", _STORE["cuda"]),
    },
}


def attention_plugin(folder, language, mistake=None, target="cpu"):
    """The plugin, and the file with its source."""
    text = {"triton": DECLARATION + TRITON, "cuda": DECLARATION + CUDA}.get(language)
    text = text or (EXAMPLES / "deformable_attention.cu").read_text()
    if mistake:
        text = changed(text, *MISTAKES[mistake][language][:2])
    if language == "library":
        return compile_library(text, folder, target), folder / "plugin.cu"
    return (plugin_file(folder, text),) * 2


def attention_model():
    """The levels are inputs, so a build cannot know them."""
    return model(
        f"""(float[n, 16, {HEADS}, {CHANNELS}] features, int64[2, 2] shapes, int64[2] starts,
             float[n, q, {HEADS}, 2, {POINTS}, 2] places, float[n, q, {HEADS}, 2, {POINTS}] shares)
            => (y) {{
            doubled = Add(features, features)
            [decoder_attention] attended = my.MSDeformAttentionPlugin<im2col_step = 64>(
                doubled, shapes, starts, places, shares)
            y = Neg(attended)
        }}"""
    )


def attention_inputs(batch=1):
    random = np.random.default_rng(0)
    places = random.uniform(-0.1, 1.1, (batch, QUERIES, HEADS, 2, POINTS, 2)).astype(np.float32)
    places[-1, -1, -1, -1, -1] = 0.5, 0.95  # between the last line and the one after it
    return {
        "features": support.normal(batch, 16, HEADS, CHANNELS),
        "shapes": LEVELS,
        "starts": np.array([0, 12]),
        "places": places,
        "shares": random.uniform(0, 1, places.shape[:-1]).astype(np.float32),
    }


def attention_by_onnx_runtime(feed):
    """Each level is one GridSample."""
    sample = support.oracle(
        support.model(
            "(float[n, c, h, w] x, float[n, q, p, 2] g) => (float[n, c, q, p] y)"
            "{ y = GridSample(x, g) }"
        )
    )
    batch, total = len(feed["features"]), 0
    for level, ((height, width), start) in enumerate(zip(feed["shapes"], feed["starts"])):
        pixels = 2 * feed["features"][:, start : start + height * width]
        images = pixels.transpose(0, 2, 3, 1).reshape(-1, CHANNELS, height, width)
        grid = (
            feed["places"][:, :, :, level].transpose(0, 2, 1, 3, 4).reshape(-1, QUERIES, POINTS, 2)
        )
        sampled = sample({"x": images, "g": 2 * grid - 1})["y"]
        sampled = sampled.reshape(batch, HEADS, CHANNELS, QUERIES, POINTS)
        total = total + np.einsum("nmdqp,nqmp->nqmd", sampled, feed["shares"][:, :, :, level])
    return {"y": -total.reshape(batch, QUERIES, -1)}
