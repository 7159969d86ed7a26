"""Attention kernels that need a whole sequence, as a model's configuration names them."""

from torch import nn

from shardwise._errors import ShardwiseError

_KERNELS = {"flash": "FlashAttention", "flex": "flex attention"}


def check(model: nn.Module) -> None:
    for module in model.modules():
        chosen = str(getattr(getattr(module, "config", None), "_attn_implementation", ""))
        if name := next((name for word, name in _KERNELS.items() if word in chosen), None):
            raise ShardwiseError(
                f"{type(module).__name__} uses {name} (attn_implementation={chosen!r}), which "
                'cannot take a split sequence. Load it with attn_implementation="sdpa", which '
                'runs torch\'s own flash kernel, or with "eager".'
            )
