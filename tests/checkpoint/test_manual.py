"""The examples in the manual page run as they stand."""

import re
from pathlib import Path

import shardwise as sw
from tests.support.ranks import run_ranks

PAGE = Path(__file__).parents[2] / "docs" / "checkpoints.md"


def test_each_example_leaves_a_checkpoint_and_can_run_again(tmp_path_factory, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        monkeypatch.chdir(tmp_path_factory.mktemp("example"))
        run_ranks(1, lambda _, code: [exec(code, {}) for _ in range(2)], example, transport=None)
        assert sw.latest_checkpoint("run") or sw.latest_checkpoint(".")
