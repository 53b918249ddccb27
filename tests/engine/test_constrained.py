"""How the engine orders a constrained step's launch and masks, on a runner with no model."""

import dataclasses
import queue

import numpy as np
import pytest

from glm_jax import LLM, SamplingParams, StructuredOutputsParams
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import RequestError
from glm_jax._src.core.plan import Sizes
from glm_jax._src.distributed import RankGroup
from glm_jax._src.engine.engine import Engine
from tests.support.fake_runner import FakeRunner, solo

LETTERS = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[a-z]{5}"))


class BlockingRunner(FakeRunner):
    """A launch returns only once its masks have come. It samples the last token they allow."""

    def __init__(self):
        super().__init__(Sizes(256, 2, 64, 0, 8))
        self.posted, self.tickets, self.obeys = queue.SimpleQueue(), [], True
        self.post_masks = self.posted.put

    def launch(self, plan):
        self.tickets.append(plan.mask_ticket)
        pending = super().launch(plan)
        if plan.mask_ticket:
            ticket, masks, rows = self.posted.get(timeout=60)
            assert ticket == plan.mask_ticket
            sampled = pending.value.sampled
            for slot, (row,) in zip([*plan.decodes, *(c.slot for c in plan.chunks)], rows):
                if row and self.obeys:
                    bits = np.unpackbits(masks[row].view(np.uint8), bitorder="little")
                    token_ids = np.flatnonzero(bits)[-1:].tolist()
                    sampled[slot] = dataclasses.replace(sampled[slot], token_ids=token_ids)
        return pending


@pytest.fixture
def llm():
    with LLM._from_engine(Engine(EngineConfig(), RankGroup(BlockingRunner()))) as llm:
        yield llm


def test_masks_reach_a_launch_that_blocks_and_free_steps_wait_for_none(llm):
    free = SamplingParams(max_tokens=30, ignore_eos=True)
    constrained, other = (r.outputs[0] for r in llm.generate([[1], [2]], [LETTERS, free]))
    assert constrained.text.islower() and len(constrained.text) == 5
    assert constrained.finish_reason == "stop"
    assert other.token_ids == solo([2], 30)
    tickets = llm._engine.ranks.runner.tickets
    assert tickets[:3] == [1, 2, 3] and tickets[-10:] == [0] * 10


def test_a_token_outside_the_grammar_fails_its_request_alone(llm):
    llm._engine.ranks.runner.obeys = False
    failed, other = llm.generate([[1], [2]], [LETTERS, SamplingParams(max_tokens=9)])
    assert failed.outputs[0].finish_reason == "error" and "constraint" in str(failed.error)
    assert other.outputs[0].token_ids == solo([2], 9)


def test_the_step_in_flight_gets_its_masks_when_its_request_is_aborted(llm):
    endless = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a{200}"))
    for _ in range(3):
        next(llm.stream([1], endless))
    assert llm.generate([1], LETTERS)[0].outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("setting", [{"min_tokens": 9}, {"ignore_eos": True}])
def test_a_setting_that_keeps_a_grammar_from_ending_is_refused(llm, setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        llm.generate([1], dataclasses.replace(LETTERS, **setting))
