"""Turns what a request asks of its reply into a `Grammar`, or says why that cannot be done."""

import contextlib
import functools
import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import llguidance

from glm_jax._src.core.errors import RequestError
from glm_jax._src.core.structured_outputs import StructuredOutputsParams
from glm_jax._src.text import tags
from glm_jax._src.text.grammar import limits, schemas, shortcuts
from glm_jax._src.text.grammar.matcher import Grammar, Vocabulary
from glm_jax._src.text.grammar.tool_calls import CallRules
from glm_jax._src.text.messages import normalize_tools
from glm_jax._src.text.tokenizer import Tokenizer

ToolChoice = str | Mapping[str, Any] | None

_CACHED_GRAMMARS = 32
# Enough to pretty-print, and bounded so that a model cannot write whitespace for ever.
_WHITESPACE = r" |\n[ \t]{0,40}"
_LIMITS = llguidance.LLParserLimits(
    # It numbers its symbols in 16 bits.
    max_grammar_size=60_000,
    # An optional property takes four.
    max_items_in_row=5 * limits.MAX_PROPERTIES,
    verbose_errors=False,
)
_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:)", re.MULTILINE)
_CALL_TAGS = (tags.CALL, tags.END_CALL, tags.KEY, tags.END_KEY, tags.VALUE, tags.END_VALUE)
# Otherwise llguidance tokenizes text that the grammar dictates, and calls Python in every mask.
_OPTIONS = '%llguidance {"no_forcing": true}'


class GrammarCompiler:
    """Thread-safe. llguidance compiles without the GIL, so other threads carry on meanwhile."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]):
        self._tokenizer = tokenizer
        self._new_vocabulary = functools.cache(
            functools.partial(Vocabulary, tokenizer, vocab_size, eos_token_ids)
        )
        self._lock = threading.Lock()
        # An agent sends the same tools on every turn.
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(
            lambda *key: limits.on_deep_stack(lambda: self._compile(*key))
        )

    def vocabulary(self) -> Vocabulary:
        """Built at first use, which takes over a second for GLM's tokenizer."""
        with self._lock:
            return self._new_vocabulary()

    def prepare_in_background(self) -> None:
        """Builds the vocabulary before serving starts: that holds the GIL, and would stall it."""

        def prepare() -> None:
            with contextlib.suppress(RequestError):  # A request that needs it will be told.
                self.vocabulary()

        threading.Thread(target=prepare, name="grammar-vocabulary").start()

    def compile(
        self,
        structured_outputs: StructuredOutputsParams | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = True,
    ) -> Grammar | None:
        """None when there is nothing to enforce. Tools and their choice are in OpenAI's form."""
        functions = [tool["function"] for tool in normalize_tools(tools)]
        mode, functions = _choose(tool_choice, functions)
        once = mode == "named" or parallel_tool_calls is False
        forced = mode in ("named", "required")
        answer = None if structured_outputs is None else _answer(structured_outputs)

        if answer is None and mode == "none":
            return Grammar(self.vocabulary(), None, self._tag_ids(_CALL_TAGS).values())
        if answer is None and not (functions and (forced or once or any(map(_strict, functions)))):
            return None
        calls = [
            [function["name"], function.get("parameters") or {}]
            if forced or _strict(function)
            else [function["name"], None]
            for function in functions
        ]
        # A forced call leaves no room for an answer.
        return self._compiled(None if forced else answer, limits.dump(calls, "tools"), forced, once)

    def _compile(self, answer: str | None, dumped_calls: str, forced: bool, once: bool) -> Grammar:
        calls = json.loads(dumped_calls)
        options, rules, parts = [], "", []
        if answer is not None:
            options.append("@answer")
            parts.append({"name": "answer", **json.loads(answer)})
        if calls:
            rules = self._call_rules(calls)
            if forced or answer is not None:
                options.append("call" if once else "call+")
            else:
                options.append("TEXT call?" if once else "TEXT (call TEXT)*")
                rules += f"\nTEXT: {schemas.ANY_TEXT}"
        main = {"lark_grammar": f"{_OPTIONS}\nstart: {' | '.join(options)}\n{rules}"}
        vocabulary = self.vocabulary()
        matcher = llguidance.LLMatcher(
            vocabulary.tokenizer,
            json.dumps({"grammars": [main, *parts]}),
            log_level=0,
            limits=_LIMITS,
        )
        if error := _first_step_error(matcher, vocabulary):
            asked = {"the structured output": answer, "the tools": calls}
            raise _refusal(" with ".join(name for name in asked if asked[name]), error)
        return Grammar(vocabulary, matcher, self._tag_ids([tags.CALL]).values())

    def _call_rules(self, calls: list[list[Any]]) -> str:
        tag_ids = self._tag_ids(_CALL_TAGS)
        if missing := [tag for tag in _CALL_TAGS if tag not in tag_ids]:
            raise RequestError(f"tool calls cannot be enforced: no token stands for {missing[0]}")
        rules, names = CallRules(tag_ids), []
        # Of two tools with one name, the parser knows the last.
        for name, parameters in dict(calls).items():
            what = f"the schema of tool {name!r:.80}"
            if parameters is not None:
                self._require_valid(parameters, what)
            try:
                if parameters is None:
                    names.append(rules.free_call(name))
                else:
                    names.append(rules.checked_call(name, shortcuts.fold_lengths(parameters)))
            except RequestError as error:
                raise _refusal(what, str(error)) from None
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                # llguidance has not looked at a part that no value can reach.
                raise _refusal(what, f"a keyword or a $ref is malformed: {error!r}") from None
        return f"call: {' | '.join(names)}\n{rules.text}"

    def _require_valid(self, schema: dict[str, Any], what: str) -> None:
        # Its own options could switch checks off.
        text = json.dumps({"grammars": [{"json_schema": {**schema, "x-guidance": {}}}]})
        if error := llguidance.LLMatcher.validate_grammar(text, limits=_LIMITS):
            raise _refusal(what, error)

    def _tag_ids(self, names: Sequence[str]) -> dict[str, int]:
        found = {tag: self._tokenizer.control_id(tag) for tag in names}
        return {tag: token_id for tag, token_id in found.items() if token_id is not None}


def _choose(choice: ToolChoice, functions: list[Any]) -> tuple[str, list[Any]]:
    """The kind of choice, and the functions that it leaves."""
    if choice is None or choice == "auto" or (choice == "none" and not functions):
        return "auto", functions
    if choice == "none":
        return "none", []
    if choice == "required":
        if not functions:
            raise RequestError("tool_choice is 'required', but there are no tools")
        return "required", functions
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise RequestError(
            "tool_choice must be 'auto', 'none', 'required' or "
            f"{{'type': 'function', 'function': {{'name': ...}}}}, not {choice!r:.80}"
        )
    if named := [function for function in functions if function["name"] == name]:
        return "named", named
    raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools")


def _strict(function: Mapping[str, Any]) -> bool:
    return function.get("strict") is True


def _answer(params: StructuredOutputsParams) -> str:
    """One of llguidance's grammars, as JSON."""
    limits.dump(
        [params.regex, params.choice, params.grammar, params.whitespace_pattern], "constraint"
    )
    if params.regex is not None:
        lark = f"start: {schemas.regex(params.regex)}"
    elif params.choice is not None:
        lark = f"start: CHOICE\nCHOICE: {' | '.join(map(schemas.literal, params.choice))}"
    elif params.grammar is not None:
        lark = _as_lark(params.grammar)
    else:
        return json.dumps({"json_schema": _json_schema(params)})
    return json.dumps({"lark_grammar": lark})


def _as_lark(grammar: str) -> str:
    limits.require_size(grammar, "grammar", limits.MAX_GRAMMAR_BYTES)
    grammar = grammar.removeprefix("\ufeff")
    if _LARK_START.search(grammar):
        return grammar
    limits.require_at_most(grammar.count("::="), limits.MAX_GBNF_RULES, "GBNF rules")
    try:
        return shortcuts.gbnf_as_lark(grammar)
    except Exception as error:  # The converter has no one error class for its refusals.
        raise _refusal("the grammar, read as GBNF as it has no `start:`,", str(error)) from None


def _json_schema(params: StructuredOutputsParams) -> dict[str, Any]:
    schema: Any = {"type": "object"} if params.json is None else params.json
    if isinstance(schema, str):
        limits.require_size(schema, "schema")
        try:
            schema = json.loads(schema.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, Mapping):
        raise RequestError(f"the schema must be a JSON object, not {schema!r:.80}")
    style: dict[str, Any] = {"whitespace_pattern": params.whitespace_pattern or _WHITESPACE}
    if params.disable_any_whitespace:
        style = {"whitespace_flexible": False}
    schema = json.loads(limits.dump(schema, "schema"))
    return {**shortcuts.fold_lengths(schema), "x-guidance": style}


def _first_step_error(matcher: llguidance.LLMatcher, vocabulary: Vocabulary) -> str:
    """Takes one step and undoes it, as verifying a draft does. Some faults show only then."""
    allowed = matcher.compute_logit_bias()
    token_id = len(allowed) - len(allowed.lstrip(b"\0"))
    if not matcher.is_error() and token_id not in vocabulary.eos_token_ids:
        matcher.consume_token(token_id)
        matcher.rollback(1)
    return matcher.get_error()


def _refusal(what: str, cause: str) -> RequestError:
    cause = re.sub(r"\s+", " ", re.split("<non-verbose|<backtrace", cause)[0]).strip()
    if cause.startswith("NoExtension"):  # llguidance's word for a mask that allows no token.
        cause = "no reply can satisfy it; does a rule or a $ref lead only to itself?"
    return RequestError(f"{what} cannot be enforced: {cause:.400}")
