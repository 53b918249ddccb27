"""The OpenAI-compatible HTTP server. Only `config` may be imported without FastAPI."""
