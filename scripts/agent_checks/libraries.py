"""Asks for a typed answer in each way that one library offers. Runs in the libraries' environment.

Prints the word if every way gave the same answer.
"""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path

import pydantic

QUESTION = "Which word does the note hold?"


class Answer(pydantic.BaseModel):
    """The word, and its length."""

    word: str
    letters: int


def read_note() -> str:
    """Returns the note's text."""
    return Path("note.txt").read_text()


def with_pydantic_ai(model: str) -> Iterator[Answer]:
    from pydantic_ai import Agent, NativeOutput

    for api in ("openai-chat", "openai-responses", "anthropic"):
        agent = Agent(f"{api}:{model}", output_type=Answer, tools=[read_note])
        yield agent.run_sync(QUESTION).output
    agent = Agent(f"openai-chat:{model}", output_type=NativeOutput(Answer), tools=[read_note])
    yield agent.run_sync(QUESTION).output


def with_langchain(model: str) -> Iterator[Answer]:
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    question = f"{QUESTION} {read_note()}"
    chats = [ChatOpenAI(model=model, use_responses_api=responses) for responses in (False, True)]
    for chat in (*chats, ChatAnthropic(model=model)):
        for method in ("json_schema", "function_calling"):
            yield chat.with_structured_output(Answer, method=method).invoke(question)
    yield chats[0].with_structured_output(Answer, method="json_mode").invoke(question)


def with_openai_agents(model: str) -> Iterator[Answer]:
    from agents import Agent, Runner, function_tool

    agent = Agent(name="reader", model=model, tools=[function_tool(read_note)], output_type=Answer)

    async def whole_and_streamed() -> list[Answer]:
        whole = await Runner.run(agent, QUESTION)
        streamed = Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        return [whole.final_output, streamed.final_output]

    yield from asyncio.run(whole_and_streamed())


if __name__ == "__main__":
    ask = {
        "pydantic-ai": with_pydantic_ai,
        "langchain": with_langchain,
        "openai-agents": with_openai_agents,
    }[sys.argv[1]]
    first, *others = ask(sys.argv[2])
    if any(answer != first for answer in others):
        raise SystemExit(f"The answers differ: {[first, *others]}")
    print(first.word)
