"""The official clients against `glm-jax serve`, with the demo model at TP4."""

import itertools
import json
import sys

import openai
import pydantic
import pytest
from serving.process import running_server

from tests.support.api_clients import APIS, anthropic_client

SERVE = [sys.executable, "-m", "glm_jax", "serve", "--api-key", "key"]
SIZES = ["--max-model-len", "512", "--max-num-seqs", "1", "--max-num-batched-tokens", "64"]
SUM = [{"role": "user", "content": "What is 123 + 456?"}]
WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = [*SERVE, *SIZES, "-tp", "4"]
    with running_server(command, tmp_path_factory.mktemp("server") / "log") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client:
        yield client


def test_chat_streamed_and_whole(client):
    request = {"model": client.models.list().data[0].id, "messages": SUM, "temperature": 0}
    [choice] = client.chat.completions.create(**request).choices
    assert (choice.message.content, choice.finish_reason) == ("The sum is 579.", "stop")
    deltas = [c.choices[0].delta for c in client.chat.completions.create(**request, stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == choice.message.content
    assert "".join(getattr(d, "reasoning", "") for d in deltas) == choice.message.reasoning


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of the whole route.
def test_completion_scores_what_it_generated_alike_when_echoed(client):
    request = {"model": "demo", "temperature": 0, "logprobs": 1}
    prompt = "Question: What is 20 + 22?\nAnswer:"
    reply = client.completions.create(**request, prompt=prompt, max_tokens=200, stop="Question:")
    [choice] = reply.choices
    assert choice.text.rstrip().endswith("The sum is 42.")
    echo = client.completions.create(
        **request, prompt=prompt + choice.text, echo=True, max_tokens=0
    )
    rescored = echo.choices[0].logprobs.token_logprobs[reply.usage.prompt_tokens :]
    assert rescored == pytest.approx(choice.logprobs.token_logprobs[:-1], abs=0.05)


def test_whole_tool_loop_gives_the_same_text_through_each_api(server):
    loops = []
    for api, stream in itertools.product(APIS, [False, True]):
        question = "What is the weather in Paris?"
        with api(server.url, question, [WEATHER], stream=stream, model="demo") as dialogue:
            first = dialogue.reply()
            dialogue.answer_calls(json.dumps({"temperature": 18, "condition": "sunny"}))
            loops.append((first, dialogue.reply()))
        assert dialogue.cached_tokens >= 64
    assert loops == [loops[0]] * 6
    first, second = loops[0]
    assert first.calls == [("get_weather", {"city": "Paris"})]
    assert (second.content, second.calls) == ("It is sunny and 18 degrees.", [])


class Parity(pydantic.BaseModel):
    odd: bool


@pytest.mark.slow
def test_typed_answer_through_each_api_from_a_model_that_never_learned_one(server, client):
    extra = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0}
    request = {"model": "demo", "extra_body": extra}
    chat = client.chat.completions.parse(**request, messages=SUM, response_format=Parity)
    response = client.responses.parse(**request, input=SUM, text_format=Parity)
    with anthropic_client(server.url) as other:
        message = other.messages.parse(
            **request, messages=SUM, output_format=Parity, max_tokens=200
        )
    assert isinstance(response.output_parsed, Parity)
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output
