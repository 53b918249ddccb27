import jax
import numpy as np
import pytest
from scipy import special, stats

from glm_jax import SamplingParams
from glm_jax._src.core.plan import Admission
from glm_jax._src.step.sampling import sample
from glm_jax._src.step.state import settings_row

VOCABULARY, DRAWS = 48, 4000
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "seed": 7}
LOGITS = np.random.default_rng(0).normal(0, 1.5, VOCABULARY).astype(np.float32)
ORDER = np.argsort(-LOGITS).tolist()


def draw(logits=LOGITS, drafts=(0, 0), prompt=(), output=(), stops=(), limit=VOCABULARY, **params):
    """[DRAWS, 3] tokens. Draw i stands at position len(prompt) + i."""
    params = SamplingParams(**{**NEUTRAL, **params})
    admission = Admission(0, params, np.array([*prompt, *output], int), len(prompt), stops, limit)
    row = settings_row(admission, VOCABULARY)
    settings = jax.tree.map(lambda value: np.broadcast_to(value, (DRAWS, *value.shape)), row)
    positions = len(prompt) + np.arange(DRAWS)[:, None] + np.arange(3)
    logits = np.broadcast_to(logits, (DRAWS, 3, VOCABULARY))
    return np.asarray(jax.jit(sample)(logits, np.tile(drafts, (DRAWS, 1)), positions, settings))


def by_sorting(temperature=1, top_p=1, top_k=0, min_p=0):
    shares = special.softmax(LOGITS.astype(float) / temperature)
    shares[shares < min_p * shares.max()] = 0
    shares[ORDER[top_k or VOCABULARY :]] = 0
    before = np.cumsum(shares[ORDER]) - shares[ORDER]
    shares[np.array(ORDER)[before >= top_p * shares.sum()]] = 0
    return shares / shares.sum()


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 3},
        {"top_p": 0.8},
        {"top_k": 5, "temperature": 0.7},
        {"min_p": 0.2},
        {"top_p": 0.6, "top_k": 12, "min_p": 0.01, "temperature": 2},
    ],
)
def test_draws_follow_the_truncated_distribution(params):
    expected = by_sorting(**params)
    seen = np.bincount(draw(**params)[:, 0], minlength=VOCABULARY)
    np.testing.assert_array_equal(seen > 0, expected > 0)
    assert stats.chisquare(seen[seen > 0], DRAWS * expected[seen > 0]).pvalue > 1e-3


@pytest.mark.parametrize(
    "params", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1}]
)
def test_the_narrowest_settings_keep_the_best_token(params):
    assert (draw(**params) == ORDER[0]).all()


def test_a_draw_depends_on_seed_and_position_and_not_on_its_row():
    tokens = draw()
    np.testing.assert_array_equal(tokens[1:, 0], tokens[:-1, 1])
    assert (tokens != draw(seed=8)).mean() > 0.5
    assert (tokens != draw(seed=7 + 2**32)).mean() > 0.5


def test_penalties_count_the_drafts_before_each_row():
    tokens = draw(drafts=ORDER[1:3], output=ORDER[:1], temperature=0, presence_penalty=2)
    assert tokens[0].tolist() == ORDER[1:4]


def test_only_the_repetition_penalty_sees_the_prompt():
    logits = np.full(VOCABULARY, -9, np.float32)
    logits[[5, 6]] = 2, 1.5
    greedy = {"logits": logits, "temperature": 0}
    assert draw(**greedy, prompt=[5], presence_penalty=2, frequency_penalty=2)[0, 0] == 5
    assert draw(**greedy, prompt=[5], repetition_penalty=1.5)[0, 0] == 6
    assert draw(**greedy, output=[5], frequency_penalty=0.3)[0, 0] == 5
    assert draw(**greedy, output=[5, 5], frequency_penalty=0.3)[0, 0] == 6
    assert draw(logits - 3, temperature=0, prompt=[5], repetition_penalty=2)[0, 0] == 6


def test_stop_tokens_wait_for_min_tokens():
    tokens = draw(prompt=[1, 2, 3], stops=ORDER[:1], min_tokens=2, temperature=0)
    assert tokens[0].tolist() == [ORDER[1], ORDER[1], ORDER[0]]


def test_no_bias_lifts_a_row_that_has_no_token():
    assert (draw(limit=40, logit_bias={39: 50, 40: 100}) == 39).all()
