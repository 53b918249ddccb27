"""Hands what a request asks of its reply to the grammar compiler."""

from glm_jax._src.server.request import Conversation, GenerationRequest
from glm_jax._src.text.grammar.compiler import GrammarCompiler
from glm_jax._src.text.grammar.matcher import Grammar
from glm_jax._src.text.messages import normalize_tools


def is_constrained(request: GenerationRequest) -> bool:
    """Cheap, so that a free request never waits behind another's schema."""
    chat = request.prompt
    if request.structured_outputs is not None:
        return True
    if not isinstance(chat, Conversation):
        return False
    if chat.tool_choice != "auto":
        return True
    # A load test sets the length itself, and replays whatever tools an agent had declared.
    if request.params.ignore_eos or request.params.min_tokens:
        return False
    functions = (tool["function"] for tool in normalize_tools(chat.tools))
    return any(function.get("strict") or not chat.parallel_tool_calls for function in functions)


def compile_constraint(compiler: GrammarCompiler, request: GenerationRequest) -> Grammar | None:
    if not isinstance(chat := request.prompt, Conversation):
        return compiler.compile(request.structured_outputs)
    return compiler.compile(
        request.structured_outputs, chat.tools, chat.tool_choice, chat.parallel_tool_calls
    )
