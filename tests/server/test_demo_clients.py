"""The official openai client against `glm-jax serve`, with the demo model at TP4."""

import json
import sys

import openai
import pytest
from serving.process import running_server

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


def test_whole_tool_call_loop(client):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    tools = [{"type": "function", "function": WEATHER}]
    request = {"model": "demo", "messages": messages, "tools": tools, "temperature": 0}
    with client.chat.completions.stream(**request) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = json.dumps({"temperature": 18, "condition": "sunny"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    reply = client.chat.completions.create(**request)
    assert reply.choices[0].message.content == "It is sunny and 18 degrees."
    assert reply.usage.prompt_tokens_details.cached_tokens >= 64
