"""Nodes of TensorRT's plugins, and deformable attention spelled with ONNX's own operators."""

import itertools

import numpy as np
import onnx

from tests.support.models import model, normal

REPORTED_LEVELS = [(100, 137), (50, 69), (25, 35), (13, 18)]


def plugin_node(op, feed, outputs=("y",), domain="", constant=(), dynamic=None, **attributes):
    """A model of one node. `dynamic` names the leading dims of some inputs."""

    def declared(name, array):
        leading = (dynamic or {}).get(name, [])
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return onnx.helper.make_tensor_value_info(
            name, kind, [*leading, *array.shape[len(leading) :]]
        )

    node = onnx.helper.make_node(op, list(feed), outputs, "node", domain=domain)
    node.attribute.extend(itertools.starmap(onnx.helper.make_attribute, attributes.items()))
    graph = onnx.helper.make_graph(
        [node],
        op,
        [declared(name, array) for name, array in feed.items() if name not in constant],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(feed[name], name) for name in constant],
    )
    opsets = [onnx.helper.make_opsetid(name, n) for name, n in {domain: 1, "": 22}.items()]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def rotation(size, degrees=15):
    """The grid that turns a square image about its centre."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, size)] * 2, indexing="ij")
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.stack([cos * x - sin * y, sin * x + cos * y], -1)[None].astype(np.float32)


def attention_feed(levels, batch, queries, heads, channels, points, margin=0.2, seed=0):
    """The plugin's five inputs. Locations reach `margin` beyond the image."""
    rng, areas = np.random.default_rng(seed), [h * w for h, w in levels]
    each = (batch, queries, heads, len(levels), points)
    weights = rng.random(each, np.float32)
    return {
        "value": normal(batch, sum(areas), heads, channels, seed=seed),
        "shapes": np.int32(levels),
        "starts": np.int32([0, *itertools.accumulate(areas[:-1])]),
        "locations": rng.uniform(-margin, 1 + margin, (*each, 2)).astype(np.float32),
        "weights": weights / weights.sum((-1, -2), keepdims=True),
    }


def attention_formula(value, shapes, starts, locations, weights):
    """In float64, from the definition: pixel centres lie at (i + 0.5) / size."""
    batch, queries, heads = weights.shape[:3]
    result = np.zeros((batch, queries, heads, value.shape[-1]))
    n, m = np.arange(batch)[:, None, None], np.arange(heads)
    for level, point in np.ndindex(weights.shape[3:]):
        height, width = shapes[level]
        x, y = np.moveaxis(locations[:, :, :, level, point] * np.float64([width, height]), -1, 0)
        for row, column in itertools.product(*([t // 1, t // 1 + 1] for t in (y - 0.5, x - 0.5))):
            share = (1 - abs(y - 0.5 - row)) * (1 - abs(x - 0.5 - column))
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            pixel = np.where(inside, starts[level] + row * width + column, 0).astype(int)
            weight = inside * share * weights[:, :, :, level, point]
            result += value[n, pixel, m] * weight[..., None]
    return result


def spelled_attention(levels, counts, heads, channels, mode="bilinear", also_output=""):
    """As PyTorch exports it. Its inputs have all levels' points on one axis."""
    points, lines, start, first = sum(counts), [], 0, 0
    constants = {"one": 1.0, "two": 2.0, "last": [-1], "by_pixel": [1], "by_point": [3]}
    for i, ((height, width), count) in enumerate(zip(levels, counts)):
        constants |= {f"s{i}": [start], f"e{i}": [start := start + height * width]}
        constants |= {f"p{i}": [first], f"q{i}": [first := first + count]}
        constants[f"planes{i}"] = [-1, channels, height, width]
        constants[f"tail{i}"] = [count, 2]
        lines.append(f"""
            a{i} = Slice(value, s{i}, e{i}, by_pixel)  b{i} = Transpose<perm=[0,2,3,1]>(a{i})
            image{i} = Reshape(b{i}, planes{i})
            c{i} = Slice(grids, p{i}, q{i}, by_point)  d{i} = Transpose<perm=[0,2,1,3,4]>(c{i})
            shape{i} = Concat<axis=0>(last, queries, tail{i})  grid{i} = Reshape(d{i}, shape{i})
            found{i} = GridSample<mode="{mode}">(image{i}, grid{i})""")
    constants |= {"rest": [-1, 1], "all": [points], "width": [-1, heads * channels]}
    return model(
        f"""(float[n,{start},{heads},{channels}] value, float[n,q,{heads},{points},2] locations,
             float[n,q,{heads},{points}] weights) => (y{also_output and ", "}{also_output}) {{
            queries = Shape<start=1, end=2>(locations)
            doubled = Mul(locations, two)  grids = Sub(doubled, one)
            {"".join(lines)}
            found = Concat<axis=3>({", ".join(f"found{i}" for i in range(len(levels)))})
            turned = Transpose<perm=[0,2,1,3]>(weights)
            by_head = Concat<axis=0>(rest, queries, all)  shares = Reshape(turned, by_head)
            terms = Mul(shares, found)  total = ReduceSum<keepdims=0>(terms, last)
            joined = Concat<axis=0>(width, queries)  planes = Reshape(total, joined)
            y = Transpose<perm=[0,2,1]>(planes) }}""",
        **constants,
    )


def spelled_feed(feed):
    """The plugin's inputs, for `spelled_attention`."""
    lead = feed["weights"].shape[:3]
    return {
        "value": feed["value"],
        "locations": feed["locations"].reshape(*lead, -1, 2),
        "weights": feed["weights"].reshape(*lead, -1),
    }
