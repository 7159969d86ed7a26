"""The examples in the manual page run as they stand."""

import re
from pathlib import Path

import pytest

from tests.support.ranks import run_ranks

PAGE = Path(__file__).parents[2] / "docs" / "stage3.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs_in_a_world_of_one(example):
    assert run_ranks(1, lambda rank: exec(example, {}), transport=None) == [None]
