"""The manual's code runs, its configs are valid, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from mechx.experiment.config import read_recipes

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    """In order and in an empty folder. A block with a title is saved under that name."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, title, code = block.groups()
        if title:
            Path(title).write_text(code, encoding="utf-8")
            if language == "yaml":
                assert read_recipes(title, {})
        elif language == "python":
            exec(compile("\n" * text.count("\n", 0, block.start(3)) + code, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("config", sorted(ROOT.glob("experiments/*.yaml")), ids=name_of)
def test_shipped_configs_are_valid(config):
    assert read_recipes(config, {})
