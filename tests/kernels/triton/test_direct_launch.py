"""Runs what needs the stand-in GPU driver, each time in a process of its own."""

import subprocess
import sys

import pytest
import torch

from tests.support import ROOT


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("maker", ["cuda", "hip"])
def test_direct_launches_equal_ordinary_ones(maker):
    report = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", maker, "tests/kernels/triton/direct_launch_cases.py"
    )
    assert "skipped" not in report or torch.cuda.is_available()


def test_the_benchmark_prints_a_row_for_each_tensor_count():
    table = python("-m", "benchmarks.launch", "--backend", "hip", "--rounds", "1")
    assert [int(row.split("|")[1]) for row in table.splitlines()[4:]] == [2, 4, 6, 12]
