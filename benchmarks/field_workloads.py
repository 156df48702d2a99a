"""Functions as they appear in model code, written without regard to how tgrad plans them.

They have the form of those in `benchmarks.workloads`, and the race runs them only when they are named.
"""

import math

import torch
import torch.nn.functional as F

from benchmarks.workloads import leaf, workload

FIELD = {}


# vision


@workload("field", FIELD)
def global_response_norm(scale=1):
    """The middle of a ConvNeXt V2 block, channels last."""

    def fn(x, gamma, beta):
        x = F.gelu(x)
        energy = torch.norm(x, p=2, dim=(1, 2), keepdim=True)
        share = energy / (energy.mean(dim=-1, keepdim=True) + 1e-6)
        return gamma * (x * share) + beta + x

    return fn, (leaf(64 // scale, 14, 14, 384), leaf(1, 1, 1, 384), leaf(1, 1, 1, 384))


@workload("field", FIELD)
def stereo_cost_volume(scale=1):
    """Correlate two views over eight disparities, then take the soft argmax."""

    def fn(left, right):
        costs = [(left * right).mean(1)]
        for shift in range(1, 8):
            costs.append(F.pad((left[..., shift:] * right[..., :-shift]).mean(1), (shift, 0)))
        probability = F.softmax(torch.stack(costs, 1), dim=1)
        disparities = torch.arange(8, dtype=left.dtype, device=left.device).view(1, 8, 1, 1)
        return (probability * disparities).sum(1)

    return fn, (leaf(64 // scale, 16, 24, 64), leaf(64 // scale, 16, 24, 64))


@workload("field", FIELD)
def photometric_loss(scale=1):
    """SSIM over 3 x 3 windows plus L1, as in self-supervised depth estimation."""

    def fn(predicted, target):
        x, y = F.pad(predicted, (1, 1, 1, 1), mode="reflect"), F.pad(target, (1, 1, 1, 1), mode="reflect")
        mean_x, mean_y = F.avg_pool2d(x, 3, 1), F.avg_pool2d(y, 3, 1)
        var_x = F.avg_pool2d(x * x, 3, 1) - mean_x**2
        var_y = F.avg_pool2d(y * y, 3, 1) - mean_y**2
        covariance = F.avg_pool2d(x * y, 3, 1) - mean_x * mean_y
        above = (2 * mean_x * mean_y + 0.01**2) * (2 * covariance + 0.03**2)
        below = (mean_x**2 + mean_y**2 + 0.01**2) * (var_x + var_y + 0.03**2)
        dissimilarity = ((1 - above / below) / 2).clamp(0, 1)
        return 0.85 * dissimilarity.mean(1, keepdim=True) + 0.15 * (predicted - target).abs().mean(1, keepdim=True)

    shape = (64 // scale, 3, 48, 96)
    return fn, (torch.rand(shape).requires_grad_(), torch.rand(shape))


@workload("field", FIELD)
def convex_upsampling(scale=1):
    """RAFT's upsampling of optical flow: each fine pixel is a convex mix of nine coarse ones."""

    def fn(flow, mask):
        batch, _, height, width = flow.shape
        mask = torch.softmax(mask.view(batch, 1, 9, 4, 4, height, width), dim=2)
        patches = F.unfold(4 * flow, (3, 3), padding=1).view(batch, 2, 9, 1, 1, height, width)
        fine = torch.sum(mask * patches, dim=2).permute(0, 1, 4, 2, 5, 3)
        return fine.reshape(batch, 2, 4 * height, 4 * width)

    return fn, (leaf(64 // scale, 2, 16, 24), leaf(64 // scale, 144, 16, 24))


# audio


@workload("field", FIELD)
def anti_aliased_snake(scale=1):
    """BigVGAN's activation: upsample by two, apply Snake, low-pass and downsample."""

    def fn(x, log_alpha, log_beta, lowpass):
        channels = x.shape[1]
        taps = lowpass.expand(channels, -1, -1)
        x = F.pad(x, (5, 5), mode="replicate")
        x = 2 * F.conv_transpose1d(x, taps, stride=2, groups=channels)[..., 15:-15]
        alpha, beta = log_alpha.exp()[None, :, None], log_beta.exp()[None, :, None]
        x = x + torch.sin(x * alpha).pow(2) / (beta + 1e-9)
        return F.conv1d(F.pad(x, (5, 6), mode="replicate"), taps, stride=2, groups=channels)

    lowpass = torch.sinc((torch.arange(12) - 5.5) / 2) * torch.kaiser_window(12, periodic=False, beta=4.7)
    lowpass = (lowpass / lowpass.sum()).view(1, 1, 12)
    return fn, (leaf(64 // scale, 24, 512), leaf(24, std=0.3), leaf(24, std=0.3), lowpass)


@workload("field", FIELD)
def harmonic_synthesiser(scale=1):
    """DDSP's bank of oscillators, with controls interpolated from frames to samples."""

    def upsample(controls):
        return F.interpolate(controls.transpose(1, 2), scale_factor=32, mode="linear").transpose(1, 2)

    def fn(pitch, loudness, timbre):
        harmonics = torch.arange(1, timbre.shape[-1] + 1, dtype=pitch.dtype, device=pitch.device)
        amplitudes = 2 * torch.sigmoid(timbre) ** math.log(10) + 1e-7
        amplitudes = amplitudes * (pitch * harmonics < 8000)
        amplitudes = amplitudes / amplitudes.sum(-1, keepdim=True) * loudness.sigmoid()
        phase = torch.cumsum(2 * math.pi * upsample(pitch) / 16000, dim=1)
        return (torch.sin(phase * harmonics) * upsample(amplitudes)).sum(-1)

    batch = 256 // scale
    pitch = (80 + 160 * torch.rand(batch, 8, 1)).requires_grad_()
    return fn, (pitch, leaf(batch, 8, 1), leaf(batch, 8, 40))


@workload("field", FIELD)
def permutation_invariant_si_snr(scale=1):
    """The loss of two-speaker separation: scale-invariant SNR under the better assignment."""

    def fn(estimate, source):
        estimate = (estimate - estimate.mean(-1, keepdim=True)).unsqueeze(2)
        source = (source - source.mean(-1, keepdim=True)).unsqueeze(1)
        power = source.pow(2).sum(-1, keepdim=True) + 1e-8
        projection = (estimate * source).sum(-1, keepdim=True) * source / power
        noise = estimate - projection
        snr = 10 * torch.log10(projection.pow(2).sum(-1) / (noise.pow(2).sum(-1) + 1e-8) + 1e-8)
        kept, swapped = snr[:, 0, 0] + snr[:, 1, 1], snr[:, 0, 1] + snr[:, 1, 0]
        return -torch.maximum(kept, swapped).mean() / 2

    source = torch.randn(64 // scale, 2, 16000)
    estimate = source + 0.3 * source.flip(1) + 0.3 * torch.randn_like(source)
    return fn, (estimate.requires_grad_(), source)


# graphs


@workload("field", FIELD)
def personalised_pagerank(scale=1):
    """APPNP: propagate predictions over a weighted, symmetrically normalised graph."""

    def fn(logits, weight, edge_index):
        row, col = edge_index
        degree = logits.new_ones(len(logits)).scatter_add(0, col, weight)
        inverse_root = degree.pow(-0.5)
        norm = inverse_root[row] * weight * inverse_root[col]
        x = logits
        for _ in range(4):
            spread = (x / degree[:, None]).index_add(0, col, norm[:, None] * x.index_select(0, row))
            x = 0.9 * spread + 0.1 * logits
        return F.log_softmax(x, dim=-1)

    nodes, edges = 8192 // scale, 65536 // scale
    return fn, (leaf(nodes, 40), torch.rand(edges).requires_grad_(), torch.randint(nodes, (2, edges)))


@workload("field", FIELD)
def atomic_density(scale=1):
    """Radial and dipole descriptors of each atom's neighbourhood, as in interatomic potentials."""

    def fn(positions, centres, widths, sender, receiver):
        offset = positions[sender] - positions[receiver]
        distance = offset.norm(dim=-1, keepdim=True)
        cutoff = 0.5 * (torch.cos(distance * math.pi / 5.0) + 1) * (distance < 5.0)
        radial = torch.exp(-widths * (distance - centres) ** 2) * cutoff
        angular = torch.cat((torch.ones_like(distance), offset / distance), -1)
        density = positions.new_zeros(len(positions), 4, len(centres))
        density.index_add_(0, receiver, angular[:, :, None] * radial[:, None, :])
        return torch.cat((density[:, 0], density[:, 1:].square().sum(1)), -1)

    atoms, edges = 4096 // scale, 98304 // scale
    receiver = torch.randint(atoms, (edges,)).sort().values
    sender = (receiver + torch.randint(1, 32, (edges,))) % atoms
    centres, widths = torch.linspace(0, 5, 16).requires_grad_(), torch.full((16,), 4.0, requires_grad=True)
    return fn, (leaf(atoms, 3, std=1.5), centres, widths, sender, receiver)


@workload("field", FIELD)
def neighbourhood_aggregation(scale=1):
    """PNA: the mean, maximum and deviation of each node's messages, scaled by its degree."""

    def fn(h, source, target):
        messages = h[source]
        index = target[:, None].expand_as(messages)
        degree = h.new_zeros(len(h)).index_add(0, target, h.new_ones(len(target))).clamp(min=1)[:, None]
        mean = torch.zeros_like(h).scatter_add(0, index, messages) / degree
        mean_square = torch.zeros_like(h).scatter_add(0, index, messages * messages) / degree
        deviation = (F.relu(mean_square - mean * mean) + 1e-5).sqrt()
        peak = torch.zeros_like(h).scatter_reduce(0, index, messages, "amax", include_self=False)
        out = torch.cat((mean, peak, deviation), -1)
        amplification = torch.log(degree + 1) / 2.8
        return torch.cat((out, out * amplification, out / amplification), -1)

    nodes, edges = 4096 // scale, 65536 // scale
    return fn, (leaf(nodes, 32), torch.randint(nodes, (edges,)), torch.randint(nodes, (edges,)))


# rendering


@workload("field", FIELD)
def volume_rendering(scale=1):
    """Composite samples along rays, as in NeRF, with the distortion regulariser in its linear-time form."""

    def fn(raw, edges):
        lengths, middles = edges[:, 1:] - edges[:, :-1], (edges[:, 1:] + edges[:, :-1]) / 2
        thickness = F.softplus(raw[..., 3] - 1) * lengths
        before = torch.cat((torch.zeros_like(thickness[:, :1]), thickness[:, :-1].cumsum(-1)), -1)
        weights = (1 - torch.exp(-thickness)) * torch.exp(-before)
        colour = (weights[..., None] * raw[..., :3].sigmoid()).sum(-2) + (1 - weights.sum(-1, keepdim=True))
        moments = weights * middles
        between = 2 * (moments * weights.cumsum(-1) - weights * moments.cumsum(-1)).sum(-1)
        return colour, moments.sum(-1), between + (weights**2 * lengths).sum(-1) / 3

    rays = 8192 // scale
    return fn, (leaf(rays, 96, 4), (2 + 4 * torch.rand(rays, 97)).sort(-1).values)


@workload("field", FIELD)
def spherical_harmonic_colour(scale=1):
    """View-dependent colour from spherical harmonics up to degree two."""

    def fn(sh, positions, camera):
        direction = positions - camera
        direction = direction / direction.norm(dim=1, keepdim=True)
        x, y, z = direction[:, 0:1], direction[:, 1:2], direction[:, 2:3]
        colour = 0.28209479 * sh[:, 0] + 0.48860251 * (-y * sh[:, 1] + z * sh[:, 2] - x * sh[:, 3])
        colour = (
            colour
            + 1.09254843 * (x * y * sh[:, 4] - y * z * sh[:, 5] - x * z * sh[:, 7])
            + 0.31539157 * (2 * z * z - x * x - y * y) * sh[:, 6]
            + 0.54627422 * (x * x - y * y) * sh[:, 8]
        )
        return torch.clamp_min(colour + 0.5, 0.0)

    points = 131072 // scale
    return fn, (leaf(points, 9, 3, std=0.25), leaf(points, 3), torch.tensor([0.5, 1.0, -6.0]))


@workload("field", FIELD)
def splat_projection(scale=1):
    """Project 3D Gaussians in camera space to screen positions and inverse 2D covariances."""

    def fn(means, quaternions, log_scales):
        w, x, y, z = F.normalize(quaternions, dim=-1).unbind(-1)
        rows = (
            (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
            (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
            (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
        )
        axes = torch.stack([torch.stack(row, -1) for row in rows], -2) * log_scales.exp()[:, None, :]
        covariance = axes @ axes.transpose(1, 2)
        tx, ty, tz = means.unbind(-1)
        focal, zero = 500.0, torch.zeros_like(tz)
        jacobian = torch.stack((focal / tz, zero, -focal * tx / tz**2, zero, focal / tz, -focal * ty / tz**2), -1)
        jacobian = jacobian.view(-1, 2, 3)
        flat = jacobian @ covariance @ jacobian.transpose(1, 2)
        a, b, c = flat[:, 0, 0] + 0.3, flat[:, 0, 1], flat[:, 1, 1] + 0.3
        conic = torch.stack((c, -b, a), -1) / (a * c - b * b)[:, None]
        return focal * means[:, :2] / tz[:, None], conic

    points = 131072 // scale
    means = torch.rand(points, 3) * 2 + torch.tensor([-1.0, -1.0, 3.0])
    log_scales = 0.4 * torch.randn(points, 3) - 4.5
    return fn, (means.requires_grad_(), leaf(points, 4), log_scales.requires_grad_())


# reinforcement learning


@workload("field", FIELD)
def imagined_returns(scale=1):
    """Dreamer's actor loss: lambda returns over eight imagined steps, from values predicted as symlog bins."""

    def fn(value_logits, reward, continue_logits, bins):
        mean = (value_logits.softmax(-1) * bins).sum(-1)
        value = torch.sign(mean) * torch.expm1(mean.abs())
        discount = 0.997 * continue_logits.sigmoid()
        returns = [value[-1]]
        for t in reversed(range(len(reward))):
            returns.append(reward[t] + discount[t] * (0.05 * value[t + 1] + 0.95 * returns[-1]))
        returns = torch.stack(returns[:0:-1])
        weight = torch.cumprod(torch.cat((torch.ones_like(discount[:1]), discount[:-1])), 0).detach()
        return -(weight * (returns - value[:-1].detach())).mean(0)

    starts = 8192 // scale
    return fn, (leaf(9, starts, 63), leaf(8, starts), leaf(8, starts), torch.linspace(-5, 5, 63))


@workload("field", FIELD)
def clipped_policy_loss(scale=1):
    """PPO with masked discrete actions, a clipped value loss and an entropy bonus."""

    def fn(logits, value, legal, action, old_log_prob, old_value, returns):
        log_probs = F.log_softmax(logits.masked_fill(~legal, -1e8), dim=-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        ratio = (log_probs.gather(1, action[:, None]).squeeze(1) - old_log_prob).exp()
        advantage = returns - old_value
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        policy_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        clipped = old_value + (value - old_value).clamp(-0.2, 0.2)
        value_loss = torch.max((value - returns) ** 2, (clipped - returns) ** 2).mean()
        return policy_loss + 0.25 * value_loss - 0.01 * entropy.mean()

    steps = 65536 // scale
    logits, value, action = leaf(steps, 48), leaf(steps), torch.randint(48, (steps,))
    legal = (torch.rand(steps, 48) < 0.8) | (torch.arange(48) == action[:, None])
    log_probs = logits.detach().masked_fill(~legal, -1e8).log_softmax(-1)
    old_log_prob = log_probs.gather(1, action[:, None])[:, 0] + 0.15 * torch.randn(steps)
    return fn, (
        logits,
        value,
        legal,
        action,
        old_log_prob,
        value.detach() + 0.2 * torch.randn(steps),
        torch.randn(steps),
    )


@workload("field", FIELD)
def quantile_huber_loss(scale=1):
    """IQN's regression of every predicted quantile on every target sample."""

    def fn(quantiles, tau, action, next_quantiles, reward):
        chosen = quantiles.gather(2, action[:, None, None].expand(-1, quantiles.shape[1], 1))
        error = (reward[:, None] + 0.99 * next_quantiles)[:, None, :] - chosen
        huber = torch.where(error.abs() <= 1, 0.5 * error.pow(2), error.abs() - 0.5)
        weight = (tau[:, :, None] - (error.detach() < 0).to(error.dtype)).abs()
        return (weight * huber).sum(1).mean(1).mean()

    batch = 1024 // scale
    targets = torch.randn(batch, 48), torch.randn(batch)
    return fn, (leaf(batch, 48, 6), torch.rand(batch, 48), torch.randint(6, (batch,)), *targets)


# physics


@workload("field", FIELD)
def lattice_boltzmann(scale=1):
    """One D2Q9 step: collide, bounce back from obstacles and stream."""
    moves = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    opposite = [0, 3, 4, 1, 2, 7, 8, 5, 6]

    def fn(f, omega, solid, cx, cy, weights):
        density = f.sum(1, keepdim=True)
        ux, uy = (f * cx).sum(1, keepdim=True) / density, (f * cy).sum(1, keepdim=True) / density
        along = cx * ux + cy * uy
        equilibrium = weights * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * (ux**2 + uy**2))
        f = torch.where(solid, f[:, opposite], f + omega * (equilibrium - f))
        return torch.stack([torch.roll(f[:, i], move, (-1, -2)) for i, move in enumerate(moves)], 1)

    cx, cy = (torch.tensor(part, dtype=torch.float32).view(9, 1, 1) for part in zip(*moves, strict=True))
    weights = torch.tensor([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4).view(9, 1, 1)
    f = (weights * (0.8 + 0.4 * torch.rand(64 // scale, 9, 48, 64))).requires_grad_()
    return fn, (f, (1 + 0.5 * torch.rand(48, 64)).requires_grad_(), torch.rand(48, 64) < 0.1, cx, cy, weights)


@workload("field", FIELD)
def weno_advection(scale=1):
    """One step of periodic advection with fifth-order WENO reconstruction."""

    def fn(u, speed):
        a, b, c, d, e = (torch.roll(u, shift, -1) for shift in (2, 1, 0, -1, -2))
        rough0 = 13 / 12 * (a - 2 * b + c) ** 2 + 0.25 * (a - 4 * b + 3 * c) ** 2
        rough1 = 13 / 12 * (b - 2 * c + d) ** 2 + 0.25 * (b - d) ** 2
        rough2 = 13 / 12 * (c - 2 * d + e) ** 2 + 0.25 * (3 * c - 4 * d + e) ** 2
        w0, w1, w2 = 0.1 / (rough0 + 1e-6) ** 2, 0.6 / (rough1 + 1e-6) ** 2, 0.3 / (rough2 + 1e-6) ** 2
        face = w0 * (2 * a - 7 * b + 11 * c) + w1 * (-b + 5 * c + 2 * d) + w2 * (2 * c + 5 * d - e)
        flux = speed * face / (6 * (w0 + w1 + w2))
        return u - 0.4 * (flux - torch.roll(flux, 1, -1))

    return fn, (leaf(512 // scale, 1024), (0.5 + 0.5 * torch.rand(1024)).requires_grad_())


@workload("field", FIELD)
def neo_hookean_energy(scale=1):
    """The elastic energy of a tetrahedral mesh."""

    def fn(vertices, stiffness, tetrahedra, rest_inverse, volume):
        corners = vertices[tetrahedra]
        deformation = (corners[:, 1:] - corners[:, :1]).transpose(1, 2) @ rest_inverse
        a, b, c = deformation.unbind(-1)
        determinant = (a * torch.linalg.cross(b, c)).sum(-1)
        stretch = deformation.square().sum((1, 2))
        mu, lam = stiffness.exp().unbind(-1)
        density = mu / 2 * (stretch - 3) - mu * (determinant - 1) + lam / 2 * (determinant - 1) ** 2
        return (volume * density).sum()

    count, cells = 32768 // scale, 131072 // scale
    tetrahedra = (torch.randint(count, (cells, 1)) + torch.tensor([0, 1, 32, 257])) % count
    rest_inverse = torch.eye(3) + 0.1 * torch.randn(cells, 3, 3)
    return fn, (leaf(count, 3, std=0.5), leaf(cells, 2, std=0.2), tetrahedra, rest_inverse, torch.rand(cells))


# language models


@workload("field", FIELD)
def token_shift_gate(scale=1):
    """RWKV's mix of each token with the one before, then its squared ReLU under a sigmoid gate."""

    def fn(x, weight, bias, mix_key, mix_gate):
        h = F.layer_norm(x, x.shape[-1:], weight, bias)
        change = F.pad(h, (0, 0, 1, -1)) - h
        key, gate = h + change * mix_key, h + change * mix_gate
        return x + torch.sigmoid(gate) * torch.relu(key) ** 2

    mixes = (torch.rand(1, 1, 512).requires_grad_() for _ in range(2))
    return fn, (leaf(64 // scale, 96, 512), leaf(512), leaf(512), *mixes)


@workload("field", FIELD)
def mamba_chunk(scale=1):
    """Mamba's recurrence over a chunk of eight tokens."""

    def fn(x, dt, a_log, b, c, skip, gate, state):
        dt = F.softplus(dt - 2)
        decay = torch.exp(dt[..., None] * -a_log.exp())
        drive = dt[..., None] * b[:, :, None, :] * x[..., None]
        outputs = []
        for t in range(x.shape[1]):
            state = decay[:, t] * state + drive[:, t]
            outputs.append((state * c[:, t, None, :]).sum(-1))
        return (torch.stack(outputs, 1) + x * skip) * F.silu(gate), state

    batch = 64 // scale
    x, dt, gate = (leaf(batch, 8, 192) for _ in range(3))
    b, c = leaf(batch, 8, 16), leaf(batch, 8, 16)
    return fn, (x, dt, leaf(192, 16, std=0.5), b, c, leaf(192), gate, leaf(batch, 192, 16))


@workload("field", FIELD)
def hyper_connections(scale=1):
    """Mix four residual streams by a per-token matrix that Sinkhorn steps make doubly stochastic."""

    def fn(streams, branch, mix_logits, write_logits):
        mix = mix_logits.softmax(-1)
        for _ in range(4):
            mix = mix / (mix.sum(-2, keepdim=True) + 1e-6)
            mix = mix / (mix.sum(-1, keepdim=True) + 1e-6)
        written = 2 * write_logits.sigmoid().unsqueeze(-1) * branch.unsqueeze(-2)
        return torch.einsum("tij,tjd->tid", mix, streams) + written

    tokens = 4096 // scale
    return fn, (leaf(tokens, 4, 256), leaf(tokens, 256), leaf(tokens, 4, 4), leaf(tokens, 4))
