"""The manual's code runs, and its reference pages keep up with the package."""

import importlib
import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import jaxcal as jc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_CODE = {"bash", "console", "sh", "text", "toml"}
FENCE = re.compile(r"[\s>]*(```|~~~)")


def python_blocks(text):
    """Each Python block, padded so that its lines have the numbers that they have on the page.

    A fence that might hide Python from this test is an error.
    """
    blocks, language, lines = [], None, []
    for number, line in enumerate(text.splitlines(), start=1):
        if not FENCE.match(line):
            lines.append(line)
        elif language is None:
            language, lines = line.removeprefix("```"), [""] * number
            if language not in {"python", *NOT_CODE}:
                raise ValueError(f"line {number}: open with ```python, or one of {NOT_CODE}")
        elif line != "```":
            raise ValueError(f"line {number}: the block before this one is not closed")
        else:
            if language == "python":
                blocks.append("\n".join(lines))
            language = None
    if language is not None:
        raise ValueError("the last block is not closed")
    return blocks


def read(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS", raising=False)  # or a page would join a cluster
    matplotlib.use("agg")
    namespace = {"__name__": "__main__"}
    try:
        for block in python_blocks(page.read_text(encoding="utf-8")):
            exec(compile(block, str(page), "exec"), namespace)
    finally:
        pyplot.close("all")


def test_blocks_keep_their_order_and_line_numbers():
    text = "```python\na = 1\n```\n```bash\nls\n```\n```python\nb = 2\n```"
    assert python_blocks(text) == ["\na = 1", "\n" * 7 + "b = 2"]


@pytest.mark.parametrize(
    "text",
    [
        "```\n1\n```",
        "```py\n1\n```",
        "```python skip\n1\n```",
        "  ```python\n  1\n  ```",
        "> ```python\n> 1\n> ```",
        "~~~python\n1\n~~~",
        "```python\n1",
        "```text\n```python\n1\n```",
    ],
)
def test_a_block_cannot_be_skipped_silently(text):
    with pytest.raises(ValueError, match=r"open with|not closed"):
        python_blocks(text)


def test_the_table_of_limits_has_every_constant_at_its_value():
    limits = set()
    for path in (ROOT / "jaxcal").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in re.findall(r"^MAX_\w+", path.read_text(encoding="utf-8"), re.MULTILINE):
            limits.add((f"{getattr(importlib.import_module(module), name):,}", name))
    assert set(re.findall(r"\| ([\d,]+) \| `(MAX_\w+)`", read("limits.md"))) == limits


def test_the_api_page_has_every_public_name():
    public = {name for name in jc.__all__ if name not in ("contrasts", "kde")}
    public |= {f"contrasts.{name}" for name in jc.contrasts.__all__}
    public |= {f"families.{name}" for name in jc.families.__all__}
    public |= {f"kde.{name}" for name in jc.kde.__all__}
    assert set(re.findall(r"^::: jaxcal\.(\S+)", read("api.md"), re.MULTILINE)) == public
