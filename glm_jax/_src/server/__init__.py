"""The HTTP server. Only `config` may be imported without FastAPI.

Each API is a folder. Its body translates to one `request.GenerationRequest`, and its encoder
writes one stream of `events.Event`s, so limits, aborts, metrics and the parser exist once.
"""
