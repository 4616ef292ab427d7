"""Models composed at random from layers, views, indexing and in-place writes.

A step maps a tensor [examples, N, N] to another. It is given `x`, an `earlier` tensor, `ids`, a
constant `k` and weights. Some steps mix examples, and some only look as if they might. None uses
the size of the batch or a position in it as a number: no taint sees those, only the comparison with
the reference.
"""

import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

N = 3  # also the usual size of the batch, so that a wrong axis cannot hide
RANKS = {"b": 1, "w": 2, "cube": 3}  # of each step's own weights


def everyone(x):
    return torch.arange(len(x))


def written(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def added_to_a_view(s):
    x = s.x.clone()
    x.transpose(0, 2)[s.k].add_(s.earlier[..., 0].T * s.b[0])
    return x


def filled_piece_by_piece(s):
    x = s.x.new_empty(s.x.shape)
    for k in range(N):
        x[:, k] = s.x[:, k - 1] @ s.w
    return x


def filled_example_by_example(s):
    x = torch.zeros_like(s.x)
    for example in range(len(x)):
        x[example] = s.x[example] @ s.w
    return x


def sequence_first(s):
    x = s.x.transpose(0, 1).contiguous().view(-1, N)
    return F.linear(x, s.w, s.b).view(N, -1, N).transpose(0, 1)


def shuffled_and_put_back(s):
    order = everyone(s.x).roll(1)
    return (s.x[order] @ s.w)[order.argsort()]


def through_a_wider_buffer(s):
    buffer = s.x.new_zeros(2 * len(s.x), N, N)
    buffer[s.k % 2 :: 2] = s.x
    return (buffer @ s.w + s.b)[s.k % 2 :: 2]


def tokens_sorted_across_the_batch(s):
    tokens = s.x.flatten(0, 1)
    return tokens[tokens[:, 0].argsort()].view(s.x.shape)


def pooled_by_id(s):
    totals = s.x.new_zeros(N, N).index_add(0, s.ids[:, 0], s.x[:, 0])
    return s.x + totals[s.ids[:, s.k]][:, None]


def seen_ids(s):
    ids = (s.ids * N ** torch.arange(N)).sum(1)
    seen = written(s.x.new_zeros(N**N), ids, s.x[:, 0, 0].tanh())
    return s.x + seen[(ids + s.k) % N**N][:, None, None]


def mixed_in_place(s):
    x = s.x.clone()
    x[1:, s.k] += s.earlier[:-1, 0]
    return x


def shifted_in_memory(s):
    x = F.pad(s.x.flatten(), [0, 1])
    return x.as_strided(s.x.shape, (N * N, N, 1), 1)


APART = {
    "linear": lambda s: F.linear(s.x, s.w, s.b),
    "left product": lambda s: s.w @ s.x,
    "tied": lambda s: s.x @ s.tied.T,
    "weight arithmetic": lambda s: s.x @ (s.w @ s.tied + 2 * s.w.T).tanh(),
    "weight slices": lambda s: s.x * s.w[s.k] + s.tied[:, s.k, None],
    "einsum": lambda s: torch.einsum("eij,ijk->eik", s.x, s.cube),
    "convolution": lambda s: F.conv1d(s.x, s.cube, s.b, padding=1),
    "layer norm": lambda s: F.layer_norm(s.x, [N], s.b, s.w[0], eps=0.1),
    "group norm": lambda s: F.group_norm(s.x, 1, s.b, s.w[0], eps=0.1),
    "instance norm": lambda s: F.instance_norm(s.x, weight=s.b, eps=0.1),
    "embedding": lambda s: s.x + F.embedding(s.ids, s.tied, padding_idx=s.k),
    "table": lambda s: s.x * s.cube[s.ids[:, s.k]],
    "table by two ids": lambda s: s.x + s.cube[s.ids, :, s.ids.flip(1)],
    "computed table": lambda s: s.x + s.w.softmax(s.k % 2)[s.ids[:, 0]][:, None],
    "gathered table": lambda s: s.x * s.w.gather(0, s.ids)[..., None],
    "attention": lambda s: F.scaled_dot_product_attention(s.x, s.earlier, s.x @ s.w),
    "flash attention": lambda s: F.scaled_dot_product_attention(*[s.x[:, None]] * 3)[:, 0],
    "residual": lambda s: s.x + s.earlier,
    "gate": lambda s: s.x * s.earlier.sigmoid(),
    "softmax": lambda s: s.x.softmax(1 + s.k % 2),
    "running sum": lambda s: s.x.cumsum(1 + s.k % 2).sin(),
    "own mean": lambda s: s.x - s.x.mean((1, 2), keepdim=True) * s.b,
    "transpose": lambda s: s.x.mT,
    "examples last": lambda s: (s.x.permute(1, 2, 0).contiguous() * s.w[..., None]).movedim(2, 0),
    "flattened": lambda s: s.x.flatten().tanh().view(-1, N, N),
    "windows": lambda s: F.pad(s.x[:, s.k], [1, 1]).unfold(1, N, 1),
    "diagonal": lambda s: s.x + (s.x.diagonal(0, 1, 2) * s.b).diag_embed(),
    "prepended token": lambda s: torch.cat([s.b.expand(len(s.x), 1, N), s.x[:, 1:]], 1),
    "twins": lambda s: (torch.cat([s.x, s.earlier]) @ s.w).view(2, -1, N, N).sum(0),
    "stacked": lambda s: (torch.stack([s.x, s.earlier], s.k) @ s.w).sum(s.k),
    "repeated": lambda s: (s.x.repeat_interleave(2, 0) * s.b)[::2],
    "tiled": lambda s: (s.x.repeat(2, 1, 1) * s.b).chunk(2)[1],
    "one by one": lambda s: torch.stack([example @ s.w for example in s.x]),
    "own row": lambda s: s.x * s.x[everyone(s.x), s.ids[:, 0]][:, None],
    "own gather": lambda s: s.x.gather(1, s.ids[..., None].expand(-1, N, N)),
    "own sort": lambda s: s.x.sort(1 + s.k % 2).values,
    "write own row": lambda s: written(s.x, (everyone(s.x), s.ids[:, 0]), s.earlier[:, s.k]),
    "write a weight": lambda s: written(s.x, (slice(None), s.k), s.b),
    "write by mask": lambda s: written(s.x, s.ids > 0, s.x[s.ids > 0] @ s.w),
    "write a token by mask": lambda s: written(s.x, s.ids > 0, s.b),
    "scatter": lambda s: s.x.scatter_add(2, s.ids[:, None].expand(-1, N, N), s.earlier),
    "in place": lambda s: (s.x + s.b).mul_(s.earlier.cos()).masked_fill_(s.ids[:, None] == 0, 0.5),
    **{
        step.__name__: step
        for step in (
            *(added_to_a_view, filled_piece_by_piece, filled_example_by_example),
            *(sequence_first, shuffled_and_put_back, through_a_wider_buffer),
        )
    },
}
MIXING = {
    "batch mean": lambda s: s.x - s.x.mean(0) / 2,
    "batch softmax": lambda s: s.x * s.x.softmax(0),
    "running sum over the batch": lambda s: s.x.cumsum(0),
    "first example": lambda s: s.x + s.x[0],
    "last example's number": lambda s: s.x * s.x[-1, 0, 0].detach(),
    "neighbour": lambda s: s.x + s.earlier[everyone(s.x) - 1],
    "swapped": lambda s: s.x[everyone(s.x).flip(0)],
    "rotated": lambda s: torch.cat([s.x[1:], s.x[:1]]),
    "view for a transpose": lambda s: s.x.transpose(0, 1 + s.k % 2).reshape(-1, N, N),
    "similarities": lambda s: s.x + (s.x[:, 0] @ s.x[:, 1].T).tanh().sum(1)[:, None, None],
    "largest id": lambda s: s.x + s.w[s.ids[:, 0].max()],
    "mask of the first": lambda s: s.x * (s.ids[:1] > 0)[..., None],
    "selected in order": lambda s: written(s.x, s.ids > 0, s.x[s.ids > 0].flip(0)),
    "filled in order": lambda s: s.x.masked_scatter(s.ids[..., None] > 0, s.earlier),
    "selected elsewhere": lambda s: written(
        s.x, s.ids > 0, s.earlier.flatten(0, 1)[(s.ids > 0).flatten().flip(0)]
    ),
    "read into python": lambda s: s.x * s.x[0, 0, 0].tanh().item(),
    **{
        step.__name__: step
        for step in (
            *(tokens_sorted_across_the_batch, pooled_by_id, seen_ids),
            *(mixed_in_place, shifted_in_memory),
        )
    },
}


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        chance = random.Random(seed)
        self.names = chance.choices(list(APART), k=chance.randint(2, 6))
        self.mixes = chance.random() < 0.3
        if self.mixes:
            self.names.insert(chance.randint(0, len(self.names)), chance.choice(list(MIXING)))
        self.choices = [(chance.randrange(N), chance.random()) for _ in self.names]
        self.scale, self.tied = nn.Parameter(torch.ones(N)), nn.Parameter(torch.randn(N, N) / 2)
        self.weights = nn.ModuleList(
            nn.ParameterDict({k: torch.randn((N,) * rank) / 2 for k, rank in RANKS.items()})
            for _ in self.names
        )
        for weight in self.weights.parameters():
            weight.requires_grad_(chance.random() < 0.8)

    def forward(self, batch):
        history = [batch["x"] * self.scale]
        for name, (k, when), weights in zip(self.names, self.choices, self.weights, strict=True):
            given = {"x": history[-1], "earlier": history[int(when * len(history))], "k": k}
            situation = SimpleNamespace(**given, **weights, ids=batch["ids"], tied=self.tied)
            history.append((APART | MIXING)[name](situation))
        return history[-1] + history[0]


def losses_of(model, batch):
    return (model(batch) - batch["target"]).square().flatten(1).mean(1)


def random_case(seed):
    """In fp64, so that a small fault is not taken for rounding."""
    torch.manual_seed(seed)
    examples = (N, N, 2, 5)[seed % 4]
    x, target = torch.randn(2, examples, N, N, dtype=torch.float64)
    batch = {"x": x, "target": target, "ids": torch.randint(N, (examples, N))}
    return RandomModel(seed).double(), losses_of, batch
