"""The questions of sums.yaml. Runs in lm_eval's environment."""

import random

import datasets


def generate(**_: object) -> datasets.DatasetDict:
    rng = random.Random(0)

    def split(size: int) -> datasets.Dataset:
        return datasets.Dataset.from_list(
            [{"a": rng.randrange(1000), "b": rng.randrange(1000)} for _ in range(size)]
        )

    return datasets.DatasetDict(train=split(100), test=split(500))
