"""A table is read the same in every dialect, encoding and format."""

import bz2
import csv
import gzip
import io
import lzma
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import jaxsl

PATTERNS = np.random.default_rng(0).normal(size=(300, 3)).round(5)
CLASSES = np.random.default_rng(1).choice(["cat", "dog"], 300)
ROWS = [",".join([*map(str, x), label]) for x, label in zip(PATTERNS, CLASSES, strict=True)]
PLAIN = "\n".join(["a,b,c,label", *ROWS, ""])
FRAME = pd.DataFrame(PATTERNS, columns=list("abc")).assign(label=CLASSES)


def load(folder, content, **options):
    (folder / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
    return jaxsl.load_instance(folder / "data", **options)


def check(instance):
    np.testing.assert_array_equal(instance.patterns, PATTERNS)
    np.testing.assert_array_equal(instance.labels > 0, CLASSES == "dog")


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_a_table_in_any_dialect_is_read_back(tmp_path_factory, rng):
    rows, width = rng.randint(4, 40), rng.randint(2, 6)
    patterns = [
        [rng.gauss(0, 1) * 10 ** rng.randint(-15, 5) for _ in range(width)] for _ in range(rows)
    ]
    classes = rng.choice([("non", "sí"), ("0", "1"), ("B", "M"), ("a b", 'c, "d"'), ("007", "012")])
    labels = [0, 1, *(rng.randint(0, 1) for _ in range(rows - 2))]
    separator, decimal, place = rng.choice(",;\t| "), rng.choice(".,"), rng.randint(0, width)
    table = [[repr(x).replace(".", decimal) for x in row] for row in patterns]
    table.insert(0, [f"größe{k}" for k in range(width)])
    for row, label in zip(table, ["Label", *(classes[k] for k in labels)], strict=True):
        row.insert(place, label)
    if rng.random() < 0.3:
        table = [[f"r{k}" if k else "ID", *row] for k, row in enumerate(table)]
    if separator != " " and rng.random() < 0.2:
        table = [[*row, ""] for row in table]
    if rng.random() < 0.3:
        table.insert(
            rng.randint(1, rows), rng.choice([[], [""] * len(table[0]) * (separator != " ")])
        )
    ending, text = rng.choice(["\n", "\r\n", "\r"]), io.StringIO()
    text.write(rng.choice(["", "", f"Results{ending}{ending}", f"# measured twice{ending}"]))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(table)
    encoding = rng.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
    pack = rng.choice([bytes, bytes, gzip.compress, bz2.compress, lzma.compress])
    instance = load(tmp_path_factory.mktemp("dialect"), pack(text.getvalue().encode(encoding)))
    assert instance.patterns.tolist() == patterns
    assert (instance.labels > 0).tolist() == labels
    assert instance.layout.classes == classes
    assert instance.layout.columns[0] == "größe0"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.replace(",", ", "),
        PLAIN.replace(ROWS[150], f",,,\n{ROWS[150]}") + ",,,\n",
        PLAIN.replace(ROWS[150], f"# halfway\n{ROWS[150]}"),
        f'"Trial 2\n{PLAIN}'.replace(ROWS[9], ROWS[9][:-3] + f'"{CLASSES[9]}"'),
        PLAIN.replace("-", "\u2212"),
        PLAIN.replace("label\n", "label\ncm,kg,s,\n"),
    ],
    ids=["padded", "empty rows", "comment", "open quote", "typeset", "units"],
)
def test_untidy_text(tmp_path, text):
    check(load(tmp_path, text))


def test_numbers_are_the_same_at_any_size(tmp_path):
    cells = ["0.000000000000001", "0.00000000000000000000123", "0.30000000000000004", "1e-300"]
    for rows in (2, 40_000):
        patterns = load(tmp_path, (",".join(cells) + "\n") * rows).patterns
        assert (patterns == [float(cell) for cell in cells]).all()


def test_another_encoding_can_be_named(tmp_path):
    content = PLAIN.replace("cat", "犬").replace("dog", "猫").encode("shift_jis")
    assert load(tmp_path, content, encoding="shift_jis").layout.classes == ("犬", "猫")
    with pytest.raises(ValueError, match="--encoding"):
        load(tmp_path, content, encoding="utf-8")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,x,2,cat", "row 152, column 'b' holds 'x'"),
        ("1,,2,cat", "row 152, column 'b' is empty"),
        ("1,nan,2,cat", "row 152, column 'b' is NaN"),
        ("1,inf,2,cat", "row 152, column 'b' .* not a finite"),
        ("1,True,2,cat", "row 152, column 'b' holds 'True'"),
        ("#N/A,1,2,cat", "row 152, column 'a' "),
        ("1,2,3,", "row 152, column 'label' has no label"),
        ("1,2,3", "row 152 has 3 cells"),
        ("1,2,3,4,cat", "row 152 has 5 cells"),
        ("1,2,3,eel", "holds 3: cat, dog, eel"),
        ('1,2,3,"cat', "quote is not closed"),
    ],
)
def test_a_fault_far_from_the_first_rows_is_named(tmp_path, row, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, PLAIN.replace(ROWS[150], row))


def test_other_formats(tmp_path):
    FRAME.to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1)
    FRAME.to_parquet(tmp_path / "a.parquet")
    for name in ("a.xlsx", "a.parquet"):
        check(jaxsl.load_instance(tmp_path / name))
    attributes = "".join(f"@attribute {name} numeric\n" for name in "abc")
    head = f"% pets\n@RELATION pets\n{attributes}@attribute kind {{cat,dog}}\n@data\n"
    check(load(tmp_path, head + "\n".join(ROWS)))
    sparse.save_npz(tmp_path / "a.npz", sparse.csr_array(PATTERNS))
    check(jaxsl.load_instance(tmp_path / "a.npz", labels=CLASSES))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    FRAME.to_excel(tmp_path / "a.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match="xlsx extra: pip install openpyxl"):
        jaxsl.load_instance(tmp_path / "a.xlsx")


@pytest.mark.parametrize("title", ["", "Results\n\n", 'A 5" disk,"unclosed\n'])
def test_a_file_large_enough_for_several_cores_reads_as_its_compressed_copy(tmp_path, title):
    rows = [f"{k},{k / 7!r},{k % 5 or ''}1,{'007' if k % 3 else '012'}" for k in range(400_000)]
    text = title + "\n".join(["a,b,c,label", *rows, ""])
    plain, packed = (
        load(tmp_path, x, row_names=False) for x in (text, gzip.compress(text.encode(), 1))
    )
    assert plain.layout == packed.layout and plain.layout.classes == ("007", "012")
    np.testing.assert_array_equal(plain.patterns, packed.patterns)
    np.testing.assert_array_equal(plain.patterns[:, 1], np.arange(400_000) / 7)
    np.testing.assert_array_equal(plain.labels > 0, np.arange(400_000) % 3 == 0)


def test_a_missing_label_is_not_a_class():
    with pytest.raises(ValueError, match="row 2 has no label"):
        jaxsl.load_instance(PATTERNS[:3], labels=pd.array(["a", None, "a"], "string"))


@pytest.mark.parametrize("index", ["label", "a", ["a", "label"]])
def test_a_parquet_file_keeps_the_columns_of_its_index(tmp_path, index):
    FRAME.set_index(index).to_parquet(tmp_path / "a.parquet")
    check(jaxsl.load_instance(tmp_path / "a.parquet"))
    check(jaxsl.load_instance(FRAME.set_index("label")))


@pytest.mark.parametrize("cell", [[1, 2], {"x": 1}])
def test_a_nested_column_is_named_and_can_be_dropped(tmp_path, cell):
    FRAME.assign(tags=[cell] * 300).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"column 'tags' holds .*--drop"):
        jaxsl.load_instance(tmp_path / "a.parquet")
    check(jaxsl.load_instance(tmp_path / "a.parquet", drop="tags"))


def test_a_sheet_is_read_as_it_is_seen(tmp_path):
    book = openpyxl.Workbook()
    book.active.append([9, 9, 9])
    sheet, book.active.sheet_state, book.active = book.create_sheet(), "hidden", 1
    for row in (["id", "a", "label"], ["#12", 0.5, "x"], ["B2", 1.5, "y"]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert jaxsl.load_instance(tmp_path / "a.xlsx").patterns.tolist() == [[0.5], [1.5]]
    sheet["D2"], sheet["D3"] = "=2*B2", "=2*B3"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="formula in cell D2 was saved without its value"):
        jaxsl.load_instance(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("row", "message"),
    [("3,?", "has no label"), ("3,yes,{5}", "row 7 has a weight"), ("3,yes,4", "line 7: 3,yes,4")],
)
def test_arff_loses_nothing_in_silence(tmp_path, row, message):
    head = "@relation r\n@attribute a numeric\n@attribute class {yes,no}\n@data\n1,yes\n2,yes\n"
    with pytest.raises(ValueError, match=message):
        load(tmp_path, head + row)


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp1251", ("да", "нет")),
        ("cp1250", ("biały", "żółty")),
        ("cp1253", ("ναι", "όχι")),
        ("cp1252", ("año", "niño")),
        ("cp1252", ("maître", "élève")),
    ],
)
def test_the_code_pages_of_windows(tmp_path, encoding, classes):
    text = PLAIN.replace("cat", classes[0]).replace("dog", classes[1])
    assert load(tmp_path, text.encode(encoding)).layout.classes == classes
