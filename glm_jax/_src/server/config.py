"""Server settings. Each field is, with dashes, a flag of `glm-jax serve`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from glm_jax._src.core.errors import ConfigError


def _setting(default: Any, description: str, **options: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": description}, **options)


@dataclasses.dataclass(frozen=True)
class ServerConfig:
    host: str = _setting("127.0.0.1", "Address to listen on.")
    port: int = _setting(8000, "Port to listen on; 0 picks a free one.")
    api_key: Sequence[str] = _setting(
        (),
        "Keys, of which every route but the probes and /metrics needs one. "
        "Also read from GLM_JAX_API_KEY or VLLM_API_KEY.",
        repr=False,
    )
    served_model_name: Sequence[str] = _setting(
        (), "The model's names in the API. By default MODEL as given, or 'demo'."
    )
    max_num_queued_reqs: int = _setting(
        1024, "Requests that may wait beyond --max-num-seqs. More get a 503."
    )
    max_num_queued_tokens: int = _setting(
        1 << 26, "Prompt tokens that may wait for their first reply token. More get a 503."
    )
    max_body_mib: int = _setting(32, "Largest request body in MiB. A larger one gets a 413.")
    max_upload_mib: int = _setting(512, "MiB of bodies that are arriving or being parsed, in all.")
    max_backlog_mib: int = _setting(2048, "MiB of open requests' bodies and unsent output, in all.")
    max_connections: int | None = _setting(
        None, "Connections with an open request. By default --max-num-queued-reqs plus 3072."
    )
    shutdown_timeout: float = _setting(
        180.0, "Seconds that running requests get to finish after SIGTERM."
    )

    chat_template: str | None = _setting(None, "A template file, or its text.")
    chat_template_content_format: Literal["auto", "openai", "string"] = _setting(
        "auto", "With string, a line break goes between a message's text parts."
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = _setting(
        None, "Template variables for requests that do not set them."
    )
    root_path: str | None = _setting(None, "A proxy's prefix. Routes answer with it and without.")
    ssl_certfile: str | None = _setting(None, "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = _setting(None, "Its private key, if in a file of its own.")
    ssl_ca_certs: str | None = _setting(None, "The authorities for clients' certificates.")
    ssl_cert_reqs: Literal[0, 1, 2] = _setting(
        0, "A client's certificate is ignored (0), optional (1) or required (2)."
    )
    allowed_origins: Sequence[str] = _setting((), "Origins that browsers may call from (CORS).")
    allowed_methods: Sequence[str] = _setting(("*",), "Methods allowed to them.")
    allowed_headers: Sequence[str] = _setting(("*",), "Headers allowed to them.")
    allow_credentials: bool = _setting(False, "Let them send cookies.")
    disable_uvicorn_access_log: bool = _setting(False, "Write no access lines.")
    disable_access_log_for_endpoints: str | None = _setting(
        None, "Paths, with commas between, that get no access line."
    )

    @property
    def connection_limit(self) -> int:
        return self.max_connections or self.max_num_queued_reqs + 3072

    def __post_init__(self) -> None:
        for name in ("api_key", "served_model_name"):
            value = getattr(self, name)
            object.__setattr__(
                self, name, (value,) if isinstance(value, str) else tuple(value or ())
            )
        if "" in self.api_key:
            raise ConfigError("--api-key is empty; leave the flag out to serve without a key")
        if not self.api_key:
            key = os.environ.get("GLM_JAX_API_KEY") or os.environ.get("VLLM_API_KEY")
            object.__setattr__(self, "api_key", (key,) if key else ())
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"--port must be from 0 to 65535, not {self.port}")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ConfigError("TLS needs --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs")
        if self.root_path and not self.root_path.startswith("/"):
            raise ConfigError(f"--root-path must start with /, not {self.root_path!r}")
        for name, least in [
            ("max_num_queued_reqs", 0),
            ("max_num_queued_tokens", 1),
            ("max_body_mib", 1),
            ("max_upload_mib", 1),
            ("max_backlog_mib", 1),
            ("max_connections", 1),
            ("shutdown_timeout", 0),
        ]:
            if getattr(self, name) is not None and not getattr(self, name) >= least:
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"{flag} must be at least {least}, not {getattr(self, name)}")
