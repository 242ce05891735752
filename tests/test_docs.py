import re
from pathlib import Path

import pytest

from graphsafe.cli import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name, marks=[pytest.mark.hub] if "HuggingFaceTB" in code else [])
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_examples_run(code, capsys, tmp_path, talker):
    exec(code, {"__name__": "example"})
    if "async def main(context" in code:  # A file for `graphsafe run`.
        (file := tmp_path / "example.py").write_text(code)
        assert run(["run", str(file), "Hello", "--max-tokens=8", "--seed=1", f"--model={talker}"]) == 0
    assert "assert" in code or capsys.readouterr().out.strip()


def test_every_hazard_is_documented_and_names_a_test_that_exists():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    rows = re.findall(
        r"^\| H(\d+) \|.*`(test_\w+)` \|$", (ROOT / "docs/testing.md").read_text(), re.MULTILINE
    )
    assert [name for _, name in rows if f"def {name}" not in sources] == []
    described = re.findall(r"^\| H(\d+) ", (ROOT / "docs/hazards.md").read_text(), re.MULTILINE)
    assert [number for number, _ in rows] == described == [str(number) for number in range(1, 31)]
