"""argparse, with the spellings that vLLM takes: underscores, dots, sizes and a YAML file."""

import argparse
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

_FLAG = re.compile(r"(--[\w-]+)(?:\.([\w.-]+))?(?:=(.*))?", re.DOTALL)
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmg])|(\d+)([KMG])")


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, and reports a mistake without the long usage text."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # Each gets the parsed arguments, and may change them.
        self.finishers: list[Callable[[argparse.Namespace], None]] = []
        self._source = ""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"glm-jax: error: {self._source}{message} (see `{self.prog} --help`)\n")

    def action_of(self, flag: str) -> argparse.Action | None:
        return self._option_string_actions.get(flag)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._source = ""
        args = list(self._respell(sys.argv[1:] if args is None else args))
        parsed, unknown = super().parse_known_args(args, namespace)
        if self.action_of("--config") and (path := parsed.config_file):
            # The file goes first, so that the command line wins.
            self._source = f"{path}: "
            from_file, _ = super().parse_known_args(list(self._read_file(path)))
            from_file.word_lists = []  # MODEL is never among them.
            self._source = ""
            parsed, unknown = super().parse_known_args(args, from_file)
        for finish in self.finishers:
            finish(parsed)
        return parsed, unknown

    def _respell(self, args: Sequence[str]) -> Iterator[str]:
        """`--a_b` becomes `--a-b`, and `--a.b 1` becomes `--a={"b": 1}`."""
        words = iter(args)
        for word in words:
            found = _FLAG.fullmatch(word)
            if not found or not (action := self.action_of(flag := found[1].replace("_", "-"))):
                yield word
                if word == "--":
                    yield from words
            elif found[2] is None and found[3] is None:
                yield flag
                # Its value stays as it is, even a prompt that starts like a flag.
                yield from itertools.islice(words, 0 if action.nargs == 0 else 1)
            elif found[2] is None:
                yield f"{flag}={found[3]}"
            elif action.metavar != "JSON":
                yield word
            else:
                if (text := next(words, None) if found[3] is None else found[3]) is None:
                    self.error(f"argument {word}: expected one argument")
                value = _json_or_text(text)
                for key in reversed(found[2].split(".")):
                    value = {key.replace("-", "_"): value}
                yield f"{flag}={json.dumps(value)}"

    def _read_file(self, path: str) -> Iterator[str]:
        """The file's settings as flags."""
        import yaml

        try:
            data = Path(path).read_bytes()
            # Read as text too, since YAML would make 5.2 of the name 5.20, and 83 of the key 0123.
            typed, texts = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
        except OSError as error:
            self.error(f"cannot read it: {error.strerror}")
        except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            self.error(f"line {line} is not valid YAML: {error.problem}")
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            self.error(f"it is not valid YAML in UTF-8 or UTF-16: {' '.join(str(error).split())}")
        if not isinstance(typed, dict):
            self.error("it must hold lines of `flag: value`")
        seen: set[str] = set()
        for node, _ in yaml.compose(data).value:  # Loading keeps only the last of equal keys.
            if (name := node.value.replace("_", "-")) in seen:
                self.error(f"line {node.start_mark.line + 1} sets `{node.value}` a second time")
            seen.add(name)
        for key, value in typed.items():
            name, dot, inner = str(key).partition(".")
            flag = "--" + name.replace("_", "-")
            if flag == "--config" or not (action := self.action_of(flag)):
                self.error(f"`{key}` is not a flag that it can set")
            if value is None:
                continue
            if action.nargs == 0:
                if not isinstance(value, bool):
                    self.error(f"`{key}` must be true or false")
                switch = flag if value else f"--no-{flag[2:]}"
                yield from [switch] if self.action_of(switch) else []
            elif isinstance(value, list) and action.nargs == "+":
                yield from [flag, *map(str, texts.get(key, value))] if value else []
            else:
                text = texts.get(key, value)
                text = text if isinstance(text, str) else json.dumps(value, default=str)
                yield from self._respell([f"{flag}{dot}{inner}={text}"])


class MergeObjects(argparse.Action):
    """For a flag that takes a JSON object, whole or a key at a time."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | values)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := _json_or_text(text), dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r:.80}")
    return value


def size(text: str) -> int:
    """As in vLLM, 128k is 128,000 and 128K is 131,072."""
    if not (found := _SIZE.fullmatch(text.strip())):
        return int(text)
    if found[1]:
        return round(float(found[1]) * 1000 ** (1 + "kmg".index(found[2])))
    return int(found[3]) * 1024 ** (1 + "KMG".index(found[4]))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
