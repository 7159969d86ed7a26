"""What resuming leaves of a sampler's state, and what pushing leaves in a repository."""

import fnmatch
import shutil
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

from tests.integrations.trainers import alone, assert_same, build, collate, on_ranks, outcome, texts


class Shuffling:
    """Each pass advances its own generator. With `sizes` it gives batches."""

    def __init__(self, sizes):
        self.generator, self.sizes = torch.Generator().manual_seed(0), sizes

    def __len__(self):
        return len(self.sizes) if self.sizes else 13

    def __iter__(self):
        order = torch.randperm(13, generator=self.generator)
        return (each.tolist() for each in (order.split(self.sizes) if self.sizes else order))


def test_resuming_does_not_advance_a_sampler(tmp_path):
    def run(sizes, resume):
        trainer = build(tmp_path, {"stage": 1}, args={"save_strategy": "steps", "save_steps": 2})
        sampler = Shuffling(sizes)
        how = {"batch_sampler": sampler} if sizes else {"sampler": sampler, "batch_size": 2}
        loader = DataLoader(texts(), collate_fn=collate, **how)
        trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(loader)
        trainer.train(resume)
        return outcome(trainer)

    def job():
        for sizes in None, [1, 3, 2, 1, 4, 2]:
            unbroken = run(sizes, None)
            assert_same(run(sizes, tmp_path / "checkpoint-2"), unbroken)

    on_ranks(2, job)


class Hub:
    """A repository in a folder."""

    def __init__(self, root):
        self.root = root

    def create_repo(self, name, **_):
        return SimpleNamespace(repo_id=name)

    def upload_folder(self, folder_path, path_in_repo=None, delete_patterns=(), **_):
        if path_in_repo:
            for path in (self.root / path_in_repo).glob("*"):
                if any(fnmatch.fnmatch(path.name, each) for each in delete_patterns):
                    path.unlink()
            shutil.copytree(folder_path, self.root / path_in_repo, dirs_exist_ok=True)
        (done := Future()).set_result(None)
        return done


def test_a_pushed_checkpoint_replaces_the_last(tmp_path):
    def job():
        args = {"save_strategy": "steps", "save_steps": 1, "hub_strategy": "checkpoint"}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hf.trainer, "hf_api", lambda: Hub(tmp_path / "hub"))
            build(tmp_path / "run", {}, args=args | {"push_to_hub": True}).train()

    alone(job)
    pushed, saved = (
        {path.name for path in Path(tmp_path, folder).iterdir()}
        for folder in ("hub/last-checkpoint", "run/checkpoint-3")
    )
    assert pushed == saved
