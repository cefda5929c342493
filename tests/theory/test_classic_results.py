"""The table of classic results in docs/papers.md, run as it is printed."""

import re
from pathlib import Path

import pytest

from tests.theory.test_reference import to_its_digits

PAGE = (Path(__file__).parents[2] / "docs/papers.md").read_text(encoding="utf-8")
ROWS = re.findall(r"\| (\d+\.\d+) \| `(.+)` \|$", PAGE, re.MULTILINE)


def test_every_row_of_the_table_is_read():
    table = PAGE.partition("## Classic results")[2].partition("\n## ")[0]
    assert len(ROWS) == table.count("\n|") - 2 > 0


@pytest.mark.parametrize(("published", "code"), ROWS)
def test_a_line_of_code_gives_the_published_value(published, code):
    names = {}
    exec("from jaxsl import *\nfrom jaxsl.theory import solve, threshold", names)
    assert eval(code, names) == to_its_digits(published)
