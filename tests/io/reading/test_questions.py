"""The reader never changes an analysis by guessing, and its advice leads to the right one."""

import numpy as np
import pandas as pd
import pytest

import jaxsl

Y = np.arange(12) ** 0.5


def read(tmp_path, frame, sep=",", **options):
    frame.assign(y=Y).to_csv(tmp_path / "data.csv", index=False, sep=sep)
    return jaxsl.load_instance(tmp_path / "data.csv", "y", **options)


def column(cells):
    return pd.DataFrame({"c": np.resize(cells, 12)})


def test_levels_that_differ_in_case_are_a_question_unless_declared(tmp_path):
    frame = column(["AA", "Aa", "aa", "bb"])
    with pytest.raises(ValueError, match=r"differ only in case.*--ignore-case.*: --category c$"):
        read(tmp_path, frame)
    assert read(tmp_path, frame, categories="c").layout.levels == (("AA", "Aa", "aa", "bb"),)
    assert read(tmp_path, frame, ignore_case=True).layout.levels == (("AA", "bb"),)
    assert jaxsl.load_instance(frame.astype("category"), labels=Y).n == 3
    assert read(tmp_path, column(["250.1", "250.10", "9"]), categories="c").n == 2


def test_a_counting_column_with_a_name_of_its_own_is_a_question(tmp_path):
    frame = pd.DataFrame({"week": np.arange(1, 13), "x": Y**3})
    with pytest.raises(ValueError, match=r"'week' may name the rows.*--drop.*--no-row-names"):
        read(tmp_path, frame)
    assert read(tmp_path, frame, row_names=False).n == read(tmp_path, frame, keep=[0, "x"]).n == 2


def test_words_that_look_missing_can_be_levels(tmp_path):
    regions = column(["NA", "EU", "AS"])
    with pytest.raises(ValueError, match=r"--missing drop.*: --category c$"):
        read(tmp_path, regions)
    assert read(tmp_path, regions, categories="c").layout.levels == (("AS", "EU", "NA"),)
    assert read(tmp_path, column(["None", "Drug"])).layout.levels == (("Drug", "None"),)
    assert read(tmp_path, column(["+", "-"])).layout.levels == (("+", "-"),)
    assert read(tmp_path, column(["1", "2", "NA"]), categories="c", missing="drop").m == 8


def test_advice_that_drops_or_fills_in_says_so(tmp_path):
    with pytest.raises(ValueError, match="fills each missing cell in"):
        read(tmp_path, column(["1.5", "2", "?"]))


def test_a_blank_end_is_open():
    frame = pd.DataFrame({"x": [1, 2, 3.0], "low": [1, np.nan, 3], "high": [1, 2, np.nan]})
    found = jaxsl.load_instance(frame, "low", high_column="high")
    np.testing.assert_array_equal(found.targets, [[1, 1], [-np.inf, 2], [3, np.inf]])


def test_a_comma_that_may_be_either_mark_is_a_question(tmp_path):
    frame = column(["1,250", "2,500", "3"]).assign(y=np.arange(12))
    frame.to_csv(tmp_path / "data.csv", index=False, sep=";")
    with pytest.raises(ValueError, match=r"thousands separator.*: --decimal ,$"):
        jaxsl.load_instance(tmp_path / "data.csv", "y")
    for mark, value in (",", 1.25), (".", 1250):
        assert jaxsl.load_instance(tmp_path / "data.csv", "y", decimal=mark).patterns[0, 0] == value


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["5%", "10%", "20.5 %"], [0.05, 0.1, 0.205]),
        (["0:01:30", "1:00:00", "1 days 00:00:00"], [90, 3600, 86400]),
        (pd.to_timedelta([90, 3600, 86400], "s"), [90, 3600, 86400]),
    ],
)
def test_percentages_and_durations_are_numbers(cells, values, tmp_path):
    for found in read(tmp_path, column(cells)), jaxsl.load_instance(column(cells), labels=Y):
        np.testing.assert_allclose(found.patterns[:3, 0], values)


@pytest.mark.parametrize("version", [114, 118])
def test_a_stata_file(version, tmp_path):
    frame = column(["a", "b"]).astype("category").assign(x=Y**3, y=Y)
    frame.to_stata(tmp_path / "data.dta", write_index=False, version=version)
    if version < 117:  # R fills the fourth byte, which Stata does not use
        content = (tmp_path / "data.dta").read_bytes()
        (tmp_path / "data.dta").write_bytes(content[:3] + b"\x01" + content[4:])
    found = jaxsl.load_instance(tmp_path / "data.dta", "y")
    np.testing.assert_array_equal(found.patterns, np.c_[np.arange(12) % 2, Y**3])


def test_lines_above_the_table_are_skipped(tmp_path):
    (tmp_path / "data.txt").write_text(
        "Certified:\n 1 2 3 4\n 5 6\nsee 7 8\n" + "1.5 2\n2.5 3\n" * 3
    )
    found = jaxsl.load_instance(tmp_path / "data.txt", labeled=False, skip=4)
    np.testing.assert_array_equal(found.patterns, [[1.5, 2], [2.5, 3]] * 3)
