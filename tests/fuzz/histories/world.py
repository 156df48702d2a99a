"""One model, its optimizer and its unfinished passes, and all that a training loop may do to them."""

import contextlib
import copy
import inspect
import io
import sys

import torch
from hypothesis import strategies as st
from torch import nn

from tests.fuzz.histories import model
from tests.fuzz.histories.model import LONGEST, WIDTH

ACTIONS = {}  # by name: how often it is drawn, and the strategies of its arguments
OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    # A large epsilon, or a gradient that is only rounding would take a whole step.
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.02, eps=0.01, foreach=True),
    "fused Adam": lambda parameters: torch.optim.Adam(parameters, 0.02, eps=0.01, fused=True),
}
MODES = {
    "no_grad": lambda device: torch.no_grad(),
    "inference": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
}
ATTRIBUTES = [
    *(("scale", x) for x in (0.5, 2, 1.0)),
    *(("reentrant", x) for x in (None, False, True)),
    *(("extra", x) for x in (None, "NumPy", "branch", "item", "mask", "custom", "hook", "loop", "caught error")),
    *((f"{owner}has_dropout", x) for owner in ("", "blocks.0.") for x in (True, True, False)),
    *((f"blocks.{at}.has_table", True) for at in range(2)),
    ("blocks.1.table", None),
    ("blocks.1.activation", "sin"),
]
PARAMETERS = ["token", "first_bias", "blocks.0.linear.weight", "blocks.1.linear.bias", "head.weight"]

one_of = st.sampled_from
rows, numbers = one_of([3, 3, 3, 5, LONGEST, LONGEST, 2, 1]), one_of([0.5, 0.5, 0.5, 0.25, -1.5, 1, 2])
reentrant = one_of([None, False, None, False, True])
outputs = one_of([("signed",), ("signed", "logits"), ("logits",), ("hidden", "logits")])


def action(times=1, /, **arguments):
    return lambda method: ACTIONS.update({method.__name__: (times, arguments)}) or method


class Doubling:
    """A hook of any kind, which changes what it is given and counts its calls."""

    def __init__(self, kind):
        self.kind, self.calls = kind, 0

    def __call__(self, *args):
        if self.kind == "gradient":
            self.calls += 1
            return args[0] * 2
        if self.kind == "backward":
            return tuple(None if g is None else g * 2 for g in args[1])
        return args[2] * 2 if self.kind == "forward" else (args[1][0] / 2,)


class World:
    """`style` says what `jit` is put on, besides the whole step."""

    def __init__(self, jit, style, optimizer, settings, device="cpu"):
        torch.manual_seed(0)
        self.jit, self.data = jit, torch.Generator().manual_seed(0)
        self.net = model.Net().to(device, torch.float64)
        self.optimizer = OPTIMIZERS[optimizer](self.net.parameters())
        self.net.call_block = jit(model.call_block) if style == "blocks" else model.call_block
        self.net = jit(self.net) if style == "module" else self.net
        self.call_net = jit(model.call_net) if style == "function" else model.call_net
        self.train_step = jit(model.train_step)
        self.pending, self.has_replays, self.hooks, self.handles = [], False, [], []
        for setting in settings:
            self.set_attribute(setting)

    def state(self):
        net, optimizer = self.net, self.optimizer
        tensors = {name: (x, x.grad) for name, x in (*net.named_parameters(), *net.named_buffers())}
        python = net.calls, net.log, net.last, net.training, [hook.calls for hook in self.hooks]
        return tensors, optimizer.state_dict(), python, [block.table for block in net.blocks]

    def _random(self, *shape):
        return torch.randn(shape, dtype=torch.float64, generator=self.data).to(self.net.token)

    def _drop_pending(self, *, only_replays=False):
        """A pass cannot outlive a change of parameters, nor a checkpoint's any change of what it reads."""
        if self.has_replays or not only_replays:
            self.pending, self.has_replays = [], False

    def _call(self, x, number, reentrant, records):
        def run(x):
            return tuple(self.call_net(self.net, x, number, records and reentrant is None).values())

        found = dict(zip(("signed", "signs", "hidden", "logits"), model.checkpointed(reentrant, run, x), strict=True))
        return found, (found["signed"] * found["signs"], found["hidden"], found["logits"])

    @action(3, rows=rows, number=numbers, reentrant=reentrant, records=st.booleans(), outputs=outputs)
    def forward(self, rows, number, reentrant, records, outputs):
        if records:
            self._drop_pending(only_replays=True)
        x = self._random(rows, WIDTH).requires_grad_()
        found, shown = self._call(x, number, reentrant, records)
        self.pending.append((x, model.loss_of(found, outputs)))
        self.has_replays |= reentrant is not None or self.net.reentrant is not None
        return shown

    @action(2, keeps=st.booleans())
    def backward(self, keeps):
        """Through all the calls so far at once."""
        passes, seeds = self.pending, [self._random() for _ in self.pending]
        if not keeps:
            self._drop_pending()
        torch.autograd.backward([loss for _, loss in passes], seeds, retain_graph=keeps)
        return [x.grad for x, _ in passes], seeds

    @action(5, rows=rows, number=numbers, reentrant=reentrant, records=st.booleans(), outputs=outputs)
    def forward_and_backward(self, **arguments):
        return self.forward(**arguments), self.backward(keeps=False)

    @action(2, rows=rows, number=numbers, outputs=outputs, is_penalty=st.booleans())
    def gradients(self, rows, number, outputs, is_penalty):
        if self.net.reentrant:  # which eager refuses
            return None
        x = self._random(rows, WIDTH).requires_grad_()
        found, _ = self._call(x, number, None, records=False)
        inputs = [x, found["hidden"], *(p for p in self.net.parameters() if p.requires_grad)]
        found = torch.autograd.grad(model.loss_of(found, outputs), inputs, create_graph=is_penalty, allow_unused=True)
        if is_penalty:
            found[0].square().sum().backward()
        return [g if g is None else g.detach().clone() for g in found]

    @action(rows=rows, number=numbers, way=one_of(["retain_grad", "in place", "inputs", "detached input"]))
    def unusual_pass(self, rows, number, way):
        x = self._random(rows, WIDTH).requires_grad_(way != "detached input")
        found, shown = self._call(x, number, None, records=False)
        if way == "retain_grad":
            found["hidden"].retain_grad()
        if way == "in place":
            found["logits"].mul_(2)
        named = [x, self.net.second_bias] if way == "inputs" and not self.net.reentrant else None
        model.loss_of(found, ("signed", "logits")).backward(inputs=named)
        return shown, x.grad, found["hidden"].grad if way == "retain_grad" else None

    @action(rows=rows, number=numbers, samples=one_of([2, 5]))
    def per_sample_gradients(self, rows, number, samples):
        def loss(x):
            return self._call(x, number, None, records=False)[1][2].sin().sum()

        return torch.vmap(torch.func.grad(loss), randomness="different")(self._random(samples, rows, WIDTH))

    @action(2, rows=rows, number=numbers, mode=one_of(["no_grad", "inference", "autocast"]))
    def evaluate(self, rows, number, mode):
        if self.net.extra in ("branch", "mask", "caught error") and mode == "autocast":  # rounding would pick the path
            return None
        if mode == "inference" and any(block.has_table and block.table is None for block in self.net.blocks):
            return None  # a table that is made there could never be trained with
        with MODES[mode](self.net.token.device):
            _, shown = self._call(self._random(rows, WIDTH), number, None, records=False)
        return [(y.dtype, y.shape) for y in shown] if mode == "autocast" else shown

    @action(4, rows=rows, number=numbers, updates=one_of([True, True, False]), times=one_of([1, 3]))
    def whole_steps(self, rows, number, updates, times):
        self._drop_pending()
        batches = [self._random(rows, WIDTH) for _ in range(times)]
        return [self.train_step(self.net, self.optimizer, x, number, updates) for x in batches]

    @action(2, clips=st.booleans(), zeroes=one_of([None, "to None", "in place"]))
    def update(self, clips, zeroes):
        self._drop_pending()
        norm = nn.utils.clip_grad_norm_(self.net.parameters(), 0.1) if clips else None
        self.optimizer.step()
        if zeroes:
            self.optimizer.zero_grad(set_to_none=zeroes == "to None")
        return norm

    @action(factor=one_of([0.5, 1.25]))
    def change_rate(self, factor):
        self.optimizer.param_groups[0]["lr"] *= factor

    @action(4, setting=one_of(ATTRIBUTES))
    def set_attribute(self, setting):
        self._drop_pending(only_replays=True)
        (owner, _, name), value = setting[0].rpartition("."), setting[1]
        setattr(self.net.get_submodule(owner), name, torch.sin if value == "sin" else value)

    @action(kind=one_of(["forward", "before", "backward", "gradient"]), place=one_of(PARAMETERS[2:]))
    def add_hook(self, kind, place):
        self._drop_pending(only_replays=True)
        module, parameter = self.net.get_submodule(place.rpartition(".")[0]), self.net.get_parameter(place)
        registers = {"forward": module.register_forward_hook, "before": module.register_forward_pre_hook}
        registers |= {"backward": module.register_full_backward_hook, "gradient": parameter.register_hook}
        self.handles.append(registers[kind](hook := Doubling(kind)))
        self.hooks.append(hook)

    @action()
    def remove_hook(self):
        self._drop_pending(only_replays=True)
        if self.handles:
            self.handles.pop(0).remove()

    @action(mode=st.booleans())
    def train(self, mode):
        self._drop_pending(only_replays=True)
        self.net.train(mode)

    @action(name=one_of(PARAMETERS), flag=st.booleans())
    def requires_grad(self, name, flag):
        self._drop_pending(only_replays=True)
        self.net.get_parameter(name).requires_grad_(flag)

    @action(dtype=one_of(["float32", "float64"]))
    def to(self, dtype):
        self._drop_pending()
        self.net.to(getattr(torch, dtype))
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # which converts it

    @action(how=one_of(["deepcopy", "pickle"]))
    def continue_with_a_copy(self, how):
        self._drop_pending()
        if how == "deepcopy":
            self.net, self.optimizer = copy.deepcopy((self.net, self.optimizer))
        else:
            torch.save((self.net, self.optimizer, self.train_step), file := io.BytesIO())
            self.net, self.optimizer, self.train_step = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    @action(how=one_of(["load_state_dict", "data", "assigned data"]))
    def shrink_parameters(self, how):
        self._drop_pending()
        if how == "load_state_dict":
            self.net.load_state_dict({name: (x * 0.75).to(x.dtype) for name, x in self.net.state_dict().items()})
        for p in self.net.parameters() if how != "load_state_dict" else ():
            p.data = p.data.mul_(0.75) if how == "data" else p.data * 0.75

    @action(records=st.booleans())
    def bad_input(self, records):
        return self._call(self._random(3, WIDTH + 1), 0.5, None, records)[1]

    @action(2, rows=rows, number=numbers, calls=st.integers(1, 60) | st.integers(1, 30_000))
    def interrupt(self, rows, number, calls):
        """At the start of some Python function, where a signal's handler may run. The call is then made again."""
        x, left = self._random(rows, WIDTH), iter(range(calls))

        def on_call(frame, event, argument):
            is_tgrads = "tgrad" in frame.f_code.co_filename and not frame.f_code.co_flags & inspect.CO_GENERATOR
            if next(left, None) is None and is_tgrads and not interrupts:
                interrupts.append(frame.f_code.co_name)
                raise KeyboardInterrupt

        interrupts, before = [], sys.gettrace()
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(on_call)
            try:
                self._call(x, number, None, records=False)
            finally:
                sys.settrace(before)
        return self._call(x, number, None, records=False)[1]
