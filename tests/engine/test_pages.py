import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from glm_jax._src.engine.pages import PagePool
from glm_jax._src.engine.tokens import Tokens

SIZE = 5
KEYS = st.sampled_from([bytes([i]) for i in range(7)])


class PoolAgainstLists(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = PagePool(SIZE)
        self.held, self.page_of, self.oldest_first = [], {}, []

    @precondition(lambda self: len(set(self.held)) < SIZE)
    @rule(key=st.none() | KEYS)
    def allocate(self, key):
        must_evict = len({*self.held, *self.page_of.values()}) == SIZE
        page, evicted = self.pool.allocate()
        assert page not in self.held
        if must_evict:
            assert page == self.oldest_first.pop(0) == self.page_of.pop(evicted)
        else:
            assert evicted is None and page not in self.page_of.values()
        self.held.append(page)
        if key:
            self.pool.publish(page, key)
            self.page_of.setdefault(key, page)

    @rule(key=KEYS)
    def share(self, key):
        page = self.pool.find(key)
        assert page == self.page_of.get(key)
        if page is not None:
            self.pool.acquire(page)
            self.held.append(page)
            self.oldest_first = [other for other in self.oldest_first if other != page]

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 99))
    def release(self, which):
        page = self.held.pop(which % len(self.held))
        self.pool.release(page)
        if page not in self.held and page in self.page_of.values():
            self.oldest_first.append(page)

    @rule(key=KEYS)
    def touch(self, key):
        assert self.pool.touch(key) == (key in self.page_of)
        self.oldest_first.sort(key=lambda page: page == self.page_of.get(key))

    @rule(key=KEYS)
    def forget(self, key):
        self.pool.forget(key)
        page = self.page_of.pop(key, None)
        self.oldest_first = [other for other in self.oldest_first if other != page]

    @invariant()
    def no_page_leaks(self):
        assert self.pool.num_available == SIZE - len(set(self.held))


TestPool = PoolAgainstLists.TestCase
TestPool.settings = settings(max_examples=40, deadline=None, derandomize=True)


def keys(token_ids, drafting=False):
    return Tokens(np.array(token_ids, np.int32), drafting=drafting).keys


def test_equal_pages_after_different_prefixes_have_different_keys():
    assert keys([1] * 64 + [3] * 64)[1] != keys([2] * 64 + [3] * 64)[1]


def test_with_drafting_a_key_covers_the_token_after_its_page():
    page = [5] * 64
    assert keys(page + [1]) == keys(page + [2]) == keys(page)
    assert keys(page + [1], True) != keys(page + [2], True)
    assert keys(page, True) == []


def test_generated_tokens_give_the_keys_that_a_prompt_would():
    tokens = Tokens(np.arange(70, dtype=np.int32), drafting=True)
    for token in range(70, 200):
        tokens.generated.append(token)
        tokens.extend_keys()
    assert tokens.keys == keys(range(200), True)
    assert len(tokens.keys) == 3
