"""Triton comes with torch. Each GPU build of torch names its own, and they all install into one folder."""

import importlib.metadata
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def tritons(requirements, machine="x86_64"):
    linux = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": machine, "extra": ""}
    found = [x for x in map(Requirement, requirements) if x.name == "triton"]
    return [x for x in found if x.marker is None or x.marker.evaluate(linux)]


def test_a_plain_install_leaves_torchs_triton_alone():
    assert not tritons(PROJECT["dependencies"])


@pytest.mark.parametrize("extra", ["dev", "triton"])
def test_extras_bring_triton_to_a_cpu_build_of_torch(extra):
    assert tritons(PROJECT["optional-dependencies"][extra])


@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs torch's CUDA build for Linux")
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_torchs_cuda_build_brings_a_triton_that_tgrad_supports(machine):
    (needed,) = tritons(PROJECT["optional-dependencies"]["triton"])
    (brought,) = tritons(importlib.metadata.requires("torch"), machine)
    (pin,) = brought.specifier
    assert pin.version in needed.specifier
