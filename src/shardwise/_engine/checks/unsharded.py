"""Finds layers that train beside a sharded model with nobody averaging their gradients.

A head or an adapter that is added after `shard` often gets a plain optimizer of its own. That is
right if the program averages those gradients itself, so we warn only once the weights differ.
Such an optimizer may run on only some ranks, and with a frozen model no collective is certain to
follow. So each rank leaves a checksum in the job's key-value store, and whoever finds a different
one there warns. That ends once the weights have changed and agreed a few times.
"""

import functools
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from shardwise._comm.agreement import digest
from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.watchdog import activity
from shardwise._grads.reducer import Reducer
from shardwise._log import warn_at_user_line
from shardwise._memory.elements import chunk_sums
from shardwise._optim.swap import parameters
from shardwise._params.param import stored_param
from shardwise._source_line import user_line
from shardwise._torch.autograd import AfterBackward, backward_number, observe_gradient
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import leaves, own_parameters

_COMPARISONS = 3  # of weights that have changed; a warm-up may begin with a rate of zero
_LONGEST_PAUSE = 64  # most steps between two checks of an optimizer
_MOST_OPTIMIZERS = 16  # checked for one source line; a program may make one for each batch
_MOST_TENSORS, _MOST_ELEMENTS = 32, 1 << 16  # in a checksum
_REMEDY = (
    "Add layers before `shard`, give them to the sharded optimizer with add_param_group(), or step "
    "them with a shardwise.ShardedOptimizer of their own."
)


class _Monitor:
    """One world's sharded models and engines, and the optimizers that step beside them."""

    def __init__(self) -> None:
        self.models: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # with name prefixes
        self.engines: WeakKeyDictionary[object, tuple[Group, bool]] = WeakKeyDictionary()
        self.steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self.lines: Counter[str] = Counter()  # how many suspects each source line has stepped
        self._suspects: WeakKeyDictionary[Optimizer, _Suspect] = WeakKeyDictionary()

    def install(self) -> Callable[[], None]:
        # Before the step, since a program may average the weights after it.
        return register_optimizer_step_pre_hook(self._before_step).remove

    @compiled_only_inline
    def _before_step(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        done = self.steps.get(optimizer, 0)
        self.steps[optimizer] = done + 1
        if (done.bit_count() > 1 and done % _LONGEST_PAUSE) or not self.engines:
            return
        if params := list(filter(_is_trained_unsharded, parameters(optimizer))):
            if optimizer not in self._suspects:
                self._suspects[optimizer] = _Suspect(self)
            self._suspects[optimizer].check(params, done)


_monitors: WeakKeyDictionary[Mesh, _Monitor] = WeakKeyDictionary()


def watch(mesh: Mesh, model: nn.Module, group: Group) -> None:
    """Also watches its children, since it may be a container that was made only for `shard`."""
    if group.with_replicas.size > 1 and not group.is_fake:
        models = _monitors.setdefault(mesh, _Monitor()).models
        models.update({child: name for name, child in model.named_children()} | {model: ""})


def watch_beside(mesh: Mesh, engine: object, group: Group, trains: bool) -> None:
    """Check every optimizer's steps for as long as `engine` lives."""
    monitor = _monitors.setdefault(mesh, _Monitor())
    monitor.engines[engine] = group.with_replicas, trains
    mesh.install_once(_Monitor, monitor.install)


def _is_trained_unsharded(param: Tensor) -> bool:
    plain = type(param) is nn.Parameter and param.layout is torch.strided and not param.is_meta
    return plain and param.requires_grad and stored_param(param) is None


class _Suspect:
    """A plain optimizer of unsharded parameters."""

    def __init__(self, monitor: _Monitor) -> None:
        self._monitor, self._line, self._first_step = monitor, user_line(), activity.step()
        monitor.lines[self._line] += 1
        self._number = monitor.lines[self._line]
        self._is_watched = self._number <= _MOST_OPTIMIZERS
        self._counts, self._comparisons = (0, 0), 0
        self._checksum: int | None = None
        self._owners: tuple[bool, bool] | None = None
        self._hook: RemovableHandle | None = None
        self._shares_backward = False

    def check(self, params: list[Tensor], done: int) -> None:
        used = [param for param in params if param.grad is not None]
        if len(params) > self._counts[0] or len(used) > self._counts[1]:
            self._counts, self._comparisons, self._owners = (len(params), len(used)), 0, None
        if not self._is_watched or self._comparisons >= _COMPARISONS:
            return
        models = list(self._monitor.models.items())
        names = {id(p): name for model, at in models for name, p in model.named_parameters(at)}
        inside = [param for param in params if id(param) in names]
        if done and inside:
            self._compare(names[id(inside[0])], inside, done)
        elif done and self._is_part_of_the_training(params):
            self._compare(f"A parameter of shape {tuple(params[0].shape)}", params, done)
        elif not (inside or self._shares_backward or self._hook):
            notice = functools.partial(_notice_backward, weakref.ref(self))
            self._hook = observe_gradient((used or params)[0], notice)

    def note_backward(self, number: int) -> None:
        self._shares_backward |= Reducer.latest_backward >= number

    def _is_part_of_the_training(self, params: list[Tensor]) -> bool:
        """Other parameters, such as a perturbation of the inputs, may be each rank's own."""
        all_frozen = not any(trains for _, trains in self._monitor.engines.values())
        # An optimizer for one batch's inputs, or for an inner loop, lives within one step.
        if not all_frozen and activity.step() == self._first_step:
            return False
        in_layer, in_copy = self._owners = self._owners or _owners(params)
        if self._shares_backward:  # a single number is a temperature or the like, and no input
            return in_layer or all(param.numel() == 1 for param in params)
        return in_copy or (in_layer and all_frozen)

    def _compare(self, name: str, params: list[Tensor], done: int) -> None:
        before, self._checksum = self._checksum, _checksum(params)
        self._comparisons += before not in (None, self._checksum)
        group, _ = next(iter(self._monitor.engines.values()))
        assert group.keys is not None
        what = self._line, self._number, name, [tuple(param.shape) for param in params]
        key, mine = f"unsharded/{digest(what)}", str(self._checksum)
        try:
            if group.keys.compare_set(f"{key}/{done}", "", mine).decode() == mine:
                return
            is_first = group.keys.add(key, 1) == 1
        except dist.DistError:  # the store has ended with its rank, which may have finished
            is_first = False
        self._is_watched = False
        if is_first:
            warn_at_user_line(
                ("unsharded", self._line),
                f"{name} is not sharded, so nothing averages its gradients, and the optimizer on "
                f"this line trains it differently on each rank. {_REMEDY}",
                any_rank=True,
                line=self._line,
            )


@compiled_only_inline
def _notice_backward(reference: weakref.ref[_Suspect], _grad: object) -> None:
    if not torch.compiler.is_compiling() and (suspect := reference()) and suspect._hook:
        suspect._hook.remove()
        suspect._hook = None
        AfterBackward(functools.partial(suspect.note_backward, backward_number()))


def _owners(params: list[Tensor]) -> tuple[bool, bool]:
    """Whether a module has one of them, and whether a copy of a sharded model does."""
    ids = set(map(id, params))
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    copies = (each for each in modules if "no_sync" in vars(each))  # `shard` has put it there
    return (
        any(id(param) in ids for each in modules for param in own_parameters(each)),
        any(id(param) in ids for each in copies for param in each.parameters()),
    )


def compare_before_saving(mesh: Mesh, named: dict[Tensor, list[str]], extra: object) -> None:
    """Warn if unsharded weights differ, even ones updated by hand. Every rank calls it."""
    checksums = {}
    trained = list(filter(_is_trained_unsharded, named)) if any(map(stored_param, named)) else []
    if trained:
        checksums[named[trained[0]][0]] = _checksum(trained)
    optimizers = list(monitor.steps) if (monitor := _monitors.get(mesh)) else []
    stepped = {id(param) for optimizer in optimizers for param in parameters(optimizer)}
    modules = (each for each in leaves(extra) if isinstance(each, nn.Module))
    params = (param for each in modules for param in each.parameters() if id(param) in stepped)
    if trained := list(filter(_is_trained_unsharded, params)):
        checksums["those of a module in `extra`"] = _checksum(trained)
    first, *others = mesh.all.all_gather_object("compare unsharded weights", checksums).distinct
    for name, checksum in first.items():
        if any(each.get(name, checksum) != checksum for each in others):
            warn_at_user_line(
                "unsharded in a checkpoint",
                f"Weights that are not sharded, such as {name}, differ between the ranks, so no "
                f"rank's copy has learned from all of the data. {_REMEDY}",
            )


def _checksum(params: Sequence[Tensor]) -> int:
    chosen = [param for param in params[:: 1 + len(params) // _MOST_TENSORS] if param.numel()]
    sums = [chunk_sums(param.detach().flatten()[:_MOST_ELEMENTS]) for param in chosen]
    values = torch.cat([each.to(sums[0].device) for each in sums]).tolist() if sums else []
    return hash(tuple(values))
