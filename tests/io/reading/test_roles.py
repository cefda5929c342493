"""The reader finds the header, and which columns are labels, row names and features."""

import numpy as np
import pandas as pd
import pytest

import jaxsl
from jaxsl.io.reading.load import read_like


@pytest.fixture
def write(tmp_path):
    def write(text, name="data.csv"):
        (tmp_path / name).write_text(text.replace(" / ", "\n") + "\n", encoding="utf-8")
        return tmp_path / name

    return write


SEX = "age,sex,bmi,outcome / 31,male,22.5,1 / 45,female,27.1,1 / 52,male,30.2,0"
LONG = [f"{0.5 * k},{-k * k},{'ab'[k % 2]}" for k in range(12)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SEX, "'sex'.* or .*'outcome'.*--label-column"),
        ("outcome,age,sex / 1,31,m / 1,45,f / 0,52,m", "'sex'.* or .*'outcome'"),
        ("f1,f2,f3,outcome / 0,1,1,1 / 1,0,1,0 / 1,1,0,1", "'outcome'.*--no-labels"),
        ("a,sick,b / 0.5,1,2.5 / 1.5,0,3 / 2,1,1", "'sick'.*--no-labels"),
        ("1,2,3,4 / 5,1,0,2 / 7,3,3,1", "row 1 .*--header or --no-header"),
        (
            "a,note,label / 1,fine,1 / 2,see above,0 / 3,odd,1",
            r"row 2, column 'note' .*'fine'.*--drop",
        ),
        ("a,b,note / 1,2,fine / 2,3,see above / 3,4,odd", "holds 3: .*--drop"),
        ("a,when,label / 1,2024-01-02,1 / 2,2024-01-03,0", "'when'.*--drop"),
        ("patient_id,a,label / 1,2,M / 1,3,B / 2,4,B / 3,1,M", "'patient_id'.*--drop"),
        (" / ".join(f"{842302 + 97 * k},{x}" for k, x in enumerate(LONG)), "column 0 .*--drop"),
        ("a,b,label,class / 1,2,0,1 / 3,4,1,0", "'label'.* or .*'class'"),
    ],
)
def test_doubt_is_a_question_that_names_its_flag(write, text, message):
    with pytest.raises(ValueError, match=message):
        jaxsl.load_instance(write(text))


@pytest.mark.parametrize(
    ("text", "options", "patterns", "note"),
    [
        (SEX, {"label_column": 3, "drop": "sex"}, [[31, 22.5], [45, 27.1], [52, 30.2]], "sex"),
        ("1,2,3,4 / 5,1,0,2", {"header": False}, [[1, 2, 3, 4], [5, 1, 0, 2]], ""),
        ("1,2,3,4 / 5,1,0,2", {"header": True}, [[5, 1, 0, 2]], ""),
        ("rownames,a,type / 1,0.5,No / 2,1,Yes / 3,2,No", {}, [[0.5], [1], [2]], "rownames"),
        ("sample_id,a,label / 1,1,M / 2,2,B / 3,3,M", {}, [[1], [2], [3]], "sample_id"),
        ("id,a,label / 1,1,M / 2,2,B", {"row_names": False}, [[1, 1], [2, 2]], ""),
        (",Unnamed: 0,a,label / 0,7,1,M / 1,4,2,B / 2,9,3,M", {}, [[1], [2], [3]], "Unnamed"),
        ("a,b,label / r1,1,2,M / r2,2,3,B", {}, [[1, 2], [2, 3]], "column 0"),
        ("400,450,label / 0.1,0.2,1 / 0.4,0.1,0", {}, [[0.1, 0.2], [0.4, 0.1]], "header"),
        ("400,450,kind / 1.,2.,a / 4.,1.,b / 3.,3.,a", {}, [[1, 2], [4, 1], [3, 3]], "header"),
        ("a,b,label / True,2,1 / FALSE,3,0", {}, [[1, 2], [0, 3]], ""),
        ('a,"b\nc",note,label / 1,2,"x\ny",1 / 3,4,z,0', {"drop": [2]}, [[1, 2], [3, 4]], "note"),
        ("1,2,target / 3,4,decoy / 5,6,target", {}, [[1, 2], [3, 4], [5, 6]], ""),
        ("a:b:label / 1:2:x / 3:4:y", {"separator": ":"}, [[1, 2], [3, 4]], ""),
        ("sep=; / a;label / 1,5;x / 3;y", {}, [[1.5], [3]], ""),
        ("1 qid:3 / 0 qid:3 1:2 2:3", {}, [[0, 0], [2, 3]], ""),
    ],
)  # fmt: skip
def test_what_is_decided_is_right_and_is_said(write, text, options, patterns, note):
    instance = jaxsl.load_instance(write(text), **options)
    assert instance.patterns.tolist() == patterns
    assert note in " ".join(instance.layout.notes)


def test_a_first_column_that_counts_the_rows_is_left_out(write):
    instance = jaxsl.load_instance(write(" / ".join(f"{k},{x}" for k, x in enumerate(LONG))))
    assert instance.n == 2
    assert "names the rows" in instance.layout.notes[0]


def test_a_frame_is_read_like_its_file(write):
    with pytest.raises(ValueError, match=r"'sex'.* or .*'outcome'"):
        jaxsl.load_instance(pd.read_csv(write(SEX)))
    frame = pd.read_csv(write("id,a,type / 1,0.5,No / 2,1.5,Yes / 3,0.1,No"))
    instance = jaxsl.load_instance(frame)
    assert (instance.n, instance.layout.classes) == (1, ("No", "Yes"))


@pytest.mark.parametrize(
    "classes", [("No", "Yes"), ("M", "R"), ("007", "012"), ("-1", "+1"), ("FALSE", "TRUE")]
)
def test_classes_keep_their_spelling(write, classes):
    instance = jaxsl.load_instance(write(f"a,label / 1,{classes[1]} / 2,{classes[0]}"))
    assert instance.layout.classes == classes
    assert instance.labels.tolist() == [1, -1]


def test_an_accent_is_one_class_however_it_is_composed(write):
    instance = jaxsl.load_instance(write("a,label / 1,caf\u00e9 / 2,cafe\u0301 / 3,th\u00e9"))
    assert instance.labels.tolist() == [-1, -1, 1]


@pytest.mark.parametrize("names", [("400", "450", "500", "550"), ("x", "X", "y", "Y"), "0123"])
@pytest.mark.parametrize("label", ["", ",label"])
def test_new_columns_are_matched_by_name(write, names, label):
    train = jaxsl.load_instance(write(",".join(names) + ",label / .1,.2,.3,.4,a / .5,.6,.7,.9,b"))
    text = f"{','.join(names[::-1])}{label} / 4,3,2,1{label and ',B'}"
    patterns, signs, *_ = read_like(write(text, "new.csv"), train)
    assert patterns.tolist() == [[1, 2, 3, 4]]
    assert signs == [1] if label else signs is None


def test_new_data_lose_the_columns_that_training_lost(write):
    train = jaxsl.load_instance(write("r1,1,2,a / r2,3,5,b"), -1, drop=[0])
    assert read_like(write("r9,7,8,b"), train)[0].tolist() == [[7, 8]]
    assert read_like(write("7,8"), train)[0].tolist() == [[7, 8]]
    with pytest.raises(ValueError, match="training classes, a and b"):
        read_like(write("7,8,c"), train)


def test_new_libsvm_rows_keep_the_training_width(write):
    train = jaxsl.load_instance(write("1 1:1 3:2 / -1 2:1"))
    assert read_like(write("1"), train)[0].tolist() == [[0, 0, 0]]
    with pytest.warns(UserWarning, match="no index 7,") as notes:
        assert read_like(write("1 1:4 7:1 / -1 7:2"), train)[0].tolist() == [[4, 0, 0], [0, 0, 0]]
    assert len(notes) == 1


def test_an_array_is_not_copied_and_a_mask_is_not_lost():
    patterns = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    assert jaxsl.load_instance(patterns).patterns is patterns
    with pytest.raises(ValueError, match="NaN"):
        jaxsl.load_instance(np.ma.masked_greater(patterns, 0))


@pytest.mark.parametrize(
    ("labels", "row"),
    [("1 NA 1", 3), ("yes ? ?", 3), ("none 1 1", 2), ("a b n/a", 4), ("0 - 0", 3)],
)
def test_a_missing_label_is_never_a_class(write, labels, row):
    rows = [f"{k}.5,{label}" for k, label in enumerate(labels.split())]
    with pytest.raises(ValueError, match=f"row {row}, column 'label' has no label"):
        jaxsl.load_instance(write(" / ".join(["a,label", *rows])))
    with pytest.raises(ValueError, match=f"row {row - 1} has no label"):
        jaxsl.load_instance(np.eye(3), labels=labels.split())


@pytest.mark.parametrize("classes", [("none", "some"), ("+", "-")])
def test_a_vague_word_beside_another_is_a_class(write, classes):
    text = f"a,label / 1,{classes[0]} / 2,{classes[1]}"
    assert jaxsl.load_instance(write(text)).layout.classes == classes


def test_a_message_names_a_column_by_the_value_to_type(write):
    path = write("1,0,2.5 / 1,1,0.3 / 0,1,1.7 / 0,0,0.9 / 1,1,3.1")
    with pytest.raises(ValueError, match=r"column 0 \(from 0\) may be the labels"):
        jaxsl.load_instance(path)
    assert jaxsl.load_instance(path, "0").labels.tolist() == [1, 1, -1, -1, 1]
    with pytest.raises(ValueError, match=r"column -3 \(from the end\) holds 'x'"):
        jaxsl.load_instance(write(",0,label / x,1.5,a / x,2.5,b"), header=True)


@pytest.mark.parametrize("separator", ",;\t ")
def test_a_row_may_begin_with_a_hash(write, separator):
    text = "id,a,label / A7,0.5,1 / #12,1.5,0 / # a comment, 3 / B2,2.5,1".replace(",", separator)
    assert jaxsl.load_instance(write(text)).patterns.tolist() == [[0.5], [1.5], [2.5]]


def test_a_category_of_whole_numbers_is_no_amount():
    frame = pd.DataFrame({"a": [0.5, 1, 2], "zone": [1, 3, 7], "on": [0, 1, 1], "label": [1, 2, 2]})
    frame = frame.astype(dict.fromkeys(["zone", "on", "label"], "category"))
    assert jaxsl.load_instance(frame).patterns.tolist() == [
        [0.5, 0, 0, 0],
        [1, 1, 0, 1],
        [2, 0, 1, 1],
    ]
    assert jaxsl.load_instance(frame, drop="zone").patterns.tolist() == [[0.5, 0], [1, 1], [2, 1]]
