"""Runners that compile only the programs that a test really uses."""

import contextlib
import functools

from glm_jax import LLM
from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.engine.engine import Engine
from glm_jax._src.runner.runner import Runner
from glm_jax._src.step.step import sample_and_draft

_SMALL = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 64, "max_model_len": 512}


def with_draft_logits(program, model, state, forward):
    """The whole step, with the logits of its drafts as `extra`."""
    state, output, drafts = sample_and_draft(program, model, state, forward)
    # Not in a loop of XLA's: nothing would order its exchanges against those of the step.
    logits = model.head(drafts.hidden.reshape(-1, drafts.hidden.shape[-1]), program.execution)
    return state, output._replace(extra=logits.reshape(*drafts.token_ids.shape, -1))


def _start(folder, options):
    config = EngineConfig(model=folder and str(folder), **{**_SMALL, **options})
    return config, distributed.start(config, make_runner=functools.partial(Runner, warm_up=False))


@contextlib.contextmanager
def lazy_runner(folder, **options):
    with _start(folder, options)[1] as group:
        yield group.runner


@contextlib.contextmanager
def lazy_llm(folder, **options):
    with LLM._from_engine(Engine(*_start(folder, options))) as llm:
        yield llm
