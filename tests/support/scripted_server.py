"""The real server and engine, on a runner that plays back a script instead of running a model."""

import contextlib
import json
import shutil
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.plan import Sizes
from glm_jax._src.distributed import RankGroup
from glm_jax._src.engine.engine import Engine
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.run import serve_in_background
from glm_jax._src.text.tokenizer import Tokenizer
from tests.support.chat_files import REPOSITORY, write_chat_files
from tests.support.scripted_runner import ScriptedRunner

HELLO = [{"role": "user", "content": "hello"}]


class ScriptedServer:
    def __init__(self, engine, server, http, client):
        self.engine, self.server, self.http, self.client = engine, server, http, client
        self.runner, self.tokenizer, self.url = engine.ranks.runner, engine.tokenizer, server.url

    def script(self, text, tokens_per_step=3):
        self.runner.script = self.tokenizer.encode_marked(text)
        self.runner.tokens_per_step = tokens_per_step

    def chat(self, messages=HELLO, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": messages, **fields})

    def complete(self, prompt="hello", **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, **fields})

    def prompt_of(self, messages=HELLO, **fields):
        """The token ids that reach the model."""
        self.chat(messages, max_tokens=1, **fields).raise_for_status()
        return self.runner.admissions[-1].token_ids.tolist()

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            (s.name, s.labels["finished_reason"])
            if "finished_reason" in s.labels
            else s.name: s.value
            for family in families
            for s in family.samples
        }

    def is_idle(self):
        stats, limiter = self.engine.stats(), self.server.service.limiter
        held = stats.num_running + stats.num_waiting + stats.pages_used
        return not (held or limiter.num_sequences or limiter.num_queued_tokens)


@contextlib.contextmanager
def scripted_server(
    folder, template="demo", *, max_model_len=4096, max_num_seqs=4, step_timeout=300, **settings
):
    write_chat_files(folder, template)
    shutil.copy(REPOSITORY / "glm_jax/demo/config.json", folder)
    eos_id = Tokenizer(folder).control_id("<|user|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos_id}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|user|>"}))
    sizes = Sizes(max_model_len, max_num_seqs, 256, 5, max_num_seqs * (max_model_len // 64 + 1))
    runner = ScriptedRunner(sizes, eos_id)
    config = ServerConfig(port=0, served_model_name="m", **settings)
    with (
        Engine(EngineConfig(str(folder)), RankGroup(runner), step_timeout=step_timeout) as engine,
        serve_in_background(engine, config) as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False, verify=False) as http,
    ):
        transport = openai.DefaultHttpxClient(trust_env=False, verify=False)
        client = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=transport
        )
        try:
            yield ScriptedServer(engine, server, http, client)
        finally:
            runner.unblocked.set()
            client.close()


def events_of(response):
    *events, done, _ = response.text.split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events if event[0] != ":"]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
