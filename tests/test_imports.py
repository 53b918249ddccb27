"""Imports run one way, and the light parts of the package stay light."""

import ast
import subprocess
import sys

import pytest

import glm_jax
from tests.support.jobs import ROOT

SOURCE = ROOT / "glm_jax" / "_src"

# A part may import only from the lines above its own.
LAYERS = [
    "core",
    "ops",
    "weights",
    "model nn",
    "step",
    "runner",
    "distributed text",
    "engine",
    "llm server",
    "tools",
    "cli",
]
LEVEL = {part: level for level, line in enumerate(LAYERS) for part in line.split()}


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def forbidden_imports(part, source):
    def is_forbidden(name):
        if name.startswith("glm_jax._src."):
            other = name.split(".")[2]
            return other != part and LEVEL[other] >= LEVEL[part]
        return name.startswith((".", "glm_jax", "jax._src", "torch", "transformers", "tests"))

    return [name for name in imported_names(source) if is_forbidden(name)]


def test_no_part_imports_from_its_own_layer_or_a_later_one():
    found = {}
    for path in SOURCE.rglob("*.py"):
        part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if part != "__init__":
            assert part in LEVEL, f"give {part} a place in LAYERS"
            if names := forbidden_imports(part, path.read_text()):
                found[str(path.relative_to(ROOT))] = names
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "from glm_jax._src import engine",
        "def later():\n    from glm_jax._src.runner.runner import Runner",
        "from ..engine import scheduler",
        "from jax import _src",
        "import torch",
    ],
)
def test_the_check_sees_an_import_that_runs_the_wrong_way(source):
    assert forbidden_imports("model", source)


def test_the_command_line_and_the_scheduler_load_without_jax():
    program = (
        "import sys, glm_jax._src.cli.main as cli, glm_jax._src.engine.scheduler\n"
        "cli.build_parser()\n"
        "print(sorted({'jax', 'fastapi'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "[]\n"


def test_every_public_name_resolves():
    assert [getattr(glm_jax, name).__name__ for name in glm_jax.__all__] == glm_jax.__all__
