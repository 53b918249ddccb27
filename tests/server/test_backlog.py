from hypothesis import given, settings
from hypothesis import strategies as st

from glm_jax._src.engine.deltas import Delta
from glm_jax._src.server import backlog

# A choice that gets a token, or None for a read.
STEPS = st.lists(st.none() | st.integers(0, 2), max_size=60)


@settings(deadline=None, derandomize=True)
@given(STEPS, st.booleans())
def test_each_choices_tokens_come_out_whole_and_in_order_and_no_byte_stays_counted(steps, stream):
    held, sent, received, counted = backlog.Backlog(), [[], [], []], [[], [], []], 0

    def read():
        if taken := held.take(all_of_it=stream):
            index, delta, size = taken
            assert delta.text == "x" * len(delta.token_ids)
            received[index] += delta.token_ids + [None] * bool(delta.finish_reason)
            return size
        return 0

    limits = backlog._MAX_SINGLE_DELTAS, backlog._JOINED_TOKENS
    backlog._MAX_SINGLE_DELTAS, backlog._JOINED_TOKENS = 2, 4
    try:
        for token_id, index in enumerate(steps):
            if index is None:
                counted -= read()
            else:
                sent[index].append(token_id)
                counted += held.put(index, Delta([token_id], "x"), join=not stream)
            assert counted == held.num_bytes
        for index in range(3):
            counted += held.put(index, Delta(finish_reason="stop"), join=not stream)
    finally:
        backlog._MAX_SINGLE_DELTAS, backlog._JOINED_TOKENS = limits
    while held:
        counted -= read()
    assert received == [[*token_ids, None] for token_ids in sent] and counted == 0
