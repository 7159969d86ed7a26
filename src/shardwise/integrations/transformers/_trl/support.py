"""The methods of TRL's trainers that the mixin overrides. For other trainers they add nothing."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import transformers

import shardwise as sw
from shardwise.integrations.transformers import _arguments
from shardwise.integrations.transformers._private import StockTrainer, replaced
from shardwise.integrations.transformers._trl import generation, losses
from shardwise.integrations.transformers._trl.data_ranks import DataRanks, batch_sizes
from shardwise.integrations.transformers._trl.fused_head import dividing_tokens
from shardwise.integrations.transformers._trl.loading import building_sharded
from shardwise.integrations.transformers._trl.names import kind_of, wrapping_imports


class TrlSupport(StockTrainer):
    """Comes between the mixin and the trainer's own class."""

    _init_options: dict[str, Any]
    _shard_options: dict[str, Any]
    _shard_model: Any
    _uneven_sizes: list[int]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not kind_of(self):
            super().__init__(*args, **kwargs)
            return
        given = (*args, *kwargs.values())
        config = next((a for a in given if isinstance(a, transformers.TrainingArguments)), None)
        join = functools.partial(self._join, config)
        generation.refuse_asynchronous(kind_of(self))
        if config is not None:
            join()
            generation.refuse_conflicts(config)
            generation.count_completions(config)
        with building_sharded(self, join, self._shard_options.get("stage", 3)):
            super().__init__(*args, **kwargs)
        generation.count_completions(self.args)
        generation.feed_vllm(self)
        losses.warn_if_per_rank(self)

    def _join(self, config: Any) -> None:
        if config is None:
            sw.init(**self._init_options)
        else:
            _arguments.find_other_tasks(config)
            _arguments.init_world(config, self._init_options)

    def _next(self, name: str) -> Any:
        """The method of the trainer's own class, if it has one."""
        return getattr(super(), name, None)

    @contextlib.contextmanager
    def _among_data_ranks(self, sizes: Sequence[int] = (), **attributes: object) -> Iterator[None]:
        """See Note [One process for each batch]."""
        ranks = DataRanks(self.accelerator, sizes, **attributes)
        with (
            replaced(self, accelerator=ranks, _uneven_sizes=sizes),
            dividing_tokens(),
            wrapping_imports(
                self, gather=lambda _: ranks.gather, gather_object=lambda _: ranks.gather_object
            ),
        ):
            yield

    def _in_step(self) -> contextlib.AbstractContextManager[None]:
        if not kind_of(self):
            return contextlib.nullcontext()
        return self._among_data_ranks(batch_sizes(self.accelerator))

    # Steps and losses.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._in_step():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._in_step():
            return super().prediction_step(*args, **kwargs)

    def _loss_averages_over(self) -> Any:
        return losses.averaged_over(self) if kind_of(self) else super()._loss_averages_over()

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        compute, changed = self._next("_compute_loss"), {}
        if isinstance(self.accelerator, DataRanks):
            if kind_of(self) == "DPO" and "sft" in self.loss_types:  # type: ignore[attr-defined]
                changed["loss_weights"] = losses.dpo_weights(self, args[1], self._uneven_sizes)
            elif kind_of(self) == "Distillation" and args[2:] == (None,):  # a rank's own mean
                tokens = args[1]["num_items_in_batch"].clamp(min=1)
                args = *args[:2], tokens / self.accelerator.num_processes
        with replaced(self, **changed):
            return compute(*args, **kwargs)

    # Data.

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        prepare = self._next("_prepare_dataset")
        if kind_of(self) != "KTO":
            return prepare(*args, **kwargs)
        # It pairs each prompt with another completion of its batch, which is the global one.
        config = args[2]
        self._join(config)
        size = config.per_device_train_batch_size * sw.init().data_size
        with replaced(config, per_device_train_batch_size=size):
            return prepare(*args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "ref_model", None) is None:
            self._shard_model()
        # Rank 0 writes them beside the dataset's files. Without files, each rank has a cache.
        has_files = getattr(dataset, "cache_files", None)
        is_shared = has_files and sys.modules["datasets"].is_caching_enabled()
        with self._among_data_ranks(is_main_process=sw.init().is_main or not is_shared):
            return self._next("_precompute_ref_logps")(dataset, *args, **kwargs)

    # Generation.

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        is_limited = self._shard_options.get("memory") is not None
        with generation.whole_if_asked(self, is_limited):
            return self._next("_generate")(*args, **kwargs)

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        by_model = kind_of(self) and not getattr(self.args, "use_vllm", False)
        with generation.turns_in_step(self) if by_model else contextlib.nullcontext():
            return self._next("_tool_call_loop")(*args, **kwargs)
