import dataclasses
import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwise as sw
from shardwise._checkpoint.manifest import parse_manifest
from shardwise._tools import command_line
from shardwise._tools.command_line import main
from tests.checkpoint.exports import assert_identical
from tests.support.commands import run_command
from tests.support.ranks import run_ranks
from tests.support.training import sgd, sharded, small_model, train


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "checkpoint"

    def job(world):
        model, optimizer = sharded(small_model())
        sw.save(folder, train(model, optimizer, [world.rank]), optimizer, extra={"step": 3})

    run_ranks(2, job)
    return folder


@pytest.fixture
def checkpoint(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


@pytest.fixture
def shardwise(capsys):
    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def only_error(result):
    status, _, errors = result
    [line] = errors.splitlines()
    assert status != 0
    assert line.startswith("shardwise: ")
    return line


def test_inspect_lists_and_verifies(checkpoint, shardwise):
    status, output, _ = shardwise("inspect", checkpoint)
    assert status == 0
    for expected in "Ranks: 2", "SGD", "model.0.weight  float32 [37, 13]", "Verified 3 files":
        assert expected in output


def test_python_dash_m_is_the_command_and_survives_a_closed_pipe(checkpoint):
    script = 'set -o pipefail; "$0" -m shardwise inspect "$1" | true'
    run = run_command("bash", "-c", script, sys.executable, checkpoint)
    assert (run.returncode, run.stderr) == (0, "")


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "altered": flip_a_byte,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:50]),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*-1.distcp", ".metadata", "*.json"])
def test_damage_is_one_line_and_nothing_is_exported(pattern, damage, checkpoint, shardwise):
    [path] = checkpoint.glob(pattern)
    DAMAGES[damage](path)
    out = checkpoint.parent / "out"
    assert str(checkpoint) in only_error(shardwise("inspect", checkpoint))
    assert str(checkpoint) in only_error(shardwise("export", checkpoint, out))
    assert not out.exists()


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"names": ["0.weight"]},
        {"names": {"a": "absent"}},
        {"names": {"a": "0.weight"}, "configurations": {"../config.json": {}}},
        {"names": {"a": "0.weight"}, "configurations": {"config.json": []}},
        {"names": {"a": "0.weight"}, "never_cast": 1},
    ],
)
def test_a_recipe_that_makes_no_sense_is_refused(recipe, checkpoint, shardwise):
    [path] = checkpoint.glob("*.json")
    manifest = parse_manifest(path.read_bytes(), path)
    path.write_bytes(dataclasses.replace(manifest, export=recipe).encode())
    result = shardwise("export", checkpoint, checkpoint.parent / "out")
    assert "does not describe its weights" in only_error(result)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required"),
        ("convert checkpoint", "invalid choice"),
        ("export checkpoint", "required: out"),
        ("export checkpoint out --dtype int8", "bfloat16"),
        ("export checkpoint checkpoint/.metadata", "writable folder"),
        ("inspect absent", "no checkpoint folder"),
        ("inspect .", "not a checkpoint"),
    ],
)
def test_a_bad_argument_is_one_line(words, message, checkpoint, shardwise, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    assert message in only_error(shardwise(*words.split()))


@pytest.mark.parametrize(("quiet_seconds", "finished"), [(0, 2), (10**6, 0)])
def test_only_long_work_shows_progress(quiet_seconds, finished, checkpoint, shardwise, monkeypatch):
    monkeypatch.setattr(command_line, "QUIET_SECONDS", quiet_seconds)
    status, _, errors = shardwise("export", checkpoint, checkpoint.parent / "out")
    assert (status, errors.count(": 100% of ")) == (0, finished)


NESTINGS = {
    "named": lambda weights, state: {"model": weights, "optim": state},
    "deeper": lambda weights, state: {"app": {"model": weights, "optim": state}},
    "any name": lambda weights, state: {"net": weights, "optim": state, "step": torch.tensor(3)},
    "top level": lambda weights, state: weights | {"optim": state},
}


def test_checkpoints_of_fsdp2_are_exported(tmp_path, shardwise):
    def job(world):
        model = fully_shard(small_model(), mesh=init_device_mesh("cpu", (world.size,)))
        optimizer = sgd(model.parameters())
        weights, state = get_state_dict(train(model, optimizer, [world.rank]), optimizer)
        for name, nest in NESTINGS.items():
            dcp.save(nest(weights, state), checkpoint_id=tmp_path / name)
        return {name: value.full_tensor() for name, value in weights.items()}

    expected, _ = run_ranks(2, job, transport="gloo")
    for name in NESTINGS:
        status, output, _ = shardwise(
            "export", tmp_path / name, tmp_path / "out", "--dtype=float64"
        )
        assert (status, "config.json" in output) == (0, True)
        exported = load_file(tmp_path / "out" / "model.safetensors")
        assert_identical(exported, {k: v.to(torch.float64) for k, v in expected.items()})
