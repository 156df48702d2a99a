"""Functions set aside from the `field` group by a seeded shuffle within each field.

They show whether tuning carries over to code that it has not seen, so do not read, explain or time them while tuning.
"""

import math

import torch
import torch.nn.functional as F

from benchmarks.workloads import leaf, workload

HELD_OUT = {}


# vision


@workload("held_out", HELD_OUT)
def shifted_windows(scale=1):
    """Swin's way into a shifted block: normalise, pad to whole windows, roll and partition."""

    def fn(x, weight, bias):
        batch, height, width, channels = x.shape
        x = F.layer_norm(x, (channels,), weight, bias)
        x = F.pad(x, (0, 0, 0, -width % 7, 0, -height % 7))
        x = torch.roll(x, shifts=(-3, -3), dims=(1, 2))
        x = x.view(batch, x.shape[1] // 7, 7, x.shape[2] // 7, 7, channels)
        return x.permute(0, 1, 3, 2, 4, 5).contiguous().view(-1, 49, channels)

    return fn, (leaf(64 // scale, 26, 32, 96), leaf(96), leaf(96))


# audio


@workload("held_out", HELD_OUT)
def cumulative_layer_norm(scale=1):
    """Causal Conv-TasNet's PReLU and norm, whose statistics cover all frames so far."""

    def fn(x, slope, gain, bias):
        x = F.prelu(x, slope)
        _, channels, frames = x.shape
        count = channels * torch.arange(1, frames + 1, dtype=x.dtype, device=x.device)
        mean = x.sum(1, keepdim=True).cumsum(2) / count
        variance = x.pow(2).sum(1, keepdim=True).cumsum(2) / count - mean.pow(2)
        return (x - mean) / (variance + 1e-8).sqrt() * gain + bias

    slope = torch.full((1,), 0.25, requires_grad=True)
    return fn, (leaf(64 // scale, 128, 400), slope, leaf(1, 128, 1), leaf(1, 128, 1))


@workload("held_out", HELD_OUT)
def conformer_convolution(scale=1):
    """What lies between the pointwise layers of a Conformer's convolution module."""

    def fn(x, padding, taps, weight, bias):
        x = F.glu(x, dim=-1).masked_fill(padding.unsqueeze(-1), 0.0).transpose(1, 2)
        x = F.conv1d(x, taps, padding=7, groups=x.shape[1]).transpose(1, 2)
        return F.silu(F.layer_norm(x, x.shape[-1:], weight, bias))

    batch = 64 // scale
    padding = torch.arange(200) >= torch.randint(150, 201, (batch, 1))
    return fn, (leaf(batch, 200, 288), padding, leaf(144, 1, 15, std=0.25), leaf(144), leaf(144))


# graphs


@workload("held_out", HELD_OUT)
def rotate_link_loss(scale=1):
    """RotatE on a knowledge graph, with self-adversarial negatives. The first candidate is the true tail."""

    def fn(entities, relations, head, relation, candidates):
        head_re, head_im = F.embedding(head, entities).unsqueeze(1).chunk(2, -1)
        tail_re, tail_im = F.embedding(candidates, entities).chunk(2, -1)
        phase = math.pi * F.embedding(relation, relations).unsqueeze(1)
        re = head_re * phase.cos() - head_im * phase.sin() - tail_re
        im = head_re * phase.sin() + head_im * phase.cos() - tail_im
        score = 9.0 - (re * re + im * im + 1e-9).sqrt().sum(-1)
        true, false = score[:, 0], score[:, 1:]
        negative = (F.softmax(false, dim=1).detach() * F.logsigmoid(-false)).sum(1)
        return -(F.logsigmoid(true) + negative).mean() / 2

    count, batch = 8192 // scale, 512 // scale
    triples = torch.randint(count, (batch,)), torch.randint(200, (batch,)), torch.randint(count, (batch, 65))
    return fn, (leaf(count, 128, std=0.08), leaf(200, 64), *triples)


@workload("held_out", HELD_OUT)
def graph_norm_readout(scale=1):
    """GraphNorm over a batch of graphs of uneven size, an activation and a mean pool."""

    def fn(x, weight, bias, mean_scale, graph, sizes):
        def pool(values):
            return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, graph, values) / sizes[:, None]

        centred = x - pool(x)[graph] * mean_scale
        deviation = (pool(centred.pow(2)) + 1e-5).sqrt()
        x = x + F.elu(weight * centred / deviation[graph] + bias)
        return x, pool(x)

    sizes = torch.randint(12, 40, (1024 // scale,), device="cpu")
    graph = torch.repeat_interleave(sizes).to(torch.get_default_device())
    return fn, (leaf(len(graph), 96), leaf(96), leaf(96), leaf(96, std=0.5), graph, sizes.to(graph.device))


# rendering


@workload("held_out", HELD_OUT)
def hash_grid_encoding(scale=1):
    """Instant-NGP's encoding: trilinear look-ups in a hash table at each of four resolutions."""

    def fn(tables, points, corners):
        features = []
        for level, table in enumerate(tables):
            scaled = points * (16 * 2**level)
            cell = scaled.floor()
            fraction = (scaled - cell)[:, None]
            vertex = cell.long()[:, None] + corners
            slot = (vertex[..., 0] ^ vertex[..., 1] * 2654435761 ^ vertex[..., 2] * 805459861) % len(table)
            weight = torch.where(corners == 1, fraction, 1 - fraction).prod(-1, keepdim=True)
            features.append((weight * table[slot]).sum(1))
        return torch.cat(features, -1)

    corners = torch.tensor([[i, j, k] for i in (0, 1) for j in (0, 1) for k in (0, 1)])
    return fn, (leaf(4, 65536 // scale, 2), torch.rand(32768 // scale, 3), corners)


@workload("held_out", HELD_OUT)
def microfacet_shading(scale=1):
    """Deferred Cook-Torrance shading under four directional lights, with tone mapping."""

    def dot(a, b):
        return (a * b).sum(-1, keepdim=True).clamp(min=1e-4)

    def fn(normal, material, radiance, view, light):
        albedo, roughness, metallic = material.sigmoid()[:, None].split((3, 1, 1), -1)
        normal, view = F.normalize(normal, dim=-1)[:, None], view[:, None]
        half = F.normalize(view + light, dim=-1)
        n_l, n_v, n_h = dot(normal, light), dot(normal, view), dot(normal, half)
        roughness = 0.3 + 0.7 * roughness
        alpha2, k = roughness**4, (roughness + 1) ** 2 / 8
        distribution = alpha2 / (math.pi * (n_h * n_h * (alpha2 - 1) + 1) ** 2)
        visibility = 0.25 / ((n_l * (1 - k) + k) * (n_v * (1 - k) + k))
        f0 = 0.04 * (1 - metallic) + albedo * metallic
        fresnel = f0 + (1 - f0) * (1 - dot(view, half)) ** 5
        diffuse = (1 - fresnel) * (1 - metallic) * albedo / math.pi
        colour = ((diffuse + distribution * visibility * fresnel) * radiance * n_l).sum(1) + 0.03 * albedo[:, 0]
        return (colour / (1 + colour)) ** (1 / 2.2)

    def upward(count):
        return F.normalize(0.4 * torch.randn(count, 3) + torch.tensor([0.0, 0.0, 1.0]), dim=-1)

    pixels = 65536 // scale
    radiance = (1 + torch.rand(4, 3)).requires_grad_()
    return fn, (upward(pixels).requires_grad_(), leaf(pixels, 5), radiance, upward(pixels), upward(4))


# reinforcement learning


@workload("held_out", HELD_OUT)
def categorical_dqn_loss(scale=1):
    """Rainbow's duelling head, against a Bellman target projected onto 51 atoms."""

    def fn(value, advantage, next_probs, support, action, reward, done):
        logits = value[:, None] + advantage - advantage.mean(1, keepdim=True)
        rows = torch.arange(len(action), device=action.device)
        log_probs = F.log_softmax(logits, dim=-1)[rows, action]
        with torch.no_grad():
            moved = (reward[:, None] + 0.99 * (1 - done[:, None]) * support).clamp(-10, 10)
            position = (moved + 10) / 0.4
            lower = position.floor().clamp(max=49)
            target = torch.zeros_like(next_probs)
            target.scatter_add_(1, lower.long(), next_probs * (lower + 1 - position))
            target.scatter_add_(1, lower.long() + 1, next_probs * (position - lower))
        return -(target * log_probs).sum(-1)

    batch = 8192 // scale
    future = torch.randn(batch, 51).softmax(-1), torch.linspace(-10, 10, 51)
    transition = torch.randint(6, (batch,)), torch.randn(batch), (torch.rand(batch) < 0.05).float()
    return fn, (leaf(batch, 51), leaf(batch, 6, 51), *future, *transition)


# physics


@workload("held_out", HELD_OUT)
def particle_in_cell(scale=1):
    """Move particles' momentum to a periodic grid with quadratic splines, add gravity and read it back."""

    def fn(position, velocity, mass):
        side = 64
        base = (position * side - 0.5).floor()
        offset = position * side - base
        spline = torch.stack((0.5 * (1.5 - offset) ** 2, 0.75 - (offset - 1) ** 2, 0.5 * (offset - 0.5) ** 2), -1)
        weight = (spline[:, 0, :, None] * spline[:, 1, None, :]).reshape(-1, 9, 1)
        node = (base.long()[..., None] + torch.arange(3, device=position.device)) % side
        node = (node[:, 0, :, None] * side + node[:, 1, None, :]).reshape(-1, 9)
        carried = torch.cat((mass * velocity, mass), -1)
        grid = position.new_zeros(side * side, 3).index_add(
            0, node.flatten(), (weight * carried[:, None]).flatten(0, 1)
        )
        flow = grid[:, :2] / (grid[:, 2:] + 1e-3)
        flow = torch.stack((flow[:, 0], flow[:, 1] - 9.8e-3), -1)
        velocity = (weight * flow[node]).sum(1)
        return position + 1e-3 * velocity, velocity

    count = 65536 // scale
    return fn, (torch.rand(count, 2).requires_grad_(), leaf(count, 2), 0.5 + torch.rand(count, 1))


# language models


@workload("held_out", HELD_OUT)
def jensen_shannon_distillation(scale=1):
    """The divergence between a student's and a teacher's next tokens, over the positions that count."""

    def fn(student, teacher, mask):
        log_q, log_p = F.log_softmax(student / 2.0, dim=-1), F.log_softmax(teacher / 2.0, dim=-1)
        log_mix = torch.logsumexp(torch.stack((log_q, log_p)) + math.log(0.5), dim=0)
        to_teacher = F.kl_div(log_mix, log_p, reduction="none", log_target=True)
        to_student = F.kl_div(log_mix, log_q, reduction="none", log_target=True)
        return ((0.5 * to_teacher + 0.5 * to_student).sum(-1) * mask).sum() / mask.sum()

    rows = 128 // scale
    return fn, (leaf(rows, 16000, std=2.0), 2 * torch.randn(rows, 16000), torch.arange(rows) % 8 != 7)


@workload("held_out", HELD_OUT)
def expert_combine(scale=1):
    """A top-2 router's weighted sum of its experts' outputs, with the balancing loss and the z-loss."""

    def fn(router_logits, expert_outputs, slots):
        probs = F.softmax(router_logits, dim=-1)
        gates, experts = probs.topk(2, dim=-1)
        gates = gates / gates.sum(-1, keepdim=True)
        mixed = (expert_outputs[slots] * gates.unsqueeze(-1)).sum(1)
        load = torch.zeros_like(probs).scatter(1, experts, 1.0).mean(0)
        balance = probs.shape[-1] * (load * probs.mean(0)).sum()
        return mixed, 0.01 * balance + 0.001 * router_logits.logsumexp(-1).square().mean()

    tokens = 8192 // scale
    return fn, (leaf(tokens, 32), leaf(2 * tokens, 256), torch.randperm(2 * tokens).view(tokens, 2))
