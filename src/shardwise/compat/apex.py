"""Apex's `DistributedFusedAdam` on Shardwise's."""

import contextlib
import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

import shardwise
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, ignore

__all__ = ["DistributedFusedAdam"]


class DistributedFusedAdam(shardwise.DistributedFusedAdam):
    """Takes Apex's arguments, in Apex's order. See `shardwise.DistributedFusedAdam`."""

    def __init__(
        self,
        params: api.Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: torch.device | str | None = "cuda",
        process_group: dist.ProcessGroup | None = None,
        distributed_process_group: dist.ProcessGroup | None = None,
        redundant_process_group: dist.ProcessGroup | None = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
    ) -> None:
        listing = api.build(torch.optim.Optimizer, params, {"defaults": {}})
        weights = api.parameters(listing)
        dtypes = {weight.dtype for weight in weights}
        rounds = param_sync_dtype is not None and any(
            torch.promote_types(each, param_sync_dtype) != param_sync_dtype for each in dtypes
        )
        no_masters = not (store_params or store_param_remainders)
        refusals = {
            "amsgrad=True": amsgrad,
            f"dtype={dtype}": dtype != torch.float32,
            f"param_sync_dtype={param_sync_dtype}, which rounds the weights": rounds,
            "average_grad_sync=False": not average_grad_sync,
            "store_params=False for 16-bit weights": no_masters
            and any(each.itemsize < 4 for each in dtypes),
            "with_scaled_states=True": with_scaled_states,
            "capturable=True": capturable,
        }
        for what, is_refused in refusals.items():
            if is_refused:
                raise ArgumentError(
                    f"DistributedFusedAdam cannot honour {what}. It averages gradients and runs "
                    "plain Adam on fp32 state and masters; leave that argument at its default."
                )
        kind = "cuda" if device is None else torch.device(device).type
        ignore(
            "DistributedFusedAdam",
            device=kind != "cuda" and any(weight.device.type != kind for weight in weights),
            distributed_process_group=distributed_process_group not in (None, process_group),
            redundant_process_group=redundant_process_group is not None,
            overlap_param_sync=overlap_param_sync,
            pipeline_size=pipeline_size != 2,
            contiguous_param_buffer=contiguous_param_buffer,
            contiguous_grad_buffer=contiguous_grad_buffer,
            store_params=not store_params,
            store_param_remainders=store_param_remainders,
            nccl_ub=nccl_ub,
        )
        super().__init__(
            listing.param_groups,
            lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            adam_w_mode=adam_w_mode,
            bias_correction=bias_correction,
            overlap_grad_sync=overlap_grad_sync,
            bucket_cap_mb=bucket_cap_mb,
            grad_sync_dtype=grad_sync_dtype,
            process_group=process_group,
        )

    def no_sync(self, greedy_grad_copy: bool = False) -> contextlib.AbstractContextManager[None]:
        """Gradients always go straight into their buckets, as `greedy_grad_copy` asks."""
        return super().no_sync()

    def grad_sync(self) -> None:
        """Reduce whatever `no_sync` has left unreduced. Every rank calls it."""
        api.finish_gradient_sync(self, "grad_sync")

    def grad_norm(
        self,
        parameters: Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        force: bool = False,
    ) -> Tensor:
        """The norm of these parameters' gradients, by default of all. Every rank calls it.

        Nothing is cached, so `force` changes nothing.
        """
        chosen = [parameters] if isinstance(parameters, Tensor) else list(parameters or ())
        if not chosen:
            return self.clip_grad_norm_(math.inf, norm_type)
        if not set(chosen) <= set(api.parameters(self)):
            raise ArgumentError("`parameters` must belong to this optimizer. Pass only its own.")
        self.grad_sync()
        grads = [param.grad for param in chosen if param.grad is not None]
        return torch.nn.utils.get_total_norm(grads, norm_type)

    def clip_grad_norm(
        self, max_norm: float, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """As in Apex, the norm of `parameters` decides the factor for all gradients."""
        if parameters is None:
            return self.clip_grad_norm_(max_norm, norm_type)
        norm = self.grad_norm(parameters, norm_type)
        torch.nn.utils.clip_grads_with_norm_(api.parameters(self), max_norm, norm)
        return norm
