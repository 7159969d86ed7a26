"""Find the folder of a run of finetune.py, so that a run resumes only its own work."""

import argparse
import glob
import hashlib
from pathlib import Path
from typing import Any

import shardwise as sw


def run_folder(args: argparse.Namespace, text: str, ranks: int) -> Path:
    """Another model, text or setting gets another folder.

    Its name ends in the ranks and the batch size that the run began with. It goes on with that
    batch size on any number of ranks, or with any other that gives the same global batch.
    """
    stem = _named(args, (args.model, args.stage, args.bf16, args.context, args.lr), text)
    own = stem.with_name(f"{stem.name}-{ranks}x{args.batch_size}")
    for folder in own, *sorted(stem.parent.glob(f"{glob.escape(stem.name)}-*x*")):
        first_ranks, _, first_size = folder.name.rpartition("-")[2].partition("x")
        if folder.is_dir() and first_ranks.isdigit() and first_size.isdigit():
            same_global_batch = int(first_ranks) * int(first_size) == ranks * args.batch_size
            if same_global_batch or int(first_size) == args.batch_size:
                return folder
    return own


def release_folder(args: argparse.Namespace, text: str, ranks: int) -> Path | None:
    """That of a run begun with the first release, which goes on only on as many ranks."""
    settings = args.model, args.stage, args.bf16, args.batch_size, args.context, args.lr
    folder = _named(args, settings, text, ranks)
    return folder if folder.is_dir() else None


def sampler_state(
    saved: dict[str, Any], sampler: sw.Sampler, global_batch: int, blocks: int
) -> dict[str, Any]:
    """The first release saved only the step, from which the position follows."""
    epoch, seen = divmod(saved["step"] * global_batch, blocks)
    return saved.get("data") or sampler.state_dict() | {"epoch": epoch, "position": seen}


def _named(args: argparse.Namespace, *identity: object) -> Path:
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()
    return args.output.expanduser() / f"{Path(args.model).name}-{digest[:8]}"
