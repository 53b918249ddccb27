"""A model on the Hugging Face Hub. Its headers can be read before its shards are downloaded."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils
from tqdm.auto import tqdm

from glm_jax._src.core import progress
from glm_jax._src.core.errors import CheckpointError
from glm_jax._src.weights.headers import INDEX_FILE, ShardFolder

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    INDEX_FILE,
)
_TIMEOUT_SECONDS = 60
_PARALLEL_SHARDS = 8


class _NoBar(tqdm):
    """The Hub's client would draw its bar of files into a log too."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


class HubFolder(ShardFolder):
    """One commit's folder in the Hub's cache. Making it downloads only the small files."""

    def __init__(self, repo_id: str, revision: str | None, download_dir: str | None) -> None:
        self._repo_id, self._download_dir = repo_id, download_dir
        with self._explained("the files"):
            folder = huggingface_hub.snapshot_download(
                repo_id,
                revision=revision,
                cache_dir=download_dir,
                allow_patterns=list(_SMALL_FILES),
                tqdm_class=_NoBar,
            )
        super().__init__(Path(folder))
        self.commit = self.path.name
        if not (self.path / "config.json").exists():
            # For a model that is gated, the Hub's client falls back on whatever it has cached.
            self._download("config.json")

    def names(self) -> set[str]:
        try:
            top_level = {name for name in self._remote_files if "/" not in name}
        except CheckpointError:
            if not super().names():
                raise
            return super().names()  # Offline, what was downloaded has to do.
        return {name for name in top_level if name.endswith(".safetensors") and name[0] != "."}

    def holds(self, shard: str) -> bool:
        if super().holds(shard):
            return True
        try:
            return shard in self._remote_files
        except CheckpointError as error:
            raise CheckpointError(f"{self.path / shard} is not downloaded, and {error}") from error

    def read_start(self, shard: str, count: int) -> tuple[bytes, int]:
        if super().holds(shard):
            return super().read_start(shard, count)
        url = huggingface_hub.hf_hub_url(self._repo_id, shard, revision=self.commit)
        headers = {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        with (
            self._explained(shard),
            utils.get_session().stream(
                "GET", url, headers=utils.build_hf_headers() | headers, timeout=_TIMEOUT_SECONDS
            ) as response,
        ):
            utils.hf_raise_for_status(response)
            # A mirror may ignore the range, and send the whole shard.
            size = response.headers.get("Content-Range") or response.headers["Content-Length"]
            start = bytearray()
            for chunk in response.iter_bytes():
                start += chunk
                if len(start) >= count:
                    break
            return bytes(start[:count]), int(size.rpartition("/")[2])

    def fetch(self, shards: Sequence[str]) -> None:
        if not (absent := [shard for shard in shards if not (self.path / shard).is_file()]):
            return
        pool = ThreadPoolExecutor(_PARALLEL_SHARDS, "glm-jax-download")
        try:
            with progress.phase(f"Downloading {self._repo_id}", len(absent), "shard") as phase:
                for future in as_completed([pool.submit(self._download, name) for name in absent]):
                    future.result()
                    phase.update()
        finally:
            pool.shutdown(cancel_futures=True)

    @functools.cached_property
    def _remote_files(self) -> set[str]:
        with self._explained("the list of files"):
            return set(huggingface_hub.HfApi().list_repo_files(self._repo_id, revision=self.commit))

    def _download(self, file: str) -> None:
        with self._explained(file):
            huggingface_hub.hf_hub_download(
                self._repo_id, file, revision=self.commit, cache_dir=self._download_dir
            )

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub's own errors, its HTTP client's, and a full disk.
            reason = " ".join(str(error).split()) or type(error).__name__
            if isinstance(error, errors.GatedRepoError):
                advice = "The model is gated: ask for access on its page, and set HF_TOKEN."
            elif isinstance(error, errors.RevisionNotFoundError):
                advice = "Check --revision."
            elif isinstance(error, errors.RepositoryNotFoundError):
                advice = "There is no such folder either. A private model needs HF_TOKEN."
            elif huggingface_hub.constants.HF_HUB_OFFLINE:
                advice = "HF_HUB_OFFLINE is set."
            else:
                advice = "Files that arrived whole are kept for the next run."
            raise CheckpointError(
                f"Hugging Face did not supply {what} of {self._repo_id}. {advice} ({reason})"
            ) from error


@functools.cache
def open_folder(repo_id: str, revision: str | None, download_dir: str | None) -> HubFolder:
    """Cached, so that a push during start-up cannot mix the files of two commits."""
    return HubFolder(repo_id, revision, download_dir)
