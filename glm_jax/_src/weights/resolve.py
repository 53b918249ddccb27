"""Turns what a user gives as MODEL into a local folder."""

import re
from pathlib import Path

from glm_jax._src.core.errors import CheckpointError

DEMO_MODEL = Path(__file__).resolve().parents[2] / "demo"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = ["*.json", "*.jinja"]


def resolve_model(model: str | Path | None, *, weights: bool = True) -> Path:
    """Returns the folder of `model`: a folder, a Hugging Face id, or None for the demo model.

    With `weights=False` a download leaves out the shards, which dummy weights do not need.
    """
    if model is None:
        return DEMO_MODEL
    path = Path(model).expanduser()
    if path.is_file():
        raise CheckpointError(f"{path} is a file; give the folder that holds config.json")
    if model and path.is_dir():  # An empty string would mean the working directory.
        if not (path / "config.json").exists():
            raise CheckpointError(f"{path} holds no config.json, so it is not a checkpoint")
        return path
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise CheckpointError(
            f"there is no folder {str(model)!r}, and it is not a Hugging Face id (owner/name)"
        )
    return _download(model, weights)


def _download(repo_id: str, weights: bool) -> Path:
    import huggingface_hub  # Slow to import, and most runs start from a folder.

    from glm_jax._src.core.model_config import ModelConfig

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(repo_id, allow_patterns=patterns))
        except Exception as error:  # The hub's own errors, its HTTP client's, and a full disk.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise CheckpointError(
                f"there is no folder {repo_id}, and Hugging Face did not supply it: {reason}"
            ) from error

    folder = fetch(_SMALL_FILES)
    # Refuse another architecture before fetching hundreds of gigabytes of it.
    ModelConfig.from_folder(folder)
    return fetch([*_SMALL_FILES, "*.safetensors"]) if weights else folder
