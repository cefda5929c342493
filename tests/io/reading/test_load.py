import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxsl

PLAIN = "a,b,c,label\n1.5,-2,0.25,3\n4,5.5,6,8\n-7,8,9e-1,3\n0,1,2,8\n"
PATTERNS = [[1.5, -2, 0.25], [4, 5.5, 6], [-7, 8, 0.9], [0, 1, 2]]
LABELS = [-1, 1, -1, 1]
HEADER, *ROWS = PLAIN.splitlines()
SPELLINGS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "spaces": PLAIN.replace(",", "   "),
    "pipes": PLAIN.replace(",", " | "),
    "decimal comma": PLAIN.replace(",", ";").replace(".", ","),
    "decimal comma and spaces": PLAIN.replace(",", " ").replace(".", ","),
    "quoted decimal comma": PLAIN.replace("1.5", '"1,5"')
    .replace("0.25", '"0,25"')
    .replace("5.5", '"5,5"'),
    "windows": b"\xef\xbb\xbf" + PLAIN.replace("\n", "\r\n").encode(),
    "old mac": PLAIN.replace("\n", "\r"),
    "utf-16": PLAIN.encode("utf-16"),
    "latin-1": PLAIN.replace("a,b", "é,b").encode("latin-1"),
    "gzip": gzip.compress(PLAIN.encode()),
    "upper case": PLAIN.upper(),
    "title": "Trial 2, second batch\n\n" + PLAIN,
    "padded title": "Trial 2,,,\n,,,\n" + PLAIN + ",,,\n",
    "blank rows": PLAIN.replace("\n", "\n\n"),
    "savetxt": "# " + PLAIN,
    "trailing separator": PLAIN.replace("\n", ",\n"),
    "pandas index": "\n".join([f",{HEADER}", *(f"{k},{row}" for k, row in enumerate(ROWS))]),
    "numbered columns": PLAIN.replace("a,b,c", "0,1,2"),
    "words": PLAIN.replace(",3\n", ",cat\n").replace(",8\n", ",Dog\n", 1).replace(",8\n", ",dog\n"),
    "words, no header": "\n".join(ROWS).replace(",3", ",cat").replace("6,8", "6,dog")[:-1] + "dog",
    "libsvm": "3 1:1.5 2:-2 3:0.25\n8 1:4 2:5.5 3:6\n\n3 1:-7 2:8 3:9e-1\n8 2:1 3:2\n",
    "float labels": PLAIN.replace(",3\n", ",3.0\n", 1),
}


def load(tmp_path, content, *args, **options):
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return jaxsl.load_instance(path, *args, **options)


def check(instance):
    np.testing.assert_array_equal(instance.patterns, PATTERNS)
    np.testing.assert_array_equal(instance.labels, LABELS)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_instance(tmp_path, name):
    check(load(tmp_path, SPELLINGS[name]))


@pytest.mark.parametrize("column", [3, -1, "-1"])
def test_a_label_column_by_index(tmp_path, column):
    instance = load(tmp_path, "\n".join(ROWS), column)
    check(instance)
    assert instance.layout.classes == ("3", "8")


def test_a_file_without_labels(tmp_path):
    instance = load(tmp_path, "\n".join(ROWS), labeled=False)
    assert instance.patterns.shape == (4, 4)
    assert (instance.labels == 1).all()


@given(arrays(float, (5, 3), elements=st.floats(-1e9, 1e9)))
def test_numbers_survive_savetxt(tmp_path_factory, patterns):
    path = tmp_path_factory.mktemp("data") / "data.txt"
    np.savetxt(path, patterns)
    np.testing.assert_array_equal(jaxsl.load_instance(path, labeled=False).patterns, patterns)


def test_numpy_files(tmp_path):
    np.save(tmp_path / "joined.npy", np.column_stack([PATTERNS, [0, 1, 0, 1]]))
    np.savez(tmp_path / "named.npz", X=PATTERNS, y=["no", "yes", "no", "yes"])
    np.savez(tmp_path / "unnamed.npz", PATTERNS, LABELS)
    check(jaxsl.load_instance(tmp_path / "joined.npy", -1))
    check(jaxsl.load_instance(tmp_path / "named.npz"))
    check(jaxsl.load_instance(tmp_path / "unnamed.npz"))
    np.savez(tmp_path / "short.npz", X=PATTERNS, y=LABELS[:3])
    with pytest.raises(ValueError, match=r"labels must have shape \(4,\)"):
        jaxsl.load_instance(tmp_path / "short.npz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "empty"),
        (PLAIN.replace("5.5", "nan"), r"row 3, column 'b' is NaN"),
        (PLAIN.replace("5.5", ""), r"row 3, column 'b' is empty"),
        (PLAIN.replace("-7", "#DIV/0!"), "row 4, column 'a' holds '#DIV/0!'"),
        (PLAIN.replace("-2", "x"), r"row 2, column 'b' holds 'x'"),
        (PLAIN.replace("2,8", "2,"), "row 5, column 'label' has no label"),
        (PLAIN.replace("5.5,", ""), "row 3 has 3 cells"),
        (PLAIN.replace("2,8", "2,9"), "two classes, but .* holds 3: 3, 8, 9"),
        (PLAIN.replace(",8\n", ",3\n"), "two classes, but .* holds 1"),
        ("\n".join(ROWS), "last column .* may be the labels"),
        ("1,500;2\n2,250;3\n", "thousands separator"),
        ("1,5;2\n2.5;3\n", "row 2, column 0 .* decimal mark"),
        (b"\x00\x01\x02\x03" * 9, "not text"),
        ("1 1:2\n0 1:3 2:x\n", "row 2 holds '2:x'"),
        (b"\x93NUMPY\x01", "damaged"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        load(tmp_path, content)


def test_a_wrong_column_name_lists_the_right_ones(tmp_path):
    with pytest.raises(ValueError, match="Its columns are a, b, c, label"):
        load(tmp_path, PLAIN, "digit")
