"""Runs Python command lines, each in a fork of this process, so that jax is imported only once."""

import argparse
import json
import os
import runpy
import shlex
import signal
import sys
from pathlib import Path

import flax.nnx  # noqa: F401


def stop_after_parsing():
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_exit(*args, **kwargs):
        parse_args(*args, **kwargs)
        print("parsed", flush=True)
        os._exit(0)

    argparse.ArgumentParser.parse_args = parse_and_exit


def run_as_main(words):
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, str(Path(words[0]).resolve().parent)
        runpy.run_path(words[0], run_name="__main__")


def main():
    job, outcomes = json.load(sys.stdin), []
    if job["parse_only"]:
        stop_after_parsing()
    for line in job["lines"]:
        with open("output.txt", "w") as output:
            if (child := os.fork()) == 0:
                signal.alarm(300)
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                return run_as_main(shlex.split(line))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcomes.append((status, Path("output.txt").read_text()))
    Path("outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
