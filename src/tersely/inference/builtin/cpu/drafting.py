"""Guessing a response's next tokens from its own text, so that one step may draw several.

With few responses left, a CPU spends a step on reading the weights, and further rows cost it almost nothing.
So a step also runs the tokens that followed when the response's latest words last occurred. Each token is
still drawn from the model with its own random number, and a guess only counts if that draws the same token.
The responses are therefore the same as without guessing.
"""

from collections.abc import Collection, Sequence
from itertools import cycle, islice, takewhile

from tersely.inference.sampler import Completion

_MATCHES = (16, 8, 4, 2, 1)  # tokens; a longer match is likelier to go on, and so earns a longer draft


def draft_tokens(completions: Sequence[Completion], most: int, stop_ids: Collection[int]) -> list[list[int]]:
    """Guess up to `most` tokens in all, and prefer the guesses that rest on the longest matches."""
    guesses = [_guess(completion, stop_ids) for completion in completions]
    # A token is worth less the further it lies into its guess.
    ranked = sorted(
        ((place + 1) / len(guess), -len(guess), index)
        for index, guess in enumerate(guesses)
        for place in range(len(guess))
    )
    chosen = [index for *_, index in ranked[:most]]
    return [guess[: chosen.count(index)] for index, guess in enumerate(guesses)]


def _guess(completion: Completion, stop_ids: Collection[int]) -> list[int]:
    ids = [*completion.request.prompt_ids, *completion.token_ids]
    text = "".join(map(chr, ids))  # a string can be searched without a loop in Python
    for length in _MATCHES:
        if (start := text.rfind(text[-length:], 0, -1)) >= 0:
            # What followed may run into the end of the text, and then it is a loop that goes on.
            following = islice(cycle(ids[start + length :]), min(length, completion.room - 1))
            return list(takewhile(lambda token: token not in stop_ids, following))
    return []
