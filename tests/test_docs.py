"""Every Python example in the README and the manual runs as it stands."""

import os
import re
from pathlib import Path

import pytest

from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": example
    for page in PAGES
    for number, example in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    )
}


def run(name, size, folder):
    def job(_rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.chdir(folder)
        exec(EXAMPLES[name], {"__name__": "__main__"})
        return "ran"

    assert run_ranks(size, job, transport=None) == ["ran"] * size


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_in_a_world_of_one(name, tmp_path):
    run(name, 1, tmp_path)


@pytest.mark.parametrize(
    "name", [name for name in EXAMPLES if name.startswith(("README", "training", "data"))]
)
def test_a_training_example_runs_on_two_ranks(name, tmp_path):
    run(name, 2, tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_page_is_linked_from_the_readme_or_the_list_of_integrations():
    lists = (ROOT / "README.md", ROOT / "docs" / "integrations.md")
    linked = re.findall(r"([\w-]+\.md)[#)]", "".join(page.read_text("utf-8") for page in lists))
    assert {page.name for page in PAGES} - set(linked) == {"README.md"}


def test_the_architecture_page_names_code_that_exists():
    """In a table's row, a class or method is in the file that the row names."""
    source, checked = ROOT / "src" / "shardwise", 0
    for line in (ROOT / "docs" / "architecture.md").read_text("utf-8").splitlines():
        texts = [(source / path).read_text("utf-8") for path in re.findall(r"`(\S+\.py)`", line)]
        for kind, method in re.findall(r"`(_?[A-Z]\w+)\.(\w+)`", line) if texts else ():
            assert re.search(rf"^class {kind}\b.*def {method}\(", texts[0], re.M | re.S), line
            checked += 1
    assert checked > 15
