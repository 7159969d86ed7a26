"""Which tests run on an accelerator.

`pytest --gpu` and `pytest --simulated` run all of OWN and REPEATED. Plain `pytest` runs OWN on the
simulated device, and REPEATED on CPU ranks. It then repeats each test of REPEATED once on the
simulated device, with the last of its parameters that suit an accelerator. It leaves the
repeats of SLOW_TO_REPEAT to SHARDWISE_ALL_CASES=1.
"""

from pathlib import Path

from tests.support.sampling import EVERYTHING, is_listed, parameters

TESTS = Path(__file__).parents[1]
OWN = (
    "gpu/test_*.py",
    "params/test_*paths.py",
    "functional/test_adam_triton.py",
    "activations/test_*.py",
    "experts/test_*.py",
    "pairs/test_*.py",
)
REPEATED = {
    "engine": "batching fused_adam habits handle join offload offload_disk optimizer precision "
    "input_casts per_rank_layers rule scaler schedule stepping_gradients tensor_parallel",
    "data": "weighted",
    "params": "assignment copying fallback gathered master_edits quantised scopes to_empty",
    "tensor": "context context_features context_habits context_hooks context_rules attention "
    "attention_models habits plans rules split",
    "checkpoint": "export extra folders fsdp2 layouts meta quantised stream",
    "integrations": "transformers_checkpoints transformers_options transformers_training "
    "trl_training accelerate_saving accelerate_training transformers_axes",
}
# The device matters little to what these add to the other tests of their files.
SLOW_TO_REPEAT = {
    "test_a_deepspeed_configuration",
    "test_an_interrupted_save_is_never_resumed_from",
    "test_every_layout_continues_from_every_other",
    "test_fsdp2_resumes_from_ours",
    "test_it_saves_where_misses_are_cached_and_nothing_can_be_renamed",
    "test_rotation_and_the_best_model",
    "test_state_is_divided_evenly",
    "test_third_party_habits",
    "test_torch_s_averaged_model",
    "test_traffic_and_training_modes",
}
HOST_ONLY = {
    "test_a_last_background_save_that_fails_unnoticed_sets_the_exit_status": "it runs a program",
    "test_watched_weights_and_copies_compile_into_one_graph": "the placing mode breaks the graph",
    "test_channels_last_and_complex_weights": "the simulated device cannot resolve a conjugate",
    "test_large_buckets_are_summed_in_place": "it inspects mappings of host memory",
    "test_a_job_that_ends_finishes_its_background_save": "it launches CPU ranks of its own",
    "test_a_rank_holds_its_share_and_one_tensor": "it measures host memory",
    "test_saves_most_of_the_gradient_memory": "it counts host buffers",
    "test_the_host_waits_for_each_window_and_not_for_each_parameter": "it counts the CPU's events",
    "test_a_full_disk_on_one_rank_raises_on_all_and_loses_nothing": "masters leave spare room",
    "test_offloading_that_saves_nothing_says_so": "on an accelerator it does save memory",
}


def is_selected(file):
    return is_repeated(file) or any(file.match(str(TESTS / pattern)) for pattern in OWN)


def is_repeated(file):
    return is_listed(file, REPEATED)


def reason_to_skip(item):
    if parameters(item).get("transport") == "shared":
        return "only CPU ranks share memory"
    return HOST_ONLY.get(item.originalname)


def with_sampled_repeats(items):
    repeats = [item for item in items if parameters(item).get("repeated")]
    last = {(each.path, each.originalname): each for each in repeats if not reason_to_skip(each)}
    kept = {each for each in last.values() if EVERYTHING or each.originalname not in SLOW_TO_REPEAT}
    dropped = set(repeats) - kept
    return [item for item in items if item not in dropped]
