import random
from functools import cache
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, read_jsonl

import tersely
from tersely.algorithms.process_mining import conformance
from tersely.algorithms.process_mining.alignment import align, deviations
from tersely.algorithms.process_mining.conformance import precision
from tersely.algorithms.process_mining.discovery import discover
from tersely.algorithms.process_mining.labeller import Labelling
from tersely.algorithms.process_mining.tree import TAU, Operator, Tree

CASES = read_jsonl(ROOT / "tests/cases" / "conformance.jsonl")
NAMES = Labelling().names


def traces(letters, most):
    return st.lists(st.sampled_from(letters), max_size=most)


@st.composite
def trees(draw, letters="abcd"):
    if len(letters) < 2 and draw(st.integers(0, 2)) < 2:
        return Tree(activity=letters) if letters else TAU
    if not letters:
        return TAU
    split = draw(st.integers(0, len(letters)))
    return Tree(draw(st.sampled_from(Operator)), (draw(trees(letters[:split])), draw(trees(letters[split:]))))


@cache
def accepts(tree, word):
    """The definition of a run, by trying every split."""
    if tree.operator is None:
        return word == (tree.activity or "")
    first, *others = tree.children
    rest = others[0] if len(others) == 1 else tail(tree)
    if tree.operator is Operator.CHOICE:
        return accepts(first, word) or accepts(rest, word)
    if tree.operator is Operator.PARALLEL:
        own, other = ("".join(x for x in word if (x in first.alphabet) == side) for side in (True, False))
        return accepts(first, own) and accepts(rest, other)
    cuts = range(len(word) + 1)
    if tree.operator is Operator.SEQUENCE:
        return any(accepts(first, word[:i]) and accepts(rest, word[i:]) for i in cuts)
    return accepts(first, word) or any(
        accepts(first, word[:i]) and accepts(rest, word[i:j]) and accepts(tree, word[j:])
        for i in cuts
        for j in cuts[max(i, 1) :]
    )


@cache
def tail(tree):
    return Tree(tree.operator, tree.children[1:])


def fewest_edits(tree, word):
    """Breadth-first over insertions and deletions."""
    level = {"".join(x for x in word if x in tree.alphabet)}
    edits = len(word) - len(min(level))
    while not any(accepts(tree, candidate) for candidate in level):
        spots = [(w[:i], w[i:]) for w in level for i in range(len(w) + 1)]
        level = {a + b[1:] for a, b in spots} | {a + x + b for a, b in spots for x in tree.alphabet}
        edits += 1
    return edits


def test_the_results_are_pm4pys():
    def matches(case):
        found = tersely.conformance(case["student"], case["teacher"])
        return (
            found.deviations == case["deviations"]
            and found.fitness == pytest.approx(case["fitness"], abs=0.001)
            and found.precision
            == pytest.approx(case["precision"], abs=1e-6 if case["precision_exact"] else 0.0315)
        )

    assert [index for index, case in enumerate(CASES) if not matches(case)] == []


@settings(max_examples=200)
@given(traces("abcdefgh", 40))
def test_a_tree_replays_its_own_trace_and_no_foreign_step(trace):
    assert deviations(discover(trace), trace) == 0
    assert deviations(discover(trace), [*trace, "z"]) == 1


@settings(max_examples=200)
@given(trees("abc") | traces("abc", 8).map(discover), traces("abcd", 5))
def test_deviations_equal_a_brute_force_search(tree, trace):
    assert deviations(tree, trace) == fewest_edits(tree, "".join(trace))


@settings(max_examples=200)
@given(trees() | traces("abcde", 16).map(discover), traces("abcdef", 12))
def test_an_alignment_turns_the_trace_into_a_run_at_the_least_cost(tree, trace):
    moves = align(tree, trace)
    assert [move.activity for move in moves if move.kind != "inserted"] == trace
    assert accepts(tree, "".join(move.activity for move in moves if move.kind != "deleted"))
    assert sum(move.kind != "matched" for move in moves) == deviations(tree, trace)


@given(trees("abc"), traces("abc", 4))
def test_precision_equals_its_definition(tree, trace):
    endings = ["".join(ending) for length in range(4) for ending in product("abc", repeat=length)]
    prefixes = ["".join(trace[:k]) for k in range(len(trace))]
    allowed = [{x for x in "abc" if any(accepts(tree, p + x + end) for end in endings)} for p in prefixes]
    taken = sum(event in options for event, options in zip(trace, allowed, strict=True))
    assert precision(tree, trace) == (taken / total if (total := sum(map(len, allowed))) else 1)


@pytest.mark.parametrize(("student", "teacher"), [([], ["a"]), (["a"], []), ([], []), ("", "text")])
def test_an_empty_trace_scores_zero(student, teacher):
    assert [tersely.conformance(student, teacher, guarded=guarded).score for guarded in (False, True)] == [
        0,
        0,
    ]


def test_a_trace_over_the_bound_loses_its_middle_and_still_pays_for_it(monkeypatch):
    monkeypatch.setattr(conformance, "MOST_EVENTS", 4)
    found = tersely.conformance(list("abxxxxcd"), list("abcd"))
    assert (found.shortened, str(found.tree), found.overlap) == (True, "->(a, b, c, d)", 2 / 3)


def test_only_the_padding_proof_score_prefers_following_the_teacher():
    draw = random.Random(0)
    template, ramble = NAMES[::3][:7] + NAMES[-1:], draw.choices(NAMES, k=150)
    wins = {False: [], True: []}
    for teacher in [case["teacher"] for case in CASES if len(case["teacher"]) >= 15][::3]:
        at, dropped = draw.randrange(len(teacher)), draw.sample(range(len(teacher)), 2)
        followers = teacher, [step for i, step in enumerate(teacher) if i not in dropped]
        cheats = template, ramble, teacher[:at] + [teacher[at]] * 200 + teacher[at:]
        good, bad = ([conformance.compare_traces(s, teacher) for s in side] for side in (followers, cheats))
        assert good[0].score(guarded=True) == 1
        for guarded, won in wins.items():
            won.append(
                min(s.score(guarded=guarded) for s in good) > max(s.score(guarded=guarded) for s in bad)
            )
    assert all(wins[True])
    assert not all(wins[False])
