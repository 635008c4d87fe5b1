"""The peers of the heavy models, with the zoo's weights and the inputs that GlassRT gets."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import rows
from zoo import architectures, reference


def merged(*linears):
    return nn.Parameter(torch.cat([linear.weight for linear in linears]), requires_grad=False)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class LlamaLayer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.norms = nn.ModuleList([layer.input_layernorm, layer.post_attention_layernorm])
        self.qkv = merged(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = merged(mlp.gate_proj, mlp.up_proj)
        self.out, self.down = attention.o_proj, mlp.down_proj
        groups = attention.config.num_key_value_heads
        self.heads = [attention.config.num_attention_heads, groups, groups]

    def forward(self, x, cos, sin, keys, values):
        qkv = F.linear(self.norms[0](x), self.qkv).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.transpose(1, 2).split(self.heads, 1)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        causal = q.shape[2] > 1
        mixed = F.scaled_dot_product_attention(q, keys, values, is_causal=causal, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = F.linear(self.norms[1](x), self.gate_up).chunk(2, -1)
        return x + self.down(F.silu(gate) * up), keys, values


class Llama(nn.Module):
    """A whole prompt, or one new token, with merged projections.

    It assumes that nothing is padded and reads no mask, so SDPA can use its fastest kernels.
    """

    def __init__(self, source):
        super().__init__()
        model = source.model
        self.tokens, self.rotary, self.norm = model.embed_tokens, model.rotary_emb, model.norm
        self.layers, self.head = nn.ModuleList(map(LlamaLayer, model.layers)), source.lm_head

    def forward(self, ids, mask, positions, *past):
        x, present = self.tokens(ids), []
        cos, sin = (table[:, None] for table in self.rotary(x, positions))
        for layer, keys, values in zip(self.layers, past[::2], past[1::2]):
            x, *cache = layer(x, cos, sin, keys, values)
            present += cache
        return self.head(self.norm(x[:, -1:])), *present


def make(name, batch, device):
    """The module and its arguments."""
    module = reference.module(rows.model_name(name), device, torch.half)
    if isinstance(module, architectures.Llama):
        if name == rows.model_name(name):
            raise ValueError(f"the peer runs {name}/prompt and {name}/token")
        module = Llama(module.inner)
    arguments = [torch.from_numpy(x).to(device) for x in rows.feed_for(name, batch).values()]
    if isinstance(module, architectures.StableDiffusionUNet):
        module = module.to(memory_format=torch.channels_last)
        arguments[0] = arguments[0].to(memory_format=torch.channels_last)
    return module.eval(), arguments
