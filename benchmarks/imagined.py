"""Shardwise and FSDP2 set up alike, as the first rank of a job whose other ranks are torch's fakes.

Both keep fp32 master weights, reduce in fp32 and step with fused AdamW.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim import AdamW, Optimizer
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, Qwen3MoeConfig

import shardwise as sw

ENGINES = ("fsdp2", "stage1", "stage2", "stage3")


def positive(kind: type) -> Callable[[str], float]:
    """A type for argparse."""

    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def llama_3_8b(**changes: int) -> LlamaConfig:
    sizes = {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    }
    return LlamaConfig(**sizes | changes, use_cache=False)


def qwen3_30b_a3b() -> Qwen3MoeConfig:
    return Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        moe_intermediate_size=768,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        use_cache=False,
    )


def tiny_llama(layers: int = 32) -> LlamaConfig:
    """As many modules and parameters as Llama-3-8B, with 1/4096 of each matrix."""
    return llama_3_8b(
        vocab_size=2004,
        hidden_size=64,
        intermediate_size=224,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=1,
    )


@dataclass(frozen=True)
class Job:
    ranks: int = 8
    replicas: int = 1
    autocast: bool = False  # of fp32 weights; otherwise the engine gathers them in bf16
    device: str = "cpu"
    bucket_mb: float | None = None  # Shardwise's
    expert_parallel: int = 1  # for the engine "experts", which is stage 3 with `expert_parallel`
    context_parallel: int = 1

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return None if self.autocast else torch.bfloat16

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        backend = ",".join(f"{kind}:fake" for kind in dict.fromkeys(["cpu", self.device]))
        dist.init_process_group(backend, rank=0, world_size=self.ranks, store=FakeStore())
        try:
            sw.init(
                device=self.device,
                replicas=self.replicas,
                expert_parallel=self.expert_parallel,
                context_parallel=self.context_parallel,
            )
            with _filling_reductions():
                yield
        finally:
            dist.destroy_process_group()

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            return model(input_ids=batch, labels=batch).loss

    def shard(self, engine: str, model: nn.Module, **options: object) -> Optimizer:
        """`options` are Shardwise's."""
        if engine == "fsdp2":
            self.fully_shard(model)
            return AdamW(model.parameters(), fused=True)
        if engine == "experts":
            sw.expert_parallel(model)
            engine = "stage3"
        if self.context_parallel > 1:
            sw.context_parallel(model)
        return sw.shard(
            model,
            AdamW(model.parameters(), fused=True),
            stage=int(engine.removeprefix("stage")),
            compute_dtype=self.compute_dtype,
            reduce_dtype=torch.float32,
            **({"bucket_mb": self.bucket_mb} if self.bucket_mb else {}),
            **options,
        )

    def fully_shard(self, model: nn.Module) -> None:
        """As torchtitan does: the embedding, each block, and a head that stays whole after forward.

        With replicas it is HSDP.
        """
        shape, names = (self.replicas, self.ranks // self.replicas), ("replica", "shard")
        if self.replicas == 1:
            shape, names = shape[1:], names[1:]
        with unset_fake_temporarily():
            mesh = init_device_mesh(self.device, shape, mesh_dim_names=names)
        policy = MixedPrecisionPolicy(self.compute_dtype, torch.float32)
        embedding = model.get_input_embeddings()
        uses = [each is embedding.weight for _, each in model.named_parameters("", True, False)]
        untied = [embedding] if sum(uses) == 1 else []
        for module in (*untied, *_blocks(model), model):
            fully_shard(module, mesh=mesh, mp_policy=policy)


def _filling_reductions() -> contextlib.AbstractContextManager:
    """Before torch 2.13 a fake reduce-scatter writes nothing, and NaN changes a kernel's speed."""
    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    fake = dist.ProcessGroup._reduce_scatter_base

    def reduce_scatter(group: dist.ProcessGroup, part: Tensor, whole: Tensor, *options: object):
        with torch.profiler.record_function("c10d::fill"):  # to count as the collective's
            part.copy_(whole[: len(part)])
        return fake(group, part, whole, *options)

    return mock.patch.object(dist.ProcessGroup, "_reduce_scatter_base", reduce_scatter)


def _blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in _blocks(child)]
