"""Log-probabilities in the forms that OpenAI's APIs and vLLM give them."""

from collections.abc import Iterable, Iterator

from glm_jax._src.engine.logprobs import TokenLogprobs
from glm_jax._src.server.encoding import Json
from glm_jax._src.text.tokenizer import Tokenizer


def token_name(tokenizer: Tokenizer, token_id: int) -> str:
    """Part of a character is written as its bytes, so that no two tokens share a name."""
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, -9999.0)


def with_bytes(tokenizer: Tokenizer, entry: TokenLogprobs) -> Json:
    """Chat's form."""

    def describe(token_id: int, logprob: float) -> Json:
        return {
            "token": token_name(tokenizer, token_id),
            "logprob": finite(logprob),
            "bytes": list(tokenizer.token_bytes(token_id)),
        }

    top = [describe(token_id, logprob) for token_id, logprob in entry.top]
    return describe(entry.token_id, entry.logprob) | {"top_logprobs": top}


def by_name(tokenizer: Tokenizer, entry: TokenLogprobs, num_top: int) -> dict[str, float]:
    """Completions' form."""
    pairs = [*entry.top[:num_top], (entry.token_id, entry.logprob)]
    return {token_name(tokenizer, token_id): finite(logprob) for token_id, logprob in pairs}


def by_token_id(
    tokenizer: Tokenizer, entries: Iterable[TokenLogprobs | None]
) -> Iterator[Json | None]:
    """The form of `prompt_logprobs`."""
    for entry in entries:
        if entry is None:
            yield None
            continue
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(entry.top, 1)}
        yield {
            str(token_id): {
                "logprob": finite(logprob),
                "rank": ranks.get(token_id, entry.rank),
                "decoded_token": token_name(tokenizer, token_id),
            }
            for token_id, logprob in [(entry.token_id, entry.logprob), *entry.top]
        }
