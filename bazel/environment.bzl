"""Finds the headers of Python, jaxlib and pybind11, and nvcc if there is one."""

_FIND_HEADERS = """
import sysconfig, jaxlib, pybind11
print(sysconfig.get_paths()["include"])
print(jaxlib.__path__[0] + "/include/xla/ffi")
print(pybind11.get_include() + "/pybind11")
"""

_BUILD = """
package(default_visibility = ["//visibility:public"])

filegroup(
    name = "header_files",
    srcs = glob(["python/**", "include/**"]),
)

cc_library(
    name = "headers",
    hdrs = [":header_files"],
    includes = ["python", "include"],
)

cc_library(
    name = "cudart",
    srcs = glob(["libcudart_static.a"]),
    hdrs = glob(["cuda/**"]),
    includes = ["cuda"],
)
"""

def _link_cuda(ctx, nvcc):
    # nvcc on the PATH may be a wrapper, so ask it where its toolkit is.
    plan = ctx.execute([nvcc, "--dryrun", "-E", "-x", "cu", "/dev/null"]).stderr
    toolkit = plan.split("#$ TOP=")[1].splitlines()[0]
    ctx.symlink(toolkit + "/include", "cuda")
    library = ctx.path(toolkit + "/lib64/libcudart_static.a")
    ctx.symlink(library if library.exists else toolkit + "/lib/libcudart_static.a", library.basename)

def _environment(ctx):
    python = ctx.os.environ.get("PYTHON", "python3")
    found = ctx.execute([python, "-c", _FIND_HEADERS])
    if found.return_code:
        fail("Run `{} -m pip install jaxlib==0.10.2 pybind11` first.\n{}".format(python, found.stderr))
    for source, name in zip(found.stdout.splitlines(), ["python", "include/xla/ffi", "include/pybind11"]):
        ctx.symlink(source, name)

    mode = ctx.os.environ.get("GLM_JAX_CUDA", "AUTO")
    nvcc = None if mode == "OFF" else ctx.which("nvcc")
    if nvcc:
        _link_cuda(ctx, nvcc)
    elif mode == "ON":
        fail("GLM_JAX_CUDA is ON, and nvcc is not on the PATH")

    architectures = ctx.os.environ.get("GLM_JAX_CUDA_ARCHITECTURES", "90a;100f").split(";")
    ctx.file("BUILD", _BUILD)
    ctx.file("cuda.bzl", "NVCC = {}\nARCHITECTURES = {}\n".format(
        repr(str(nvcc) if nvcc else None),
        repr(architectures),
    ))

environment = repository_rule(
    implementation = _environment,
    environ = ["GLM_JAX_CUDA", "GLM_JAX_CUDA_ARCHITECTURES", "PATH", "PYTHON"],
    local = True,
)
