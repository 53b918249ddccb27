"""Server settings. Each field is, with dashes, a flag of `glm-jax serve`."""

import dataclasses
import os
from typing import Any

from glm_jax._src.core.errors import ConfigError


def _setting(default: Any, description: str, **options: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": description}, **options)


@dataclasses.dataclass(frozen=True)
class ServerConfig:
    host: str = _setting("127.0.0.1", "Address to listen on.")
    port: int = _setting(8000, "Port to listen on; 0 picks a free one.")
    api_key: str | None = _setting(
        None,
        "Bearer key for every route but /health and /metrics. "
        "Also read from GLM_JAX_API_KEY or VLLM_API_KEY.",
        repr=False,
    )
    served_model_name: str | None = _setting(
        None, "The model's name in the API. By default MODEL as given, or 'demo'."
    )
    max_num_queued_reqs: int = _setting(
        1024, "Requests that may wait beyond --max-num-seqs. More get a 503."
    )
    max_num_queued_tokens: int = _setting(
        1 << 26, "Prompt tokens that may wait for their first reply token. More get a 503."
    )
    max_body_mib: int = _setting(32, "Largest request body in MiB. A larger one gets a 413.")
    shutdown_timeout: float = _setting(
        180.0, "Seconds that running requests get to finish after SIGTERM."
    )

    def __post_init__(self) -> None:
        if self.api_key == "":
            raise ConfigError("--api-key is empty; leave the flag out to serve without a key")
        if self.api_key is None:
            key = os.environ.get("GLM_JAX_API_KEY") or os.environ.get("VLLM_API_KEY")
            object.__setattr__(self, "api_key", key or None)
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"--port must be from 0 to 65535, not {self.port}")
        for name, least in [
            ("max_num_queued_reqs", 0),
            ("max_num_queued_tokens", 1),
            ("max_body_mib", 1),
            ("shutdown_timeout", 0),
        ]:
            if not getattr(self, name) >= least:
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"{flag} must be at least {least}, not {getattr(self, name)}")
