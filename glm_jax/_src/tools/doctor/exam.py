"""Questions that sound weights answer, put to the engine as a user would put them."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

from glm_jax._src.core.model_config import ModelConfig
from glm_jax._src.core.sampling_params import SamplingParams
from glm_jax._src.llm import LLM
from glm_jax._src.text import reply
from glm_jax._src.text.declared_tools import DeclaredTools
from glm_jax._src.text.reply_parser import ReplyParser
from glm_jax._src.tools.doctor.findings import REPORT_IT, Finding, skipped, verdict

# Each question with a pattern that its answer holds. The demo model knows the first kind only.
SUMS = {
    "What is 123 + 456?": "579",
    "What is 807 + 96?": "903",
    "What is 999 + 745?": "1,?744",
}
KNOWLEDGE = {
    "What is the capital of Australia?": "Canberra",
    "法国的首都是哪座城市？请用中文回答。": "巴黎",
    "What does this Python print? print('stressed'[::-1].upper())": "DESSERTS",
    "Write a Python function named binary_search, with no explanation.": r"def binary_search\(",
}
_DEMO_VOCABULARY = 1024

WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}

# Up to this many tokens, the published models attend to everything and need no indexer.
_DENSE_TOKENS = 2048
_FILLER_WORDS = (
    "the old house by a quiet river and people went over that long road to see some tree"
)

# Tokens per step with 1 to 5 drafts, as published for GLM-5.2-FP8 on coding prompts.
PUBLISHED_ACCEPTANCE = (1.84, 2.50, 2.99, 3.33, 3.61)

# GLM-5.3 thinks whatever it is told, so a reply needs room for that.
_MAX_TOKENS, _DEMO_MAX_TOKENS = 2048, 128
_BRIEF = {"enable_thinking": False, "reasoning_effort": "low"}
_ADVICE = (
    "If the layers passed, suspect the files: compare them with the publisher's checksums, the "
    f"tokenizer and the chat template too. {REPORT_IT}"
)


class Exam:
    def __init__(self, llm: LLM, model: ModelConfig, max_model_len: int) -> None:
        self._llm, self._model, self._max_model_len = llm, model, max_model_len
        self._is_demo = model.vocab_size <= _DEMO_VOCABULARY
        self._max_tokens = _DEMO_MAX_TOKENS if self._is_demo else _MAX_TOKENS

    def findings(self) -> Iterator[Finding]:
        for check in (self.questions, self.recall, self.tool_call, self.acceptance):
            yield check()

    def questions(self) -> Finding:
        patterns = SUMS if self._is_demo else SUMS | KNOWLEDGE
        answers = [reply.text_of(parts, "content") for parts in self._ask(list(patterns))]
        wrong = [
            f"to {question!r} it said {answer[-120:]!r}"
            for (question, pattern), answer in zip(patterns.items(), answers)
            if not re.search(rf"(?<!\d){pattern}(?!\d)", answer)
        ]
        detail = "; ".join([f"{len(patterns) - len(wrong)} of {len(patterns)} right", *wrong])
        return verdict(
            not wrong, "questions", detail, _ADVICE, answers=dict(zip(patterns, answers))
        )

    def recall(self) -> Finding:
        """The indexer must keep the code, among twice as many positions as it may pick."""
        gap = max(_DENSE_TOKENS, 2 * self._model.index_topk)
        if gap + 2 * _DEMO_MAX_TOKENS > self._max_model_len:
            return skipped("recall", f"it needs a --max-model-len well above {gap}")
        filler, distance = self._filler(gap)
        facts = "The code for gate is 7305. The code for apple is 4821."
        (parts,) = self._ask([f"{facts} {filler} What is the code for apple?"])
        answer = reply.text_of(parts, "content")
        detail = f"asked for the code 4821 from {distance:,} tokens back, it said {answer[-120:]!r}"
        return verdict("4821" in answer, "recall", detail, _ADVICE, distance=distance)

    def tool_call(self) -> Finding:
        (parts,) = self._ask(["What is the weather in Paris?"], [WEATHER_TOOL])
        calls = [(part.name, part.text) for part in parts if part.kind == "call"]
        is_right = [(name, _city(text)[:5]) for name, text in calls] == [("get_weather", "Paris")]
        made = ", ".join(f"{name}({text[:120]})" for name, text in calls)
        made = made or f"no tool, and said {reply.text_of(parts, 'content')[-120:]!r}"
        detail = f"asked for the weather in Paris, it called {made}"
        return verdict(is_right, "tool call", detail, _ADVICE)

    def acceptance(self) -> Finding:
        """Over all replies so far. Wrong drafts change no token, so only this check sees them."""
        stats = self._llm.stats()
        if not stats.num_drafts:
            return skipped("drafts", "the model has no MTP layer, or drafting is off")
        drafts = len(stats.accepted_per_position)
        length = 1 + stats.num_accepted_tokens / stats.num_drafts
        published = PUBLISHED_ACCEPTANCE[drafts - 1]
        detail = (
            f"{length:.2f} tokens per step with {drafts} draft(s), over {stats.num_drafts} steps; "
            f"GLM-5.2's published figure is {published:.2f}"
        )
        advice = f"Serve with --num-speculative-tokens 0, which is then faster. {REPORT_IT}"
        # Other text accepts less than code does, but a broken MTP layer accepts almost nothing.
        is_sound = length - 1 >= (published - 1) / 3
        return verdict(is_sound, "drafts", detail, advice, length=length, published=published)

    def _filler(self, tokens: int) -> tuple[str, int]:
        """Sentences about nothing, of more than `tokens` tokens, and their exact count."""
        rng, words, encode = (
            random.Random(0),
            _FILLER_WORDS.split(),
            self._llm.get_tokenizer().encode,
        )
        text, count = "", 0
        while count <= tokens:
            for _ in range(max(1, (tokens - count) // 32)):
                text += " ".join(rng.choices(words, k=7)).capitalize() + ". "
            count = len(encode(text))
        return text.rstrip(), count

    def _ask(self, questions: Sequence[str], tools: Any = None) -> list[list[reply.Part]]:
        prompts = [
            self._llm.encode_chat(
                [{"role": "user", "content": question}], tools=tools, chat_template_kwargs=_BRIEF
            )
            for question in questions
        ]
        greedy = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=self._max_tokens)
        replies = []
        for prompt, result in zip(prompts, self._llm.generate(prompts, greedy, use_tqdm=False)):
            if result.error:
                raise result.error
            output = result.outputs[0]
            parser = ReplyParser(
                starts_in_reasoning=prompt.starts_in_reasoning, tools=DeclaredTools(tools)
            )
            pieces = parser.push(output.text)
            replies.append(
                reply.join(pieces + parser.finish(finished=output.finish_reason == "stop"))
            )
        return replies


def _city(arguments: str) -> str:
    try:
        return str(json.loads(arguments).get("city"))
    except ValueError:  # The call was cut short.
        return ""
