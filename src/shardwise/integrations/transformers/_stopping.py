"""`enable_jit_checkpoint`: after a signal, all ranks end training at one step and save it.

The stock callback saves wherever each rank is three seconds later, even in the middle of a step.
"""

import signal
from typing import Any

import transformers
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from shardwise import _adapter_api as api
from shardwise import should_stop


class StopOnSignal(transformers.TrainerCallback):
    """Ends the epoch. The Trainer then saves, so that no other callback can prevent it."""

    def __init__(self) -> None:
        self.has_stopped = self.is_saved = self._cut_short = False
        self._earlier: dict[signal.Signals, Any] = {}

    def replace_stock_callback(self, trainer: transformers.Trainer) -> None:
        stock: Any = trainer.pop_callback(JITCheckpointCallback)
        stock.on_train_end(trainer.args, trainer.state, trainer.control)  # removes its handler
        trainer.add_callback(self)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.has_stopped = self.is_saved = self._cut_short = False
        self._earlier = {number: signal.getsignal(number) for number in api.STOP_SIGNALS}
        api.listen()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.is_saved = False
        if should_stop() and not control.should_training_stop:
            control.should_training_stop = True
            self._cut_short = not float(state.epoch).is_integer()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._cut_short:  # an evaluation would take time, and draw random numbers
            control.should_log = control.should_evaluate = control.should_save = False

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.is_saved = False

    def on_save(self, *_: Any, **__: Any) -> None:
        self.is_saved = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if not self.has_stopped:  # otherwise a launcher may repeat the signal
            for number, handler in self._earlier.items():
                if handler is not signal.getsignal(number):
                    signal.signal(number, handler or signal.SIG_DFL)
