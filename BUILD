# `bazel build //:glm_jax` builds the same module as CMakeLists.txt. See docs/install.md.
load("@environment//:cuda.bzl", "NVCC")
load("//bazel:cuda_objects.bzl", "cuda_objects")

package(default_visibility = ["//visibility:public"])

HEADERS = glob([
    "custom_calls/*/*.cuh",
    "custom_calls/*/*.h",
])

cuda_objects(
    name = "kernels",
    srcs = glob(["custom_calls/*/*.cu"]),
    hdrs = HEADERS,
)

cc_library(
    name = "headers",
    includes = ["custom_calls"],
    textual_hdrs = HEADERS,
    deps = ["@environment//:headers"],
)

# Objects are linked one by one, not through an archive: nothing refers to a handler, which
# registers itself.
cc_binary(
    name = "glm_jax/_src/_native.so",
    srcs = glob([
        "custom_calls/*.cc",
        "custom_calls/*/*.cc",
    ]) + ([":kernels"] if NVCC else []),
    copts = [
        "-fvisibility=hidden",
        "-Wno-attributes",
        "-Wno-return-type",
    ],
    linkopts = [
        "-ldl",
        "-lpthread",
        "-lrt",
    ],
    linkshared = True,
    local_defines = ["GLM_WITH_CUDA"] if NVCC else [],
    deps = [":headers"] + (["@environment//:cudart"] if NVCC else []),
)

py_library(
    name = "glm_jax",
    srcs = glob(["glm_jax/**/*.py"]),
    data = [":glm_jax/_src/_native.so"] + glob(
        ["glm_jax/**"],
        exclude = [
            "**/*.py",
            "**/*.pyc",
            "**/*.so",
        ],
    ),
)
