"""Turns what a user gives as MODEL into a local folder."""

import dataclasses
import re
from pathlib import Path

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.weights.headers import ShardFolder

DEMO_MODEL = Path(__file__).resolve().parents[2] / "demo"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_model(
    model: str | Path | None, revision: str | None = None, download_dir: str | None = None
) -> ShardFolder:
    """Finds a folder, a Hugging Face id, or for None the demo model. Downloads no shard.

    `Checkpoint` takes the result, and downloads the shards when their data is first read.
    """
    if model is None:
        return ShardFolder(DEMO_MODEL)
    if _is_hub_id(model):
        from glm_jax._src.weights import hub  # Slow to import, and most runs start from a folder.

        return hub.open_folder(str(model), revision, download_dir)
    path = Path(model).expanduser()
    if path.is_file():
        raise CheckpointError(f"{path} is a file; give the folder that holds config.json")
    if not (model and path.is_dir()):  # An empty string would mean the working directory.
        raise CheckpointError(
            f"there is no folder {str(model)!r}, and it is not a Hugging Face id (owner/name)"
        )
    if not (path / "config.json").exists():
        raise CheckpointError(f"{path} holds no config.json, so it is not a checkpoint")
    return ShardFolder(path)


def find_engine_model(config: EngineConfig) -> ShardFolder:
    return find_model(config.model, config.revision, config.download_dir)


def pin_revision(config: EngineConfig) -> EngineConfig:
    """Names the commit, so that other processes get the same one as this."""
    if not _is_hub_id(config.model):
        return config
    return dataclasses.replace(config, revision=find_engine_model(config).path.name)


def _is_hub_id(model: str | Path | None) -> bool:
    return isinstance(model, str) and bool(_HUB_ID.fullmatch(model)) and not Path(model).exists()
