workspace(name = "glm_jax")

load("//bazel:environment.bzl", "environment")

environment(name = "environment")
