"""A runner that plays back a script. As a program, this is the `glm-jax` command on that runner."""

import functools
import threading
import time
from types import SimpleNamespace

import numpy as np

from glm_jax._src import distributed
from glm_jax._src.cli.main import main
from glm_jax._src.core.plan import Sampled, Scores, Sizes, StepResult
from glm_jax._src.core.sampling_params import MAX_LOGPROBS

# A prompt that starts with this token gets NaN logits.
POISON = 1


def logprob_of(token_id):
    return -1 - token_id / 1024


def _scores(token_ids):
    """Ids 0, 1, 2 and so on are always the likeliest."""
    top_ids = np.tile(np.arange(MAX_LOGPROBS), (len(token_ids), 1))
    own = np.asarray(token_ids)
    return Scores(logprob_of(own), top_ids, logprob_of(top_ids), own + 1)


class ScriptedRunner:
    """Every request gets `script`, `tokens_per_step` at a time, and then end-of-text tokens."""

    offload = None
    buckets = ()

    def __init__(self, sizes, eos_id):
        self.sizes, self.eos_id = sizes, eos_id
        self.script, self.tokens_per_step, self.step_seconds = [], 3, 0
        self.admissions, self.plans = [], []
        self.unblocked = threading.Event()
        self.unblocked.set()
        self._slots = {}

    def launch(self, plan):
        self.plans.append(plan)
        for admission in plan.admissions:
            self.admissions.append(admission)
            self._slots[admission.slot] = SimpleNamespace(
                position=len(admission.token_ids) - admission.prompt_length,
                finite=admission.token_ids[0] != POISON,
            )
        sampled = {slot: self._sample(slot, self.tokens_per_step) for slot in plan.decodes}
        prompt_scores = {}
        for chunk in plan.chunks:
            following = [*chunk.token_ids[1:], chunk.next_token]
            if chunk.next_token is None:
                sampled[chunk.slot] = self._sample(chunk.slot, 1)
                following.pop()
            if chunk.prompt_logprobs is not None:
                prompt_scores[chunk.slot] = _scores(following)
        return SimpleNamespace(result=lambda: self._wait(StepResult(sampled, prompt_scores, {})))

    def post_masks(self, masks):
        """The script pays no heed to masks. One that breaks its grammar fails its request."""

    def _sample(self, slot, count):
        state = self._slots[slot]
        ids = (self.script[state.position : state.position + count] + [self.eos_id] * count)[:count]
        state.position += count
        return Sampled(ids, _scores(ids), state.finite)

    def _wait(self, result):
        time.sleep(self.step_seconds)
        self.unblocked.wait()
        return result


def slow_runner(config, devices):
    runner = ScriptedRunner(Sizes(4096, 4, 256, 5, 260), eos_id=0)
    runner.step_seconds = 0.02
    return runner


if __name__ == "__main__":
    # Other ranks find the function by name, and their `__main__` is not this module.
    from tests.support import scripted_runner

    distributed.start = functools.partial(
        distributed.start, make_runner=scripted_runner.slow_runner
    )
    main()
