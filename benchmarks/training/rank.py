"""What torchrun starts: one rank of one engine. Arguments: ENGINE JOB_AS_JSON RESULT_FOLDER"""

import importlib
import json
import os
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from benchmarks.training.engines import ENGINES
from benchmarks.training.job import WARM_UP_STEPS, Job
from benchmarks.training.memory import anonymous_bytes
from benchmarks.training.models import MODELS, make_batch

# Optimizers and DeepSpeed import these on first use. That memory is not the job's.
LATE_IMPORTS = ("torch._dynamo", "torch._inductor.compile_fx", "networkx")


def train(engine: str, job: Job, rank: int) -> dict[str, object]:
    for module in (ENGINES[engine].library, *LATE_IMPORTS):
        importlib.import_module(module)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if job.device != "cpu":
        torch.accelerator.set_device_index(rank)
    import_bytes = anonymous_bytes(psutil.Process())

    torch.manual_seed(0)
    model = MODELS[job.model]()
    # The same batch every step: the loss then falls fast, and shows any error in the update.
    seeds = range(job.ranks) if ENGINES[engine].alone else [rank]
    seeds = [0] if ENGINES[engine].splits_tensors else seeds
    batch = torch.cat([make_batch(model, job.tokens, seed) for seed in seeds]).to(job.device)
    step = ENGINES[engine].prepare(model, job)

    losses, seconds = [], []
    for _ in range(WARM_UP_STEPS + job.steps):
        start = time.perf_counter()
        losses.append(step(batch).item())
        seconds.append(time.perf_counter() - start)
    return {
        "losses": losses,
        "seconds": seconds[WARM_UP_STEPS:],
        "import_bytes": import_bytes,
        "device_bytes": 0 if job.device == "cpu" else torch.accelerator.max_memory_allocated(),
    }


def main(engine: str, job_as_json: str, folder: str) -> None:
    rank = int(os.environ["RANK"])
    result = train(engine, Job(**json.loads(job_as_json)), rank)
    Path(folder, f"{rank}.json").write_text(json.dumps(result))
    if dist.is_initialized():  # no rank leaves while another still needs it
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
