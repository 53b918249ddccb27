"""The real server, engine, tokenizer and template, with a function in place of the model."""

import contextlib
import dataclasses
import lzma
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.plan import Sizes, StepPlan
from glm_jax._src.distributed import RankGroup
from glm_jax._src.engine.engine import Engine
from glm_jax._src.server.config import ServerConfig
from glm_jax._src.server.run import serve_in_background
from glm_jax._src.text.tokenizer import Tokenizer
from tests.support.scripted_runner import ScriptedRunner

MODEL, KEY = "glm", "dummy-key"
CONTEXT = 1 << 17
_CONFIG = Path(__file__).parents[1] / "glm-5.2-nvfp4/config.json"


@dataclasses.dataclass
class Turn:
    prompt: list[int]
    reply: list[int]
    # Where the engine began to read the prompt.
    cached_tokens: int | None = None


class ScriptedModel(ScriptedRunner):
    """Answers each prompt with `respond(prompt)`, and notes it in `turns`."""

    respond: Callable[[str], str]
    url: str

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(Sizes(CONTEXT, 4, 4096, 3, 8192), tokenizer.control_id("<|user|>"))
        self.tokenizer = tokenizer
        self.turns: list[Turn] = []
        self._turn_of: dict[int, Turn] = {}

    def launch(self, plan: StepPlan) -> Any:
        for admission in plan.admissions:
            prompt = admission.token_ids.tolist()
            reply = self.tokenizer.encode(self.respond(self.tokenizer.decode(prompt)))
            self._turn_of[admission.slot] = Turn(prompt, reply)
            self.turns.append(self._turn_of[admission.slot])
        for chunk in plan.chunks:
            if self._turn_of[chunk.slot].cached_tokens is None:
                self._turn_of[chunk.slot].cached_tokens = chunk.start
        return super().launch(plan)

    def _sample(self, slot: int, count: int) -> Any:
        self.script = self._turn_of[slot].reply
        return super()._sample(slot, count)


@contextlib.contextmanager
def serve(folder: Path, tokenizer_file: Path, template: Path) -> Iterator[ScriptedModel]:
    folder.mkdir()
    shutil.copy(_CONFIG, folder)
    shutil.copy(template, folder / "chat_template.jinja")
    data = tokenizer_file.read_bytes()
    data = lzma.decompress(data) if tokenizer_file.suffix == ".xz" else data
    (folder / "tokenizer.json").write_bytes(data)
    model = ScriptedModel(Tokenizer(folder))
    config = ServerConfig(port=0, served_model_name=MODEL, api_key=KEY)
    with (
        Engine(EngineConfig(str(folder)), RankGroup(model)) as engine,
        serve_in_background(engine, config) as server,
    ):
        model.url = server.url
        yield model
