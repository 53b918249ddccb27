#!/usr/bin/env bash
# Runs `bazel build ARGS...` with no downloads.
#
# Bazel 6 fetches rules_cc and rules_java only for macros that forward to its built-in rules, and
# probes a JDK that this project never uses. Local stand-ins replace all three.
set -euo pipefail
stubs=$PWD/.build/bazel-stubs
rm -rf "$stubs"
overrides=()
for repository in rules_cc rules_java local_jdk; do
  mkdir -p "$stubs/$repository"
  touch "$stubs/$repository/WORKSPACE"
  overrides+=("--override_repository=$repository=$stubs/$repository")
done

forward() {
  local package=$stubs/$1 rule
  shift
  mkdir "$package" && touch "$package/BUILD"
  for rule; do
    printf 'def %s(**attributes):\n    native.%s(**attributes)\n' "$rule" "$rule"
  done >"$package/defs.bzl"
}
forward rules_cc/cc cc_{binary,import,library,test,toolchain,toolchain_suite}
forward rules_java/java java_{binary,import,library,runtime,test,toolchain}

cat >"$stubs/local_jdk/BUILD" <<'BUILD'
toolchain_type(name = "unused")

[
    toolchain(name = name, toolchain = ":unused", toolchain_type = ":unused")
    for name in ["runtime_toolchain_definition", "bootstrap_runtime_toolchain_definition"]
]
BUILD

exec bazel --batch build "${overrides[@]}" "$@"
