"""The zoo's deformable-detr in PyTorch, with the same inputs and outputs, in FP16."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.peer_models import attend, image, ones

WIDTH, HEADS, LEVELS, POINTS, QUERIES = 256, 8, 4, 4, 300


def deformable_attention(value, levels, locations, weights):
    """The usual formula. `levels` holds each level's height and width as Python numbers."""
    batch, queries, heads = locations.shape[:3]
    planes = value.flatten(2).split([height * width for height, width in levels], 1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    samples = [
        F.grid_sample(
            plane.transpose(1, 2).reshape(batch * heads, -1, *size),
            grids[:, :, level],
            align_corners=False,
        )
        for level, (plane, size) in enumerate(zip(planes, levels))
    ]
    shares = weights.transpose(1, 2).reshape(batch * heads, 1, queries, -1)
    total = (torch.cat(samples, -1) * shares).sum(-1)
    return total.reshape(batch, -1, queries).transpose(1, 2).contiguous()


class DeformableAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.offsets = nn.Linear(WIDTH, HEADS * LEVELS * POINTS * 2)
        self.weights = nn.Linear(WIDTH, HEADS * LEVELS * POINTS)
        self.norm = nn.LayerNorm(WIDTH)
        # As in a trained model, each head looks a few pixels away in a direction of its own.
        angles = torch.arange(HEADS) * 2 * math.pi / HEADS
        rays = torch.stack([angles.cos(), angles.sin()], -1)[:, None, None]
        steps = torch.arange(1, POINTS + 1)[:, None].expand(LEVELS, -1, -1)
        self.offsets.bias.data = (rays * steps).flatten()

    def forward(self, x, position, centres, memory, mask, levels, sizes):
        query = x + position
        value = self.value(memory).masked_fill(~mask[..., None], 0).unflatten(-1, (HEADS, -1))
        offsets = self.offsets(query).unflatten(-1, (HEADS, LEVELS, POINTS, 2))
        weights = self.weights(query).unflatten(-1, (HEADS, -1)).softmax(-1)
        locations = centres[:, :, None, :, None] + offsets / sizes[:, None]
        return self.norm(x + self.out(deformable_attention(value, levels, locations, weights)))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, position):
        placed = x + position
        return self.norm(x + self.out(attend(self.q(placed), self.k(placed), self.v(x), HEADS)))


class Layer(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.own, self.deformable = SelfAttention() if decoder else None, DeformableAttention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 1024), nn.ReLU(), nn.Linear(1024, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, position, *rest):
        x = x if self.own is None else self.own(x, position)
        x = self.deformable(x, position, *rest)
        return self.norm(x + self.mlp(x))


def sine_positions(mask):
    down, across = mask.cumsum(1), mask.cumsum(2)
    shares = (down - 0.5) / (down[:, -1:] + 1e-6), (across - 0.5) / (across[:, :, -1:] + 1e-6)
    periods = 10000 ** (torch.arange(64, device=mask.device) / 64)
    angles = torch.cat([share[..., None] * 2 * math.pi / periods for share in shares], -1)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2).flatten(1, 2)


def pixel_centres(mask):
    """Of one level, as (x, y) shares of the part of the image that is not padding."""
    down, across = (torch.arange(size, device=mask.device) + 0.5 for size in mask.shape[1:])
    used = torch.stack([mask[:, 0].sum(1), mask[:, :, 0].sum(1)], -1)
    centres = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1).flatten(0, 1)
    return centres / used[:, None], used


class DeformableDetr(nn.Module):
    def __init__(self):
        import torchvision

        super().__init__()
        *stem, second, third, fourth = list(torchvision.models.resnet50().children())[:-2]
        self.stages = nn.ModuleList([nn.Sequential(*stem, second), third, fourth])
        projections = [nn.Conv2d(channels, WIDTH, 1) for channels in (512, 1024, 2048)]
        self.projections = nn.ModuleList(
            nn.Sequential(conv, nn.GroupNorm(32, WIDTH))
            for conv in (*projections, nn.Conv2d(2048, WIDTH, 3, 2, 1))
        )
        self.level_embedding = nn.Parameter(torch.randn(LEVELS, WIDTH))
        self.queries = nn.Parameter(torch.randn(2, 1, QUERIES, WIDTH))
        self.encoder = nn.ModuleList(Layer(False) for _ in range(6))
        self.decoder = nn.ModuleList(Layer(True) for _ in range(6))
        self.centres, self.classes = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 91)
        hidden = [layer for _ in range(2) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
        self.boxes = nn.Sequential(*hidden, nn.Linear(WIDTH, 4))

    def forward(self, pixels, mask):
        features = [pixels]
        for stage in self.stages:
            features.append(stage(features[-1]))
        maps = [project(x) for project, x in zip(self.projections, [*features[1:], features[-1]])]
        levels = [tuple(x.shape[2:]) for x in maps]
        masks = [F.interpolate(mask[None].float(), size)[0] for size in levels]
        memory = torch.cat([x.flatten(2).transpose(1, 2) for x in maps], 1)
        embedded = [sine_positions(m) + self.level_embedding[i] for i, m in enumerate(masks)]
        position = torch.cat(embedded, 1).to(memory.dtype)

        # Filled on the device: a copy from the host cannot be captured in a CUDA graph.
        sides = [memory.new_full((), side) for size in levels for side in size[::-1]]
        sizes = torch.stack(sides).view(LEVELS, 2)
        centres, used = zip(*[pixel_centres(m) for m in masks])
        ratios = (torch.stack(used, 1) / sizes)[:, None]
        centres = (torch.cat(centres, 1)[:, :, None] * ratios).to(memory.dtype)
        layout = torch.cat([m.flatten(1) for m in masks], 1) > 0, levels, sizes
        for layer in self.encoder:
            memory = layer(memory, position, centres, memory, *layout)

        position, x = self.queries.expand(-1, len(pixels), -1, -1).unbind()
        anchors = self.centres(position).sigmoid()
        centres = (anchors[:, :, None] * ratios).to(memory.dtype)
        for layer in self.decoder:
            x = layer(x, position, centres, memory, *layout)
        return self.classes(x), (self.boxes(x) + F.pad(anchors.logit(1e-5), (0, 2))).sigmoid()


def make(batch):
    """The module and its arguments."""
    return DeformableDetr(), [image(batch, 800, 1088), ones(batch, 800, 1088)]
