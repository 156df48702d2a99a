"""Functions with a matrix between products. Queries, keys and values have the shape (2, 2, length, depth)."""

import math

import torch
import torch.nn.functional as F

CASES = {}


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def places(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)


@case
def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


@case
def causal(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return scores(q, k).masked_fill(future, -math.inf).softmax(-1) @ v


@case
def added_mask(q, k, v):
    return (scores(q, k) + q.new_full((q.shape[-2], k.shape[-2]), -math.inf).triu(1)).softmax(-1) @ v


@case
def window_with_a_finite_fill(q, k, v):
    i, j = places(q, k)
    return torch.where((i - j).abs() <= 9, scores(q, k), -1e4).softmax(-1) @ v


@case
def blocks_on_the_diagonal(q, k, v):
    i, j = places(q, k)
    return scores(q, k).masked_fill((i // 32 != j // 32) & (j > 0), -math.inf).softmax(-1) @ v


@case
def capped_with_slopes(q, k, v):
    i, j = places(q, k)
    slopes = v[0, :, 0, 0, None, None].abs() / 8
    return (5 * torch.tanh(scores(q, k) / 5) - slopes * (i - j).abs()).softmax(-1) @ v


@case
def padded_keys(q, k, v):
    return scores(q, k).masked_fill(k[:, :1, None, :, 0] > 1, -math.inf).softmax(-1) @ v


@case
def shared_key_heads(q, k, v):
    k, v = (x[:, :1].repeat_interleave(2, 1) for x in (k, v))
    return plain(q, k, v)


@case
def one_set_of_keys(q, k, v):
    return plain(q, k[0, 0], v[0, 0])


@case
def heads_second_to_last(q, k, v):
    q, k, v = (x.transpose(1, 2) * 1.5 for x in (q, k, v))
    return torch.einsum("bhij,bjhe->bihe", torch.einsum("bihd,bjhd->bhij", q, k).mul(0.2).softmax(-1), v)


@case
def an_extra_column(q, k, v):
    sink = v[:1, :, :1, :1].expand(2, -1, q.shape[-2], 1)
    return torch.cat([scores(q, k), sink], -1).softmax(-1)[..., :-1] @ v


@case
def two_sets_of_keys(q, k, v):
    weights = torch.cat([scores(q, k), scores(q, v)], -1).softmax(-1)
    return weights @ torch.cat([v, k], -2)


@case
def softmax_by_hand(q, k, v):
    s = scores(q, k)
    weights = (s - s.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


@case
def softmax_over_queries(q, k, v):
    return scores(q, k).softmax(-2) @ v


@case
def sigmoid_weights(q, k, v):
    return torch.sigmoid(scores(q, k) - 3).tril() @ v


@case
def retention(q, k, v):
    i, j = places(q, k)
    return scores(q, k) * torch.where(i >= j, 0.9 ** (i - j).to(q.dtype), 0) @ v


@case
def difference_of_two(q, k, v):
    return (scores(q, k).softmax(-1) - 0.5 * scores(q.sin(), v).softmax(-1)) @ v


@case
def two_steps_of_retrieval(q, k, v):
    return plain(plain(q, k, k), k, v)


@case
def both_directions(q, k, v):
    s = scores(q, k)
    return s.softmax(-1) @ v, s.mT.softmax(-1) @ q


@case
def contrastive_loss(q, k, v):
    logits = q.flatten(0, 2)[:60] @ k.flatten(0, 2)[:60].T * v[0, 0, 0, 0].sigmoid()
    labels = torch.arange(60, device=q.device)
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)


@case
def loss_by_the_diagonal(q, k, v):
    s = scores(q, q.cos())
    return s.logsumexp(-1) - s.diagonal(0, -2, -1), 2 * s[..., 3]


@case
def kernel_sum(q, k, v):
    distances = q.square().sum(-1, keepdim=True) + k.square().sum(-1)[..., None, :] - 2 * q @ k.mT
    return torch.exp(-distances / 32) @ v[..., :1], torch.exp(-distances / 64) @ v[..., :3]


@case
def best_matches(q, k, v):
    s = scores(q, k)
    return s.amax(-1), s.min(-2).values, s.argmax(-1)


@case
def statistics_of_each_head(q, k, v):
    s = scores(q, k).tanh()
    return s.mean((0, 2, 3)), s.var(-1), s.sum((0, 2))


@case
def scaled_sum_with_a_bias(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.baddbmm(q[..., :1], torch.baddbmm(k[..., :1].mT, q / 4, k.mT).softmax(-1), v)
