"""Which numbers of a kernel are arguments."""

import torch

from tgrad.ir.size import Symbol
from tgrad.kernels.arguments import Marks, choose_arguments


def launch(size, offset=7, constant=0.5):
    marks = Marks()
    return f"{marks.size(size)} {marks.constant(offset)} {marks.constant(constant, torch.float32)}", marks.numbers


def test_only_symbolic_numbers_of_a_lone_launch_are_arguments():
    rows, scale = Symbol("s0", 64, "rows", least=2).number, Symbol("f0", 0.5, "scale").number
    assert choose_arguments([launch(64)]) == [[]]
    assert choose_arguments([launch(rows, rows - 64, scale)]) == [[0, 1, 2]]


def test_launches_that_differ_in_offsets_or_constants_share_their_arguments():
    assert choose_arguments([launch(64, 8), launch(64, 16), launch(32, 24)]) == [[1], [1], []]
    assert choose_arguments([launch(64, constant=0.5), launch(64, constant=2.5)]) == [[2], [2]]


def test_sizes_are_literals_unless_a_program_has_many():
    assert choose_arguments([launch(size) for size in (8, 16, 32)]) == [[]] * 3
    assert choose_arguments([launch(size) for size in range(8, 28)]) == [[0]] * 20
