"""Random programs whose outputs feed each other and that hook their tensors, under random ways of looking at gradients.

`python -m tests.fuzz.observers FIRST LAST` tries a range of seeds.
"""

import random
import sys

import torch
import torch.nn.functional as F

import tgrad


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1.5)
    backward = staticmethod(lambda ctx, g: g.tanh())


UNARY = ["{}.sin()", "{}.cos()", "{}.tanh()", "{}.sigmoid()", "({} * 0.3).exp()", "{}.relu()", "-{}", "{}.clone()"]
UNARY += ["{} * 1", "{} + 0", "{}.t()", "{}.t().t()", "{}[:]", "{}.view_as(x)", "{}.flip(0)", "{}.cumsum(0)"]
UNARY += ["{}.softmax(1)", "{0} - {0}.mean(0)", "F.layer_norm({}, x.shape[1:])", "Clipped.apply({})", "{}.sort(0)[0]"]
UNARY += ["{0}.detach() * {0}", "{}.round()", "F.silu({})", "torch.cat({}.chunk(2)[::-1])", "torch.fft.fft({}).real"]
BINARY = ["{} + {}", "{} * {}", "{} - {}", "{} @ {} * 0.3", "torch.where({0} > 0.1, {0}, {1})", "hooked({}, {})"]
HOOKS = ["lambda g: g.tanh()", "lambda g: g * 2", "lambda g: log.append(({at}, g.clone()))", "lambda g: g * mask"]


def source(rng):
    names, lines = ["x", "w", "u"], ["mask = (x > 0) * 1.0"]
    for at in range(rng.randint(2, 9)):
        operands = [rng.choice(names[-4:] if rng.random() < 0.7 else names) for _ in range(2)]
        lines.append(f"v{at} = " + rng.choice(rng.choice([UNARY, UNARY, BINARY])).format(*operands))
        names.append(f"v{at}")
        if rng.random() < 0.15:
            lines.append(f"{rng.choice(names[3:])}.register_hook({rng.choice(HOOKS).format(at=at)})")
        if rng.random() < 0.08:
            lines.append(f"{rng.choice(names[3:])}.{rng.choice(['mul_(0.5)', 'add_(w)', 'retain_grad()'])}")
    outputs = {names[-1], *rng.sample(names[3:], rng.randint(0, min(3, len(names) - 3)))}
    return "\n    ".join(["def fn(x, w, u):", *lines, f"return {', '.join(sorted(outputs))},"])


class Product(torch.nn.Module):
    def forward(self, a, b):
        return a.sin() * b


def _define(text, log):
    hooked = Product()
    hooked.register_full_backward_hook(lambda _, given, __: tuple(None if g is None else g.tanh() for g in given))
    scope = {"torch": torch, "F": F, "Clipped": Clipped, "hooked": hooked, "log": log}
    exec(compile(text, "<observers>", "exec"), scope)
    return scope["fn"]


def _observe(fn, log, seed, size):
    """All that one call and some backward passes show. It stops where eager's graph has been freed."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def draw():
        return torch.randn(size, size, dtype=torch.float64, generator=generator)

    leaves = [draw().requires_grad_() for _ in range(3)]
    outputs = fn(*(x * 1.1 if rng.random() < 0.2 else x for x in leaves))
    yield [y.detach().clone() for y in outputs]
    for at, y in enumerate(outputs):
        if (choice := rng.random()) < 0.15:
            y.retain_grad()
        elif choice < 0.3:
            y.register_hook(lambda g, at=at: None if g is None else log.append((-1 - at, g.clone())) or g.sin())
    for _ in range(2):
        log.clear()
        for y in outputs:
            y.grad = None
        loss = sum((y.sin() * draw()).sum() for y in rng.sample(outputs, rng.randint(1, len(outputs))))
        named, keep = rng.sample([*leaves, *outputs], rng.randint(1, 3)), rng.random() < 0.6
        keep |= (choice := rng.random()) >= 0.3  # a pass for some inputs only may free more than eager's
        if choice < 0.3:
            loss.backward(retain_graph=keep)
        elif choice < 0.4:
            loss.backward(inputs=named, retain_graph=keep)
        elif choice < 0.75:
            yield torch.autograd.grad(loss, named, retain_graph=keep, materialize_grads=True)
        else:
            first = torch.autograd.grad(loss, named, create_graph=True, materialize_grads=True)
            yield [g.detach() for g in first]
            penalty = loss + sum(g.square().sum() for g in first)
            yield torch.autograd.grad(penalty, leaves, retain_graph=keep, materialize_grads=True)
        # A pass for some inputs only may give an output its gradient where eager has no need to.
        is_whole = choice < 0.3
        kept = [*leaves, *(y for y in outputs if y.retains_grad and is_whole)]
        yield [torch.zeros_like(x) if x.grad is None else x.grad.detach().clone() for x in kept]
        seen = {at for at, g in log if g.any() and (is_whole or at >= 0)}
        yield {at: sum(g.detach() for key, g in log if key == at) for at in seen}


def check(seed, backend="interpreter", sizes=(4, 4, 4)):
    """Raises if tgrad differs from eager. Returns how many calls ran compiled."""
    text, logs = source(random.Random(seed)), ([], [])
    eager, jitted = _define(text, logs[0]), tgrad.jit(_define(text, logs[1]), backend=backend, strict=True)
    for call, size in enumerate(sizes):
        runs = [_observe(fn, log, 100 * seed + call, size) for fn, log in zip((eager, jitted), logs, strict=True)]
        logs[1].clear()
        while True:
            try:
                expected = next(runs[0])
            except (RuntimeError, StopIteration, TypeError, AttributeError):
                break
            try:
                torch.testing.assert_close(next(runs[1]), expected, rtol=1e-6, atol=1e-6, equal_nan=True)
            except tgrad.NotCompilable as error:
                if "bug" in str(error):
                    raise
                return 0
            except Exception as error:
                line = runs[0].gi_frame.f_lineno
                error.add_note(f"seed {seed}, call {call}, at line {line}:\n{text}")
                raise
    return tgrad.stats(jitted).compiled_calls


if __name__ == "__main__":
    compiled = 0
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            compiled += bool(check(number, sizes=(4, 4, 4) if number % 4 else (4, 6, 8)))
        except Exception as failure:
            print(number, repr(failure)[:300], *getattr(failure, "__notes__", ()), sep="\n")
    print(compiled, "programs compiled")
