from hypothesis import given
from hypothesis import strategies as st

from tersely.inference.builtin.block_manager import BlockManager
from tersely.inference.builtin.scheduler import Scheduler
from tersely.inference.sampler import Completion, Request

BLOCK = 4


def start(prompt_length, samples, max_tokens):
    return Completion.start(Request((7,) * prompt_length, samples, max_tokens, seed=0))


def advance(sequences, tokens):
    for sequence in sequences:
        count = min(tokens, sequence.completion.room)
        sequence.completion.extend([1] * count, [0.0] * count, stop_ids=())


def test_blocks_are_given_as_responses_grow_and_a_prompt_is_held_once():
    blocks = BlockManager(100, BLOCK)
    scheduler = Scheduler(start(10, 5, max_tokens=1000), blocks, max_running=8, expected=0)
    advance(scheduler.admit(), 1)
    assert blocks.free == 100 - 3
    advance(scheduler.grow(5), 5)
    assert blocks.free == 100 - 3 - 5 * 2


def test_the_newest_response_is_preempted_keeps_its_tokens_and_is_the_next_to_start():
    first, second, third = start(4, 3, max_tokens=17)
    scheduler = Scheduler([first, second, third], BlockManager(5, BLOCK), max_running=2, expected=0)
    advance(scheduler.admit(), 1)
    advance(scheduler.grow(8), 8)
    assert [sequence.completion for sequence in scheduler.grow(1)] == [first]
    assert (list(scheduler.waiting), len(second.token_ids)) == ([second, third], 9)


def test_responses_start_only_where_there_is_room_for_their_expected_length():
    scheduler = Scheduler(start(4, 10, max_tokens=1000), BlockManager(31, BLOCK), max_running=10, expected=40)
    assert len(scheduler.admit()) == 3


def test_beyond_its_budget_the_cache_serves_one_response_alone():
    scheduler = Scheduler(start(4, 2, max_tokens=41), BlockManager(11, BLOCK, budget=5), 2, expected=0)
    advance(scheduler.admit(), 1)
    assert [len(scheduler.grow(tokens)) for tokens in (8, 40)] == [2, 1]


prompts = st.lists(st.sampled_from([7, 7, 7, 8]), min_size=1, max_size=13).map(tuple)


@given(
    st.lists(st.tuples(prompts, st.integers(1, 4), st.integers(1, 30)), min_size=1, max_size=6),
    st.integers(0, 20),
    st.integers(1, 9),
    st.integers(1, BLOCK),
)
def test_every_response_finishes_and_a_block_is_shared_only_by_prompts_that_begin_alike(
    requests, spare, max_running, steps
):
    completions = [one for request in requests for one in Completion.start(Request(*request, seed=0))]
    count = spare + max(-(-len(ids) // BLOCK) + -(-(limit - 1) // BLOCK) for ids, _, limit in requests)
    blocks, finished = BlockManager(count, BLOCK), []
    scheduler = Scheduler(completions, blocks, max_running, expected=0)
    while not scheduler.finished:
        admitted = scheduler.admit()
        sequences = admitted or scheduler.grow(steps)
        assert 0 < len(sequences) <= len(scheduler.running) <= max_running
        advance(sequences, 1 if admitted else steps)
        owners = [*scheduler.running, *{sequence.prompt for sequence in scheduler.running}]
        held = [block for owner in owners for block in owner.blocks]
        assert len(set(held)) == count - blocks.free
        beginnings = {block: set() for block in held}
        for sequence in scheduler.running:
            for place, block in enumerate(sequence.prompt.blocks):
                beginnings[block].add(sequence.prompt.ids[: BLOCK * (place + 1)])
            for block in sequence.blocks:
                beginnings[block].add(sequence)
        assert all(len(contents) == 1 for contents in beginnings.values())
        assert all(BLOCK * len(s.blocks) >= len(s.completion.token_ids) - 1 for s in scheduler.running)
        finished += scheduler.retire()
    assert (sorted(map(id, finished)), blocks.free) == (sorted(map(id, completions)), count)
