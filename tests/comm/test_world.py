"""Groups that the user made."""

import torch.distributed as dist

from shardwise._torch.distributed import serves
from tests.support.ranks import run_ranks


def test_a_group_made_without_naming_a_backend_serves_its_devices():
    def job(rank):
        dist.init_process_group()
        device_type = dist.get_backend_config().partition(":")[0]
        return serves(dist.group.WORLD, device_type)

    assert run_ranks(1, job, transport=None) == [True]
