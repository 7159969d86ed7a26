"""`make test` runs a sample of the large matrices, and SHARDWISE_ALL_CASES=1 the whole of them."""

import collections
import os

EVERYTHING = bool(os.environ.get("SHARDWISE_ALL_CASES"))
# In these files the transport is not what is tested, so the tests take turns with it.
TRANSPORTS_IN_TURN = {
    "checkpoint": "folders",
    "compat": "apex deepspeed_zero pytorch",
    "engine": "fused_adam handle optimizer precision rule summary tensor_parallel",
    "params": "assignment copying fallback gathered hugging_face master_edits placeholder scopes "
    "sharded_init",
    "tensor": "sharded",
}
# In these the stage changes with the transport. The simulated device repeats their tests too.
STAGES_IN_TURN = {"engine": "precision rule", "params": "master_edits"}
# These do other things in each case, or matter at each stage.
ON_EVERY_TRANSPORT = {
    "test_a_family_is_built_sharded_and_trains_like_one_process",
    "test_matches_fp32_masters",
    "test_third_party_habits",
}


def is_listed(file, table):
    return file.name in (f"test_{name}.py" for name in table.get(file.parent.name, "").split())


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def with_transports_in_turn(items):
    """Of the cases that differ only in their world (transport, size and perhaps stage), the one
    that its file has used least. Each world still runs in each file."""
    rivals = collections.defaultdict(list)
    for item in items:
        if _takes_turns(item):
            others = [value for name, value in parameters(item).items() if name not in _axes(item)]
            rivals[item.path, item.originalname, repr(others)].append(item)
    uses, spare = collections.Counter(), []
    for cases in rivals.values():
        chosen, *rest = sorted(cases, key=lambda case: uses[_world(case)])
        uses[_world(chosen)] += 1
        spare += rest
    dropped = set()
    for case in spare:
        if uses[_world(case)]:
            dropped.add(case)
        uses[_world(case)] += 1
    return [item for item in items if item not in dropped]


def _takes_turns(item):
    return (
        is_listed(item.path, TRANSPORTS_IN_TURN)
        and item.originalname not in ON_EVERY_TRANSPORT
        and parameters(item).get("transport") not in (None, "simulated")
        and not parameters(item).get("repeated")
    )


def _axes(item):
    return ["transport", "size", *["stage"] * is_listed(item.path, STAGES_IN_TURN)]


def _world(item):
    return item.path, *map(parameters(item).get, _axes(item))
