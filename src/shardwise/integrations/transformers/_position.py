"""How far a run has come in its data, counted in samples so that it fits any number of ranks."""

import dataclasses
import json
import math
from pathlib import Path

from shardwise._errors import CheckpointError

FILE = "data_position.json"


@dataclasses.dataclass
class Position:
    step: int
    global_batch: int
    has_optimizer: bool
    epoch: int | None = None  # None if the loader was not ours
    samples: int = 0  # of that epoch
    generator: str = ""  # torch's state when the epoch's order was drawn, in hex

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(vars(self), indent=2), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Position | None":
        """None for a checkpoint of the stock Trainer."""
        path = folder / FILE
        try:
            return cls(**json.loads(path.read_text("utf-8"))) if path.exists() else None
        except (OSError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{path} is damaged ({error}). Resume from an earlier checkpoint."
            ) from error

    def totals(
        self, steps_left: int, steps_per_epoch: int, max_steps: int, fixed_steps: bool
    ) -> tuple[int, int]:
        """The epochs and steps of the whole run, whose earlier steps may have had another size.

        `steps_left` are those of the current epoch. `max_steps` is that of an unbroken run.
        """
        assert self.epoch is not None
        extra_steps = self.step - ((self.epoch + 1) * steps_per_epoch - steps_left)
        if not fixed_steps:
            max_steps += extra_steps
        return math.ceil((max_steps - extra_steps) / steps_per_epoch), max_steps
