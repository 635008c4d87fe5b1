"""The operators that GlassRT does not leave to the ONNX exporter's own translations."""

import pytest
import torch
from torch.nn import functional as F

from tests.api.pytorch.test_compile import compiled, same, thorough


def attentions(x, index):
    mask = index[0, :, :1] > index[1, :, 0] + 1
    mask[2] = False
    bias, few = torch.zeros(6, 6).masked_fill(~mask, -torch.inf), x[:, :2, :5]
    return [
        F.scaled_dot_product_attention(x[0], x[1], x[1], mask),
        F.scaled_dot_product_attention(x, x, x, bias, scale=0.3),
        F.scaled_dot_product_attention(x, few, few, is_causal=True, enable_gqa=True),
    ]


def functions(x, index):
    scaled = x * 10.0 ** (-index[:, None])
    return [
        *(scaled.abs().log1p() / scaled, scaled.expm1() / scaled, F.logsigmoid(x * 50)),
        *(F.rms_norm(x / 4096, x.shape[-2:]), F.rms_norm(x, x.shape[-1:], x[0, 0, 0], 0.1)),
    ]


def pools(x, index):
    return [
        F.avg_pool2d(x, 2, divisor_override=3),
        F.avg_pool2d(x, 3, (2, 4), 1, ceil_mode=True, divisor_override=2),
        F.avg_pool3d(x, 3, divisor_override=1),
    ]


def scatters(x, index):
    x, few = x[:, 0], index[..., :3]
    return [
        x.scatter(2, few[..., :1], x * 2),
        x.clone().scatter_add_(2, few, x),
        x.scatter_reduce(2, few, x, "amax", include_self=False),
        x.scatter_reduce(2, index, x, "mean", include_self=False),
        index.scatter_reduce(2, few, index, "mean"),
    ]


def searches(x, index):
    edges = index.sort().values
    return [
        index.argsort(stable=True),
        index.sort(stable=True, dim=1, descending=True),
        x.kthvalue(2, 1),
        torch.searchsorted(edges, index),
        torch.searchsorted(edges[0, 0], index, right=True),
        torch.isin(index, index[0, 0, :2], invert=True),
        torch.cdist(x, x[:, :, :3] + 1, 1),
        torch.cat([x.new_zeros(0), x, x.half()]),
    ]


@pytest.mark.parametrize(
    "function",
    [
        attentions,
        *(pytest.param(f, marks=thorough) for f in (functions, pools, scatters, searches)),
    ],
)
def test_they_match_eager(function, device):
    inputs = torch.randn(3, 4, 6, 8), torch.randint(8, (3, 6, 8))
    same(compiled(function)(*inputs), function(*inputs))


@thorough
def test_the_fast_paths_of_pytorchs_own_transformer_layers(device):
    attention = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval()
    first, second = (
        torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **settings).eval()
        for settings in ({}, {"norm_first": True, "activation": "gelu"})
    )

    def layers(x, padding, causal):
        return [
            attention(x, x, x, key_padding_mask=padding),
            attention(x, x, x, attn_mask=causal, need_weights=False),
            first(x, src_key_padding_mask=padding),
            second(x, causal),
        ]

    padding = torch.arange(5) >= torch.tensor([[5], [2], [4]])
    inputs = torch.randn(3, 5, 8), padding, torch.ones(5, 5).triu(1).bool()
    same(compiled(layers)(*inputs), layers(*inputs))
