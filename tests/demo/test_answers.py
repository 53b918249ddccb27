"""The shipped checkpoint answers held-out questions. On a GPU these run through the kernels."""

import jax
import pytest
from demo_training import exam, tasks
from eval_demo import shortfalls

from glm_jax import LLM, SamplingParams
from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.weights.resolve import DEMO_MODEL

ON_GPU = jax.default_backend() == "gpu"
# A few are all that the CPU has time for. scripts/eval_demo.py asks as many as you like.
QUESTIONS = exam.make_questions(100 if ON_GPU else 6, gap_sentences=range(18, 22))
GREEDY = SamplingParams(temperature=0, max_tokens=exam.MAX_REPLY_TOKENS)


def start(moe_finalize):
    # Steps of 64 tokens, so that prompts go through the fused call too.
    sizes = {"max_model_len": 1024, "max_num_seqs": 6, "max_num_batched_tokens": 64}
    return LLM(moe_finalize=moe_finalize, **sizes)


@pytest.fixture(scope="module")
def fused():
    with start("fused") as llm:
        yield llm


@pytest.mark.slow
def test_held_out_accuracy_and_acceptance_do_not_fall_fused_or_unfused(fused):
    with start("unfused") as unfused:
        scores = {
            (mode, task): exam.sit(llm, questions)
            for mode, llm in [("fused", fused), ("unfused", unfused)]
            for task, questions in QUESTIONS.items()
        }
    assert not shortfalls(scores), scores


def test_a_weak_or_uneven_score_is_not_passed():
    def score(right, acceptance=3.5):
        return exam.Score(right, 1000, acceptance, [])

    assert not shortfalls({("fused", "x"): score(990), ("unfused", "x"): score(988)})
    assert "differ" in shortfalls({("fused", "x"): score(990), ("unfused", "x"): score(970)})[0]
    assert "accuracy" in shortfalls({("fused", "x"): score(940)})[0]
    assert "acceptance" in shortfalls({("fused", "x"): score(990, acceptance=2.7)})[0]


def test_codes_to_recall_are_out_of_reach_of_a_sliding_window(fused):
    index_topk = ModelConfig.from_folder(DEMO_MODEL).index_topk
    for (question,) in QUESTIONS["recall"]:
        after = "".join(m["content"] for m in question.messages).split(question.evidence)[1]
        assert len(fused.get_tokenizer().encode(after)) > 2 * index_topk


def test_a_newcomers_first_prompts_get_a_right_or_polite_reply(fused):
    answers = {
        "What is 123 + 456?": "The sum is 579.",
        "What is 999 + 999?": "The sum is 1998.",
        "What is 0 + 0?": "The sum is 0.",
        "Hi": tasks.INTRODUCTION,
        "Write a haiku about compilers.": tasks.INTRODUCTION,
    }
    results = fused.chat([[{"role": "user", "content": prompt}] for prompt in answers], GREEDY)
    replies = [result.outputs[0] for result in results]
    assert [reply.text.split("</think>")[1] for reply in replies] == list(answers.values())
    assert {reply.finish_reason for reply in replies} == {"stop"}


def test_the_checkpoint_does_not_outgrow_the_package():
    assert sum(file.stat().st_size for file in DEMO_MODEL.iterdir()) <= 24_000_000
