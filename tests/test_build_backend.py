"""When a build asks pip for nvcc. `.ci/run newest` makes such a build."""

import pytest

import build_backend

OLD_NVCC = '#!/bin/sh\ncase "$1" in *100f) exit 1;; esac\n'
NEW_NVCC = "#!/bin/sh\n"


@pytest.fixture
def asks_for_nvcc(tmp_path, monkeypatch):
    def ask(mode, driver, nvcc):
        if nvcc:
            (tmp_path / "nvcc").write_text(nvcc)
            (tmp_path / "nvcc").chmod(0o755)
        for name, value in {"PATH": tmp_path, "CUDA_HOME": tmp_path, "GLM_JAX_CUDA": mode}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("GLM_JAX_CUDA_ARCHITECTURES", raising=False)
        monkeypatch.setattr(build_backend, "driver_version", lambda: driver)
        return build_backend.needs_toolkit()

    return ask


@pytest.mark.parametrize(
    ("mode", "driver", "nvcc", "expected"),
    [
        ("ON", None, None, True),  # A container image is built without a driver.
        ("AUTO", 13000, None, True),
        ("AUTO", 13010, OLD_NVCC, True),
        ("ON", 13000, NEW_NVCC, False),
        ("AUTO", 12080, OLD_NVCC, False),
        ("AUTO", None, None, False),
        ("OFF", 13000, None, False),
    ],
)
def test_pip_brings_nvcc_where_none_will_do(asks_for_nvcc, mode, driver, nvcc, expected):
    assert asks_for_nvcc(mode, driver, nvcc) == expected


def test_a_gpu_machine_for_which_pip_has_no_nvcc_gets_an_error_and_no_cpu_build(asks_for_nvcc):
    with pytest.raises(SystemExit, match=r"runs CUDA 12\.8.*GLM_JAX_CUDA=OFF"):
        asks_for_nvcc("AUTO", 12080, None)
