"""Test categories, missing cells, thousands, ARFF, and the message that lists every problem."""

import shlex

import numpy as np
import pandas as pd
import pytest

import jaxsl
from jaxsl.io.reading.load import read_like
from jaxsl.io.records import pack_instance, unpack_instance

PLAIN = "size,colour,label\n1,red,a\n2,blue,b\n3,red,a\n4,green,b\n5,blue,a\n6,red,b\n"
ENCODED = [[1, 0, 1], [2, 0, 0], [3, 0, 1], [4, 1, 0], [5, 0, 0], [6, 0, 1]]


@pytest.fixture
def write(tmp_path):
    def written(text):
        (tmp_path / "data").write_text(text, encoding="utf-8")
        return tmp_path / "data"

    return written


def as_told(path):
    """Return the message that refuses a file, and the instance that its suggested flags give."""
    with pytest.raises(ValueError, match="add these flags") as error:
        jaxsl.load_instance(path)
    words, given = shlex.split(str(error.value).rpartition("names: ")[2]), {"drop": []}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        name = flag[2:].replace("-", "_")
        given[name] = (
            [*given[name], value] if name == "drop" else int(value) if name == "footer" else value
        )
    return str(error.value), jaxsl.load_instance(path, **given)


def test_a_category_is_encoded_against_its_first_level(write):
    for source in (write(PLAIN), pd.read_csv(write(PLAIN))):
        instance = jaxsl.load_instance(source)
        assert instance.patterns.tolist() == ENCODED
        assert instance.layout.levels == (None, ("blue", "green", "red"))
        assert "column 'colour' has levels on one row only: green" in instance.layout.notes
    frame = pd.read_csv(write(PLAIN))
    frame["colour"] = pd.Categorical(frame.colour, ["red", "pink", "green", "blue"])
    assert jaxsl.load_instance(frame).layout.levels[1] == ("red", "green", "blue")
    assert jaxsl.load_instance(write(PLAIN), categories="size").n == 5 + 2


def test_new_rows_take_the_stored_levels(write):
    instance = jaxsl.load_instance(write(PLAIN), bias=True)
    stored = unpack_instance(*pack_instance(instance))
    assert stored.layout == instance.layout
    assert read_like(write("colour,size\nRED,7\n"), stored)[0].tolist() == [[7, 0, 1, 1]]
    with pytest.raises(ValueError, match=r"row 3, column 'colour' holds 'pink'.*blue, green, red"):
        read_like(write("colour,size\nred,7\npink,8\n"), stored)
    with pytest.raises(ValueError, match="'big', which is not a number"):
        read_like(write("colour,size\nred,big\nred,big\n"), stored)


def test_a_table_of_words_alone_keeps_its_header(write):
    rows = ["y,n,left", "n,n,right", "y,y,left", "n,y,right"] * 3
    named = jaxsl.load_instance(write("\n".join(["one,two,party", *rows])), "party")
    bare = jaxsl.load_instance(write("\n".join(rows)), 2)
    assert named.patterns.tolist() == bare.patterns.tolist() == [[1, 0], [0, 0], [1, 1], [0, 1]] * 3


@pytest.mark.parametrize("gap", ["", "NA", "?", "n/a"])
def test_missing_cells_are_dropped_or_filled_and_counted(write, gap):
    text = PLAIN.replace("2,", f"{gap},").replace("green", gap) + f"9,red,{gap}\n"
    dropped, filled = (jaxsl.load_instance(write(text), missing=x) for x in ("drop", "mean"))
    assert dropped.patterns.tolist() == [[1, 1], [3, 1], [5, 0], [6, 1]]
    assert dropped.labels.tolist() == [-1, -1, -1, 1]
    np.testing.assert_allclose(filled.patterns[[1, 3]], [[19 / 5, 0], [4, 3 / 5]])
    assert [(x.layout.rows_dropped, x.layout.cells_filled) for x in (dropped, filled)] == [
        (3, 0),
        (1, 2),
    ]
    new = write(f"size,colour\n{gap},red\n2,blue\n")
    np.testing.assert_allclose(read_like(new, filled)[0], [[19 / 5, 1], [2, 0]])
    with pytest.raises(ValueError, match="missing"):
        read_like(new, dropped)


def test_one_message_has_every_problem_and_flags_that_work(write):
    rows = [
        f"{k}.5,2024-01-{k + 10},note {k},{'oops' if k == 3 else k % 4},"
        f"{'' if k == 5 else k * k},{k % 2}"
        for k in range(12)
    ]
    text = "\n".join(["x,day,the note,age,y2,sold", *rows, "72,,Total,15,481,6"])
    message, instance = as_told(write(text))
    for words in (
        "6 problems",
        "totals",
        "'day' holds '2024-01-10': the column has dates",
        "'the note' holds 'note 0': the column is free text",
        "row 5, column 'age' holds 'oops'",
        "row 7, column 'y2' is empty",
        "may be the labels",
    ):
        assert words in message
    assert instance.patterns.tolist() == [[k + 0.5, k * k] for k in range(12) if k != 5]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (['"1,234,567"', '"2,500"', "12"], {}),
        (["1.234.567", "2.500", "12"], {}),
        (["1 234 567", "2 500", "12"], {}),
        (['"1,234,567.0"', '"2,500.0"', "12.0"], {}),
        (['"1.234.567,0"', '"2.500,0"', '"12,0"'], {}),
    ],
)
def test_thousands_are_read_where_they_leave_no_doubt(write, cells, options):
    text = "\n".join(["a,b,label", *(f"{x},{k},{k % 2}" for k, x in enumerate(cells))])
    assert jaxsl.load_instance(write(text), **options).patterns[:, 0].tolist() == [
        1234567,
        2500,
        12,
    ]


def test_thousands_in_doubt_need_the_decimal_mark(write):
    path = write("a;label\n1,500;0\n2,250;1\n")
    with pytest.raises(ValueError, match="thousands separator"):
        jaxsl.load_instance(path)
    found = [jaxsl.load_instance(path, decimal=mark).patterns[0, 0] for mark in ".,"]
    assert found == [1500, 1.5]


@pytest.mark.parametrize(
    "rows",
    [
        "1.5,été,yes\n0,'50% off',no\n",
        "{0 1.5, 2 yes}\n{1 '50% off'}\n",
        "1.5,été,yes % a comment\n% another\n 0 ,  \"50% off\" , 'no'\n",
    ],
)
def test_valid_arff(write, rows):
    head = '% about\n@RELATION\tr\n@attribute "a b"   integer % it is not\n'
    head += "@attribute\tk {été, '50% off'}\n"
    instance = jaxsl.load_instance(write(f"{head}@attribute class {{no,yes}}\n\n@data\n{rows}"))
    assert instance.patterns.tolist() == [[1.5, 0], [0, 1]]
    assert instance.labels.tolist() == [1, -1]
    assert instance.layout.columns == ("a b", "k")
    assert instance.layout.levels == (None, ("été", "50% off"))


@pytest.mark.parametrize("slip", ["blue.", "ｂｌｕｅ"])
def test_a_level_with_a_slip_is_named(slip, write):
    path = write(PLAIN.replace("2,blue", f"2,{slip}") + "7,red,a\n8,blue,b\n9,green,a\n")
    with pytest.raises(ValueError, match=r"row 3, column 'colour' holds .* which may be 'blue'"):
        jaxsl.load_instance(path)
    assert jaxsl.load_instance(path, categories="colour").n == 4


@pytest.mark.parametrize("units", ["-,,", "cm,-,-", "cm,name,code"])
def test_a_row_of_units_leaves_the_names(units, write):
    instance = jaxsl.load_instance(write(PLAIN.replace("label\n", f"kind\n{units}\n")))
    assert instance.layout.columns == ("size", "colour") and instance.patterns.tolist() == ENCODED
