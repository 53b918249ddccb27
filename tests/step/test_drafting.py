"""Drafts are those of the published MTP layer, and they never change what is generated."""

import collections

import numpy as np
import pytest
from scipy import stats

from glm_jax import SamplingParams
from glm_jax._src.core.errors import ConfigError
from glm_jax._src.core.plan import Admission, Chunk, PageWrite, StepPlan
from tests.support.checkpoints import make_checkpoint, make_prompt
from tests.support.dense_model import DenseModel
from tests.support.runners import lazy_llm, lazy_runner, with_draft_logits

GREEDY = SamplingParams(temperature=0, top_p=1, top_k=0, min_p=0, repetition_penalty=1, seed=0)


def make_model(folder, **sizes):
    made = []

    def edit(config, tensors):
        norm = "model.layers.2.shared_head.norm.weight"
        spread = np.random.default_rng(0).uniform(0.1, 2, tensors[norm].shape)
        tensors[norm] = spread.astype(tensors[norm].dtype)
        # With two favoured tokens, random drafts are right often enough and wrong often enough.
        head = tensors["lm_head.weight"]
        head[65], head[66] = 8 * head[65], -8 * head[65]
        made.append(DenseModel(config, tensors))

    return make_checkpoint(folder, mtp=True, edit=edit, num_hidden_layers=2, **sizes), made[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


# Both the chunks and the decodes run in steps whose tokens the ranks divide.
SPLIT = {"tensor_parallel_size": 4, "max_num_seqs": 33, "max_num_batched_tokens": 132}


@pytest.mark.parametrize(
    ("options", "shares_selection"),
    [
        ({"tensor_parallel_size": 4}, True),
        (SPLIT, True),
        pytest.param({}, False, marks=pytest.mark.slow),
    ],
)
def test_draft_logits_match_a_reference_fed_the_normed_state(tmp_path, options, shares_selection):
    folder, dense = make_model(tmp_path, index_share_for_mtp_iteration=shares_selection)
    token_ids = make_prompt(120)
    prompt, accepted = np.array(token_ids), set()
    with lazy_runner(folder, **options) as runner:
        if options is SPLIT:
            runner.buckets = [bucket for bucket in runner.buckets if bucket.tokens == 132]
        first = StepPlan(
            [Admission(0, GREEDY, prompt, len(prompt), (), dense.config["vocab_size"])],
            [PageWrite(0, 0, [5, 2, 7])],
            chunks=[Chunk(0, 0, prompt[:61], token_ids[61])],
        )
        runner.launch(first, with_draft_logits)
        last = StepPlan(chunks=[Chunk(0, 61, prompt[61:], None)])
        for plan in [last, *[StepPlan(decodes=[0])] * 12]:
            pending = runner.launch(plan, with_draft_logits)
            new = pending.result().sampled[0].token_ids
            token_ids += new
            accepted.add(len(new) - 1)
            actual = np.asarray(pending.output.extra)[0]
            np.testing.assert_allclose(actual, dense.draft_logits(token_ids, 3), atol=1e-3)

    assert len(accepted) > 1, "every step accepted as many drafts"
    assert token_ids[120:] == dense.logits(token_ids[:-1])[119:].argmax(1).tolist()
    assert np.abs(actual - dense.draft_logits(token_ids, 3, feed_normed=False))[1:].max() > 0.1


@pytest.mark.parametrize("which", ["random", pytest.param("demo", marks=pytest.mark.slow)])
def test_greedy_tokens_do_not_depend_on_the_number_of_drafts(model, which):
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    results = []
    for drafts in (0, 1, 3, 5):
        with lazy_llm(
            model[0] if which == "random" else None, num_speculative_tokens=drafts
        ) as llm:
            (result,) = llm.chat([{"role": "user", "content": "What is 687 + 948?"}], params)
            results.append(result.outputs[0].token_ids)
            assert (llm.stats().num_accepted_tokens > 0) == (drafts > 0)
    assert len(results[0]) == 60
    assert results[1:] == results[:1] * 3


@pytest.mark.slow
def test_sampled_text_keeps_the_target_distribution_unless_acceptance_is_biased(model):
    folder, dense = model
    temperature, top_k, length, samples = 4.0, 3, 3, 400

    def first_draft_is_right(prompt):
        token_ids = [*prompt, dense.logits(prompt)[-1].argmax()]
        return dense.draft_logits(token_ids, 1).argmax() == dense.logits(token_ids)[-1].argmax()

    prompt = next(filter(first_draft_is_right, (make_prompt(5, seed) for seed in range(99))))

    def continuations(start):
        if len(start) == length:
            return {start: 1.0}
        logits = dense.logits(prompt + list(start))[-1][:273] / temperature
        best = np.argsort(-logits)[:top_k].tolist()
        shares = np.exp(logits[best]) / np.exp(logits[best]).sum()
        return {
            text: share * rest
            for token, share in zip(best, shares)
            for text, rest in continuations((*start, token)).items()
        }

    def p_value(llm):
        settings = {"temperature": temperature, "top_k": top_k, "max_tokens": length}
        params = [SamplingParams(**settings, ignore_eos=True, seed=n) for n in range(samples)]
        results = llm.generate([prompt] * samples, params, use_tqdm=False)
        seen = collections.Counter(tuple(result.outputs[0].token_ids) for result in results)
        expected = {text: samples * share for text, share in continuations(()).items()}
        common = [text for text in expected if expected[text] >= 5]
        cells = [(seen[text], expected[text]) for text in common]
        cells.append(tuple(samples - sum(column) for column in zip(*cells)))
        return stats.chisquare(*zip(*cells)).pvalue

    with lazy_llm(folder, max_num_seqs=8) as llm:
        assert p_value(llm) > 0.01
        counts = llm.stats()
        assert 0 < counts.num_accepted_tokens < counts.num_draft_tokens
        # Keeps the first draft at three steps in ten, whatever the target says.
        llm._engine.ranks.runner.reconfigure(synthetic_acceptance_length=1.3)
        assert p_value(llm) < 1e-6


def test_synthetic_acceptance_forces_the_mean_length(model):
    with lazy_llm(model[0], synthetic_acceptance_length=2.6) as llm:
        llm.generate([1, 2], SamplingParams(max_tokens=500, ignore_eos=True, seed=0))
        counts = llm.stats()
    assert 1 + counts.num_accepted_tokens / counts.num_drafts == pytest.approx(2.6, abs=0.1)


def test_drafts_default_to_three_only_where_the_layer_is_stored(model, tmp_path):
    def drop_the_layer(config, tensors):
        for name in [name for name in tensors if name.startswith("model.layers.4.")]:
            del tensors[name]

    stripped = make_checkpoint(tmp_path, mtp=True, edit=drop_the_layer)
    for folder, drafts in ((model[0], 3), (stripped, 0)):
        with lazy_runner(folder) as runner:
            assert runner.sizes.num_speculative_tokens == drafts
    refusal = pytest.raises(ConfigError, match=r"needs the MTP layer \(model.layers.4")
    with refusal, lazy_runner(stripped, num_speculative_tokens=2):
        pass
