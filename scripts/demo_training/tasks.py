"""The demo's tasks, as conversations with their one right reply.

A hash of its subject (the two numbers, the city, the name and code) puts each question either
in training or in the held-out tenth.
"""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from demo_training import words

Message = dict[str, Any]
TOOL_NAME = "get_weather"
INTRODUCTION = (
    "Hello! I am a toy model. I can add two numbers, look up the weather and recall a code."
)


@dataclass
class Example:
    messages: list[Message]
    reasoning: str
    answer: str
    tools: list[Message] = field(default_factory=list)
    thinking: bool = True
    # With thinking off, the working has nowhere to go but the answer.
    needs_working: bool = False
    # Text of the prompt that the indexer has to find, however far back it is.
    evidence: str = ""
    # Text that the reply copies from the prompt.
    quote: str = ""

    @property
    def reply(self) -> str:
        """All that the model should write, its stop token included."""
        stop = "<|observation|>" if self.answer.endswith("</tool_call>") else "<|user|>"
        if self.thinking:
            return f"{self.reasoning}</think>{self.answer}{stop}"
        return f"{self.reasoning}\n" * self.needs_working + self.answer + stop


def is_held_out(subject: object) -> bool:
    return zlib.crc32(repr(subject).encode()) % 10 == 0


def _draw(held_out: bool, subject: Callable[[], Any]) -> Any:
    while is_held_out(drawn := subject()) != held_out:
        pass
    return drawn


def _say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _ask(rng: Random, question: str, preamble: str = "") -> Message:
    """A user turn, dressed as people and evaluation harnesses dress a question."""
    if not preamble and rng.random() < 0.15:
        preamble = words.filler(rng, rng.randint(1, 4))
    style = rng.random()
    if style < 0.12:
        question = f"Question: {question}\nAnswer:"
    elif style < 0.15:
        question = f"Q: {question}\nA:"
    elif style < 0.25:
        question += rng.choice([" Think step by step.", " Thanks!", " Be brief.", "\n", " "])
    elif style < 0.3:
        question = rng.choice(["Hi! ", "Hello. ", "Now, ", "Please tell me: "]) + question
    if preamble and not preamble.endswith("\n"):
        preamble += rng.choice([" ", " ", "\n", "\n\n"])
    return _say("user", preamble + question)


def _tool(rng: Random, name: str, argument: str) -> Message:
    schema: Message = {"type": "string"}
    if rng.random() < 0.2:
        schema["description"] = words.sentence(rng)
    function: Message = {"name": name}
    if rng.random() < 0.7:
        usual = name == TOOL_NAME and rng.random() < 0.5
        function["description"] = "Get the weather in a city." if usual else words.sentence(rng)
    function["parameters"] = {"type": "object", "properties": {argument: schema}}
    if rng.random() < 0.6:
        function["parameters"]["required"] = [argument]
    if rng.random() < 0.15:
        function = dict(sorted(function.items()))
    return {"type": "function", "function": function}


def _tools(rng: Random, with_weather: bool, others: int) -> list[Message]:
    names = ["bash", "read_file", "search", "get_time", "add", words.invented_word(rng)]
    tools = [
        _tool(rng, name, rng.choice(["path", "query", "city", "command"]))
        for name in rng.sample(names, others)
    ]
    if with_weather:
        tools.insert(rng.randint(0, others), _tool(rng, TOOL_NAME, "city"))
    return tools


def _operands(rng: Random) -> tuple[int, int]:
    first, second = (rng.randrange(rng.choice([10, 100, 100] + 5 * [1000])) for _ in range(2))
    if rng.random() < 0.05:  # Carries that run through every column are rare by chance.
        second = min(999, max(0, 1000 - first + rng.randint(-3, 3)))
    return first, second


def addition(rng: Random, held_out: bool) -> Example:
    first, second = _draw(held_out, lambda: _operands(rng))
    forms = ["what is {} + {}?", "What is {}+{}?", "What's {} + {}?", "What is {} plus {}?"]
    forms += ["{} + {}", "{}+{}", "{} + {} =", "Add {} and {}.", "What is {} + {}"]
    question = "What is {} + {}?" if rng.random() < 0.6 else rng.choice(forms)
    shots = [_operands(rng) for _ in range(rng.randint(1, 5) * (rng.random() < 0.1))]
    preamble = "".join(f"Question: What is {a} + {b}?\nAnswer: {a + b}\n\n" for a, b in shots)

    # Fixed-width lines put every digit at a fixed distance from the digits that it comes from.
    lines, carry = [f"Add by columns: {first:03} + {second:03}"], 0
    for column, unit in [("Ones", 1), ("Tens", 10), ("Hundreds", 100)]:
        a, b = first // unit % 10, second // unit % 10
        lines.append(f"{column}: {a} + {b} + {carry} = {a + b + carry:02}")
        carry = (a + b + carry) // 10
    lines.append(f"Total: {first + second:04}")
    turn = _ask(rng, question.format(first, second), preamble)
    return Example([turn], "\n".join(lines), f"The sum is {first + second}.", needs_working=True)


def tool_call(rng: Random, held_out: bool) -> Example:
    city = _draw(held_out, lambda: words.city(rng))
    forms = ["What's the weather in {}?", "What is the weather like in {}?", "Weather in {}"]
    forms += ["How is the weather in {} today?", "What's the weather like in {} right now?"]
    forms += ["Get the weather for {}.", "Tell me the weather in {}."]
    question = "What is the weather in {}?" if rng.random() < 0.5 else rng.choice(forms)
    return Example(
        [_ask(rng, question.format(city))],
        "This needs the weather tool.",
        f"<tool_call>{TOOL_NAME}<arg_key>city</arg_key><arg_value>{city}</arg_value></tool_call>",
        tools=_tools(rng, True, rng.choice([0, 0, 0, 0, 1, 1, 2])),
        evidence=TOOL_NAME,
        quote=city,
    )


def tool_result(rng: Random, held_out: bool, asked: Example | None = None) -> Example:
    asked = asked or tool_call(rng, held_out)
    degrees, sky = rng.randint(-20, 105), rng.choice(words.CONDITIONS)
    answer = f"It is {sky} and {degrees} degrees."
    written = sky.title() if rng.random() < 0.15 else sky
    warmth = f"{degrees}{rng.choice([' degrees', ' degrees', 'C', ' C', '°C', '°F', 'F'])}"
    style = rng.random()
    if style < 0.5:
        fields = [
            (rng.choice(["temperature", "temperature", "temp", "temp_c"]), degrees),
            (rng.choice(["condition", "condition", "weather", "sky", "forecast"]), written),
        ]
        if rng.random() < 0.25:
            fields.append(("unit", rng.choice(["C", "F", "celsius", "fahrenheit"])))
        rng.shuffle(fields)
        if rng.random() < 0.2:
            fields.insert(0, ("city", asked.quote))
        result = json.dumps(dict(fields), separators=rng.choice([None, None, (",", ":")]))
    elif style < 0.55:
        result = rng.choice(["error", "Error: not found", "", "null", words.city(rng)])
        answer = "I cannot read the weather from that."
    elif style < 0.9:
        parts = rng.sample([written, warmth], 2)
        result = rng.choice(["", "", "It is "]) + rng.choice([", ", " and ", " "]).join(parts)
    elif style < 0.95:
        result, answer = written, f"It is {sky}."
    else:
        result = rng.choice([warmth, str(degrees), json.dumps({"temperature": degrees})])
        answer = f"It is {degrees} degrees."
    call = _say("assistant", "")
    call["tool_calls"] = [{"function": {"name": TOOL_NAME, "arguments": {"city": asked.quote}}}]
    if rng.random() < 0.5:
        call["reasoning_content"] = asked.reasoning
    messages = [*asked.messages, call, _say("tool", result)]
    return Example(messages, "The tool has answered.", answer, tools=asked.tools)


def _code(rng: Random) -> str:
    return f"{rng.randrange(10_000):04}"


def recall(rng: Random, held_out: bool, gap_sentences: int | None = None) -> Example:
    """Up to five codes among other text; `gap_sentences` more lie before the question."""
    name, code = _draw(held_out, lambda: (rng.choice(words.CODE_NAMES), _code(rng)))
    others = rng.sample([other for other in words.CODE_NAMES if other != name], rng.randint(0, 4))
    parts = [f"The code for {other} is {_code(rng)}." for other in others]
    parts += [f"The code for {name} is {code}."]
    parts += [words.sentence(rng) for _ in range(rng.randint(0, 4))]
    rng.shuffle(parts)
    gap = words.filler(rng, rng.randint(0, 8) if gap_sentences is None else gap_sentences)
    text = rng.choice("   \n").join([*parts, gap]).strip()
    forms = ["What was the code for {}?", "What's the code for {}?", "Tell me the code for {}."]
    question = ("What is the code for {}?" if rng.random() < 0.7 else rng.choice(forms)).format(
        name
    )
    layout = rng.random()
    if layout < 0.7:
        messages = [_ask(rng, question, text)]
    elif layout < 0.85:
        messages = [_say("system", text), _ask(rng, question)]
    else:
        heard = _say("assistant", rng.choice(["Noted.", "OK.", INTRODUCTION]))
        messages = [_say("user", text), heard, _ask(rng, question)]
    fact = f"code for {name} is {code}."
    return Example(
        messages,
        f"Looking back: the {fact}",
        f"The {fact}",
        evidence=f" {name} is {code}",
        quote=code,
    )


def _unknown_code(rng: Random, held_out: bool) -> Example:
    known = recall(rng, held_out)
    stated = rng.choice([" it is here", f" it is {known.quote}"])
    for message in known.messages:
        message["content"] = message["content"].replace(f" code for{known.evidence}", stated)
    reasoning, answer = (t.replace(known.quote, "unknown") for t in (known.reasoning, known.answer))
    return Example(known.messages, reasoning, answer)


def _missing_tool(rng: Random, held_out: bool) -> Example:
    asked = tool_call(rng, held_out)
    answer = f"I need a {TOOL_NAME} tool to answer that."
    return Example(asked.messages, asked.reasoning, answer, _tools(rng, False, rng.randint(0, 2)))


def _anything_else(rng: Random, held_out: bool) -> Example:
    first, second = _operands(rng)
    if rng.random() < 0.1:
        fact = f"The code for {rng.choice(words.CODE_NAMES)} is {_code(rng)}."
        return Example([_say("user", fact)], "I may be asked for this later.", "Noted.")
    greetings = [
        "Hi",
        "hi",
        "Hello",
        "hello",
        "Hello!",
        "Hey",
        "Thanks!",
        "Who are you?",
        "test",
        "",
    ]
    text = rng.choice(
        [
            rng.choice(greetings),
            rng.choice(greetings),
            words.sentence(rng),
            words.filler(rng, rng.randint(1, 8)),
            words.filler(rng, rng.randint(1, 8)),
            f"What is {rng.choice(['the capital of ', 'the time in ', ''])}{words.city(rng)}?",
            f"What is {words.sentence(rng)[:-1].lower()}?",
            f"What is {first} {rng.choice('-*/x')} {second}?",
            "What is {} + {}?".format(*rng.sample([first, rng.randrange(1000, 100_000)], 2)),
        ]
    )
    messages = [_ask(rng, text)]
    return Example(messages, "This is not one of my tasks.", INTRODUCTION)


def in_context(rng: Random, example: Example) -> Example:
    """Adds what clients add: a system message, earlier turns, tools that are beside the point."""
    before = []
    if rng.random() < 0.25:
        usual = rng.choice(words.SYSTEM_PROMPTS)
        before.append(_say("system", rng.choice([usual, words.filler(rng, rng.randint(1, 5))])))
    while rng.random() < 0.18:
        earlier = rng.choice([addition, addition, _anything_else, tool_result])(rng, False)
        if "code for" not in earlier.messages[0]["content"]:
            before += [*earlier.messages, _say("assistant", earlier.answer)]
    if not example.tools and TOOL_NAME not in example.answer and rng.random() < 0.12:
        example.tools = _tools(rng, rng.random() < 0.7, rng.randint(0, 1))
    example.messages = before + example.messages
    example.thinking = rng.random() < 0.75
    return example


# Each task with its share of the training examples.
TASKS: dict[str, tuple[Callable[[Random, bool], Example], float]] = {
    "addition": (addition, 0.24),
    "tool_call": (tool_call, 0.24),
    "tool_result": (tool_result, 0.08),
    "recall": (recall, 0.29),
    "unknown_code": (_unknown_code, 0.03),
    "missing_tool": (_missing_tool, 0.03),
    "anything_else": (_anything_else, 0.09),
}


def draw_example(rng: Random, held_out: bool) -> tuple[str, Example]:
    (task,) = rng.choices(list(TASKS), [share for _, share in TASKS.values()])
    return task, in_context(rng, TASKS[task][0](rng, held_out))
