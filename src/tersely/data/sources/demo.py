"""The demo's task: one-step word problems with small numbers, each with a worked solution.

`demo` fills fixed templates, and `demo2` draws the words, order and layout of scenes. No two splits share a
template or a scene. A run resumes only on the data that it began with, so the rows behind a name never
change, and new wordings get a new name.
"""

import random
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from tersely.core.seeds import derive_seed

_SOLUTIONS = {
    "add": (
        "We need the number of {things} in two amounts together.\n"
        "The amounts are {a} and {b}, so we add them.\n{a} + {b} = {c}"
    ),
    "subtract": (
        "We need the number of {things} that remain when some are taken away.\n"
        "We start from {a} and take away {b}, so we subtract.\n{a} - {b} = {c}"
    ),
    "multiply": (
        "We need the number of {things} in several equal groups.\n"
        "The groups repeat the same amount, so we multiply {a} by {b}.\n{a} * {b} = {c}"
    ),
    "divide": (
        "We need to split the {things} into equal groups.\n"
        "There are {a} in all and the groups are equal, so we divide by {b}.\n{a} / {b} = {c}"
    ),
}

_OPERATIONS = list(_SOLUTIONS)

_CHOICE = re.compile(r"\[([^\[\]]*)\]")
_SENTENCE_START = re.compile(r"(?:^|(?<=[.?] ))[a-z]")
# A worked solution names what is counted, which in some scenes is not the drawn things.
_COUNTED = re.compile(r"\{a\} (?:\w+ )?(dollars|miles|feet|\{persons\})")

SIZES = {"train": 2000, "validation": 200, "test": 200}


# A question, the number of the template or scene that it came from, and the values in it.
_Question = tuple[str, int, dict[str, Any]]


def draw_numbers(operation: str, draw: random.Random) -> dict[str, Any]:
    """Draw the operands `a` and `b`, and the result `c`."""
    if operation in ("add", "subtract"):
        x, y = draw.randint(2, 12), draw.randint(2, 9)
        whole = x + y
    else:
        x, y = draw.randint(2, 9), draw.randint(2, 6)
        whole = x * y
    return {"a": x, "b": y, "c": whole} if operation in ("add", "multiply") else {"a": whole, "b": y, "c": x}


def _from_template(operation: str, split: str, draw: random.Random) -> _Question:
    wordings = _wordings("templates")
    templates = wordings[operation][split]
    number = draw.randrange(len(templates))
    fields = draw_numbers(operation, draw)
    fields["name"], fields["friend"] = draw.sample(wordings["names"], 2)
    fields["things"] = draw.choice(wordings["things"])
    return templates[number].format(**fields), number, fields


def _from_scene(operation: str, split: str, draw: random.Random) -> _Question:
    wordings = _wordings("scenes")
    scenes = wordings[operation][split]
    number = draw.randrange(len(scenes))
    *facts, ask, sought = scenes[number]
    first, second = draw.sample(facts, 2)
    question = draw.choice(wordings["layouts"]).format(
        first=first,
        second=second,
        ask=ask,
        request=draw.choice(wordings["requests"]).format(ask=ask, sought=sought),
        aside=draw.choice(wordings["asides"]),
    )
    fields = draw_numbers(operation, draw) | _draw_words(draw)
    question = _CHOICE.sub(lambda choice: draw.choice(choice[1].split("|")), question).format(**fields)
    if counted := _COUNTED.search(" ".join(facts)):
        fields["things"] = counted[1].format(**fields)
    return _SENTENCE_START.sub(lambda letter: letter[0].upper(), question), number, fields


def _draw_words(draw: random.Random) -> dict[str, str]:
    wordings, words = _wordings("scenes"), {}
    words["name"], words["friend"] = draw.sample(wordings["names"].split(), 2)
    for slot, choices in (("things", "things"), ("place", "places"), ("verb", "verbs")):
        words[slot] = draw.choice(wordings[choices].split())
    for slot in ("holder", "person", "period"):
        words[slot], words[f"{slot}s"] = draw.choice(wordings[f"{slot}s"].split()).split("/")
    return words


@cache
def _wordings(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"demo_{name}.toml").read_text("utf-8"))


# For each name of the task: the text that seeds its draws, and the function that draws one question.
EDITIONS = {"demo": ("word problems", _from_template), "demo2": ("scenes", _from_scene)}


def generate(name: str, split: str) -> list[dict[str, Any]]:
    """Generate the same distinct rows on every machine, with the operations taking turns."""
    seed, draw_question = EDITIONS[name]
    draw = random.Random(derive_seed(seed, split))
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < SIZES[split]:
        operation = _OPERATIONS[len(rows) % len(_OPERATIONS)]
        question, number, fields = draw_question(operation, split, draw)
        rows[question] = {
            "question": question,
            "answer": fields["c"],
            "solution": (_SOLUTIONS[operation] + "\nThe answer is {c}.").format(**fields),
            "operation": operation,
            "wording": f"{split}-{operation}-{number}",
            "difficulty": 1 + _OPERATIONS.index(operation),
        }
    return list(rows.values())
