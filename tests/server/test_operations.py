"""What an operator relies on: probes from the first second, the log, TLS, CORS and the settings."""

import contextlib
import datetime
import errno
import ipaddress
import logging
import re
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from glm_jax._src import distributed
from glm_jax._src.core import progress
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import CheckpointError, ConfigError
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.run import listening, serve
from tests.support.jobs import ROOT, free_port
from tests.support.scripted_server import HELLO, wait_until


def client_of(url, **options):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, **{"verify": False} | options)


@pytest.fixture
def access_lines(caplog):
    caplog.set_level(logging.INFO, "glm_jax")

    def find(request_id):
        def lines():
            return [line for line in caplog.messages if f" id={request_id} " in line]

        wait_until(lines)
        return lines()

    return find


@pytest.mark.parametrize("loads", [True, False])
def test_port_answers_probes_while_loading_and_requests_wait(server, loads):
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        http = stack.enter_context(listening(ServerConfig(port=0)))
        client = stack.enter_context(client_of(http.url))
        waiting = pool.submit(client.post, "/v1/completions", json={"prompt": "a"})
        wait_until(lambda: http.connections._busy)
        with progress.phase("Loading weights", 78, "layer") as phase:
            phase.update(3)
            health = client.get("/health")
        assert (health.status_code, health.headers["retry-after"]) == (503, "1")
        assert "Loading weights: 3 of 78 layers" in health.text
        assert (client.head("/ping").status_code, client.get("/live").status_code) == (503, 200)
        assert not waiting.done()
        if loads:
            stack.enter_context(http.serving(server.engine))
            assert client.head("/health").status_code == client.post("/ping").status_code == 200
        else:
            http.drain(0)
        assert waiting.result().status_code == (200 if loads else 503)


def test_port_is_held_while_the_model_loads(monkeypatch):
    port = free_port()

    def load(*arguments, **options):
        with socket.socket() as rival:
            rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            rival.bind(("127.0.0.1", port))

    monkeypatch.setattr(distributed, "start", load)
    with pytest.raises(OSError) as caught:
        serve(EngineConfig(), ServerConfig(port=port), processes=False)
    assert caught.value.errno == errno.EADDRINUSE


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template": "\n{% if %}"}, "not valid: line 2"),
        ({"chat_template": "absent.jinja"}, "Cannot read absent.jinja"),
        ({"ssl_certfile": __file__}, "Cannot use --ssl-certfile"),
        ({}, "not valid: line 1"),
    ],
)
def test_bad_files_are_found_before_the_model_loads(tmp_path, monkeypatch, settings, cause):
    (tmp_path / "config.json").write_bytes((ROOT / "glm_jax/demo/config.json").read_bytes())
    (tmp_path / "chat_template.jinja").write_text("{{ unclosed")
    monkeypatch.delattr(distributed, "start")
    with pytest.raises((CheckpointError, ConfigError), match=cause):
        serve(EngineConfig(str(tmp_path)), ServerConfig(port=0, **settings), processes=False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_access_line_has_the_id_counts_and_times(server, access_lines, path, stream):
    server.script("swordfish")
    asked = [{"role": "user", "content": "swordfish"}]
    body = {"messages": asked, "input": asked, "max_tokens": 99, "stream": stream}
    response = server.http.post(f"{path}?swordfish", json=body)
    [line] = access_lines(response.headers["x-request-id"])
    prompt_tokens = len(server.runner.admissions[-1].token_ids)
    assert re.fullmatch(
        rf"POST {path} 200 id=\w{{32}} client=127.0.0.1 prompt_tokens={prompt_tokens} "
        r"cached_tokens=0 completion_tokens=10 queue=[\d.]+s first_token=[\d.]+s total=[\d.]+s",
        line,
    )


def test_every_refusal_can_be_traced_by_the_clients_id(start_server, access_lines):
    server = start_server(api_key="k", max_body_mib=1)
    for status, code, path, key, content in [
        (401, "invalid_api_key", "/v1/messages", "wrong", "{}"),
        (404, "unknown_route", "/nowhere", "k", "{}"),
        (400, "invalid_json", "/v1/responses", "k", "{"),
        (413, "body_too_large", "/tokenize", "k", " " * 2**21),
    ]:
        headers = {"X-Request-Id": f"job-{status}", "x-api-key": key}
        response = server.http.post(path, content=content, headers=headers)
        assert (response.status_code, response.headers["x-request-id"]) == (status, f"job-{status}")
        [line] = access_lines(f"job-{status}")
        assert line.startswith(f"POST {path} {status} ") and f" error={code} " in line


def test_client_that_leaves_is_logged_as_499(server, access_lines, monkeypatch):
    monkeypatch.setattr(server.runner, "step_seconds", 0.01)
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
    with pytest.raises(httpx.ReadTimeout):
        server.http.post(
            "/v1/completions", json=body, headers={"X-Request-Id": "gone"}, timeout=0.3
        )
    assert re.search(" 499 .* error=client_left ", access_lines("gone")[0])
    wait_until(server.is_idle)


def test_clients_text_stays_one_harmless_word(server, access_lines):
    headers = {"X-Request-Id": b'a "b"\x1b[2J\x9b' + b"c" * 500, "X-Forwarded-For": b"x y\x1b"}
    response = server.http.get("/a%0A2026 ERROR%E2%80%A8", headers=headers)
    request_id = response.headers["x-request-id"]
    assert request_id.startswith("a%20%22b%22%1B[2J%9Bc") and len(request_id) < 150
    [line] = access_lines(request_id)
    assert line.isascii() and line.isprintable() and len(line.split()) == 7


def test_log_that_nobody_reads_stops_nothing_and_says_what_it_dropped():
    program = (
        "import logging; from glm_jax._src.core import logs, progress; logs.log_to_stderr('info')\n"
        "with progress.phase('Loading', 2, 'layer') as phase: phase.update(2)\n"
        "log = logging.getLogger('glm_jax'); [log.info('x' * 999) for _ in range(3000)]\n"
        "print(flush=True); input(); log.info('again')"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        log = process.stderr.read1(1 << 20)
        log += process.communicate(b"\n")[1]
    lines = log.decode().split("\n")[:-1]
    assert all(re.match(r"\d{4}-\d\d-\d\d [\d:,]+ (INFO|WARNING) [^\r]*$", line) for line in lines)
    assert lines[1].endswith("Loading: 2 of 2 layers")
    assert f"Dropped {3000 - (len(lines) - 4)} log lines" in lines[-2]


def test_prefix_cache_is_reset_only_when_idle(server, monkeypatch):
    def cached():
        return server.complete([9] * 200).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached(), cached()) == (0, 192)
    monkeypatch.setattr(server.runner, "step_seconds", 0.01)
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body):
        assert server.http.post("/reset_prefix_cache").json() == {"success": False}
    wait_until(server.is_idle)
    assert server.http.post("/reset_prefix_cache").json() == {"success": True}
    assert cached() == 0
    assert re.match(r"\d+\.\d+", server.http.get("/version").json()["version"])


def test_several_names_and_keys_a_root_path_and_cors(server):
    config = ServerConfig(
        port=0,
        served_model_name=["a", "b"],
        api_key=["k1", "k2"],
        root_path="/glm/",
        allowed_origins=["https://app.example"],
    )
    with listening(config) as http, http.serving(server.engine), client_of(http.url) as client:
        for prefix, key in (("", {"x-api-key": "k1"}), ("/glm", {"Authorization": "Bearer k2"})):
            models = client.get(f"{prefix}/v1/models", headers=key).json()["data"]
            assert [model["id"] for model in models] == ["a", "b"]
            body = {"model": "b", "prompt": "x"}
            assert (
                client.post(f"{prefix}/v1/completions", json=body, headers=key).json()["model"]
                == "a"
            )
            assert client.get(f"{prefix}/v1/models").status_code == 401
        for origin, status in (("https://app.example", 200), ("https://other.example", 400)):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            asking["Access-Control-Request-Headers"] = "authorization"
            assert client.options("/v1/messages", headers=asking).status_code == status
        refusal = client.post("/v1/messages", headers={"Origin": "https://app.example"})
        assert refusal.headers["access-control-allow-origin"] == "https://app.example"
    assert "access-control-allow-origin" not in server.http.get("/live", headers=asking).headers


def test_template_settings_reach_the_prompt(start_server, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ tone }}:{{ messages[0].content }}", "utf-8-sig")
    server = start_server(
        chat_template=str(tmp_path / "own.jinja"),
        default_chat_template_kwargs={"tone": "dry"},
        chat_template_content_format="string",
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    assert server.tokenizer.decode(server.prompt_of(parts)) == "dry:a\nb"
    own = server.prompt_of(HELLO, chat_template_kwargs={"tone": "warm"})
    assert server.tokenizer.decode(own) == "warm:hello"


def test_tls_with_a_required_client_certificate(server, tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    pem, cert, secret = serialization.Encoding.PEM, tmp_path / "cert", tmp_path / "key"
    cert.write_bytes(certificate.public_bytes(pem))
    secret.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    files = {"ssl_certfile": str(cert), "ssl_keyfile": str(secret), "ssl_ca_certs": str(cert)}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cert)
    with (
        listening(ServerConfig(port=0, ssl_cert_reqs=2, **files)) as http,
        http.serving(server.engine),
    ):
        with client_of(http.url, verify=context) as client, pytest.raises(httpx.TransportError):
            client.get("/health")
        context.load_cert_chain(cert, secret)
        with client_of(http.url, verify=context) as client:
            assert client.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        assert http.url.startswith("https://")
        wait_until(lambda: not len(http.connections))


def test_dockerfile_runs_only_the_manuals_install_command():
    [command] = re.findall("^RUN (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert command in (ROOT / "docs/install.md").read_text()
