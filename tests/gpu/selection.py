"""Which tests `pytest --gpu` runs. The others need CPU ranks, or train in the pytest process."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
FILES = (
    "gpu/test_*.py",
    "functional/test_adam_triton.py",
    "engine/test_handle.py",
    "engine/test_join.py",
    "engine/test_optimizer.py",
    "engine/test_rule.py",
    "engine/test_schedule.py",
    "engine/test_stepping_gradients.py",
    "engine/test_tensor_parallel.py",
    "params/test_assignment.py",
    "params/test_gathered.py",
    "params/test_scopes.py",
    "tensor/test_plans.py",
    "tensor/test_rules.py",
)
HOST_ONLY = {
    "test_large_buckets_are_summed_in_place": "it inspects mappings of host memory",
    "test_saves_most_of_the_gradient_memory": "it counts host buffers",
}


def is_selected(file):
    return any(file.match(str(TESTS / pattern)) for pattern in FILES)


def reason_to_skip(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("transport") == "shared":
        return "only CPU ranks share memory"
    return HOST_ONLY.get(item.originalname)
