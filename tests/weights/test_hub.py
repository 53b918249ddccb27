"""Downloads, with the Hub's own client against a mock on loopback."""

import json
import shutil
import time

import numpy as np
import pytest
from huggingface_hub import constants

from glm_jax import LLM, GlmError
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.weights import hub as hub_module
from glm_jax._src.weights import resolve
from glm_jax._src.weights.shards import Checkpoint
from tests.support.checkpoints import make_checkpoint, move_mtp_layer_out_of_the_index
from tests.support.mock_hub import REPO, MockHub
from tests.support.runners import lazy_runner

NORM = "model.norm.weight"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with MockHub().running() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
    hub_module.open_folder.cache_clear()


@pytest.fixture
def publish(hub, tmp_path):
    def push(branch="main", **options):
        folder = make_checkpoint(tmp_path / "published", num_hidden_layers=2, **options)
        return hub.push(folder, branch)

    return push


def download(model=REPO, **options):
    """As a new process would."""
    hub_module.open_folder.cache_clear()
    checkpoint = Checkpoint(resolve.find_model(model, **options))
    checkpoint.fetch()
    return checkpoint


def test_only_needed_files_are_fetched_the_mtp_layer_among_them(hub, tmp_path):
    folder = make_checkpoint(tmp_path / "published", mtp=True, num_hidden_layers=2)
    move_mtp_layer_out_of_the_index(folder)
    needed = {path.name for path in folder.iterdir()}
    (folder / "original").mkdir()
    for extra in ("consolidated.safetensors", "original/model.safetensors", "results.json"):
        shutil.copy(folder / "model-00001-of-00003.safetensors", folder / extra)
    hub.push(folder)
    assert download().has_prefix("model.layers.2")
    assert {file for _, file in hub.downloads} == needed


def test_away_from_a_terminal_a_download_logs_its_progress_and_draws_no_bar(
    publish, capsys, caplog
):
    publish()
    with caplog.at_level("INFO", "glm_jax"):
        download()
    assert "\r" not in capsys.readouterr().err
    assert caplog.messages[-1] == f"Downloading {REPO}: 3 of 3 shards"


def test_revision_and_download_dir_are_followed(hub, publish, tmp_path):
    old, new = publish("v1", seed=1), publish(seed=2)
    elsewhere = tmp_path / "elsewhere"
    tagged = download(revision="v1", download_dir=str(elsewhere))
    assert tagged.folder.name == old and tagged.folder.is_relative_to(elsewhere)
    assert download().folder.name == new
    assert not np.array_equal(tagged.read(NORM), download().read(NORM))
    with pytest.raises(GlmError, match="Check --revision"):
        download(revision="v9")


def test_a_push_during_start_up_changes_nothing_for_any_rank(hub, publish):
    first, config = publish(seed=1), EngineConfig(model=REPO)
    checkpoint = Checkpoint(resolve.find_engine_model(config))
    publish(seed=2)
    checkpoint.read(NORM)
    assert len(hub.downloaded_shards) == 3
    assert {commit for commit, _ in hub.downloads} == {first}
    assert resolve.pin_revision(config).revision == first


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_headers_are_read_without_a_download(hub, publish, tmp_path, honours_ranges):
    publish()
    hub.honours_ranges = honours_ranges
    remote, local = Checkpoint(resolve.find_model(REPO)), Checkpoint(tmp_path / "published")
    assert len(remote) == len(local) and remote[NORM].offset == local[NORM].offset
    assert not hub.downloaded_shards and not list(remote.folder.glob("*.safetensors"))


def test_gated_model_asks_for_a_token_and_takes_it(hub, publish, monkeypatch):
    publish()
    hub.token = "granted"
    for _ in range(2):  # The first attempt leaves a folder in the cache.
        with pytest.raises(GlmError, match=r"is gated.*HF_TOKEN"):
            download()
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert NORM in download()


def test_offline_a_downloaded_model_opens_and_another_says_what_is_lacking(
    hub, publish, monkeypatch
):
    publish(edit=lambda config, _: config.update(num_nextn_predict_layers=1))
    publish("partial", seed=1)
    expected = download().read(NORM)
    resolve.find_model(REPO, revision="partial")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    np.testing.assert_array_equal(download().read(NORM), expected)
    with pytest.raises(GlmError, match=r"safetensors is not downloaded.*HF_HUB_OFFLINE is set"):
        download(revision="partial")
    with pytest.raises(GlmError, match="HF_HUB_OFFLINE is set"):
        download("owner/other")
    assert hub.requests == []


def test_broken_transfer_is_reported_and_the_next_run_completes_it(
    hub, publish, tmp_path, monkeypatch
):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The client's pauses between attempts.
    publish()
    hub.broken = {shard := "model-00003-of-00003.safetensors"}
    with pytest.raises(GlmError, match=r"did not supply.*kept for the next run"):
        download()
    hub.broken, hub.downloads = set(), []
    whole = (download().folder / shard).read_bytes()
    assert whole == (tmp_path / "published" / shard).read_bytes()
    assert hub.downloaded_shards == {shard}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "glm5_next"}, "glm5_next"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, 'quant_method is "awq"'),
    ],
)
def test_a_config_that_we_cannot_run_is_refused_before_any_shard_is_touched(
    hub, publish, changes, message
):
    publish(edit=lambda config, _: config.update(changes))
    with pytest.raises(GlmError, match=message):
        LLM(REPO)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        ("lm_head.pre_quant_scale", {}, "pre_quant_scale, which glm-jax cannot apply"),
        (None, {"num_speculative_tokens": 1}, "needs the MTP layer"),
        (None, {"kv_offloading_size": 2**20}, "on a host that has"),
    ],
)
def test_what_the_headers_rule_out_is_refused_before_any_download(
    hub, publish, tensor, options, message
):
    publish(edit=lambda _, tensors: tensors.update({tensor: np.ones(4)} if tensor else {}))
    with pytest.raises(GlmError, match=message):
        LLM(REPO, **options)
    assert not hub.downloaded_shards


def test_the_engine_downloads_the_revision_as_it_loads(hub, publish, tmp_path):
    tagged, _ = publish("v1", seed=1), publish(seed=2)
    with lazy_runner(REPO, revision="v1", download_dir=str(tmp_path / "elsewhere")):
        assert {commit for commit, _ in hub.downloads} == {tagged}
    assert len(list((tmp_path / "elsewhere").rglob("*.safetensors"))) == 3


def test_unknown_id_is_named(hub):
    with pytest.raises(GlmError, match=r"owner/typo.*no such folder either"):
        download("owner/typo")


@pytest.mark.parametrize("model", ["absent", "./absent/model", "/absent/model", ""])
def test_mistyped_path_is_not_sent_to_the_hub(hub, model):
    with pytest.raises(GlmError, match=r"no folder .*not a Hugging Face id"):
        download(model)
    assert hub.requests == []


def test_file_in_place_of_its_folder_is_explained(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({}))
    with pytest.raises(GlmError, match="give the folder"):
        resolve.find_model(str(tmp_path / "config.json"))
