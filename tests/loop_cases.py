"""Python loops as users write them. Each case gives a function and its arguments, for a number of rounds."""

import math

import torch
import torch.nn.functional as F
from torch import nn

CASES, RUNS = {}, {}


def case(runs):
    """`runs` is "kernel" or "host", for the loop of the forward pass."""

    def enter(make):
        CASES[make.__name__], RUNS[make.__name__] = make, runs
        return make

    return enter


def leaf(*shape, scale=1.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).requires_grad_()


@case("kernel")
def gated_sum(n):
    def fn(a, b, h):
        states = []
        for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=True):
            h = a_t.sigmoid() * h + b_t
            states.append(h)
        return torch.stack(states, 1)

    return fn, (leaf(3, n, 5), leaf(3, n, 5), leaf(3, 5))


@case("kernel")
def last_state_alone(n):
    def fn(x, w):
        h = torch.zeros_like(x[0])
        for t in range(n):
            h = torch.tanh(h * w + x[t])
        return h

    return fn, (leaf(n, 4, 6), leaf(6))


@case("kernel")
def states_and_the_last_one(n):
    def fn(x, w):
        h, states = torch.zeros_like(x[0]), []
        for x_t in x:
            h = torch.tanh(h * w + x_t)
            states.append(h[None])
        return torch.cat(states), h

    return fn, (leaf(n, 4, 6), leaf(6))


@case("kernel")
def discounted_returns(n):
    def fn(rewards, values, done):
        advantages, running = torch.zeros_like(rewards), 0
        for t in reversed(range(n)):
            alive = 1 - done[t].to(rewards.dtype)
            running = rewards[t] + 0.99 * values[t + 1] * alive - values[t] + 0.95 * alive * running
            advantages[t] = running
        return advantages

    return fn, (leaf(n, 7), leaf(n + 1, 7), torch.rand(n, 7) < 0.2)


@case("kernel")
def rows_that_read_the_row_before(n):
    def fn(x):
        out = torch.zeros_like(x)
        for t in range(1, n):
            out[t] = 0.9 * out[t - 1] + x[t]
        return out

    return fn, (leaf(n, 3, 4),)


@case("kernel")
def writes_along_an_inner_axis(n):
    def fn(x, decay):
        out, h = x.new_empty(x.shape), x.new_zeros(x.shape[0], x.shape[2])
        for t in range(n):
            h = decay.sigmoid() * h + x[:, t]
            out[:, t] = h.square()
        return out

    return fn, (leaf(2, n, 5), leaf(5))


@case("kernel")
def filter_along_the_last_axis(n):
    def fn(x, a, b):
        y1 = y2 = torch.zeros_like(x[..., 0])
        out = []
        for t in range(2, n + 2):
            y = b[0] * x[..., t] + b[1] * x[..., t - 1] + b[2] * x[..., t - 2] - a[0] * y1 - a[1] * y2
            y1, y2 = y, y1
            out.append(y)
        return torch.stack(out, -1)

    return fn, (leaf(2, 3, n + 2), leaf(2, scale=0.3), leaf(3))


@case("kernel")
def numbers_that_follow_the_index(n):
    def fn(x, w):
        for t in range(n):
            x = x + math.cos(0.3 * t) * torch.sin(w * x + t) / (t + 1)
        return x

    return fn, (leaf(9), leaf(9))


@case("kernel")
def selective_scan(n):
    def fn(x, delta, log_a, b, c):
        a, step = -log_a.exp(), F.softplus(delta)
        h, ys = x.new_zeros(x.shape[0], *a.shape), []
        for t in range(x.shape[1]):
            h = torch.exp(step[:, t, :, None] * a) * h + (step[:, t] * x[:, t])[..., None] * b[:, t, None]
            ys.append((h * c[:, t, None]).sum(-1))
        return torch.stack(ys, 1)

    return fn, (leaf(2, n, 64), leaf(2, n, 64), leaf(64, 16, scale=0.5), leaf(2, n, 16), leaf(2, n, 16))


@case("kernel")
def scan_with_einsum(n):
    def fn(decay, drive, c):
        h, ys = torch.zeros_like(decay[:, 0]), []
        for t in range(n):
            h = decay[:, t].sigmoid() * h + drive[:, t]
            ys.append(torch.einsum("bdn,bn->bd", h, c[:, t]))
        return torch.stack(ys, 1)

    return fn, (leaf(2, n, 6, 8), leaf(2, n, 6, 8), leaf(2, n, 8))


@case("kernel")
def delta_rule(n):
    def fn(q, k, v, beta):
        state, out = q.new_zeros(q.shape[0], q.shape[2], v.shape[2]), []
        for t in range(n):
            key = F.normalize(k[:, t], dim=-1)
            error = v[:, t] - (key[:, None] @ state).squeeze(1)
            state = state + beta[:, t, None, None].sigmoid() * key[:, :, None] * error[:, None]
            out.append((q[:, t, None] @ state).squeeze(1))
        return torch.stack(out, 1)

    return fn, (leaf(2, n, 6), leaf(2, n, 6), leaf(2, n, 5), leaf(2, n))


@case("kernel")
def lstm_of_linear_layers(n):
    def fn(x, w, u, bias, head):
        h = c = x.new_zeros(x.shape[1], u.shape[1])
        out = []
        for x_t in x:
            i, f, g, o = (F.linear(x_t, w, bias) + F.linear(h, u)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            out.append(F.linear(h, head))
        return torch.stack(out)

    return fn, (leaf(n, 3, 5), leaf(32, 5), leaf(32, 8, scale=0.3), leaf(32), leaf(6, 8))


@case("kernel")
def layer_norm_gru(n):
    def fn(x, u):
        h, states = x.new_zeros(x.shape[1], u.shape[0]), []
        for x_t in x:
            reset, update, new = F.layer_norm(x_t + h @ u, x_t.shape[-1:]).chunk(3, -1)
            h = torch.lerp(h, torch.tanh(reset.sigmoid() * new), update.sigmoid())
            states.append(h)
        return torch.stack(states)

    return fn, (leaf(n, 3, 18), leaf(6, 18, scale=0.3))


@case("kernel")
def loss_at_each_step(n):
    def fn(tokens, table, u, head):
        h, loss = table.new_zeros(tokens.shape[0], u.shape[0]), 0
        for t in range(n):
            h = torch.tanh(F.embedding(tokens[:, t], table) + h @ u)
            loss = loss + F.cross_entropy(h @ head, tokens[:, t + 1])
        return loss / n

    return fn, (torch.randint(11, (3, n + 1)), leaf(11, 6), leaf(6, 6, scale=0.3), leaf(6, 11))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        (v,) = ctx.saved_tensors
        return g / (1 + 5 * v.square()).square()


@case("kernel")
def spiking_neurons(n):
    def fn(current, leak):
        v, spikes = torch.zeros_like(current[0]), []
        for i in current:
            v = leak.sigmoid() * v + i
            spikes.append(Spike.apply(v - 1))
            v = v * (1 - spikes[-1].detach())
        return torch.stack(spikes)

    return fn, (leaf(n, 3, 7), leaf(7))


@case("kernel")
def forward_algorithm(n):
    def fn(emissions, transitions, mask):
        alpha = emissions[0]
        for t in range(1, n):
            new = torch.logsumexp(alpha[:, :, None] + transitions, 1) + emissions[t]
            alpha = torch.where(mask[t, :, None], new, alpha)
        return alpha.logsumexp(-1)

    return fn, (leaf(n, 3, 6), leaf(6, 6), torch.rand(n, 3) < 0.8)


@case("kernel")
def best_path(n):
    def fn(emissions, transitions):
        score, pointers = emissions[0], []
        for t in range(1, n):
            best, index = (score[:, :, None] + transitions).max(1)
            score = best + emissions[t]
            pointers.append(index)
        return score.square(), torch.stack(pointers)

    return fn, (leaf(n, 3, 6), leaf(6, 6))


@case("kernel")
def sinkhorn(n):
    def fn(cost):
        f = g = torch.zeros_like(cost[:, 0])
        for _ in range(n):
            f = -torch.logsumexp(g[:, None, :] - cost, 2)
            g = -torch.logsumexp(f[:, :, None] - cost, 1)
        return (f[:, :, None] + g[:, None, :] - cost).exp()

    return fn, (leaf(2, 5, 5),)


@case("kernel")
def lorenz(n):
    def fn(state, rho):
        path = [state]
        for _ in range(n):
            x, y, z = state.unbind(-1)
            state = state + 0.005 * torch.stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z], -1)
            path.append(state)
        return torch.stack(path)

    return fn, (leaf(6, 3), leaf())


@case("kernel")
def heat_equation(n):
    def fn(u):
        for _ in range(n):
            u = u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u.tanh())
        return u

    return fn, (leaf(6, 7),)


@case("kernel")
def updates_in_place(n):
    def fn(x, force):
        position, speed = x.clone(), torch.zeros_like(x)
        for t in range(n):
            speed += 0.1 * (force[t] - position)
            position += 0.1 * speed
        return position

    return fn, (leaf(8), leaf(n, 8))


@case("kernel")
def both_directions(n):
    def fn(x, w):
        passes = []
        for times in (range(n), reversed(range(n))):
            h, states = torch.zeros_like(x[0]), [None] * n
            for t in times:
                states[t] = h = torch.tanh(h * w + x[t])
            passes.append(torch.stack(states))
        return torch.cat(passes, -1)

    return fn, (leaf(n, 2, 4), leaf(4))


@case("kernel")
def steps_inside_steps(n):
    def fn(x, drive):
        seen = []
        for t in range(n):
            for _ in range(3):
                x = x + 0.1 * torch.sin(drive[t] - x)
            seen.append(x)
        return torch.stack(seen)

    return fn, (leaf(5), leaf(n, 5))


@case("kernel")
def every_other_round_differs(n):
    def fn(x, w):
        for t in range(2 * n):
            x = x.sin() * w if t % 2 else x + x.cos()
        return x

    return fn, (leaf(5), leaf(5))


@case("kernel")
def windows_of_an_input(n):
    def fn(x, w):
        h = torch.zeros_like(x[:, :3])
        for t in range(n):
            h = torch.tanh(h * w + x[:, 2 * t : 2 * t + 3])
        return h

    return fn, (leaf(4, 2 * n + 1), leaf(3))


@case("kernel")
def state_that_the_result_ignores_at_first(n):
    """The last `norm` has no gradient, and its slope is infinite."""

    def fn(x, gate):
        h, norm = torch.ones_like(x[0]), torch.ones_like(x[0])
        for t in range(n):
            h = 0.5 * h + norm * x[t]
            norm = (gate[t] * (1 + h.square())).sqrt()
        return h

    gate = torch.ones(n, 4, dtype=torch.float64)
    gate[-1] = 0
    return fn, (leaf(n, 4, scale=0.1), gate)


@case("kernel")
def derivative_inside(n):
    def fn(x, w):
        x = x.detach().requires_grad_()
        h = torch.zeros_like(x[0])
        for x_t in x:
            h = torch.tanh(h * w + x_t)
        return torch.autograd.grad(h.sum(), x, create_graph=True)[0].square().sum(0)

    return fn, (leaf(n, 3, 4), leaf(4))


@case("kernel")
def leapfrog_on_a_potential(n):
    def fn(q, p, w):
        for _ in range(n):
            q = q + 0.05 * p
            p = p - 0.05 * torch.autograd.grad((q * w).cos().sum(), q, create_graph=True)[0]
        return q, p

    return fn, (leaf(3, 4), leaf(3, 4), leaf(4))


@case("kernel")
def gru_cell(n):
    def fn(x, *weights):
        h, states = x.new_zeros(x.shape[1], 6), []
        for x_t in x:
            states.append(h := torch.gru_cell(x_t, h, *weights))
        return torch.stack(states)

    return fn, (leaf(n, 3, 5), *(p.detach().double().requires_grad_() for p in nn.GRUCell(5, 6).parameters()))


@case("host")
def wide_recurrent_layer(n):
    def fn(x, w, u):
        h, states = x.new_zeros(x.shape[1], u.shape[0]), []
        for x_t in x:
            states.append(h := torch.tanh(x_t @ w + h @ u))
        return torch.stack(states)

    return fn, (leaf(n, 3, 5), leaf(5, 200), leaf(200, 200, scale=0.05))


@case("host")
def convolution_in_each_step(n):
    def fn(u, kernel):
        for _ in range(n):
            u = u + 0.1 * F.conv2d(u.tanh(), kernel, padding=1)
        return u

    return fn, (leaf(2, 3, 5, 5), leaf(3, 3, 3, 3, scale=0.3))


@case("host")
def kalman_filter(n):
    def fn(observed, a):
        eye = torch.eye(5, dtype=a.dtype, device=a.device)
        mean, covariance, means = observed[0] * 0, eye, []
        for y in observed:
            mean, covariance = a @ mean, a @ covariance @ a.T + eye
            gain = covariance @ torch.linalg.inv(covariance + eye)
            mean, covariance = mean + gain @ (y - mean), covariance - gain @ covariance
            means.append(mean)
        return torch.stack(means)

    return fn, (leaf(n, 5), leaf(5, 5, scale=0.3))


@case("host")
def messages_along_edges(n):
    def fn(x, source, target):
        for _ in range(n):
            x = 0.5 * x + torch.zeros_like(x).index_add(0, target, x[source].tanh())
        return x

    return fn, (leaf(7, 3), torch.randint(7, (12,)), torch.randint(7, (12,)))


@case("kernel")
def layers_with_their_own_weights(n):
    def fn(x, *weights):
        for w in weights:
            x = x + 0.1 * torch.tanh(x @ w)
        return x

    return fn, (leaf(3, 6), *(leaf(6, 6) for _ in range(3 * n)))
