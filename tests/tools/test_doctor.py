import dataclasses
import importlib
import json
import os
import pkgutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.ops import comm, custom_call, native
from glm_jax._src.ops.comm import allreduce_norm, exchange_call, token_split
from glm_jax._src.ops.comm.workspace import Workspace, WorkspaceUnavailable
from glm_jax._src.ops.kernels import choose_kernels
from glm_jax._src.runner.layout import Layout
from glm_jax._src.tools.doctor import (
    doctor,
    exchange_checks,
    host_checks,
    kernel_checks,
    one_process,
)
from glm_jax._src.tools.doctor import examiner as examiner_module
from glm_jax._src.tools.doctor.examiner import Examiner
from glm_jax._src.tools.doctor.findings import Status
from tests.support.checkpoints import make_config

RANKS = 1 if jax.default_backend() == "gpu" else 4


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setattr(examiner_module, "_PUBLISHED_HIDDEN_SIZE", 128)
    monkeypatch.setattr(examiner_module, "_STRESS_SECONDS", 0.1)
    monkeypatch.setattr(exchange_checks, "_TIMED_CALLS", 2)
    monkeypatch.setattr(exchange_checks, "CHECKED_TOKENS", (4, 128))
    return EngineConfig(tensor_parallel_size=RANKS)


def make_doctor(config):
    return Examiner(config, np.array(jax.devices()[:RANKS])[None])


def failures(findings):
    return [finding.subject for finding in findings if finding.status is Status.FAILED]


def break_fused_call(monkeypatch, damage):
    right = allreduce_norm._Call._fused
    monkeypatch.setattr(allreduce_norm._Call, "_fused", lambda *operands: damage(right, *operands))


def test_a_healthy_machine_passes_every_check(config, capsys, monkeypatch):
    called, bind = set(), exchange_call._exchange_p.bind

    def record(*operands, **params):
        called.add(params["target"])
        return bind(*operands, **params)

    monkeypatch.setattr(exchange_call._exchange_p, "bind", record)
    doctor.run(config, processes=False)
    report = capsys.readouterr().out
    for subject in ("versions", "placement", "model", "peer access", "fused call", "stress"):
        assert f"ok    {subject} " in report
    assert RANKS == 1 or "ok    prefill all-reduce " in report
    names = (f"{comm.__name__}.{module.name}" for module in pkgutil.iter_modules(comm.__path__))
    exchanges = {getattr(importlib.import_module(name), "TARGET", None) for name in names}
    assert exchanges - called == {None}, "give the new exchange a check in the doctor"
    assert "XLA's all-reduce" in report


def test_a_fused_call_that_drops_the_routed_scale_fails_with_advice(config, monkeypatch, capsys):
    def unscaled(right, call, *operands):
        return right(dataclasses.replace(call, routed_scale=1.0), *operands)

    break_fused_call(monkeypatch, unscaled)
    with pytest.raises(doctor.UnhealthyError, match=r"1 check\(s\) failed: fused call"):
        doctor.run(config, processes=False)
    assert "What to do: Run with --disable-custom-all-reduce" in capsys.readouterr().out


@pytest.mark.skipif(RANKS == 1, reason="needs several devices")
def test_one_wrong_bit_on_the_last_rank_is_not_missed(config, monkeypatch):
    def flip(right, *operands):
        normed, residual = right(*operands)
        bit = (jax.lax.axis_index("tp") == RANKS - 1).astype(jnp.uint16)
        return normed, residual.view(jnp.uint16).at[0, 0].add(bit).view(residual.dtype)

    break_fused_call(monkeypatch, flip)
    examiner = make_doctor(config)
    examiner.peer_access()
    assert failures(examiner.exchange()) == ["fused call", "stress"]
    examiner.close()


def test_unreachable_peers_fail_and_name_the_way_round(config, monkeypatch):
    def refuse(workspace):
        raise WorkspaceUnavailable("rank 2 cannot set up the exchange")

    monkeypatch.setattr(Workspace, "_set_up", refuse)
    (finding,) = make_doctor(config).peer_access()
    assert finding.status is Status.FAILED
    assert "rank 2" in finding.detail
    assert "--disable-custom-all-reduce" in finding.advice


def test_a_model_that_does_not_fit_fails_with_the_numbers(config, monkeypatch):
    monkeypatch.setattr(examiner_module, "available_bytes", lambda *_: 2**20)
    (finding,) = make_doctor(config).memory()
    assert finding.status is Status.FAILED
    assert "does not fit" in finding.detail


def test_a_model_that_the_kernels_refuse_fails_and_is_not_loaded(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(make_config()))
    monkeypatch.setattr(native, "has_cuda", lambda: True)
    monkeypatch.setattr(examiner_module, "choose_kernels", lambda *a: choose_kernels(*a[:3], "gpu"))
    monkeypatch.setattr(doctor, "_MACHINE_CHECKS", (Examiner.kernels,))
    config, path = EngineConfig(model=str(tmp_path), load_format="dummy"), tmp_path / "report.json"
    with pytest.raises(doctor.UnhealthyError, match="failed: model kernels"):
        doctor.run(config, processes=False, json_path=path)
    first, *_, last = json.loads(path.read_text())["rows"]
    assert "kv_lora_rank = 512" in first["detail"] and "cannot be loaded" in last["detail"]


@pytest.mark.skipif(RANKS == 1, reason="needs several devices")
@pytest.mark.parametrize("name", ["psum", "psum_scatter", "all_gather", "all_to_all"])
def test_a_collective_that_loses_a_value_fails(config, monkeypatch, request, name):
    right = getattr(jax.lax, name)
    monkeypatch.setattr(jax.lax, name, lambda *a, **k: right(*a, **k).at[-1, -1].add(1))
    # Each has a trace of its own, which no other test may find broken.
    for exchange in token_split.EXCHANGES:
        getattr(token_split, exchange).clear_cache()
        request.addfinalizer(getattr(token_split, exchange).clear_cache)
    assert failures(make_doctor(config).all_reduce()) == ["prefill all-reduce"]


def test_an_error_of_nccl_is_in_the_report_after_the_findings_before_it(
    config, monkeypatch, tmp_path
):
    def fail(_):
        raise jax.errors.JaxRuntimeError("NCCL operation failed\nLast NCCL warning: no NVLS")

    monkeypatch.setattr(doctor, "_MACHINE_CHECKS", (Examiner.installation, fail))
    with pytest.raises(jax.errors.JaxRuntimeError):
        doctor.run(config, processes=False, json_path=tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert "no NVLS" in report["error"] and report["rows"][0]["subject"] == "versions"


@pytest.mark.parametrize(("gpu", "status"), [(1, Status.OK), (2, Status.WARNING)])
def test_a_rank_on_the_other_socket_gets_a_warning(tray, monkeypatch, gpu, status):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(72)))
    finding = host_checks.placement(EngineConfig(), [gpu])
    assert finding.status is status
    assert "runs on CPUs 0-71 (NUMA node 0)" in finding.detail and "960 GiB" in finding.detail


@pytest.mark.parametrize(
    ("program", "seconds", "outcome"),
    [
        ("print('The sum is 579.')", 60, "answered right"),
        ("print('The sum is 578.')", 60, "ended with: The sum is 578."),
        ("raise SystemExit('no peer access')", 60, "ended with: no peer access"),
        ("import time; time.sleep(60)", 0.2, "hung for 0.2 s"),
    ],
)
def test_one_process_fails_on_a_wrong_answer_an_error_or_a_hang(
    config, monkeypatch, program, seconds, outcome
):
    monkeypatch.setattr(one_process, "_PROGRAM", program)
    monkeypatch.setattr(one_process, "_TIMEOUT_SECONDS", seconds)
    finding = one_process.check(config)
    assert finding.detail.endswith(outcome)
    assert (finding.status is Status.OK) == (outcome == "answered right")


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("check", ["projection", "dense MLP", "MoE, decode", "attention, decode"])
def test_a_model_kernel_passes_until_it_is_made_wrong(config, monkeypatch, check):
    layout = Layout.settle(dataclasses.replace(config, tensor_parallel_size=4))
    run_check = kernel_checks.block_checks(
        layout, choose_kernels(layout.model, layout.ranks, layout.dtype, "gpu")
    )[check]
    examiner = make_doctor(config)
    examiner._mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("tp",))
    finding = examiner._check_kernel(check, run_check)
    assert finding.status is Status.OK, finding

    right = custom_call._call_p.bind

    def a_tenth_too_large(*operands, **params):
        return [x * 1.1 if x.dtype == jnp.bfloat16 else x for x in right(*operands, **params)]

    monkeypatch.setattr(custom_call, "_call_p", types.SimpleNamespace(bind=a_tenth_too_large))
    jax.clear_caches()
    assert examiner._check_kernel(check, run_check).status is Status.FAILED
    jax.clear_caches()
