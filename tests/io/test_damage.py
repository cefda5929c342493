"""Damaged files give a message, and stored ones never give other numbers."""

import gzip
import io
import random
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxsl
from jaxsl.io.reading.load import read_like
from jaxsl.run.checkpoint import _stored

RELEASED = Path(__file__).parents[1] / "release" / "1b63ec8"
TABLE = b'id,a,"b c",label\n1,0.5,-2,yes\n2,1e3,4,no\n3,7,8.25,no\n# end\n'
PIECES = [*(bytes([x]) for x in b',;\t "\n\r#:-.e09|\0\xff'), b"nan", b"9" * 400, b"True", b"qid:"]


def written(save):
    save(file := io.BytesIO())
    return file.getvalue()


def data_files():
    frame = pd.read_csv(io.BytesIO(TABLE), comment="#")
    return [
        TABLE,
        TABLE.decode().replace(",", ";").replace(".", ",").encode("utf-16"),
        b"1 2 3 4 x\n0.5 1 2 7 y\n4 4 1 1 x\n",
        b"+1 qid:1 1:0.5 3:2 # one\n-1 2:1e-3\n+1\n",
        b"@relation r\n@attribute a numeric\n@attribute class {x,y}\n@data\n1,x\n2,y\n",
        gzip.compress(TABLE, mtime=0),
        written(lambda file: np.save(file, np.eye(3))),
        written(lambda file: np.savez(file, X=np.eye(3), y=[0, 1, 1])),
        written(lambda file: sparse.save_npz(file, sparse.eye(3, format="csr"))),
        written(frame.to_parquet),
        written(frame.to_excel),
    ]


def mutated(content, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(content) + 1)
        at = rng.choice([at, max(0, len(content) - 1 - at % 900)])  # where a ZIP has its directory
        flipped = bytes(x ^ 1 << rng.randrange(8) for x in content[at : at + 1])
        piece, skip = rng.choice(
            [(flipped, 1), (flipped, 1), (rng.choice(PIECES), rng.randrange(3)), (b"", at % 9)]
        )
        content = content[:at] + piece + content[at + skip :]
    return content


def fuzz(path, rounds, seconds=np.inf):
    rng, files, began, read = random.Random(0), data_files(), time.monotonic(), 0
    path.write_bytes(TABLE)
    trained = jaxsl.load_instance(path)
    for _ in range(rounds):
        path.write_bytes(mutated(rng.choice(files[:4] * 4 + files), rng))
        try:
            instance = jaxsl.load_instance(path, header=rng.choice([None] * 6 + [True, False]))
            assert np.isfinite(instance.patterns).all()
            read += 1
            read_like(path, rng.choice([trained, instance]))
            trained = rng.choice([trained, instance])
        except (ValueError, MemoryError, UserWarning) as error:
            assert isinstance(error, MemoryError | UserWarning) or str(path) in str(error)
        if time.monotonic() - began > seconds:
            break
    return read


def test_mutated_data_are_read_or_refused(tmp_path):
    assert 50 < fuzz(tmp_path / "data", 500) < 400


@pytest.mark.slow
def test_ten_minutes_of_mutated_data(tmp_path):
    assert fuzz(tmp_path / "data", 10**8, 600) > 1000


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("run-file", lambda path: jaxsl.load_result(path).weights),
        ("checkpoint-amp", lambda path: _stored(path, True)[1]["weights"]),
        ("potential-designed", lambda path: jaxsl.load_potential(path).log_weight(np.ones(1, "f"))),
    ],
)
def test_a_damaged_archive_is_whole_or_refused(tmp_path, name, numbers):
    source, path, rng = RELEASED / f"{name}.npz", tmp_path / "damaged.npz", random.Random(0)
    right, messages = numbers(source), []
    for _ in range(150):
        path.write_bytes(mutated(source.read_bytes(), rng))
        try:
            np.testing.assert_array_equal(numbers(path), right)
        except (ValueError, MemoryError) as error:
            messages.append(str(error))
    assert len(messages) > 75
    assert all("damaged" in text or "memory" in text for text in messages)


@pytest.mark.parametrize("gap", ["\x1c", "\u2003"])
def test_a_gap_that_only_looks_like_a_space_is_named(tmp_path, gap):
    (tmp_path / "data").write_text(f"a b c\n1{gap}2 x\n3{gap}5 y\n", encoding="utf-8-sig")
    with pytest.raises(ValueError, match="control character or an unusual space"):
        jaxsl.load_instance(tmp_path / "data")


def test_an_infinity_in_a_column_of_two_values_is_refused_without_a_warning(tmp_path):
    (tmp_path / "data.csv").write_text("1,0.5,cat\ninf,0.7,dog\n1,0.2,cat\n")
    with pytest.raises(ValueError, match=r"data\.csv"):
        jaxsl.load_instance(tmp_path / "data.csv")
