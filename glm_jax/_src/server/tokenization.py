"""vLLM's `/tokenize` and `/detokenize`, and Anthropic's count of tokens."""

import contextlib
from collections.abc import Iterator

from glm_jax._src.core.errors import ContextLengthError, RequestError
from glm_jax._src.server.body import Body, TokenIds
from glm_jax._src.server.completions.body import ConversationBody
from glm_jax._src.server.encoding import Json
from glm_jax._src.server.messages.body import CountTokensBody
from glm_jax._src.server.service import Service

MAX_TEXT_BYTES = 64 << 20
_COUNTED_TOKENS = 1 << 20


class TokenizeBody(ConversationBody):
    """Holds either `prompt` or `messages`."""

    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds


def tokenize(service: Service, body: TokenizeBody) -> Json:
    if (body.prompt is None) == ("messages" not in body.model_fields_set):
        raise RequestError("Send either `prompt` or `messages`.")
    with _counting(service) as limit:
        if body.prompt is None:
            ids = service.render(body.conversation(), limit).token_ids
        else:
            ids = service.encode(body.prompt, limit)
    reply = {"count": len(ids), "max_model_len": service.engine.max_model_len, "tokens": ids}
    if body.return_token_strs:
        reply["token_strs"] = [service.engine.tokenizer.decode([i]) for i in ids]
    return reply


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    ids, vocab_size = body.tokens, service.engine.vocab_size
    if ids and max(ids) >= vocab_size:
        raise RequestError(f"Token id {max(ids)} is outside the vocabulary of {vocab_size}.")
    # One token can be hundreds of characters.
    token_bytes = service.engine.tokenizer.token_bytes
    if (num_bytes := sum(len(token_bytes(i)) for i in ids)) > MAX_TEXT_BYTES:
        raise RequestError(f"The text would be {num_bytes} bytes; the limit is {MAX_TEXT_BYTES}.")
    return {"prompt": service.engine.tokenizer.decode(ids)}


def count_tokens(service: Service, body: CountTokensBody) -> Json:
    with _counting(service) as limit:
        return {"input_tokens": len(service.render(body.conversation(), limit).token_ids)}


@contextlib.contextmanager
def _counting(service: Service) -> Iterator[int]:
    """Clients count the tokens of prompts that are too long, in order to shorten them."""
    limit = max(2 * service.engine.max_model_len, _COUNTED_TOKENS)
    try:
        yield limit
    except ContextLengthError:
        raise ContextLengthError(
            f"The text has over {limit} tokens, the most that are counted. This model's maximum "
            f"context length is {service.engine.max_model_len} tokens."
        ) from None
