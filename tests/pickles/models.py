"""The functions and modules that the pickles in this folder name."""

import torch
from torch import nn

import tgrad

OPTIONS = {"backend": "interpreter", "strict": True, "save_inputs": False, "autotune": True}


def wave(x):
    return x.sin() * 2


@tgrad.jit(**OPTIONS)
def decorated(x):
    return x.cos() + 1


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    @tgrad.jit(**OPTIONS)
    def forward(self, x):
        return self.linear(x).tanh()


def filled(module):
    """With values that depend on no random generator."""
    with torch.no_grad():
        for start, x in enumerate(module.state_dict().values()):
            x.copy_((torch.arange(x.numel()) + start).sin().abs().view_as(x))
    return module.eval()


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    net[2].weight = net[0].weight
    return filled(net)


def everything(jit):
    return {
        "function": jit(wave),
        "decorated": decorated,
        "bound method": jit(tied().forward),
        "module": jit(tied()),
        "child": nn.Sequential(jit(tied()), nn.Tanh()),
        "method": filled(Layer()),
    }
