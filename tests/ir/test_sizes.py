"""Symbolic sizes, and the proofs about them, against plain ints."""

import itertools
import math
import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tgrad.ir import size
from tgrad.ir.conditions import Facts, checker, decide, due_at, known
from tgrad.ir.size import Symbol, evaluate, exact_quotient

A, B, K = SYMBOLS = Symbol("a", 7, "a", least=2), Symbol("b", 12, "b", least=2), Symbol("k", -3, "k")
a, b, k = (symbol.number for symbol in SYMBOLS)
POINTS = [
    dict(zip(SYMBOLS, values, strict=True))
    for values in itertools.product((2, 3, 4, 7, 12, 61), (2, 3, 5, 12, 64), (-9, -3, -1, 0, 1, 2, 6))
]
TRACED = {symbol: symbol.traced for symbol in SYMBOLS}
RELATIONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]

expressions = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(-4, 9),
    lambda inner: (
        st.tuples(st.sampled_from(ARITHMETIC), inner, inner)
        | st.tuples(st.just(size.at_most), inner, st.integers(-2, 9))
    ),
    max_leaves=5,
)
comparisons = st.tuples(expressions, st.sampled_from(list(RELATIONS)), expressions)
examples = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def computed(tree, values):
    if isinstance(tree, tuple):
        return tree[0](computed(tree[1], values), computed(tree[2], values))
    return values[tree] if isinstance(tree, Symbol) else tree


def symbolic(tree):
    try:
        computed(tree, TRACED)
    except ZeroDivisionError:
        assume(False)
    return computed(tree, {symbol: symbol.number for symbol in SYMBOLS})


def covered(facts):
    return list(filter(checker(facts.needed()), POINTS))


@examples
@given(expressions)
def test_an_expression_and_its_source_compute_what_ints_do(tree):
    with Facts().open() as facts:
        number = symbolic(tree)
    points, code = covered(facts), compile(repr(number), "<size>", "eval")
    assert TRACED in points
    for point in points:
        names = {symbol.name: value for symbol, value in point.items()}
        assert evaluate(number, point) == eval(code, names) == computed(tree, point)


@examples
@given(st.lists(comparisons, min_size=1, max_size=4))
def test_the_conditions_keep_every_decision_true(asked):
    with Facts().open() as facts:
        outcomes = [decide(symbolic(left), relation, symbolic(right)) for left, relation, right in asked]
    points = covered(facts)
    assert TRACED in points
    for point in points:
        assert [RELATIONS[relation](computed(x, point), computed(y, point)) for x, relation, y in asked] == outcomes


@examples
@given(st.lists(comparisons, max_size=3), expressions)
def test_known_never_lies(decided, tree):
    """It is asked for the nearest bounds that are false, since a random claim is rarely close to provable."""
    with Facts().open() as facts:
        for left, relation, right in decided:
            decide(symbolic(left), relation, symbolic(right))
        number = symbolic(tree)
        count = len(facts.conditions)
        for other in (0, a, b, k, a * b):
            values = [computed(tree, point) - evaluate(other, point) for point in covered(facts)]
            assert not known(number, ">", other + min(values)) and not known(number, "<", other + max(values))
    assert len(facts.conditions) == count


@pytest.mark.parametrize(
    "claim",
    ["a * b >= a + b", "a // 2 >= 1", "a // 2 < a", "a % 4 <= 3", "a % 4 >= 0", "(a + 7) // 8 * 8 >= a", "a % b < b"],
)
def test_what_plans_rely_on_needs_no_condition(claim):
    with Facts().open() as facts:
        assert eval(claim)
    assert not facts.conditions


def test_equal_polynomials_are_one_object_and_constants_are_ints():
    with Facts().open() as facts:
        assert (a + b) * (a - b) is a * a - b * b
        assert (4 * a + 2) // 2 is 2 * a + 1
        assert type(a + 3 - a) is int and type(a * b % b) is int
    assert not facts.conditions
    assert exact_quotient(6 * a * b + 3 * a, 3 * a) is 2 * b + 1 and exact_quotient(a + 1, a) is None


def test_a_plain_number_fixes_a_size():
    with Facts().open() as facts:
        assert list(range(a)) == list(range(7))
    assert facts.fixed == {A} and {point[A] for point in covered(facts)} == {7}


def test_a_decision_needs_someone_to_check_it():
    with pytest.raises(RuntimeError, match="nothing would check"):
        bool(k)


def test_floats_are_computed_in_pythons_order_and_only_where_python_could():
    rate = Symbol("f", 0.3, "rate")
    with Facts().open() as facts:
        number = (rate.number + 1e16 - 1e16) + size.real("sqrt", rate.number) / (a - 3)
    holds = checker(facts.needed())
    assert evaluate(number, {rate: 0.7, A: 9}) == (0.7 + 1e16 - 1e16) + math.sqrt(0.7) / 6
    assert holds({rate: 0.7, A: 9}) and not holds({rate: -0.7, A: 9}) and not holds({rate: 0.7, A: 3})


def test_a_late_symbol_is_checked_when_bound_and_proves_nothing_before():
    first, second = (Symbol(name, 5, name, least=2, is_late=True) for name in "uv")
    with Facts().open():
        assert first.number >= 4 and first.number <= a and second.number <= first.number
        assert not known(a, ">=", 4)
        due = due_at([first, second])
    assert [x.text for x in due[first]] == ["u >= 2", "u >= 4", "a >= u"]
    assert [x.text for x in due[second]] == ["v >= 2", "u >= v"]
