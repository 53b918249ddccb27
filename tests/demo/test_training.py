"""The data and the export of scripts/train_demo.py. Training itself needs a GPU."""

from random import Random

import jax
import numpy as np
import pytest
import tokenizers

pytest.importorskip("tokenizers.trainers", reason="the train extra needs tokenizers 0.23")

from demo_training import batches, exam, export, objective, optimizer, tasks, text
from demo_training.student import Student

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.runner.layout import Layout
from glm_jax._src.text.chat_template import ChatTemplate
from glm_jax._src.text.tokenizer import Tokenizer
from glm_jax._src.weights.resolve import DEMO_MODEL


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizers.Tokenizer.from_file(str(DEMO_MODEL / "tokenizer.json"))


def draw(count, held_out):
    rng = Random(held_out)
    return [tasks.draw_example(rng, held_out) for _ in range(count)]


def test_training_prompts_do_not_drift_from_what_the_engine_renders(tokenizer):
    template = ChatTemplate(DEMO_MODEL, Tokenizer(DEMO_MODEL))
    for _, example in draw(200, held_out=False):
        served = template.encode(
            example.messages, example.tools, {"enable_thinking": example.thinking}
        )
        assert served.token_ids == tokenizer.encode(text.render_prompt(example)).ids


def test_exam_questions_do_not_leak_into_training():
    def subject(example):
        """The padded operands, the call with its city, or the name with its code."""
        return example.answer if example.quote else example.reasoning.splitlines()[0]

    trained = {subject(example) for _, example in draw(6000, held_out=False)}
    for questions in exam.make_questions(200, range(1)).values():
        assert not trained & {subject(question[0]) for question in questions}


def test_copy_hints_point_at_the_token_that_comes_next(tokenizer):
    batch = batches.Batch(*batches.make_rows(tokenizer.to_str(), "seed", 32, held_out=False))
    row, column = np.nonzero(batch.copy_distance)
    source = column + 1 - batch.copy_distance[row, column]
    assert len(row) > 50
    assert np.array_equal(batch.tokens[row, source], batch.tokens[row, column + 1])
    assert np.array_equal(batch.example[row, source], batch.example[row, column])
    assert not batch.is_reply[row, source].any()


def test_the_export_holds_the_rounded_experts_that_training_saw(tmp_path, tokenizer):
    glm = Student(seed=1).glm
    export.export(tmp_path, glm, tokenizer)
    layout = Layout.settle(EngineConfig(str(tmp_path), dtype="float32"))
    assert layout.drafts == 3
    assert layout.model == Layout.settle(EngineConfig()).model

    name, shape = "model.layers.2.mlp.experts.5.down_proj", (128, 256)
    loaded = np.asarray(layout.source(0).matrix(name, shape))
    unrounded = glm.model.layers[2].mlp.experts.down_proj[5]
    assert (
        np.isclose(loaded, jax.jit(objective.round_to_nvfp4)(unrounded), rtol=1e-4).mean() > 0.999
    )
    assert np.isclose(loaded, unrounded, rtol=1e-4).mean() < 0.1


def test_a_training_step_keeps_the_shapes_of_the_state_it_donates():
    state = optimizer.initial_state(seed=0)
    rows = np.zeros((len(batches.Batch._fields), 4, batches.ROW_LENGTH), np.int16)
    after, report = jax.eval_shape(optimizer.step, state, rows, optimizer.phase_at(0.5))
    assert jax.tree.leaves(jax.tree.map(np.shape, after)) == jax.tree.leaves(
        jax.tree.map(np.shape, state)
    )
    assert report.wrong.shape == rows.shape[1:]


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("Total: 0579</think>The sum is 579.", True),
        ("Total: 0579\nThe sum is 579.", True),
        ("Total: 0579</think>The sum is 1579.", False),
        ("The sum is 579.</think>", False),
    ],
)
def test_marking_takes_only_a_reply_that_ends_on_the_answer(reply, right):
    assert exam.is_right(tasks.Example([], "", "The sum is 579."), reply) is right
