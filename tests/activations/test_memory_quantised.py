"""`memory=` counts a quantised base by its parts, and those of stage 3 by their shards."""

from unittest import mock

import shardwise as sw
from shardwise._engine import footprint
from shardwise._params.packed import is_quantised, parts_of
from tests.params import quantised as q
from tests.params.quantised import eager  # noqa: F401 (fixture)
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING


def stored_bytes(model):
    params = list(model.parameters())
    parts = (t for p in params for t in (parts_of(p).values() if is_quantised(p) else [p]))
    return sum(each.nbytes for each in (*parts, *model.buffers()))


def test_a_quantised_base_is_counted_as_it_is_held(tmp_path):
    base = q.save_base(tmp_path)

    def job(world):
        for kind in "torchao", *["double", "int8"] * EVERYTHING:
            plain = q.moved(q.adapted(q.load(base, kind)), world.device)
            whole = stored_bytes(plain)
            q.train(plain, q.sgd(plain), range(2))
            for stage, share in (2, 1), (3, 0.5):
                model = q.adapted(q.load_sharded(base, kind)).to(world.device)
                with mock.patch.object(footprint, "Holdings", wraps=footprint.Holdings) as made:
                    options = {"stage": stage, "memory": "1GB", "recompute": 0.5}
                    q.train(model, sw.shard(model, q.sgd(model), **options), [world.rank])
                q.assert_same_state(model, plain)
                counted = made.call_args.args[0]["weights"]
                assert 0.97 <= counted / (share * whole) <= 1.1, (kind, stage, counted, whole)

    run_ranks(2, job, transport="gloo")
