"""Checkpoints that are damaged, hostile or another model's."""

import contextlib
import io
import itertools
import json
import os
import pickle
import re
import shutil
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shardwise as sw
from shardwise._checkpoint.manifest import Manifest, _checksum, parse_manifest
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.recipe import Recipe
from shardwise._checkpoint.runs import found_altered
from tests.checkpoint.jobs import adamw, assert_same_bits, on_main, refused, trained
from tests.checkpoint.test_released_formats import VERSION_1
from tests.support.ranks import run_ranks
from tests.support.training import sgd, sharded, small_model


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def link_to_nothing(path):
    path.unlink()
    path.symlink_to("absent")


HARMS = [
    flip_a_bit,
    link_to_nothing,
    Path.unlink,
    lambda path: os.truncate(path, path.stat().st_size - 1),
    lambda path: os.truncate(path, 0),
    lambda path: path.write_bytes(path.read_bytes() + b"x"),
]


def harm_a_copy(original, copy, harm, name):
    shutil.rmtree(copy, ignore_errors=True)
    harm(shutil.copytree(original, copy) / name)


def test_any_harm_to_any_file_is_named_on_every_rank_before_the_model_changes(tmp_path):
    def job(world):
        good, bad = tmp_path / "good", tmp_path / "bad"
        sw.save(good, *trained(world))
        model, optimizer = trained(world, seed=1)
        assert len(os.listdir(good)) == 4
        for name in sorted(os.listdir(good)):
            for harm in HARMS:
                on_main(world, harm_a_copy, good, bad, harm, name)
                with refused(model, r"shardwise-.*\.json" if ".json" in name else re.escape(name)):
                    sw.load(bad, model, optimizer, strict=False)
        with refused(model, "no checkpoint folder"):
            sw.load(tmp_path / "absent", model)
        with refused(model, "latest_checkpoint"):
            sw.load(tmp_path, model)

    run_ranks(2, job)


def test_a_save_sets_a_damaged_checkpoint_aside_whole(tmp_path, caplog):
    def contents(folder):
        files = [path for path in folder.iterdir() if path.is_file()]
        return {path.name: path.read_bytes() for path in files}

    def job(world):
        model, good, bad = nn.Linear(3, 3), tmp_path / "good", tmp_path / "run" / "step-1"
        sw.save(good, model, extra="old")
        for name, harm in itertools.product(sorted(os.listdir(good)), HARMS):
            harm_a_copy(good, bad, harm, name)
            before = contents(bad)
            if harm is flip_a_bit and name.endswith(".distcp"):  # only reading it shows that
                with refused(model, "altered"):
                    sw.load(bad, model)
            sw.save(bad.with_name("step-2"), model, keep=1)
            assert contents(bad) == before
            sw.save(bad, model, extra="new")
            [aside] = bad.glob("damaged-*")
            assert f"set aside in {aside}" in caplog.text
            assert sw.latest_checkpoint(bad) == bad
            assert sw.load(bad, model) == "new"
            sw.save(bad, model)
            sw.save(bad.with_name("step-2"), model, keep=1)
            assert os.listdir(bad) == [aside.name]
            assert contents(aside) == before
            caplog.clear()
            found_altered.clear()

    run_ranks(1, job)


def test_an_index_without_its_files_is_set_aside_too(tmp_path):
    shutil.copy(VERSION_1 / ".metadata", tmp_path)
    run_ranks(1, lambda _: sw.save(tmp_path, nn.Linear(3, 3)))
    [aside] = tmp_path.glob("damaged-*/.metadata")
    assert aside.read_bytes() == (VERSION_1 / ".metadata").read_bytes()


@pytest.mark.parametrize(("megabytes", "match"), [(100, "larger than"), (60, "more than")])
def test_a_huge_manifest_is_refused_in_little_memory(tmp_path, megabytes, match):
    path = next(shutil.copytree(VERSION_1, tmp_path / "run").glob("*.json"))
    path.write_bytes(b"[" + b"[]," * (megabytes * 10**6 // 3) + b"0]")

    def job(_):
        tracemalloc.start()
        with pytest.raises(sw.CheckpointError, match=match):
            Reader(path.parent)
        return tracemalloc.get_traced_memory()[1]

    assert run_ranks(1, job)[0] < (1 if megabytes == 100 else 130) * 10**6
    path.unlink()


def test_a_large_manifest_is_read_and_one_too_large_costs_only_the_export(tmp_path, caplog):
    def job(_):
        model, name = nn.Linear(3, 3), "model.layers.{}.mlp.experts.gate_proj.weight" + "x" * 150
        names = {name.format(number): name.format(number) for number in range(85_000)}
        with mock.patch("shardwise._checkpoint.save.recipe_for", return_value=Recipe(names)):
            sw.save(tmp_path, model)
            assert next(tmp_path.glob("*.json")).stat().st_size > 32 << 20
            assert Reader(tmp_path).manifest.export["names"] == names
            with mock.patch("shardwise._checkpoint.manifest._MOST_VALUES", 1000):
                sw.save(tmp_path / "other", model, extra=1)
        assert "too large" in caplog.text
        assert sw.load(tmp_path / "other", model) == 1

    run_ranks(1, job)


def test_a_newer_format_is_not_passed_over(tmp_path):
    path = next(shutil.copytree(VERSION_1, tmp_path / "run").glob("*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(sw.CheckpointError, match="Upgrade"):
        sw.latest_checkpoint(tmp_path)
    with pytest.raises(sw.CheckpointError, match="Upgrade"):
        run_ranks(1, lambda world: sw.load(path.parent, small_model()))


def test_another_models_checkpoint_is_refused_or_loaded_as_far_as_it_fits(tmp_path, caplog):
    def job(world):
        saved, optimizer = trained(world)
        sw.save(tmp_path, saved, optimizer)
        other = small_model(1)
        other[3], other[4] = nn.Identity(), nn.Linear(23, 4)
        other, optimizer = sharded(other.append(nn.Linear(4, 2)), adamw)
        problems = r"4.weight has shape \(5, 23\).*5.weight is missing.*3.weight is not in the"
        with refused(other, problems):
            sw.load(tmp_path, other, optimizer)
        before = sw.full_state_dict(other)
        sw.load(tmp_path, other, optimizer, strict=False)
        fitting = {k: v for k, v in sw.full_state_dict(saved).items() if k[0] in "02"}
        assert_same_bits(sw.full_state_dict(other), before | fitting)
        assert bool(re.search(problems, caplog.text)) == world.is_main

        model = small_model(1)
        with refused(model, "AdamW, not of SGD"):
            sw.load(tmp_path, model, sgd(model.parameters()))
        with refused(model, "no saved group"):
            sw.load(tmp_path, model, adamw(model[0].parameters()))

    run_ranks(2, job)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_foreign_files_run_no_code_and_reach_nothing_outside(tmp_path):
    payload = MakesFolder(tmp_path / "ran")

    def with_last_chunk(change):
        def harm(path):
            metadata = pickle.loads(path.read_bytes())
            change([v for k, v in metadata.storage_data.items() if k.fqn == "model.4.bias"][-1])
            path.write_bytes(pickle.dumps(metadata))

        return harm

    def point_to(name):
        return with_last_chunk(lambda info: setattr(info, "relative_path", name))

    def plant(info):
        torch.save(payload, stream := io.BytesIO())
        (tmp_path / "bad" / "planted").write_bytes(stream.getvalue())
        vars(info).update(relative_path="planted", offset=0, length=stream.tell())

    def change_a_weight(path):
        bias = small_model()[4].bias.detach().numpy().tobytes()
        path.write_bytes(path.read_bytes().replace(bias, bytes(len(bias))))

    def job(world):
        good, bad, data = tmp_path / "good", tmp_path / "bad", "__0_0.distcp"
        dcp.save({"model": small_model().state_dict()}, checkpoint_id=good)
        model = small_model(1)
        for name, harm, match in [
            (".metadata", lambda path: path.write_bytes(pickle.dumps(payload)), "Nothing was run"),
            (".metadata", point_to(f"../good/{data}"), "not a file of its folder"),
            (".metadata", point_to(str(good / data)), "not a file of its folder"),
            (".metadata", with_last_chunk(plant), "would run code"),
            (data, change_a_weight, "altered"),
            (data, HARMS[3], "truncated"),
        ]:
            harm_a_copy(good, bad, harm, name)
            with refused(model, match):
                sw.load(bad, model)

    run_ranks(1, job)
    assert not payload.path.exists()


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "..", "a/b", "bytes"]),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["../x", "bytes", "crc32"]), inner)
    ),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.data())
def test_the_manifest_reader_returns_a_sound_manifest_or_our_error(data):
    path = next(VERSION_1.glob("*.json"))
    text, original = path.read_bytes(), parse_manifest(path.read_bytes(), path)
    at = data.draw(st.integers(0, len(text)))
    spliced = (
        text[:at] + data.draw(st.binary(max_size=4)) + text[at + data.draw(st.integers(0, 4)) :]
    )
    with contextlib.suppress(sw.CheckpointError):
        assert parse_manifest(spliced, path) == original

    fields = json.loads(text)
    del fields["crc32"]
    inner = data.draw(st.sampled_from([fields, fields["files"], fields["files"][".metadata"]]))
    inner[data.draw(st.sampled_from([*inner, "../x"]))] = data.draw(
        JSON | st.just({"bytes": 1, "crc32": 1})
    )
    with contextlib.suppress(sw.CheckpointError):
        manifest = parse_manifest(json.dumps(fields | {"crc32": _checksum(fields)}).encode(), path)
        assert isinstance(manifest, Manifest)
        assert manifest.ranks > 0
        assert all(
            "/" not in name and type(facts["bytes"]) is int
            for name, facts in manifest.files.items()
        )
