import re
from pathlib import Path


def test_the_examples_of_the_manual_run():
    page = Path(__file__).parents[3] / "docs" / "library.md"
    examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert len(examples) == 4
    for example in examples:
        exec(compile(example, page, "exec"), {})
