"""One conversation through each API, held by the official client as a program would hold it.

The clients validate every body and event against their own types.
"""

import json
from typing import NamedTuple

import anthropic
import openai

_OPTIONS = {"max_retries": 0, "_strict_response_validation": True}


class Turn(NamedTuple):
    reasoning: str
    content: str
    calls: list
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int


def openai_client(url, key="key"):
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=http, **_OPTIONS)


def anthropic_client(url, key="key"):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(base_url=url, api_key=key, http_client=http, **_OPTIONS)


class Dialogue:
    """`reply` asks the model, and leaves the client's own object in `last` and in `history`."""

    connect = staticmethod(openai_client)

    def __init__(self, url, question, functions=(), *, stream=False, model="m"):
        self.client, self.stream = self.connect(url), stream
        self.history = [{"role": "user", "content": question}]
        self.request = {"model": model, "extra_body": {"temperature": 0}}
        if functions:
            self.request["tools"] = [self.tool(function) for function in functions]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()


class Chat(Dialogue):
    def tool(self, function):
        return {"type": "function", "function": function}

    def reply(self, **fields):
        request = self.request | {"messages": self.history} | fields
        if self.stream:
            usage = {"stream_options": {"include_usage": True}}
            with self.client.chat.completions.stream(**request, **usage) as stream:
                self.last = stream.until_done().current_completion_snapshot
        else:
            self.last = self.client.chat.completions.create(**request)
        message, usage = self.last.choices[0].message, self.last.usage
        self.history.append(message)
        self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        calls = [call.function for call in message.tool_calls or ()]
        return Turn(
            getattr(message, "reasoning", ""),
            message.content or "",
            [(call.name, json.loads(call.arguments)) for call in calls],
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.completion_tokens_details.reasoning_tokens,
        )

    def answer_calls(self, result):
        calls = self.last.choices[0].message.tool_calls
        self.history += [{"role": "tool", "tool_call_id": c.id, "content": result} for c in calls]


class Messages(Dialogue):
    connect = staticmethod(anthropic_client)

    def tool(self, function):
        return {"input_schema" if k == "parameters" else k: v for k, v in function.items()}

    def reply(self, **fields):
        request = self.request | {"messages": self.history, "max_tokens": 250} | fields
        if self.stream:
            with self.client.messages.stream(**request) as stream:
                self.last = stream.get_final_message()
        else:
            self.last = self.client.messages.create(**request)
        blocks, usage = self.last.content, self.last.usage
        self.history.append({"role": "assistant", "content": blocks})
        self.cached_tokens = usage.cache_read_input_tokens
        return Turn(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.name, block.input) for block in blocks if block.type == "tool_use"],
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.output_tokens,
            usage.output_tokens_details.thinking_tokens,
        )

    def answer_calls(self, result):
        ids = [block.id for block in self.last.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": i, "content": result} for i in ids]
        self.history.append({"role": "user", "content": results})


class Responses(Dialogue):
    def tool(self, function):
        return {"type": "function", **function}

    def reply(self, **fields):
        request = self.request | {"input": self.history} | fields
        if self.stream:
            with self.client.responses.stream(**request) as stream:
                self.events = list(stream)
            self.last = self.events[-1].response
            self._check_events()
        else:
            self.last = self.client.responses.create(**request)
        items, usage = self.last.output, self.last.usage
        self.history += items
        self.cached_tokens = usage.input_tokens_details.cached_tokens
        calls = [i for i in items if i.type == "function_call" and i.status == "completed"]
        return Turn(
            "".join(item.content[0].text for item in items if item.type == "reasoning"),
            self.last.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            usage.input_tokens,
            usage.output_tokens,
            usage.output_tokens_details.reasoning_tokens,
        )

    def answer_calls(self, result):
        ids = [item.call_id for item in self.last.output if item.type == "function_call"]
        self.history += [
            {"type": "function_call_output", "call_id": i, "output": result} for i in ids
        ]

    def _check_events(self):
        """Clients read the deltas, the finished items or the last event, so all must agree."""

        def text(item):
            return item.arguments if item.type == "function_call" else item.content[0].text

        assert [event.sequence_number for event in self.events] == list(range(len(self.events)))
        done = [event.item for event in self.events if event.type == "response.output_item.done"]
        deltas = [event for event in self.events if event.type.endswith(".delta")]
        assert (
            [(item.id, text(item)) for item in self.last.output]
            == [(item.id, text(item)) for item in done]
            == [(i.id, "".join(e.delta for e in deltas if e.item_id == i.id)) for i in done]
        )


APIS = [Chat, Messages, Responses]
