"""Makes Lightning answer SIGTERM and SLURM's requeue signal between steps, on all ranks at once.

Its own handlers save and broadcast wherever the signal finds each rank. Ours only request a stop;
see Note [A request to stop]. Lightning has no hooks for this, so the names here are private.
"""

import functools
import signal
from typing import Any

from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from shardwise import _adapter_api as api
from shardwise._adapter_api import current_mesh


def defer_signals(trainer: Trainer) -> None:
    """Before Lightning sets its handlers."""
    connector: Any = trainer._signal_connector
    connector._slurm_sigusr_handler_fn = _note_signal
    connector._sigterm_notifier_fn = functools.partial(_note_sigterm, trainer)
    loop: Any = trainer.fit_loop
    loop.on_advance_end = functools.partial(_end_epoch, trainer)
    loop.epoch_loop.on_advance_end = functools.partial(_end_batch, trainer)
    loop.epoch_loop._broadcast_sigterm_tensor = _nothing  # it waits for the device at each batch
    if trainer.state.fn == TrainerFn.FITTING:
        api.shelter()


def _nothing() -> None:
    pass


def _note_signal(number: int, _frame: object) -> None:
    api.request_stop(signal.Signals(number).name)


def _note_sigterm(trainer: Trainer, number: signal.Signals, frame: object) -> None:
    _note_signal(number, frame)
    if trainer.state.fn != TrainerFn.FITTING:  # there is nothing to save, so no need to agree
        trainer._signal_connector.received_sigterm = True
    if launcher := trainer.strategy.launcher:
        launcher.kill(number)  # passes it on to the ranks that this one has started


def _end_batch(trainer: Trainer, *args: Any) -> None:
    loop = trainer.fit_loop.epoch_loop
    type(loop).on_advance_end(loop, *args)
    # A checkpoint holds neither gradients nor the metrics that the end of the epoch needs.
    if not (loop._should_accumulate() or loop._num_ready_batches_reached()) and _stop_is_requested(
        trainer
    ):
        _stop(trainer)


def _end_epoch(trainer: Trainer) -> None:
    type(trainer.fit_loop).on_advance_end(trainer.fit_loop)
    if _stop_is_requested(trainer):
        # With max_steps, a resumed run would otherwise begin with an epoch of no batches.
        trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()
        _stop(trainer)


def _requeue_signal(trainer: Trainer) -> signal.Signals | None:
    cluster = trainer._accelerator_connector.cluster_environment
    if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal:
        return signal.Signals(cluster.requeue_signal)
    return None


def _stop_is_requested(trainer: Trainer) -> bool:
    """Only by Lightning's signals. Other reasons are left to the program's `should_stop()`."""
    return api.stop_reason() in (
        signal.SIGTERM.name,
        (_requeue_signal(trainer) or signal.SIGTERM).name,
    )


def _stop(trainer: Trainer) -> None:
    connector: Any = trainer._signal_connector
    if (number := _requeue_signal(trainer)) and api.stop_reason() == number.name:
        type(connector)._slurm_sigusr_handler_fn(connector, number, None)  # saves, and requeues
        # A task that exits could end the job before scontrol runs.
        current_mesh().all.all_gather_object("requeue")
    connector.received_sigterm = True
    raise SIGTERMException
