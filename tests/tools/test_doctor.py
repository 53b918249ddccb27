import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.ops import custom_call
from glm_jax._src.ops.comm import allreduce_norm
from glm_jax._src.ops.comm.workspace import Workspace, WorkspaceUnavailable
from glm_jax._src.runner.layout import Layout
from glm_jax._src.tools.doctor import doctor, exchange_checks, kernel_checks
from glm_jax._src.tools.doctor.doctor import Doctor, Status

RANKS = 1 if jax.default_backend() == "gpu" else 4


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setattr(doctor, "_PUBLISHED_HIDDEN_SIZE", 128)
    monkeypatch.setattr(doctor, "_STRESS_SECONDS", 0.1)
    monkeypatch.setattr(exchange_checks, "_TIMED_CALLS", 2)
    monkeypatch.setattr(exchange_checks, "CHECKED_TOKENS", (4, 128))
    return EngineConfig(tensor_parallel_size=RANKS)


def make_doctor(config):
    return Doctor(config, np.array(jax.devices()[:RANKS])[None])


def failures(findings):
    return [finding.subject for finding in findings if finding.status is Status.FAILED]


def break_fused_call(monkeypatch, damage):
    right = allreduce_norm._fused
    monkeypatch.setattr(allreduce_norm, "_fused", lambda *operands: damage(right, *operands))


def test_a_healthy_machine_passes_every_check(config, capsys):
    doctor.run(config, processes=False)
    report = capsys.readouterr().out
    for subject in ("versions", "devices", "model", "peer access", "fused call", "stress"):
        assert f"ok    {subject} " in report
    assert "XLA's all-reduce" in report


def test_a_fused_call_that_drops_the_routed_scale_fails_with_advice(config, monkeypatch, capsys):
    def unscaled(right, partial, *rest):
        return right(dataclasses.replace(partial, routed_scaling_factor=1.0), *rest)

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
    monkeypatch.setattr(doctor, "available_bytes", lambda *_: 2**20)
    (finding,) = make_doctor(config).memory()
    assert finding.status is Status.FAILED
    assert "does not fit" in finding.detail


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("check", ["projection", "dense MLP", "MoE, decode", "attention, decode"])
def test_a_model_kernel_passes_until_it_is_made_wrong(config, monkeypatch, check):
    layout = Layout.settle(dataclasses.replace(config, tensor_parallel_size=4))
    run_check = kernel_checks.block_checks(layout)[check]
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
