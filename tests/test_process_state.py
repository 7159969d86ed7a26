"""Importing Shardwise leaves torch's global tables alone, and a world cleans up after itself."""

import inspect
import sys

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise._comm.mesh import Mesh
from tests.support.commands import run_command
from tests.support.ranks import run_ranks
from tests.support.training import batch, loss_of, sharded, small_model

# These concern only Shardwise's own classes and dispatch keys, whose tensors may outlive the world.
PERMANENT = (
    "untraced classes: shardwise.",
    "compiler callbacks: shardwise._torch.compiler.",
    "pytree nodes: shardwise.",
    "kernels: PythonTLSSnapshot _has_compatible_shallow_copy_type",
    "kernels: TESTING_ONLY_GenericWrapper",
)


def snapshot():
    """One string for each entry of a process-wide table. It also runs in a fresh interpreter."""
    import logging

    import torch._dynamo
    import torch.distributed.checkpoint  # torch registers things of its own on these imports
    import torch.distributed.tensor
    from torch.nn import utils
    from torch.nn.modules import module
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
    from torch.utils import _foreach_utils, _pytree
    from torch.utils.data._utils import signal_handling, worker

    def name(value):
        value = getattr(value, "func", value)
        if code := getattr(value, "__code__", None):
            return f"{value.__globals__['__name__']}.{code.co_qualname}"
        return f"{value.__module__}.{value.__name__}" if isinstance(value, type) else str(value)

    compiler, logger = torch._dynamo.callback_handler, logging.getLogger("shardwise")
    clipping = [value for key, value in vars(utils).items() if "clip_grad" in key]
    cells = [getattr(each, "__closure__", None) or () for each in (*clipping, utils.get_total_norm)]
    tables = {
        table: [key if callable(key) else hook for key, hook in hooks.items()]
        for table, hooks in vars(module).items()
        if table.startswith("_global_") and isinstance(hooks, dict)
    }
    tables |= {
        "step hooks": [
            *_global_optimizer_pre_hooks.values(),
            *_global_optimizer_post_hooks.values(),
        ],
        "clipping": [cell.cell_contents for closure in cells for cell in closure],
        "foreach classes": _foreach_utils._foreach_supported_types,
        "pytree nodes": _pytree.SUPPORTED_NODES,
        "kernels": [" ".join(reversed(key.split("/"))) for key in torch.library._impls],
        "compiler callbacks": [*compiler.start_callbacks, *compiler.end_callbacks],
        "untraced classes": torch._dynamo.config.nontraceable_tensor_subclasses,
        "loader": [worker._worker_loop, signal_handling._set_worker_signal_handlers],
        "logging": [*logging.root.handlers, *logger.handlers, logger.level],
    }
    return sorted(f"{table}: {name(each)}" for table, entries in tables.items() for each in entries)


def changes(before, after):
    """What was added, removed or repeated."""
    return sorted(each for each in {*before, *after} if before.count(each) != after.count(each))


def test_importing_changes_nothing():
    script = [
        inspect.getsource(snapshot),
        inspect.getsource(changes),
        "before = snapshot()",
        "import shardwise, shardwise._optim.state_view",
        "print(*changes(before, snapshot()), sep='\\n')",
    ]
    result = run_command(sys.executable, "-c", "\n".join(script))
    assert result.returncode == 0, result.stderr
    assert not result.stdout.strip()


class Wrapper(nn.Module):
    """A forward of the user's own, whose inputs `compute_dtype` checks."""

    def __init__(self):
        super().__init__()
        self.layers = small_model()

    def forward(self, inputs):
        return self.layers(inputs)


def use_everything(world):
    for stage in 1, 3:
        model, optimizer = sharded(Wrapper(), stage=stage, compute_dtype=torch.bfloat16)
        loss_of(model, [world.rank]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    model = small_model()
    sw.tensor_parallel(model, {"4.weight": 0})
    assert type(model(batch(0)[0])) is torch.Tensor  # a global hook has gathered it


def test_each_world_installs_its_hooks_and_removes_them(tmp_path):
    def job(rank):
        before, installed, left = snapshot(), [], []
        for generation in range(2):
            store = dist.FileStore(str(tmp_path / str(generation)), 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            use_everything(sw.init(device="cpu"))
            installed.append(changes(before, snapshot()))
            dist.barrier()
            dist.destroy_process_group()
            assert Mesh.live() is None  # as the next Shardwise call finds
            left += changes(before, snapshot())
        return installed, left

    for (first, second), left in run_ranks(2, job, transport=None):
        assert [each for each in left if not each.startswith(PERMANENT)] == []
        assert first == second
        assert {each.partition(":")[0] for each in first if each not in left} >= {
            "_global_forward_pre_hooks",
            "_global_forward_hooks",
            "_global_module_registration_hooks",
            "step hooks",
            "clipping",
            "foreach classes",
            "loader",
        }
