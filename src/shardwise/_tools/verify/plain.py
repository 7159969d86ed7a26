"""The reference: plain PyTorch that offers a loop what `shard` would, and shards nothing.

No gradient or weight here passes through the engine or its transports.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from shardwise._engine.precision import kept_as_they_are
from shardwise._torch.tensors import is_norm_with_statistics, map_only

_FINE = torch.finfo(torch.float32).eps


class PlainOptimizer(Optimizer):
    """The user's optimizers as one. With several processes, each steps on the mean gradient."""

    def __init__(
        self, model: nn.Module, originals: list[Optimizer], compute_dtype: torch.dtype | None
    ) -> None:
        self._originals = originals
        super().__init__([{"params": []}], {})
        self.defaults, self.state = originals[0].defaults, originals[0].state
        self._params = list(model.parameters())
        if dist.get_world_size() > 1:
            self._start_from_first_rank(model)
            self._average_after_backward()
        self.masters = _Masters(model, compute_dtype)
        for original in originals:
            original.register_step_pre_hook(lambda *_: self._before_step())
            original.register_step_post_hook(lambda *_: self.masters.swap_out())
        self._regroup()
        vars(model)["no_sync"] = contextlib.nullcontext

    def _regroup(self) -> None:
        self.param_groups = [group for each in self._originals for group in each.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group["params"] != []:
            self._originals[0].add_param_group(param_group)
            self._regroup()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for original in self._originals:
            original.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for original in self._originals:
            original.zero_grad(set_to_none)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # when a mean is taken changes only its rounding

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float | str = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        self._average(finished=True)
        params = [param for group in self.param_groups for param in group["params"]]
        return clip_grad_norm_(params, max_norm, float(norm_type), error_if_nonfinite)

    def stats(self) -> dict[str, int]:
        return collections.defaultdict(int)

    def state_dict(self) -> dict[str, Any]:
        return self._originals[0].state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.masters.swap_in()  # torch casts the state to each parameter's dtype
        self._originals[0].load_state_dict(state_dict)
        self.masters.swap_out()
        self.state = self._originals[0].state
        self._regroup()

    def __getattr__(self, name: str) -> Any:
        if name in ("train", "eval"):  # of schedule-free optimizers
            return getattr(self._originals[0], name)
        raise AttributeError(f"The optimizer of verify()'s plain run has no {name!r}.")

    def _before_step(self) -> None:
        self._average(finished=True)
        self.masters.swap_in()

    @torch.no_grad()
    def _start_from_first_rank(self, model: nn.Module) -> None:
        tensors = [*self._params, *model.buffers()]
        for tensor, value in zip(tensors, _from_all([t.detach() for t in tensors])[0], strict=True):
            tensor.copy_(value)

    def _average_after_backward(self) -> None:
        backward = torch.autograd.backward

        def outermost(*args: Any, **kwargs: Any) -> None:
            torch.autograd.backward = backward  # for the passes nested in this one
            try:
                backward(*args, **kwargs)
            finally:
                torch.autograd.backward = outermost
            self._average(finished=False)

        torch.autograd.backward = outermost

    @torch.no_grad()
    def _average(self, finished: bool) -> None:
        """A rank that has `finished` its backward passes takes part in those of the others."""
        for param in self._params:
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.to_dense()
        while (size := dist.get_world_size()) > 1:
            answers = _from_all((finished, [param.grad for param in self._params]))
            for index, param in enumerate(self._params):
                if grads := [each[index] for _, each in answers if each[index] is not None]:
                    param.grad = functools.reduce(torch.add, grads) / size
            if not finished or all(theirs for theirs, _ in answers):
                return


def _from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class _Masters:
    """Weights that compute in 16 bits are updated in fp32, and their gradients summed in it."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self._values: dict[Tensor, Tensor] = {}
        self._dtypes: dict[Tensor, torch.dtype] = {}
        kept = kept_as_they_are(model)
        for param in model.parameters():
            if param.is_floating_point():
                computing = dtype if dtype and param not in kept else param.dtype
                master = torch.promote_types(computing, torch.float32)
                self._values[param], self._dtypes[param] = param.detach().to(master), computing
                param.data = param.data.to(computing)
                if master != computing:
                    param.grad_dtype = master
        if dtype:
            for module, like in _casting_layers(model, dtype):
                hook = functools.partial(_cast_inputs, like)
                module.register_forward_pre_hook(hook, with_kwargs=True, prepend=module is model)

    def exact(self, param: Tensor) -> Tensor:
        """The master, with what the loop has edited since."""
        master, value = self._values.get(param), param.detach()
        if master is None or master.dtype == value.dtype:
            return value
        return torch.where(master.to(value.dtype) == value, master, value)

    def assign(self, param: Tensor, value: Tensor) -> None:
        self._values[param] = value
        param.detach().copy_(value)

    def swap_in(self) -> None:
        for param, master in self._values.items():
            if param.dtype != master.dtype:
                param.data = self.exact(param)

    def swap_out(self) -> None:
        for param, dtype in self._dtypes.items():
            if param.dtype != dtype:
                self._values[param] = param.data
                param.data = param.data.to(dtype)


def _casting_layers(
    model: nn.Module, dtype: torch.dtype
) -> Iterator[tuple[nn.Module, torch.dtype]]:
    """The model and torch's own layers take their inputs in the dtype of their weights."""
    yield model, dtype
    for module in model.modules():
        homes = {kind.__module__.rpartition(".") for kind in type(module).__mro__}
        stock = {file for package, _, file in homes if package == "torch.nn.modules"}
        own = next(module.parameters(recurse=hasattr(module, "parametrizations")), None)
        if own is None or not own.is_floating_point() or stock <= {"module", "container"}:
            continue
        if not is_norm_with_statistics(module):  # it takes 16 bits beside its fp32 weights
            yield module, own.dtype


def _cast_inputs(dtype: torch.dtype, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))


def perturb(
    model: nn.Module, optimizer: PlainOptimizer, reduce_dtype: torch.dtype | None, seed: int
) -> None:
    """Round differently, as another order of the sums would.

    It changes the last bit of the weights once, and of every layer's incoming gradient.
    The second shows what is left of a sum whose terms cancel, and the rounding of `autocast`.
    """
    generator = torch.Generator().manual_seed(seed)  # the job's own draws stay as they are

    def shaken(tensor: Tensor, spacing: float) -> Tensor:
        # Long fp32 sums lose a few bits. Those of 16-bit numbers are made in fp32, and lose one.
        reach = 4 * spacing if spacing <= _FINE else spacing / 2
        draws = torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
        return (tensor * (1 + reach * (2 * draws - 1))).to(tensor.dtype)

    for param in model.parameters():
        if param.is_floating_point() and type(param) is nn.Parameter:
            exact = optimizer.masters.exact(param)
            optimizer.masters.assign(param, shaken(exact, torch.finfo(param.dtype).eps))
    generator.manual_seed(seed + 1000 * (1 + dist.get_rank()))

    def on_gradient(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse:
            return gradient
        spacing = max(torch.finfo(each).eps for each in (gradient.dtype, reduce_dtype) if each)
        return shaken(gradient, spacing)

    def on_output(_module: nn.Module, _args: object, output: object) -> None:
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.register_hook(on_gradient)

    for module in model.modules():
        owns = next(module.parameters(recurse=False), None) is not None
        if owns and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_hook(on_output)
