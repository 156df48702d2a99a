"""A custom Function or op keeps its own backward. Most backwards here are wrong on purpose, to show that they ran."""

import inspect
import types

import numpy as np
import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.scenarios import assert_same_story, assert_same_story_eagerly, data, grad, orders


def function(forward, backward, **others):
    methods = {"forward": forward, "backward": backward, **others}
    return type("Custom", (Function,), {name: staticmethod(method) for name, method in methods.items()})


def saving(ctx, result, *tensors):
    ctx.save_for_backward(*tensors)
    return result


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        return saving(ctx, x**3, x)

    @staticmethod
    def backward(ctx, g):
        return g * 5 * ctx.saved_tensors[0] ** 2


class Exp(Function):
    @staticmethod
    def forward(x, scale=2.0):
        return (x * scale).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * ctx.scale * 3, None


class Mixed(Function):
    """Outputs of every kind: differentiable, marked, integer, passed through, and no tensor at all."""

    @staticmethod
    def forward(ctx, name, x, w):
        marked = x.cos()
        ctx.mark_non_differentiable(marked)
        return saving(ctx, (x * w, marked, x.argmax(), name, None, w, x.sin()), x, w, marked)

    @staticmethod
    def backward(ctx, product, marked, position, name, nothing, passed, sine):
        x, w, cosine = ctx.saved_tensors
        by_w = product * x + 7 * passed if ctx.needs_input_grad[2] else None
        return None, product * w + 2 * sine * cosine + marked, by_w


class MarksItsInput(Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.mark_non_differentiable(w)
        return saving(ctx, (x * w, w), x)

    @staticmethod
    def backward(ctx, g, _):
        return g * 3, g * ctx.saved_tensors[0]


class Optional(Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.set_materialize_grads(False)
        return saving(ctx, (x * 2, w.exp()), x, w, x + w)

    @staticmethod
    def backward(ctx, first, second):
        x, w, total = ctx.saved_tensors
        if first is None:
            return None, second * w.cos()
        return (first * total, None) if second is None else (first * x, second * 4)


class Dirty(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        return saving(ctx, x, x)

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


class Shift(Function):
    """Its backward applies it again, without end."""

    @staticmethod
    def forward(ctx, x, by):
        ctx.by = by
        return x.roll(by, 0)

    @staticmethod
    def backward(ctx, g):
        return 2 * Shift.apply(g, -ctx.by), None


class Recomputing(Function):
    @staticmethod
    def forward(ctx, x):
        return saving(ctx, x.sin(), x)

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.tanh(), x, g, create_graph=True)[0]


def masked_copy(ctx, g):
    g = g.clone()
    g[ctx.saved_tensors[0] < 0] = 0
    return g


Reverse = function(lambda ctx, x: x, lambda ctx, g: -g)
ReverseView = function(lambda ctx, x: x.view_as(x), lambda ctx, g: -g)
Transposed = function(lambda ctx, x: x.t(), lambda ctx, g: 3 * g.t())
SavedView = function(lambda ctx, x: saving(ctx, y := x.exp().t(), y), lambda ctx, g: 2 * (g * ctx.saved_tensors[0]).t())
SavedPassThrough = function(lambda ctx, x: saving(ctx, x, x), lambda ctx, g: g * ctx.saved_tensors[0])
SavedViewOfInput = function(lambda ctx, x: saving(ctx, y := x[:], y), lambda ctx, g: g * ctx.saved_tensors[0])
Twice = function(lambda ctx, x: (y := x.exp(), y), lambda ctx, a, b: a + 10 * b)
Halves = function(lambda ctx, x: tuple(x.exp().chunk(2)), lambda ctx, a, b: torch.cat((2 * a, 3 * b)))
Round = function(lambda ctx, x: x.round(), lambda ctx, g: g.clamp(-0.3, 0.3))
Constant = function(lambda ctx, x: x * 2, lambda ctx, g: torch.ones(g.shape, dtype=torch.float32))
Gap = function(lambda ctx, *xs: 4 * xs[0] - xs[1], lambda ctx, g: (g * 5, -g))
Intermediate = function(lambda ctx, x: saving(ctx, x.sin(), x.cos()), lambda ctx, g: g * ctx.saved_tensors[0])
Nested = function(lambda ctx, x: saving(ctx, Cube.apply(x), x), lambda ctx, g: Cube.apply(g * ctx.saved_tensors[0]))
Masked = function(lambda ctx, x: saving(ctx, x.relu(), x), masked_copy)
Blocked = function(lambda ctx, x, w: x * w, lambda ctx, g: (None, 2 * g))
Conjugate = function(lambda ctx, z: saving(ctx, z * z, z), lambda ctx, g: g * 3j * ctx.saved_tensors[0].conj())
LibraryInside = function(
    lambda ctx, x: saving(ctx, x.exp(), x), lambda ctx, g: g * torch.special.i0(ctx.saved_tensors[0].sin()).cumsum(0)
)


class Capturing(Function):
    @staticmethod
    def forward(ctx, x, held):
        ctx.held = held
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g @ ctx.held[0], None


def dirty_with_a_view(x, w):
    y = x * w
    row = y[0]
    Dirty.apply(y)
    return y, row * 2


def under_no_grad(x, w):
    with torch.no_grad():
        frozen = Cube.apply(x)
    return frozen * Cube.apply(w)


CASES = {
    "saves_input": lambda x, w: Cube.apply(x * w).sin(),
    "setup_context": lambda x, w: Exp.apply(x.sin() * w, 0.5) + Exp.apply(w.cos()),
    "mixed_outputs": lambda x, w: [y for y in Mixed.apply("name", x, w * x) if isinstance(y, torch.Tensor)],
    "unused_outputs": lambda x, w: Mixed.apply("name", x, w.detach() * x.detach())[6],
    "marks_its_input": lambda x, w: (*MarksItsInput.apply(x, y := w * x), y.sin()),
    "optional_both": lambda x, w: Optional.apply(x, w * x),
    "optional_first": lambda x, w: Optional.apply(x, w * x)[0],
    "optional_second": lambda x, w: Optional.apply(x, w * x)[1],
    "dirty": dirty_with_a_view,
    "endless": lambda x, w: Shift.apply(x * w, 1).sin(),
    "pass_through": lambda x, w: Reverse.apply(x) * x + ReverseView.apply(x * w).sin(),
    "view": lambda x, w: Transposed.apply(y := x * w).t() * y,
    "saved_view": lambda x, w: SavedView.apply(x * w).sin(),
    "saved_pass_through": lambda x, w: SavedPassThrough.apply(x) * w,
    "saved_view_of_input": lambda x, w: SavedViewOfInput.apply(y := x * w) * y,
    "same_output_twice": lambda x, w: torch.mul(*Twice.apply(x * w)),
    "views_of_one_result": lambda x, w: torch.mul(*Halves.apply(x * w)),
    "same_input_twice": lambda x, w: Gap.apply(x, x) * w,
    "broadcast": lambda x, w: Gap.apply(x, w).sin(),
    "saved_intermediate": lambda x, w: Intermediate.apply(x * w),
    "nested": lambda x, w: Nested.apply(x.sin() * w.sin()),
    "writes_to_a_copy": lambda x, w: Masked.apply(x * w),
    "no_gradient": lambda x, w: Blocked.apply(x, x.detach() * w) * w,
    "complex": lambda x, w: Conjugate.apply(torch.complex(x, x * w)).abs(),
    "library_in_backward": lambda x, w: LibraryInside.apply(x.sin() * w),
    "captures_library_results": lambda x, w: Capturing.apply(x, [torch.linalg.inv(torch.linalg.matrix_exp(w.diag()))]),
    "under_no_grad": under_no_grad,
    "inner_gradient": lambda x, w: grad(Exp.apply(Cube.apply(x.sin() * w.sin()), 0.1), x, create_graph=True),
}  # fmt: skip


def story_of(fn, order=2, device="cpu"):
    def story(jit):
        jitted, found = jit(fn), []
        for _ in range(2):
            inputs = data(2, 3, device=device), data(3, device=device)
            found.append(orders(jitted(*inputs), inputs, order))
        return found

    return story


@pytest.mark.parametrize("name", CASES)
def test_keeps_its_backward_to_third_order(name):
    assert_same_story(story_of(CASES[name], order=3))


def test_fuses_with_its_neighbours(backend, device):
    assert_same_story(story_of(CASES["saves_input"], device=device), backend)


def test_view_that_is_returned():
    assert_same_story(story_of(lambda x, w: (Reverse.apply(x), Transposed.apply(x * w))))


@pytest.mark.parametrize("custom", [Recomputing, Round, Constant])
def test_backwards_that_only_serve_the_first_order(custom):
    assert_same_story(story_of(lambda x, w: custom.apply(x * w) * x, order=1))


def test_optional_cotangents_chosen_after_the_call():
    def story(jit):
        x, w = data(3), data(3)
        outputs = jit(lambda x, w: Optional.apply(x.sin(), w.sin()))(x, w)
        return [grad(grad(y, (x, w), create_graph=True), (x, w), retain_graph=True) for y in (*outputs, outputs)]

    assert_same_story(story)


def test_endless_backward_names_its_limit():
    x = data(3)
    y = tgrad.jit(lambda x: Shift.apply(x, 1).sin(), backend="interpreter", strict=True)(x)
    with pytest.raises(RuntimeError, match="to order 4 only"):
        orders(y, x, 6)


class Once(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        return saving(ctx, x @ x.t(), x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @once_differentiable
    def backward(ctx, g):
        return g @ ctx.saved_tensors[0]


def test_once_differentiable_fails_only_when_differentiated_twice():
    assert_same_story(story_of(lambda x, w: Once.apply(x * w), order=1))
    x = data(2, 3)
    (gradient,) = grad(tgrad.jit(lambda x: Once.apply(x), backend="interpreter", strict=True)(x), x, create_graph=True)
    torch.testing.assert_close(gradient, grad(Once.apply(x), x)[0])
    with pytest.raises(RuntimeError, match="once_differentiable"):
        gradient.sum().backward()


class UnderAutocast(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return saving(ctx, x @ x.t(), x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, g):
        return g @ ctx.saved_tensors[0]


@pytest.mark.parametrize("custom", [Once, UnderAutocast])
def test_custom_fwd_and_bwd_under_autocast(custom):
    def story(jit):
        x = torch.randn(2, 3, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            y = jit(lambda x: custom.apply(x * 2))(x)
        return y, grad(y, x)

    assert_same_story(story)


def numpy_sine(x, slope=False):
    return torch.from_numpy((np.cos if slope else np.sin)(x.detach().numpy()))


def in_place_backward(ctx, g):
    return ctx.saved_tensors[0].mul_(g)


EAGER = {
    "numpy_forward": (function(lambda ctx, x: numpy_sine(x), lambda ctx, g: 2 * g), "numpy"),
    "numpy_backward": (function(lambda ctx, x: x * 2, lambda ctx, g: numpy_sine(g, True)), "numpy"),
    "reads_values": (function(lambda ctx, x: x * 2, lambda ctx, g: g / g.detach().norm().item()), "reads values"),
    "size_from_values": (function(lambda ctx, x: x * 2, lambda ctx, g: g * g[g > 0].sum()), "whose size depends"),
    "random_backward": (function(lambda ctx, x: x * 2, lambda ctx, g: g + torch.randn_like(g)), "random numbers"),
    "overwrites_saved": (function(lambda ctx, x: saving(ctx, x * 2, x.cos()), in_place_backward), "did not create"),
}  # fmt: skip


@pytest.mark.parametrize("name", EAGER)
def test_runs_eagerly_and_right(name):
    custom, because = EAGER[name]
    assert_same_story_eagerly(story_of(lambda x, w: custom.apply(x * w).sin(), order=1), because)


@pytest.mark.parametrize(
    ("fn", "because"),
    [
        (lambda x, w: Dirty.apply((x * w)[0]), "view in place"),
        (lambda x, w: checkpoint(Cube.apply, x * w, use_reentrant=False), "under a checkpoint"),
    ],
)
def test_applications_that_run_eagerly(fn, because):
    assert_same_story_eagerly(story_of(fn), because)


def test_applied_from_c_code():
    """It compiles in the releases of torch whose `apply` is written in Python, and otherwise runs eagerly."""
    story = story_of(lambda x, w: list(map(Cube.apply, (x, w))))
    if inspect.ismethod(Cube.apply):
        assert_same_story(story)
    else:
        assert_same_story_eagerly(story, "from C code")


def test_backward_with_an_effect_has_it_once_per_backward_pass():
    def story(jit):
        seen, count = [], 0

        class Logged(Function):
            calls = 0
            forward = staticmethod(lambda ctx, x: x * 2)

            @staticmethod
            def backward(ctx, g):
                nonlocal count
                seen.append(g)
                count, Logged.calls = count + 1, Logged.calls + 1
                return g

        return story_of(lambda x, w: Logged.apply(x * w), order=1)(jit), seen, count, Logged.calls

    assert_same_story_eagerly(story, "changes Python state")


def test_state_that_backward_reads_is_guarded():
    def story(jit):
        settings, x, found = {"scale": 2}, data(3), []
        custom = function(lambda ctx, x: x.clone(), lambda ctx, g: g * settings["scale"])
        fn = jit(lambda x: custom.apply(x))
        for settings["scale"] in (2, 5):
            found.append(grad(fn(x), x))
        return found

    assert_same_story(story)


class Scaled(Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owners = [owner]
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.owners[0].strength, None


def test_each_owner_of_a_shared_trace_is_checked_for_itself():
    fn = tgrad.jit(lambda x, owner: Scaled.apply(x, owner) * owner.gain, backend="interpreter", strict=True)
    x, owners = data(3), [types.SimpleNamespace(strength=2.0, gain=3.0) for _ in range(2)]
    first, second = (fn(x, owner) for owner in owners)
    owners[0].gain, owners[1].strength = 4.0, 5.0  # the backward reads only the second of these
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [6, 6, 6]
    with pytest.raises(RuntimeError, match=r"Scaled\.backward .*strength changed from 2\.0 to 5\.0"):
        second.sum().backward()
    assert (tgrad.stats(fn).traces, tgrad.stats(fn).compiled_calls) == (1, 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda o: o.strength.fill_(5),
        lambda o: setattr(o, "strength", o.strength * 5),
        lambda o: setattr(o.strength, "data", o.strength * 5),
    ],
)
def test_tensor_that_backward_reads_and_is_changed_after_the_forward_pass_is_named(change):
    owner = types.SimpleNamespace(strength=torch.tensor(2.0))
    y = tgrad.jit(lambda x: Scaled.apply(x, owner), backend="interpreter", strict=True)(data(3))
    change(owner)
    with pytest.raises(RuntimeError, match="a tensor that it did not save was replaced or changed in place"):
        y.sum().backward()


def test_ordinary_changes_to_a_module_that_backward_reads_raise_no_alarm():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.gain = torch.nn.BatchNorm1d(3).double(), torch.nn.Parameter(data(3))
            self.register_buffer("strength", torch.ones(3, dtype=torch.float64))

        def forward(self, x):
            return Scaled.apply(self.norm(x), self) * self.gain

    def averaged(layer, x):
        layer.strength.lerp_(x.detach().abs().mean(0), 0.1)
        return layer(x)

    def story(jit):
        layer, x = Layer(), data(4, 3)
        first = grad(jit(averaged)(layer, x), x)
        fn = jit(layer)
        outputs = [fn(x), fn(x * 2)]
        layer.requires_grad_(False)
        return first, grad(outputs, x)

    assert_same_story(story)


def test_tensor_that_backward_reads_is_read_when_it_runs():
    def story(jit):
        owner, x = types.SimpleNamespace(strength=torch.tensor(2.0, dtype=torch.float64)), data(3)
        y = jit(lambda x: Scaled.apply(x, owner).sin())(x)
        owner.strength.data.fill_(5)
        return grad(y, x)

    assert_same_story(story)


@pytest.mark.parametrize("change", [lambda o: o.strength.mul_(5), lambda o: setattr(o, "strength", 5.0)])
def test_what_backward_reads_is_changed_later_in_the_call(change):
    def fn(x, w):
        owner = types.SimpleNamespace(strength=w.detach() + 1)
        y = Scaled.apply(x, owner)
        change(owner)
        return y * w

    assert_same_story_eagerly(story_of(fn, order=1), "changes something that Scaled.backward reads")


ASKS = {
    "grad_mode": lambda ctx, g: g * ctx.saved_tensors[0] if torch.is_grad_enabled() else g.clamp(-0.1, 0.1),
    "flag_of_the_cotangent": lambda ctx, g: g * 2 if g.requires_grad else g * ctx.saved_tensors[0].cos(),
}


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("name", ASKS)
def test_backward_that_asks_whether_it_is_differentiated(name, order):
    custom = function(lambda ctx, x: saving(ctx, x.exp(), x), ASKS[name])
    assert_same_story(story_of(lambda x, w: custom.apply(x * w).sin(), order))


def test_backward_that_is_not_linear_sees_whole_cotangents_at_every_order():
    assert_same_story(story_of(lambda x, w: (Round.apply(x * w * 4) * x).sin() * w, order=3))


@torch.library.custom_op("tgrad_tests::sine", mutates_args=())
def sine(x: torch.Tensor, scale: float) -> torch.Tensor:
    return numpy_sine(x) * scale


sine.register_autograd(
    lambda ctx, g: (3 * g * ctx.saved_tensors[0].cos() * sine(ctx.saved_tensors[1], 1.0), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output),
)


@torch.library.custom_op("tgrad_tests::products", mutates_args=())
def products(xs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [xs[0] * xs[1], xs[0] * 2]


products.register_autograd(lambda ctx, gs: [gs[0] + 3 * gs[1], 5 * gs[0]])


@torch.library.custom_op("tgrad_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.numpy()[:] *= 2


def doubled(x, w):
    double_(y := x.detach() + 1)
    return y * w


LIBRARY = torch.library.Library("tgrad_tests", "FRAGMENT")
LIBRARY.define("compound(Tensor x, Tensor w) -> Tensor")
LIBRARY.impl("compound", lambda x, w: sine(x * w, 2.0).tanh() + Cube.apply(w), "CompositeImplicitAutograd")

compound = torch.ops.tgrad_tests.compound.default

OPS = {
    "register_autograd": lambda x, w: sine(x * w, 2.0) * x,
    "tensor_lists": lambda x, w: products([x, x * w]),
    "mutating": doubled,
    "compound": lambda x, w: compound(x, w) * 2,
}


@pytest.mark.parametrize("name", OPS)
def test_library_ops(name):
    assert_same_story(story_of(OPS[name]))
