"""Each engine set up as its documentation advises, all around torch's fused AdamW."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

import shardwise as sw
from benchmarks.training.job import Job
from benchmarks.training.models import Rewritten, batch_shape, first_of_type
from benchmarks.training.ulysses import ulysses

ADAMW = {"lr": 1e-4, "fused": True}

Step = Callable[[Tensor], Tensor]  # trains on one batch and returns its loss


def plain_step(model: nn.Module, optimizer: Optimizer, autocast: bool = False) -> Step:
    def step(batch: Tensor) -> Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def backend_of(job: Job) -> str:
    return dist.get_default_backend_for_device(job.device)


def one_process(model: nn.Module, job: Job) -> Step:
    return plain_step(model, AdamW(model.to(job.device).parameters(), **ADAMW), autocast=job.bf16)


def shardwise(
    model: nn.Module, job: Job, stage: int, shared_memory: bool = True, **options: object
) -> Step:
    sw.init(device=job.device, shared_memory=shared_memory)
    optimizer = AdamW(model.parameters(), **ADAMW)
    dtype = torch.bfloat16 if job.bf16 else None
    return plain_step(
        model, sw.shard(model, optimizer, stage=stage, compute_dtype=dtype, **options)
    )


def tensor_parallel(model: nn.Module, job: Job, stage: int) -> Step:
    sw.init(device=job.device, tensor_parallel=job.ranks)
    sw.tensor_parallel(model)
    return shardwise(model, job, stage)


def context_parallel(model: nn.Module, job: Job) -> Step:
    sw.init(device=job.device, context_parallel=job.ranks, shared_memory=False)
    sw.context_parallel(model)
    return _chunked(model, job)


def expert_parallel(model: nn.Module, job: Job) -> Step:
    sw.init(device=job.device, expert_parallel=job.ranks, shared_memory=False)
    sw.expert_parallel(model)
    return shardwise(model, job, stage=3, shared_memory=False)


def dtensor(model: nn.Module, job: Job) -> Step:
    """The plan of PyTorch's tensor-parallel tutorial with its parallel loss; for Llama only."""
    dist.init_process_group(backend_of(job))
    columns = ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")
    rows = ("self_attn.o_proj", "mlp.down_proj")
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        **{f"model.layers.*.{name}": ColwiseParallel() for name in columns},
        **{f"model.layers.*.{name}": RowwiseParallel() for name in rows},
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    parallelize_module(model, init_device_mesh(job.device, (job.ranks,)), plan)
    # One fused call cannot take both kinds of tensor.
    groups = [
        {"params": [param for param in model.parameters() if isinstance(param, DTensor) == split]}
        for split in (True, False)
    ]
    return loss_parallel()(plain_step(model, AdamW(groups, **ADAMW), autocast=job.bf16))


def ddp(model: nn.Module, job: Job, shard_optimizer: bool = False) -> Step:
    dist.init_process_group(backend_of(job))
    wrapper = DistributedDataParallel(model.to(job.device), gradient_as_bucket_view=True)
    if shard_optimizer:
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), AdamW, parameters_as_bucket_view=True, **ADAMW
        )
    else:
        optimizer = AdamW(model.parameters(), **ADAMW)
    return plain_step(wrapper, optimizer, autocast=job.bf16)


def fsdp2(model: nn.Module, job: Job, checkpointing: bool = False, rewritten: bool = False) -> Step:
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if rewritten:
        model = Rewritten(model, job.chunk_rows)
    dist.init_process_group(backend_of(job))
    mesh = init_device_mesh(job.device, (job.ranks,))
    # Shardwise reduces in fp32, and FSDP2 would by default move half the bytes.
    policy = MixedPrecisionPolicy(torch.bfloat16 if job.bf16 else None, reduce_dtype=torch.float32)
    for module in (*first_of_type(model, nn.ModuleList), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return plain_step(model, AdamW(model.parameters(), **ADAMW))


# From DeepSpeed's ZeRO tutorial, without offload. Its other values there are the defaults.
DEEPSPEED_ZERO = {
    2: {"stage": 2, "overlap_comm": True},
    3: {"stage": 3, "reduce_bucket_size": 10**7, "stage3_prefetch_bucket_size": 10**7},
}


def start_deepspeed(job: Job, zero: dict[str, object]) -> Callable[..., nn.Module]:
    library = importlib.import_module("deepspeed")
    # This kernel serves only inference; building it would take a minute and a compiler.
    library.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    library.init_distributed(backend_of(job))
    config = {
        "train_micro_batch_size_per_gpu": batch_shape(job.tokens, job.longest_sequence)[0],
        "gradient_clipping": 0.0,  # the default is 1.0, and no other engine clips here
        "bf16": {"enabled": job.bf16},
        "zero_optimization": zero,
    }

    def initialize(model: nn.Module, groups: object = None, **settings: object) -> nn.Module:
        optimizer = AdamW(model.parameters(), **ADAMW)
        settings |= config
        return library.initialize(model=model, optimizer=optimizer, config=settings, mpu=groups)[0]

    return initialize


def deepspeed_ulysses(model: nn.Module, job: Job) -> Step:
    return ulysses(model, job, start_deepspeed(job, DEEPSPEED_ZERO[3]))


def deepspeed(model: nn.Module, job: Job, zero: dict[str, object]) -> Step:
    engine = start_deepspeed(job, zero)(model)

    def step(batch: Tensor) -> Tensor:
        loss = engine(input_ids=batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


@dataclass(frozen=True)
class Engine:
    library: str  # imported before memory is counted
    prepare: Callable[[nn.Module, Job], Step]
    splits_tensors: bool = False  # and so gives all ranks one batch
    alone: bool = False  # one process, with the data and the threads of all ranks
    is_baseline: bool = False  # ours, but compared with as a peer is


_chunked = partial(shardwise, stage=3, shared_memory=False, chunked_loss=True)

# For the model "long". Each of ours stands between the two that it is to be compared with.
SAVING_ACTIVATIONS = {
    "chunked-loss": Engine("shardwise", _chunked),
    "fsdp2-rewritten": Engine("torch", partial(fsdp2, rewritten=True)),
    "fsdp2-checkpointing": Engine("torch", partial(fsdp2, checkpointing=True)),
    "chunked-recompute": Engine("shardwise", partial(_chunked, recompute=True)),
    "fsdp2-rewritten-checkpointing": Engine(
        "torch", partial(fsdp2, checkpointing=True, rewritten=True)
    ),
}

# For the model "long" too, with one sequence for all ranks.
ONE_SEQUENCE = {
    "whole-sequence": Engine("shardwise", _chunked, splits_tensors=True, is_baseline=True),
    "context": Engine("shardwise", context_parallel, splits_tensors=True),
    "ulysses": Engine("deepspeed", deepspeed_ulysses, splits_tensors=True),
}

ENGINES = {
    "stage1": Engine("shardwise", partial(shardwise, stage=1)),
    "stage2": Engine("shardwise", partial(shardwise, stage=2)),
    "stage3": Engine("shardwise", partial(shardwise, stage=3)),
    "stage2-gloo": Engine("shardwise", partial(shardwise, stage=2, shared_memory=False)),
    "stage3-gloo": Engine("shardwise", partial(shardwise, stage=3, shared_memory=False)),
    "ddp": Engine("torch", ddp),
    "zero-redundancy": Engine("torch", partial(ddp, shard_optimizer=True)),
    "fsdp2": Engine("torch", fsdp2),
    "deepspeed2": Engine("deepspeed", partial(deepspeed, zero=DEEPSPEED_ZERO[2])),
    "deepspeed3": Engine("deepspeed", partial(deepspeed, zero=DEEPSPEED_ZERO[3])),
    "deepspeed3-defaults": Engine("deepspeed", partial(deepspeed, zero={"stage": 3})),
    "one-process": Engine("torch", one_process, alone=True),
    "tensor-stage1": Engine("shardwise", partial(tensor_parallel, stage=1), splits_tensors=True),
    "tensor-stage2": Engine("shardwise", partial(tensor_parallel, stage=2), splits_tensors=True),
    "dtensor": Engine("torch", dtensor, splits_tensors=True),
    "one-process-one-batch": Engine("torch", one_process, splits_tensors=True, alone=True),
    "experts": Engine("shardwise", expert_parallel),
    **SAVING_ACTIVATIONS,
    **ONE_SEQUENCE,
}
