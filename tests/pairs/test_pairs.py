"""Each pair of features does what the table in docs/combinations.md says."""

import functools
import itertools
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest

import shardwise as sw
from tests.pairs import jobs
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING

PAGE = (Path(__file__).parents[2] / "docs" / "combinations.md").read_text("utf-8")
# These have been wrong. The sample adds enough others to meet every feature.
ALWAYS = {"memory", "quantised"}, {"tensor_parallel", "quantised"}
# They change the order of sums, which shows in 16 bits.
REORDERING = {"tensor_parallel", "context_parallel", "expert_parallel", "chunked_loss", "memory"}


class Pair(NamedTuple):
    features: frozenset
    remedy: str | None  # if it is refused

    def __str__(self):
        return " with ".join(sorted(self.features))


def read_table():
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in PAGE.splitlines()]
    remedies = {row[0]: row[2].strip("`") for row in rows if row and re.fullmatch("[a-z]", row[0])}
    features, pairs = [], []
    for number, link, *cells in (row for row in rows if row and row[0].isdigit()):
        feature = jobs.FEATURES[re.match(r"\[`?(.*?)`?\]", link)[1]]
        assert int(number) == len(features) + 1
        for other, cell in zip(features, cells, strict=True):
            if cell == "-":
                assert feature.startswith("stage") and other.startswith("stage")
                continue
            remedy = remedies[cell[1:]] if cell[1:] else ""
            assert cell[0] == ("✗" if remedy else "✓"), (feature, other)
            pairs.append(Pair(frozenset({feature, other}), remedy or None))
        features.append(feature)
    assert sorted(features) == sorted(jobs.FEATURES.values())
    return pairs


def sample(pairs):
    chosen = [pair for pair in pairs if pair.remedy or pair.features in ALWAYS]
    shuffled = random.Random(0).sample(pairs, len(pairs))
    for new, pair in itertools.product((2, 1), shuffled):
        met = {feature for each in chosen if not each.remedy for feature in each.features}
        # Compiling is slow, and four ranks would each do it.
        is_slow = "compile" in pair.features and pair.features & jobs.AXES
        if not pair.remedy and not is_slow and len(pair.features - met) == new:
            chosen.append(pair)
    return chosen


def by_world(pairs):
    """Each list runs in one set of ranks. Refusals may leave a pass unfinished, and come last."""
    worlds = {}
    for pair in sorted(pairs, key=lambda pair: bool(pair.remedy)):
        worlds.setdefault("-".join(jobs.axes_of(pair.features)) or "data", []).append(pair)
    return worlds


WORLDS = by_world(read_table() if EVERYTHING else sample(read_table()))


def train_each(_rank, pairs, folder):
    world = sw.init(device="cpu", shared_memory=False, **jobs.axes_of(pairs[0].features))
    results = []
    for pair in pairs:
        try:
            with jobs.compiling(pair.features):
                results.append(jobs.on_the_ranks(world, pair.features, folder))
        except Exception as error:
            if not pair.remedy or not isinstance(error, sw.ShardwiseError):
                raise AssertionError(f"{pair} raised") from error
            results.append(str(error))
    return results


def expect_each(world, pairs, folder):
    one_process = functools.cache(jobs.one_process)
    with jobs.compiling(()):
        return [
            one_process(
                each & jobs.SEEN_BY_ONE_PROCESS, jobs.data_size_of(each), folder, world.device
            )
            for each, _ in pairs
        ]


def assert_same(pair, got, start, expected):
    assert got.keys() == expected.keys(), str(pair)
    for name, value in expected.items():
        update, error = value - start[name], got[name] - value
        assert update.abs().max() > 1e-4, f"{pair}: {name} has hardly moved"
        if "dtype" in pair.features and pair.features & REORDERING:
            assert error.norm() <= 0.03 * update.norm(), f"{pair}: {name}"
        else:
            assert error.abs().max() <= 1e-6, f"{pair}: {name}"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("axes", WORLDS)
def test_each_pair_matches_one_process_or_is_refused(axes, tmp_path):
    pairs = WORLDS[axes]
    working = [pair for pair in pairs if not pair.remedy]
    jobs.save_bases(tmp_path)
    [expected] = run_ranks(1, expect_each, working, tmp_path, timeout=300)
    size = jobs.size_of(pairs[0].features)
    for results in run_ranks(size, train_each, pairs, tmp_path, transport=None, timeout=900):
        for pair, got, wanted in zip(working, results, expected, strict=False):
            assert_same(pair, got, *wanted)
        for pair, message in list(zip(pairs, results, strict=True))[len(working) :]:
            assert isinstance(message, str), f"{pair} was not refused"
            assert pair.remedy in message
