"""Train one script under the installed DeepSpeed and under the adapter, and compare.

    python -m benchmarks.deepspeed_parity [CASE ...]

Both run on two CPU ranks. It fails unless losses, learning rates and skipped steps agree.
DeepSpeed compiles its own Adam for the case `fused-adam`, which needs a C++ compiler.
"""

import argparse
import importlib
import json
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

LIBRARIES = ("deepspeed", "shardwise.compat.deepspeed")
RANKS, EPOCHS = 2, 3


@dataclass(frozen=True)
class Case:
    config: dict
    tolerance: float = 1e-5  # on the relative difference of each loss
    own_optimizer: bool = False
    overflows: tuple[int, ...] = ()  # the micro-steps in which rank 1's loss is infinite


def configured(stage: int | bool, scheduler: str | None = None, **entries) -> dict:
    adam = {"lr": 0.01, "betas": [0.8, 0.99], "weight_decay": 0.1, "torch_adam": True}
    warmup = {"warmup_num_steps": 4}
    schedules = {
        "WarmupLR": warmup | {"warmup_min_lr": 0.001},
        "WarmupDecayLR": warmup
        | {"warmup_max_lr": 0.02, "total_num_steps": 15, "warmup_type": "linear"},
        "WarmupCosineLR": warmup | {"warmup_min_ratio": 0.1, "total_num_steps": 15},
        "StepLR": {"step_size": 5, "gamma": 0.5},
    }
    config = {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "Adam", "params": adam},
        "zero_optimization": stage if isinstance(stage, bool) else {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    if scheduler:
        config["scheduler"] = {"type": scheduler, "params": schedules[scheduler]}
    return config | entries


SGD = {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9}}  # shows a wrong gradient scale
L2_ADAM = {"lr": 0.01, "weight_decay": 0.1, "adam_w_mode": False, "torch_adam": True}
BF16 = {"enabled": True}
FP16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 3}
OVERFLOWS = (2, 5, 6, 24)
CASES = {
    "stage0": Case(configured(0, "WarmupLR")),
    "stage1": Case(configured(1, "WarmupDecayLR")),
    "stage2": Case(configured(2, "WarmupCosineLR")),
    "stage3": Case(configured(3, "WarmupLR", gradient_clipping=0.3)),
    "zero-true": Case(configured(True)),
    "torch-scheduler": Case(configured(0, "StepLR")),
    "default-clipping": Case(configured(2, optimizer=SGD)),
    "no-clipping": Case(configured(3, optimizer=SGD, gradient_clipping=0)),
    "l2-adam": Case(configured(1, optimizer={"type": "Adam", "params": L2_ADAM})),
    "fused-adam": Case(configured(2, optimizer={"type": "AdamW", "params": {"lr": 0.01}})),
    "own-optimizer": Case(configured(2), own_optimizer=True),
    "cpu-offload": Case(configured(2, zero_optimization={"stage": 2, "cpu_offload": True})),
    "stage3-overflow": Case(configured(3, "WarmupLR"), overflows=OVERFLOWS),
    "bf16-stage2": Case(configured(2, "WarmupLR", bf16=BF16), 3e-2, overflows=OVERFLOWS),
    "bf16-stage3": Case(configured(3, "WarmupLR", bf16=BF16), 3e-2),
    **{
        f"fp16-stage{stage}": Case(
            configured(stage, "WarmupLR", fp16=FP16), 5e-3, overflows=OVERFLOWS
        )
        for stage in (0, 2, 3)
    },
    "fp16-static": Case(
        configured(1, optimizer=SGD, fp16=FP16 | {"loss_scale": 64}), 5e-3, overflows=OVERFLOWS
    ),
}


def train(deepspeed, case: Case) -> list[dict]:
    """The script. It knows nothing of which library it has."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(13, 37), nn.Tanh(), nn.LayerNorm(37), nn.Linear(37, 5))
    inputs = torch.randn(96, 13)
    data = TensorDataset(inputs, 3 * inputs[:, :5].sin())
    own = {}
    if case.own_optimizer:
        own["optimizer"] = lambda params: torch.optim.RMSprop(params, lr=0.003)
        own["lr_scheduler"] = lambda each: torch.optim.lr_scheduler.ExponentialLR(each, 0.9)
    engine, optimizer, loader, _ = deepspeed.initialize(
        model=model, training_data=data, config=case.config, **own
    )
    dtype, steps = model[0].weight.dtype, []
    for _ in range(EPOCHS):
        for inputs, targets in loader:
            loss = (engine(inputs.to(dtype)).float() - targets).square().mean()
            overflows = engine.micro_steps in case.overflows and engine.global_rank == 1
            engine.backward(loss * math.inf if overflows else loss)
            boundary = engine.is_gradient_accumulation_boundary()
            engine.step()
            counts = [boundary, engine.global_steps, engine.global_samples, engine.skipped_steps]
            counts += [engine.was_step_applied(), loss_scale(engine, optimizer)]
            steps.append({"loss": loss.item(), "lr": engine.get_lr()[0], "counts": counts})
    return steps


def loss_scale(engine, optimizer) -> float:
    if not engine.fp16_enabled():
        return 1.0
    return getattr(optimizer, "loss_scale_config", optimizer).cur_scale


def be_a_rank(library: str, names: list[str], folder: Path) -> None:
    deepspeed = importlib.import_module(library)
    if library == "deepspeed":
        # This kernel serves only inference; building it would take a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if not deepspeed.get_accelerator().is_fp16_supported():
            names = [name for name in names if "fp16" not in CASES[name].config]
    deepspeed.init_distributed("gloo")
    results = {name: train(deepspeed, CASES[name]) for name in names}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()


def launch(library: str, names: list[str]) -> dict[str, list[dict]]:
    """Each case's steps, of all ranks."""
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        # DeepSpeed looks for ninja, which is installed beside this Python.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(RANKS)]
        command += ["-m", __spec__.name, "--as-rank", library, folder, *names]
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{library} failed:\n{run.stdout}{run.stderr}")
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]
    return {name: [step for rank in ranks for step in rank[name]] for name in ranks[0]}


def compare(case: Case, theirs: list[dict], ours: list[dict]) -> tuple[float, list[str]]:
    """The largest relative difference of a loss, and what disagrees."""
    pairs = list(zip(theirs, ours, strict=True))
    gaps = [abs(a["loss"] - b["loss"]) / a["loss"] for a, b in pairs]
    agrees = {
        "losses": all(gap <= case.tolerance for gap in gaps),
        "learning rates": all(math.isclose(a["lr"], b["lr"], abs_tol=1e-15) for a, b in pairs),
        "steps or loss scales": all(a["counts"] == b["counts"] for a, b in pairs),
    }
    return max(gaps), [what for what, same in agrees.items() if not same]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = args.cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if args.as_rank:
        library, folder = args.as_rank
        be_a_rank(library, names, Path(folder))
        return
    theirs, ours = (launch(library, names) for library in LIBRARIES)
    print(f"{'case':18}{'first loss':>11}{'last loss':>11}{'largest gap':>13}{'allowed':>9}")
    failed = False
    for name in names:
        if name not in theirs:
            print(f"{name:18}not compared: DeepSpeed refuses fp16 on this CPU")
            continue
        gap, differing = compare(CASES[name], theirs[name], ours[name])
        first, last = ours[name][0]["loss"], ours[name][-1]["loss"]
        verdict = f"DIFFER: {', '.join(differing)}" if differing else "agree"
        print(
            f"{name:18}{first:11.4f}{last:11.4f}{gap:13.1e}{CASES[name].tolerance:9.0e} {verdict}"
        )
        failed |= bool(differing)
    sys.exit(failed or not theirs)


if __name__ == "__main__":
    main()
