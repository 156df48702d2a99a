"""The lines that programs are made of. Each function takes a builder and a recent value, and writes a line or a few.

They keep to what eager defines: indices in range, no integer division by zero, no overlap within one write.
"""

import contextlib
import math

import torch

from tests.fuzz.builder import FLOATS, INTEGERS, Rejected, Varying
from tgrad.ir.strides import may_overlap

OPERATIONS = []


def weight(count):
    return lambda function: OPERATIONS.extend([function] * count) or function


def _resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


_ANY_UNARY = ["{} * 3", "{} + 1", "2 - {}", "-{}", "{}.abs()", "{}.clone()", "{}.contiguous()", "{}.clamp(-1, 2)"]
_ANY_UNARY += ["{}.detach()", "{} > 0", "{}.square()", "{}.relu()", "{}.sign()", "torch.full_like({}, 2)", "{}.tril()"]
_ANY_UNARY += ["{} * torch.tensor(1.5)", "{} + torch.arange(3).sum()"]  # on the CPU, wherever the operand is
_FLOAT_UNARY = ["{}.sin()", "{}.cos()", "{}.tanh()", "{}.sigmoid()", "{}.clamp(max=3).exp()", "{}.erf()", "{}.atan()"]
_FLOAT_UNARY += ["F.gelu({})", "F.silu({})", "F.softplus({})", "F.leaky_relu({}, 0.2)", "{} * 0.37", "{} / 4", "{} / 3"]
_FLOAT_UNARY += ["({}.abs() + 0.5).log()", "({}.square() + 0.1).rsqrt()", "({}.abs() + 1).sqrt()", "{}.abs().log1p()"]
_FLOAT_UNARY += ["({}.abs() + 1) ** 1.5", "{}.floor()", "{}.round()", "{}.nan_to_num(1, 2, -2)", "{}.isnan()"]
_INTEGER_UNARY = ["{} // 3", "{} % 3", "{}.fmod(-2)", "~{}", "{} & 5", "{} << 2", "{} >> 1", "{} ^ 3", "{} == 1"]
_BINARY = ["{} + {}", "{} * {}", "{} - {}"] * 4 + ["torch.maximum({}, {})", "torch.minimum({}, {})", "{} < {}"]
_BINARY += ["{} / ({}.abs() + 0.5)", "torch.where({0} > 0, {0}, {1})", "torch.where({1} > 0, {0}, 1)"]
_BINARY += ["{}.masked_fill({} > 0, 2)", "torch.add({}, {}, alpha=2)", "torch.logical_and({}, {})"]
_BINARY += ["({} > 0).int().mul(7) // ({} > 0).int().add(2)"]


@weight(8)
def unary(b, x):
    own = _FLOAT_UNARY if x.dtype.is_floating_point else _INTEGER_UNARY
    b.let(b.pick(own if b.chance(0.6) else _ANY_UNARY).format(x))


_WITH_NUMBER = [
    "{x} * {c}",
    "{c} - {x}",
    "{x} / ({c} * {c} + 1)",
    "{x}.clamp(max={c})",
    "{x} > {c}",
    "{x}.add({x}, alpha={c})",
]
_WITH_NUMBER += ["{x}.masked_fill({x} > 0, {c})", "torch.full_like({x}, {c})", "({x}.abs() + 1) ** ({c} % 3)"]


@weight(3)
def with_number(b, x):
    """Of a Python number, which may be an argument or come from a shape."""
    size = b.pick([b.size(), *x.shape])
    b.let(b.pick(_WITH_NUMBER).format(x=x, c=b.pick([b.scalar, b.scalar, size, f"({size} + 1) ** -0.5"])))


@weight(14)
def binary(b, x):
    b.let(b.pick(_BINARY).format(*b.shuffled([x, b.partner(x.shape, avoid=x)])))


@weight(2)
def select(b, x):
    """A size that comes from values. It stays within its line, and is often 0 or 1."""
    if any("chosen" in line for line in b.lines):  # each has three kinds of outcome, and they multiply
        raise Rejected
    uses = ["chosen.sin().sum()", f"{x} * len(chosen)", f"{x} + (chosen * 2).sum()", f"{x} * chosen.softmax(0).sum()"]
    uses += [f"torch.cat([{x}.flatten(), chosen]).mean()", f"{x} * torch.arange(len(chosen), device={x}.device).sum()"]
    mask = f"{x} > {b.pick([0, 2, 99, b.scalar])}"
    ways = [f"{x}[{mask}]", f"{x}.masked_select({mask})", f"{x}[torch.where({mask})]"]
    b.let(f"(lambda chosen: {b.pick(uses)})({b.pick(ways)})")


@weight(2)
def outer(b, x):
    axis = b.number(0, x.ndim)
    other = b.partner((*x.shape[:axis], b.size(), *x.shape[axis:]))
    b.let(b.pick(_BINARY[:3]).format(f"{x}.unsqueeze({axis})", other))


@weight(1)
def cast(b, x):
    dtype = b.pick(FLOATS + INTEGERS if b.is_mixed else [b.dtype, torch.int64, torch.bool])
    tame = ".nan_to_num().clamp(0, 99)" if x.dtype.is_floating_point and dtype in INTEGERS[:-1] else ""
    b.let(f"{x}{tame}.to({dtype})")


@weight(1)
def positions(b, x):
    axis = b.axis(x)
    line = f"torch.arange({x.shape[axis]}, device={x}.device).view({_resized((1,) * x.ndim, axis, -1)})"
    chosen = b.index(_resized(x.shape, axis, 1), x.shape[axis] + 1)
    b.let(b.pick([f"{x} + {line} % 3", f"{x} * ({line} == {chosen})", f"{x}.masked_fill({line} > {chosen}, 0)"]))


def _factors(b, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(b.pick([d for d in range(2, min(count, 200) + 1) if count % d == 0] or [count]))
        count //= shape[-1]
    return b.shuffled(shape + [count] * (count != 1 or b.chance(0.2)))


@weight(5)
def reshape(b, x):
    start = b.axis(x)
    stop = b.number(start, x.ndim)
    changing = [size for size in x.shape[start:stop] if isinstance(size, Varying)]
    constant = math.prod(size for size in x.shape[start:stop] if not isinstance(size, Varying))
    middle = (
        b.shuffled(changing + _factors(b, constant))
        if b.chance(0.7)
        else [b.pick([constant * math.prod(changing), -1])]
    )
    b.let(f"{x}.reshape({(*x.shape[:start], *middle, *x.shape[stop:])})")


@weight(4)
def permute(b, x):
    b.let(f"{x}.permute({b.shuffled(range(x.ndim))})")


def _subscript(b, x):
    parts = []
    for size in x.shape[: b.number(1, x.ndim)]:
        start = b.number(0, size // 2)
        stop = b.number(min(start + 1, size), size)
        one = [f"{start}", f"{start - int(size)}"] * (size > 0)
        if b.chance(0.3):
            start, stop = b.pick([start, size // 2, -2]), b.pick([size - 1, size // 2 + 1, -1, b.size()])
        parts.append(b.pick([":", ":", ":", f"{start}:{stop}", f"{start}:", f"{start}::{b.number(2, 3)}", *one]))
    return f"[{', '.join(parts)}]"


@weight(4)
def slices(b, x):
    b.let(f"{x}{_subscript(b, x)}")


@weight(4)
def rearrange(b, x):
    axis, other = b.axis(x), b.axis(x)
    window = b.number(1, min(x.shape[axis], 5))
    repeats = _resized((1,) * x.ndim, axis, b.number(2, 3))
    text = [
        f".flip({b.axes(x)})",
        f".roll({b.pick([b.number(-3, 3), b.size()])}, {axis})",
        f".unsqueeze({axis}).expand({(*x.shape[:axis], b.size(), *x.shape[axis:])})",
        f".repeat({repeats})",
        f".repeat_interleave(2, {axis})",
        f".diagonal({b.number(-1, 1)}, {axis}, {other})",
        f".unfold({axis}, {window}, {b.number(1, 3)})",
        f".diff(dim={axis})",
        f".{b.pick(['split', 'chunk', 'tensor_split'])}({b.number(2, 4)}, {axis})[{b.pick([0, -1])}]",
    ]
    b.let(f"{x}{b.pick(text)}")


@weight(3)
def pad(b, x):
    widths = [b.number(-1, 3) if b.chance(0.9) else b.size() for _ in range(2 * b.number(1, min(x.ndim, 3)))]
    if x.dtype.is_floating_point and b.chance(0.2):
        b.let(f"F.pad({x}, {[abs(w) for w in widths]}, {b.pick(['reflect', 'replicate', 'circular'])!r})")
    else:
        b.let(f"F.pad({x}, {widths}, value={b.pick([0, 0, 1])})")


@weight(4)
def concatenate(b, x):
    axis, stacks = b.axis(x), b.chance(0.4)
    shapes = [x.shape if stacks or b.chance(0.5) else _resized(x.shape, axis, b.size()) for _ in range(b.number(1, 3))]
    parts = b.shuffled([x, *(b.partner(shape, exact=True) for shape in shapes)])
    b.let(f"torch.stack({parts}, {b.pick([axis, -1])})" if stacks else f"torch.cat({parts}, {axis})")


@weight(2)
def components(b, x):
    """Takes a value apart along an axis and puts it together differently, as rotations and box coders do."""
    axis = b.pick([b.axis(x), x.ndim - 1])
    count = b.pick([n for n in (2, 3, 4) if x.shape[axis] % n == 0] or [0])
    if not count:
        raise Rejected
    cut = b.pick(["{x}.chunk({n}, {axis})[{k}]", "{x}.unflatten({axis}, (-1, {n})).select({axis} + 1, {k})"])
    parts = [b.let(cut.format(x=x, n=count, axis=axis, k=k)) for k in range(count)]
    mixed = ", ".join(b.pick(["{}", *_BINARY[:3]]).format(b.pick(parts), b.pick(parts)) for _ in range(b.number(2, 4)))
    b.let(b.pick([f"torch.cat([{mixed}], {axis})", f"torch.stack([{mixed}], {axis + 1}).flatten({axis}, {axis + 1})"]))


def _reduction(b, x, keep):
    axes, axis = f"{b.axes(x)}, keepdim={keep}", f"{b.axis(x)}, keepdim={keep}"
    text = [f"sum({axes})"] * 4 + [f"amax({axes})", f"amin({axes})", f"max({axis})[0]", f"any({axis})"]
    if x.dtype.is_floating_point:
        text += [f"mean({axes})"] * 2 + [f"var({axes}, correction=0)", f"logsumexp({axes})", f"norm(2, {axes})"]
        text += [f"cos().mul(0.25).add(0.875).prod({axis})"]
    return f"{x}.{b.pick([*text, f'argmax({axis})'])}"


@weight(6)
def reduce(b, x):
    b.let(_reduction(b, x, b.chance(0.5)))


@weight(6)
def reduce_and_reuse(b, x):
    result = b.let(_reduction(b, x, True))
    if b.chance(0.3):
        unary(b, result)
    b.let(b.pick(_BINARY).format(x, b.vars[-1]))


@weight(4)
def normalise(b, x):
    x, axis = b.real(x), b.axis(x)
    row = x.shape[b.pick([axis, x.ndim - 1]) :]
    scale = b.partner(row, x.dtype, exact=True) if b.chance(0.4) else None
    text = [f"{x}.softmax({axis})", f"{x}.log_softmax({axis})", f"F.layer_norm({x}, {row}, {scale}, eps=0.1)"]
    text += [f"F.rms_norm({x}, {row}, {scale}, eps=0.1)"] + [f"F.group_norm({x}, 1, eps=0.1)"] * (x.ndim > 2)
    b.let(b.pick(text))


@weight(4)
def gather(b, x):
    axis, kind = b.axis(x), b.number(0, 3)
    size = x.shape[axis]
    if kind == 0:
        b.let(f"{x}.gather({axis}, {b.index(_resized(x.shape, axis, b.pick([1, b.size()])), size)})")
    elif kind == 1:
        b.let(f"{x}.index_select({axis}, {b.index([b.size()], size)})")
    elif kind == 2:
        index = b.index([b.size() for _ in range(b.number(1, 2))], size)
        b.let(f"{x}[{':, ' * axis}{index}{f' - {size}' * b.chance(0.3)}]")
    else:
        count, other = b.size(), b.axis(x)
        chosen = {axis: b.index([count], size), other: b.index([count], x.shape[other])}
        b.let(f"{x}[{', '.join(str(chosen.get(at, ':')) for at in range(x.ndim))}]")


@weight(3)
def scatter(b, x):
    axis, kind = b.axis(x), b.number(0, 3)
    shape, size = _resized(x.shape, axis, b.pick([1, b.size(), b.size()])), x.shape[axis]
    source = b.partner(shape, x.dtype, exact=True)
    if kind == 0:
        b.let(f"{x}.scatter_add({axis}, {b.index(shape, size)}, {source})")
    elif kind == 1:
        b.let(f"{x}.index_add({axis}, {b.index([shape[axis]], size)}, {source})")
    elif kind == 2:
        b.let(f"{x}.scatter({axis}, {b.index(shape, size)}, 1)")
    else:
        b.let(f"{x}.index_fill({axis}, {b.index([shape[axis]], size)}, 1)")


_ON_SCORES = ["{s}.softmax(-1)", "{s}.softmax(-2)", "{s}.tanh()", "{s}.log_softmax(-1)", "{s}.tril({n})", "{s} * {c}"]
_ON_SCORES += ["{s}.masked_fill({i} < {j} - {n}, -torch.inf).softmax(-1)", "{s} - {s}.amax(-1, keepdim=True)"] * 2
_ON_SCORES += ["torch.where(({i} - {j}).abs() > {n}, -1e4, {s}).softmax(-1)", "{s} * ({i} // 16 == {j} // 16)"]
_ON_SCORES += ["torch.cat([{s}, {s}[..., :1] * 2], -1).softmax(-1)[..., :-1]", "{s} + {bias}", "{s} * {bias}"]
_ON_SCORES += ["{s}.flip(-1)", "{s} - {s}.mean(-2, keepdim=True)"]


@weight(4)
def attend(b, x):
    """The pairs of two sets of rows, worked on and then consumed. Later lines may use the matrix as well."""
    x = b.real(x)
    if x.ndim < 2:
        raise Rejected
    batch, columns = b.pick([x.shape[:-2]] * 3 + [(), (1,) * (x.ndim - 2)]), b.pick([b.size(), x.shape[-2]])
    keys = b.partner((*batch, columns, x.shape[-1]), x.dtype, exact=True)
    s = b.let(f"{x} @ {keys}.mT / {int(x.shape[-1]) + 1}")
    for _ in range(b.number(0, 3)):
        line, (i, j) = b.pick(_ON_SCORES), (f"torch.arange({size}, device={x}.device)" for size in s.shape[-2:])
        bias = b.partner(s.shape, x.dtype) if "bias" in line else None
        s = b.let(line.format(s=s, i=f"{i}[:, None]", j=j, n=b.number(-2, 20), c=b.scalar, bias=bias))
    for _ in range(b.number(0, 2)):
        side = b.pick([-1, -1, -2])
        values = b.partner((*batch, s.shape[side], b.pick([x.shape[-1], b.size()])), x.dtype, exact=True)
        b.let(f"{s}{'.mT' * (side == -2)} @ {values}")


@weight(4)
def loop(b, x):
    """A few other lines, run in rounds over the slices of an input, with a state or two."""
    if sum("s = []" in line for line in b.lines) > 1:  # one may be inside the other
        raise Rejected
    x, name = b.real(x), f"t{len(b.lines)}"
    rounds, axis = b.pick([4, 5, 5, 6, 6, 7, 18]), b.number(0, x.ndim)
    sequence = b.input((*x.shape[:axis], rounds + 1, *x.shape[axis:]), x.dtype)
    states = [b.let(b.pick([f"{x} * 1", f"torch.zeros_like({x})"])) for _ in range(b.pick([1, 1, 2]))]
    out = b.let(f"torch.zeros_like({sequence})")
    b.do(f"{name}s = []")
    start = len(b.lines)
    b.do(f"{name} = 0")
    index = b.pick([name, name, name, f"{name} + 1", f"{name} // 2"])
    b.let(b.pick(_BINARY[:3]).format(states[-1], f"{sequence}.select({axis}, {index})"))
    if b.chance(0.3):
        b.let(f"{b.vars[-1]} * {b.pick([f'({name} + 1) ** -0.5', name, f'{out}.select({axis}, {name})'])}")
    for _ in range(b.number(0, 3)):
        with contextlib.suppress(Rejected):
            b.pick(OPERATIONS)(b, b.recent())
    y = b.real(b.vars[-1])
    fits = y.ndim == x.ndim and all(map(b.agree, y.shape, x.shape))
    term = f"({y if fits else f'{y}.sum() / 50 + {sequence}.select({axis}, {name})'}).to({x.dtype})"
    new = b.pick([f"({states[0]} / 2 + {term}).sin()", f"{term}.tanh()"])
    b.do(f"{', '.join(map(str, states))} = {', '.join(map(str, [new, *states[:-1]]))}")
    b.do(f"{name}s.append({b.pick([y, states[0]])})")
    if b.chance(0.4):
        b.do(f"{out}[{':, ' * axis}{name} + 1] = {states[0]}")
    b.repeat(start, f"for {name} in {b.pick(['range({})', 'range({})', 'reversed(range({}))']).format(rounds)}:")
    b.let(b.pick([f"torch.stack({name}s[-{rounds}:], {b.pick([0, -1])})", f"{out} + 1", f"{states[0]} + 1"]))


def _product(b, x, width):
    depth = x.shape[-1]
    if b.chance(0.5):
        bias = b.partner([width], x.dtype, exact=True) if b.chance(0.5) else None
        return b.let(
            f"F.linear({x}, {b.partner([width, depth], x.dtype, exact=True)}, {bias}) / {max(int(depth) // 8, 1)}"
        )
    batch = x.shape[:-2] if b.chance(0.4) else ()
    return b.let(f"{x} @ {b.partner([*batch, depth, width], x.dtype, exact=True)}")


@weight(3)
def product(b, x):
    b.axis(x)
    y = _product(b, b.real(x), b.size())
    if b.chance(0.4):
        b.let(f"{y} + {b.partner(y.shape, y.dtype, avoid=y)}")


@weight(2)
def residual(b, x):
    """Products that add into a buffer of the program's own, among other buffers of that shape."""
    b.axis(x)
    x = b.let(f"{b.real(x)}.unsqueeze(0).flatten(0, -2)")
    for _ in range(b.number(1, 2)):
        w = b.partner([x.shape[-1]] * 2, x.dtype, exact=True)
        y = b.let(f"torch.addmm({x}.sin(), {x}, {w})")
        x = b.let(b.pick([f"{y}.flip(0).cos()", f"{y} / 2 + {y}.roll(1, -1).tanh()"]))
    _product(b, x, x.shape[-1])
    b.vars.append(y)


@weight(3)
def classify(b, x):
    """A product that widens and then ends in a loss, which is what the planner computes in chunks."""
    b.axis(x)
    x, width = b.real(x), b.pick([x.shape[-1] + 5, x.shape[-1] + 16, math.prod(x.shape[:-1])])
    y = _product(b, x, width)
    if b.chance(0.25):  # a teacher's logits
        y = b.let(f"{y} * {_product(b, b.partner(x.shape, x.dtype, exact=True), width)}.softmax(-1)")
    for _ in range(b.number(0, 2)):
        b.pick(OPERATIONS)(b, y)
        y = b.vars[-1]
    b.axis(y)
    target, reduction = b.index([math.prod(y.shape[:-1])], y.shape[-1]), b.pick(["mean", "sum", "none"])
    options = f"reduction={reduction!r}, ignore_index={b.pick([-100, 1])}, label_smoothing={b.pick([0.0, 0.1])}"
    b.let(f"F.cross_entropy({y}.reshape(-1, {y.shape[-1]}), {target}, {options})")


@weight(2)
def scan(b, x):
    axis = b.axis(x)
    text = [f"{x}.cumsum({axis})"] * 3 + [f"{x}.cummax({axis})[0]", f"{x}.cummin({axis})[1]"]
    if x.dtype.is_floating_point:
        text += [f"{x}.logcumsumexp({axis})", f"{x}.cos().cumprod({axis})", f"{x}.relu().clamp(max=1).cumprod({axis})"]
    b.let(b.pick(text))


@weight(4)
def stencil(b, x):
    """Reads a value at several shifts."""
    b.axis(x)
    x, terms = b.real(x), []
    for _ in range(b.number(1, 3)):
        axis, shift = -b.number(1, min(x.ndim, 2)), b.pick([1, -1, 2])
        widths = [0, 0] * (-axis - 1) + [shift, -shift]
        terms.append(b.pick([f"{x}.roll({shift}, {axis})", f"F.pad({x}, {widths})", f"{x}.flip({axis})"]))
    b.let(f"{x} * 0.5 + {' - '.join(terms)}")


@weight(2)
def depthwise(b, x):
    if x.ndim not in (3, 4) or isinstance(x.shape[1], Varying):
        raise Rejected
    x, window = b.real(x), [b.number(1, 3) for _ in x.shape[2:]]
    filters = x.shape[1] * b.pick([1, 1, 2])
    taps, bias = (b.partner(shape, x.dtype, exact=True) for shape in ([filters, 1, *window], [filters]))
    options = f"padding={b.pick([0, 1, 1, 2])}, dilation={b.pick([1, 1, 2])}, groups={x.shape[1]}"
    b.let(f"F.conv{x.ndim - 2}d({x}, {taps}, {b.pick([bias, None])}, {options})")


@weight(2)
def library(b, x):
    x, axis = b.real(x), b.axis(x)
    rows = f"{x}.reshape(1, -1, {x.shape[-1]})"
    text = [f"{x}.sort(dim={axis}, stable=True)[0]"]
    text += [f"F.avg_pool1d({rows}, 3, 2, 1)", f"F.max_pool1d({rows}, 2)", f"F.interpolate({rows}, scale_factor=2)"]
    if x.dtype.itemsize >= 4:
        text += [f"torch.view_as_real(torch.fft.rfft({x}, dim={axis}, norm='ortho'))"]
        text += [f"torch.view_as_real(torch.complex({x}, {x}.cos()) * (1 + 2j))"]
    b.let(b.pick(text))


@weight(3)
def write(b, x):
    if x.tensor.requires_grad or b.chance(0.5):  # eager refuses to change a leaf, or what a backward pass needs
        x = b.let(f"{x}.clone()")
    target = x
    for _ in range(b.number(0, 2)):
        b.pick([slices, slices, permute, reshape])(b, target)
        target = b.vars[-1]
    if may_overlap(x.shape, x.tensor.stride()):
        raise Rejected
    source = b.partner(target.shape, target.dtype)
    if source.tensor.requires_grad and any(target.shares_memory(y) for y in b.vars if y.name in b.inputs):
        raise Rejected  # giving an input a history runs eagerly
    source = f"{source}.clone()" if source.shares_memory(target) else source
    change = [f"add_({source})", f"copy_({source})", "mul_(2)", "zero_()", f"masked_fill_({source} > 0, 1)", "relu_()"]
    if target.shape and target.shape[0]:
        index = f"torch.tensor([{b.number(0, target.shape[0] - 1)}], device={target}.device)"
        index += f" % {target.shape[0]}" * isinstance(target.shape[0], Varying)
        change += [f"index_{op}_(0, {index}, {target}[:1].clone())" for op in ("add", "copy")]
    b.do(f"{target}.{b.pick(change)}")
    b.vars.append(x)
