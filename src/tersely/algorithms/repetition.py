"""Telling that a response is stuck in a loop."""

import numpy as np

_LONGEST_RUN, _REPEATS = 30, 10


def repeats_itself(text: str) -> bool:
    """Tell whether some run of 1 to 30 words occurs 10 or more times back to back."""
    numbers: dict[str, int] = {}
    words = np.array([numbers.setdefault(word, len(numbers)) for word in text.split()])
    for run in range(1, min(_LONGEST_RUN, len(words) // _REPEATS) + 1):
        # In a loop, each word after the first run equals the word one run before it.
        breaks = np.flatnonzero(np.concatenate([[True], words[run:] != words[:-run], [True]]))
        if np.diff(breaks).max() - 1 >= run * (_REPEATS - 1):
            return True
    return False
