"""DeepSpeed's tags and `latest` file, over `shardwise.save` and `shardwise.load`."""

from collections.abc import Callable, Mapping
from typing import IO, Any

import torch
from torch import Tensor

from shardwise._checkpoint.load import load
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.save import save
from shardwise._checkpoint.stages import stage
from shardwise._checkpoint.storage import PathLike, locate
from shardwise._comm.agreement import require_same
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._log import warn, warn_once
from shardwise._params.access import whole_values
from shardwise.compat._arguments import ignore
from shardwise.compat.deepspeed._job import Job

_LATEST = "latest"
_OURS = "deepspeed_engine"  # in `extra`, beside the client's state
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_GATHER = "zero_optimization.stage3_gather_16bit_weights_on_model_save"


class Checkpointing(Job):
    """Every rank calls these methods."""

    def save_checkpoint(
        self,
        save_dir: PathLike,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the checkpoint `save_dir/tag`, and then the tag into `save_dir/latest`."""
        ignore("save_checkpoint", exclude_frozen_parameters=exclude_frozen_parameters)
        group, name = (
            current_mesh().all,
            f"global_step{self.global_steps}" if tag is None else str(tag),
        )
        require_same(group, "save_checkpoint", [("the tag", name)], "Use one tag on every rank.")
        with stage(group, "save_checkpoint", "save", "Pass a folder, and a dict as client_state."):
            folder, extra = locate(save_dir), dict(client_state or {})
            if name == _LATEST and save_latest:
                raise ArgumentError(
                    f'"{_LATEST}" is the file that holds the last tag. Choose another tag, or '
                    "pass save_latest=False."
                )
        if self._accumulated:
            warn_once(
                "A checkpoint holds no gradients, and this one falls inside an accumulation. A run "
                "that resumes from it starts that accumulation anew."
            )
        own = {counter: getattr(self, counter) for counter in _COUNTERS}
        own["micro_steps"] -= self._accumulated
        for key, part in self._stateful().items():
            own[key] = part.state_dict()
        save(str(folder / name), self.module, self.optimizer, extra=extra | {_OURS: own})
        if save_latest:
            _write_on_main(folder / _LATEST, lambda file: file.write(name.encode()))
        return True

    def _stateful(self) -> dict[str, Any]:
        parts = {"lr_scheduler": self.lr_scheduler, "scaler": self._scaler}
        return {key: part for key, part in parts.items() if hasattr(part, "state_dict")}

    def load_checkpoint(
        self,
        load_dir: PathLike,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Return the path and the client's state; two Nones with no `tag` and no `latest` file."""
        if (path := _find(load_dir, tag)) is None:
            warn(f"Nothing was loaded: {load_dir} has no file `{_LATEST}`, and no tag was given.")
            return None, None
        wanted = {
            "scaler": load_optimizer_states and not load_module_only,
            "lr_scheduler": load_lr_scheduler_states and not load_module_only,
        }
        optimizer = self.optimizer if wanted["scaler"] else None
        extra = load(str(path), self.module, optimizer, strict=load_module_strict)
        client_state = dict(extra) if isinstance(extra, Mapping) else {}
        own = client_state.pop(_OURS, {})
        if not load_module_only:
            self._accumulated = 0
            self.zero_grad()
            for counter in _COUNTERS:
                setattr(self, counter, own.get(counter, 0))
            self.micro_steps -= self.micro_steps % self._batch.accumulation  # that may have changed
        for key, part in self._stateful().items():
            if wanted[key] and key in own:
                remedy = "Use the one that was saved, or pass load_lr_scheduler_states=False."
                with stage(
                    current_mesh().all, f"load {key}", f"restore the {key} from {path}", remedy
                ):
                    part.load_state_dict(own[key])
            elif wanted[key]:
                warn(f"{path} holds no state of a {key}, so it starts anew.")
        self._show_scale()
        return str(path), client_state

    def save_16bit_model(
        self,
        save_dir: PathLike,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the module's whole state dict, in the dtypes that it computes in."""
        if self.zero_optimization_stage() == 3 and self._config[_GATHER] is False:
            warn(f"The model was not saved, because {_GATHER} is false.")
            return False
        group, state = current_mesh().all, self.module.state_dict(keep_vars=True)
        with stage(group, "save_16bit_model", "save", "Pass a folder and a file name."):
            path = locate(save_dir) / save_filename
        if exclude_frozen_parameters:
            for name, param in self.module.named_parameters(remove_duplicate=False):
                if not param.requires_grad:
                    state.pop(name, None)
        tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
        whole = {
            id(tensor): value.to("cpu", tensor.dtype, copy=True)  # not a view of a whole bucket
            for tensor, value in whole_values(list(tensors.values()))
            if group.rank == 0
        }
        state.update({name: whole.get(id(value), value) for name, value in state.items()})
        _write_on_main(path, lambda file: torch.save(state, file))
        return True


def _find(load_dir: PathLike, tag: object) -> Location | None:
    group = current_mesh().all
    with stage(group, "load_checkpoint", f"read {load_dir}", "Check its file `latest`."):
        folder = locate(load_dir)
        if tag is None and (folder / _LATEST).size() is not None:
            tag = (folder / _LATEST).read().decode("utf-8-sig").strip()
        path = None if tag is None else folder / str(tag)
        if path and any(name.endswith("_model_states.pt") for name in path.listing()):
            raise CheckpointError(
                f"{path} was written by DeepSpeed, whose format Shardwise does not read. Convert "
                "it with its zero_to_fp32.py, and load those weights before initialize()."
            )
    remedy = "Pass the same folder and tag on every rank, on a file system that all hosts share."
    require_same(group, "load_checkpoint: tag", [("the tag", str(tag))], remedy)
    return path


def _write_on_main(path: Location, write: Callable[[IO[bytes]], object]) -> None:
    """A kill leaves the old file or the new one. No rank returns before it is there."""
    group = current_mesh().all
    with stage(group, "write a file", f"write {path}", "Choose another folder."):
        if group.rank == 0:
            path.parent.make_folder()
            with path.replacing() as file:
                write(file)
