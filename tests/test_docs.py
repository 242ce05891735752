import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name, marks=[pytest.mark.hub] if "HuggingFaceTB" in code else [])
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_examples_run(code, capsys):
    exec(code, {"__name__": "example"})
    assert "assert" in code or capsys.readouterr().out.strip()
