"""What torchrun starts: one rank of one engine. Arguments: ENGINE JOB_AS_JSON RESULT_FOLDER"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from benchmarks.training import turns
from benchmarks.training.engines import ENGINES
from benchmarks.training.job import Job
from benchmarks.training.memory import anonymous_bytes
from benchmarks.training.models import MODELS, make_batch

# Optimizers and DeepSpeed import these on first use. That memory is not the job's.
LATE_IMPORTS = ("torch._dynamo", "torch._inductor.compile_fx", "networkx")


def train(engine: str, job: Job, rank: int, wait_for_turn: Callable[[], None]) -> dict[str, object]:
    for module in (ENGINES[engine].library, *LATE_IMPORTS):
        importlib.import_module(module)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if job.device != "cpu":
        torch.accelerator.set_device_index(rank)
    import_bytes = anonymous_bytes(psutil.Process())

    wait_for_turn()
    torch.manual_seed(0)
    model = MODELS[job.model]()
    # The same batch every step: the loss then falls fast, and shows any error in the update.
    seeds = range(job.ranks) if ENGINES[engine].alone else [rank]
    seeds = [0] if ENGINES[engine].splits_tensors else seeds
    batches = [make_batch(model, job.tokens, seed, job.longest_sequence) for seed in seeds]
    batch = torch.cat(batches).to(job.device)
    step = ENGINES[engine].prepare(model, job)

    losses, seconds = [], []
    for _ in range(job.warm_up + job.steps):
        wait_for_turn()
        start = time.perf_counter()
        losses.append(step(batch).item())
        seconds.append(time.perf_counter() - start)
    wait_for_turn()  # or its exit would disturb another engine's last step
    return {
        "losses": losses,
        "seconds": seconds[job.warm_up :],
        "import_bytes": import_bytes,
        "device_bytes": 0 if job.device == "cpu" else torch.accelerator.max_memory_allocated(),
    }


def main(engine: str, job_as_json: str, folder: str) -> None:
    rank = int(os.environ["RANK"])
    result = train(engine, Job(**json.loads(job_as_json)), rank, turns.waiter(Path(folder)))
    Path(folder, f"{rank}.json").write_text(json.dumps(result))
    if dist.is_initialized():  # no rank leaves while another still needs it
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
