"""Random programs, from a `random.Random` or as a Hypothesis strategy."""

import contextlib
import re
import warnings

from hypothesis import HealthCheck, Phase, settings, strategies
from hypothesis.internal.conjecture import providers

from tests.fuzz.backends import SETTINGS
from tests.fuzz.builder import Builder, Rejected
from tests.fuzz.operations import OPERATIONS
from tests.fuzz.program import Program


def names_in(lines):
    return set(re.findall(r"\b[xvnc]\d+\b", " ".join(lines)))


def generate(random, most_steps=10, most_elements=3000, calls=1):
    b = Builder(random, most_elements, calls)
    b.input(b.shape())
    # Each program favours a few operations, which makes long runs of them likely.
    favourites = [b.pick(OPERATIONS) for _ in range(3)]
    for _ in range(b.number(1, most_steps)):
        with contextlib.suppress(Rejected), warnings.catch_warnings(action="ignore"):
            b.pick(favourites if b.chance(0.35) else OPERATIONS)(b, b.recent())
    read = names_in(re.sub(r"\w+\.shape", "", line.partition(" = ")[2] or line) for line in b.lines)
    ends = [x for x in b.vars if x.name not in read and x.name not in b.inputs]
    extras = [b.pick(b.vars) for _ in range(b.pick([0, 0, 1, 2]))]
    outputs = [x.name for x in (*ends[-3:], *extras) or b.vars[-1:]]
    used = names_in([*b.lines, *outputs])
    share = b.pick([0.0, 0.3, 0.7]) if most_elements <= 10_000 else 0.0
    chosen = {name: b.pick(values) for name, values in SETTINGS.items() if b.chance(share)}
    if any("cross_entropy" in line for line in b.lines) and b.chance(0.8):
        chosen["chunk_bytes"] = SETTINGS["chunk_bytes"][0]
    if any(".mT / " in line for line in b.lines) and b.chance(0.9):
        chosen["implicit_side"] = SETTINGS["implicit_side"][0]
    if any(line.startswith("for ") for line in b.lines) and b.chance(0.9):
        chosen["fewest_rounds"] = SETTINGS["fewest_rounds"][0]
    first, *later = ({name: x[call] for name, x in b.inputs.items() if name in used} for call in b.calls)
    later = [{name: x for name, x in inputs.items() if x != first[name]} for inputs in later]
    return Program(first, b.lines, outputs, b.pick([1, 1, 2]), chosen, b.number(0, 999), later)


def seeded(examples):
    """Hypothesis settings that give the same examples on every run."""
    # Hypothesis also draws the literals of every imported source file, so any edit would change the examples.
    if hasattr(providers, "_local_constants"):
        providers._get_local_constants = lambda: providers._local_constants
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def programs(**limits):
    return strategies.randoms(use_true_random=False).map(lambda random: generate(random, **limits))
