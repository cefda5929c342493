"""pandas' parser must read what the line-by-line reader does, or hand the file back to it."""

import gzip

import numpy as np
import pytest

import jaxsl
from jaxsl.io.reading import bulk
from jaxsl.io.reading.request import Request
from jaxsl.io.reading.text import unpacked

PATTERNS = np.random.default_rng(0).normal(size=(300, 3)).round(5)
CLASSES = np.random.default_rng(1).choice(["cat", "dog"], 300)
ROWS = [",".join([*map(str, x), label]) for x, label in zip(PATTERNS, CLASSES, strict=True)]
PLAIN = "\n".join(["a,b,c,label", *ROWS, ""])
FAST = {
    "plain": PLAIN,
    "no header": "\n".join(ROWS),
    "tabs": PLAIN.replace(",", "\t"),
    "spaces": PLAIN.replace(",", "  "),
    "padded": PLAIN.replace(",", ", "),
    "decimal comma": PLAIN.replace(",", ";").replace(".", ","),
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "title": "Trial 2\n\n" + PLAIN,
    "blank rows": PLAIN.replace("\n", "\n\n"),
    "rows of separators": PLAIN.replace(ROWS[150], f",,,\n{ROWS[150]}") + ",,,\n",
    "trailing separator": PLAIN.replace("\n", ",\n"),
    "row names": "\n".join([",a,b,c,label", *(f"{k},{row}" for k, row in enumerate(ROWS))]),
    "quoted": PLAIN.replace("cat", '"cat"'),
    "numbers for labels": PLAIN.replace("cat", "0").replace("dog", "1"),
    "gzip": gzip.compress(PLAIN.encode()),
}
HANDED_BACK = {
    "comment": PLAIN.replace(ROWS[150], f"# halfway\n{ROWS[150]}"),
    "open quote in the title": f'"Trial 2\n{PLAIN}'.replace(
        ROWS[9], ROWS[9][:-3] + f'"{CLASSES[9]}"'
    ),
    "utf-16": PLAIN.encode("utf-16"),
    "old mac": PLAIN.replace("\n", "\r"),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "LEAST_BYTES", 0)

    def write(content):
        path = tmp_path / "data.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("name", FAST | HANDED_BACK)
def test_a_large_file_gives_the_same_instance(write, name):
    path = write((FAST | HANDED_BACK)[name])
    instance = jaxsl.load_instance(path)
    np.testing.assert_allclose(instance.patterns, PATTERNS, rtol=1e-14)
    np.testing.assert_array_equal(instance.labels > 0, CLASSES == "dog")
    if name in FAST:
        assert bulk.read_bulk(unpacked(path), Request()).patterns.shape == PATTERNS.shape


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,x,2,cat", r"row 152, column 2 \('b'\) holds 'x'"),
        ("1,,2,cat", "row 152, column 2 .* is empty"),
        ("1,nan,2,cat", "row 152, column 2 .* is NaN"),
        ("1,inf,2,cat", "row 152, column 2 .* not a finite"),
        ("1,True,2,cat", "row 152, column 2 .* holds 'True'"),
        ("#N/A,1,2,cat", "row 152, column 1 "),
        ("1,2,3,", "row 152, column 4 .* has no label"),
        ("1,2,3", "row 152 has 3 cells"),
        ("1,2,3,4,cat", "row 152 has 5 cells"),
        ("1,2,3,eel", "holds 3: cat, dog, eel"),
    ],
)
def test_a_fault_far_from_both_ends_is_still_named(write, row, message):
    with pytest.raises(ValueError, match=message):
        jaxsl.load_instance(write(PLAIN.replace(ROWS[150], row)))
