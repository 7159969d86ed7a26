"""The models that TRL loads, resizes and hashes while a trainer is made. None is ever whole."""

import contextlib
import hashlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

import shardwise as sw
from shardwise import _adapter_api as api
from shardwise.integrations.transformers._trl.names import wrapping_imports


def building_sharded(
    trainer: object, join: Callable[[], object], stage: int
) -> contextlib.AbstractContextManager[None]:
    """`join` makes the world, which TRL's first model comes before."""

    def sharding(load: Callable[..., Any]) -> Callable[..., Any]:
        def sharded(*args: Any, **kwargs: Any) -> Any:
            join()
            with sw.sharded_init():
                return load(*args, **kwargs)

        return sharded if stage == 3 else load

    return wrapping_imports(
        trainer,
        create_model_from_path=sharding,
        AutoModelForSequenceClassification=lambda auto: SimpleNamespace(
            from_pretrained=sharding(auto.from_pretrained)
        ),
        clone_chat_template=_with_whole_embeddings,
        hash_module=lambda _: _hash,
    )


def _with_whole_embeddings(resize: Callable[..., Any]) -> Callable[..., Any]:
    def resized(model: Any, *args: Any, **kwargs: Any) -> Any:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
        if not sw.is_sharded(layers[0].weight):
            return resize(model, *args, **kwargs)
        with sw.gathered(layers, modifier_rank=0):
            return resize(model, *args, **kwargs)

    return resized


def _hash(model: nn.Module) -> str:
    """Names the cache of reference log-probabilities. It is the same on any number of ranks."""
    state = model.state_dict(keep_vars=True)
    tensors = {id(each): each for each in state.values() if isinstance(each, torch.Tensor)}
    digest = hashlib.sha256()
    for _, whole in api.whole_values(list(tensors.values())):
        digest.update(f"{whole.dtype} {api.fingerprint(whole)}".encode())
    return digest.hexdigest()
