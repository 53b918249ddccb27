import contextlib

import pytest

from tests.support.scripted_server import scripted_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("model")) as running:
        yield running


@pytest.fixture
def start_server(tmp_path):
    """For a test that needs its own settings, or that leaves the server broken."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kw: stack.enter_context(scripted_server(tmp_path, *args, **kw))
