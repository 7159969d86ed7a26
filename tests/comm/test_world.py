"""The world's beginning and end, and what it leaves in the process."""

import torch.distributed as dist

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._torch.distributed import serves
from tests.support.ranks import run_ranks


def test_a_group_made_without_naming_a_backend_serves_its_devices():
    def job(rank):
        dist.init_process_group()
        device_type = dist.get_backend_config().partition(":")[0]
        return serves(dist.group.WORLD, device_type)

    assert run_ranks(1, job, transport=None) == [True]


def test_what_is_installed_once_is_undone_with_the_world():
    def job(world):
        events = []

        def install():
            events.append("install")
            return lambda: events.append("uninstall")

        current_mesh().install_once("hook", install)
        current_mesh().install_once("hook", install)
        current_mesh().on_close(lambda: events.append("close"))
        dist.destroy_process_group()
        sw.init(device="cpu")
        current_mesh().install_once("hook", install)
        return events

    assert run_ranks(1, job) == [["install", "close", "uninstall", "install"]]
