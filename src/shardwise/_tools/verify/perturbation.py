"""Makes a plain run round differently, as another order of its sums would."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._tools.verify.plain import PlainOptimizer

_FINE = torch.finfo(torch.float32).eps


def perturb(
    model: nn.Module, optimizer: PlainOptimizer, reduce_dtype: torch.dtype | None, seed: int
) -> None:
    """Change the last bit of the weights once, and of every layer's incoming gradient.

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
