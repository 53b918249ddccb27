"""Held-out questions, put to the engine as a user would put them, and their marking."""

import dataclasses
import math
import re
from random import Random

from demo_training import tasks
from glm_jax import LLM, SamplingParams

MAX_REPLY_TOKENS = 255
# A question is one turn or several, and counts only if every turn is right.
Question = list[tasks.Example]


@dataclasses.dataclass(frozen=True)
class Score:
    right: int
    asked: int
    # Tokens a verify step, the target's own included.
    acceptance_length: float
    mistakes: list[str]

    @property
    def accuracy(self) -> float:
        return self.right / self.asked

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.accuracy * (1 - self.accuracy) / self.asked)


def make_questions(count: int, gap_sentences: range) -> dict[str, list[Question]]:
    """A code to recall is followed by `gap_sentences` of filler, of about 13 tokens each."""
    rng = Random("exam")

    def weather() -> Question:
        call = tasks.in_context(rng, tasks.tool_call(rng, held_out=True))
        result = tasks.tool_result(rng, held_out=True, asked=call)
        return [call, dataclasses.replace(result, thinking=call.thinking)]

    makers = {
        "addition": lambda: [tasks.in_context(rng, tasks.addition(rng, held_out=True))],
        "tool use": weather,
        "recall": lambda: [
            tasks.in_context(rng, tasks.recall(rng, True, rng.choice(gap_sentences)))
        ],
    }
    return {task: [make() for _ in range(count)] for task, make in makers.items()}


def is_right(example: tasks.Example, text: str) -> bool:
    """The reply must end on exactly the answer. How it got there is not marked."""
    return re.split("</think>|\n", text)[-1] == example.answer


def sit(llm: LLM, questions: list[Question]) -> Score:
    turns = [(number, turn) for number, question in enumerate(questions) for turn in question]
    prompts = [
        llm.encode_chat(
            turn.messages,
            tools=turn.tools or None,
            chat_template_kwargs={"enable_thinking": turn.thinking},
        )
        for _, turn in turns
    ]
    before = llm.stats()
    greedy = SamplingParams(temperature=0, max_tokens=MAX_REPLY_TOKENS)
    replies = [each.outputs[0] for each in llm.generate(prompts, greedy, use_tqdm=False)]
    after = llm.stats()
    mistakes = {
        number: f"wrote {reply.text!r} for {turn.answer!r}"
        for (number, turn), reply in zip(turns, replies, strict=True)
        if reply.finish_reason != "stop" or not is_right(turn, reply.text)
    }
    accepted = after.num_accepted_tokens - before.num_accepted_tokens
    acceptance = 1 + accepted / max(after.num_drafts - before.num_drafts, 1)
    return Score(len(questions) - len(mistakes), len(questions), acceptance, [*mistakes.values()])
