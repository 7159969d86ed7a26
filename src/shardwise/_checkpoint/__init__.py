"""Saving, loading and exporting.

Note [The format, version 2]
The folder is a `torch.distributed.checkpoint` with a manifest. ID is 16 hex digits, new for each
save. Note [The manifest commits] gives the order in which these files are written:

shardwise-ID-RANK.distcp
    That rank's chunks of up to 8 MiB and other values, end to end, each as by `torch.save`.
.metadata, and during a save shardwise-ID.metadata
    Torch's pickled index of the chunks, read through an allow-list. Its `save_id` is shardwise-ID.
shardwise-ID.json
    The manifest: `format_version`, `created_ns`, `ranks`, `tensor_parallel` (how many neighbouring
    ranks share a batch: the tensor-parallel size times the context-parallel size), `optimizers`
    (class names), `files` (each one's `bytes` and `crc32`), `export` (names, configuration and
    conversion for exporting from disk), `run` (an id for what one model saves in one process),
    `ancestors` (earlier runs' ids, each with the `created_ns` of the checkpoint that was resumed
    from), and `crc32`: that of `json.dumps(other_fields, sort_keys=True)`.
shardwise-ID.TIME-HOST-PID.writing, or .removing
    An empty marker, for as long as the save is written or removed.

The keys of the index:

model.NAME
    The state dict, in whole shapes. Tied names point to the same chunks.
model.NAME.PART
    For a quantised tensor subclass, each tensor inside it, in place of model.NAME. For double
    quantisation by bitsandbytes, `nested_offset` beside the state dict's own entries.
weights_edited_by_hand
    The names of frozen weights to which an edit gave an fp32 master, if there are any.
non_persistent_buffers.NAME
    Read only for a model that was built on the meta device.
optimizer.state.NAME.KEY, optimizer.param_groups.N.KEY
    As `get_state_dict` lays them out. Several optimizers' groups follow each other.
optimizer_extras.N
    Whatever else the Nth optimizer's `state_dict()` has, for torch's classes.
optimizer_ranks.N.RANK
    For other classes: the same, the groups' options and the changed attributes on each rank. A
    rank loads those of a rank that owned its parameters.
optimizer_notes.NAME
    For other classes: the parameter's owner, its dtype, whether `state_dict()` left its state
    unconverted, and its state in wrapped optimizers.
optimizer_wrappers.N
    What a wrapper around the sharded optimizer adds.
optimizer_tensors.KEY.N
    The Nth tensor inside the optimizer's value at KEY.
extra
    Rank 0's.
ranks.RANK.random, ranks.RANK.buffers.NAME, ranks.RANK.extra
    A rank's own; the last two only where they differ from rank 0's.

In `extra` and the optimizer's values, what `torch.load(weights_only=True)` would refuse is stored
as `{"__shardwise__": (KIND, ...)}`; `_optim/plain_data.py` has the kinds.

Version 1 has the same files, without `run`, `ancestors` and those kinds. It has `optimizer_extras`
for every class, and no other `optimizer_` key. Every release must open the checkpoints in
tests/checkpoint/version_1 and version_2.
"""
