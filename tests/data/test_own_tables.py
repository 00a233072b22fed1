import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from svcr.data.annotations import read_splits
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.data.tables import read_table
from svcr.errors import SvcrError

HEADER = "image,text,x1,y1,x2,y2\n"
PLAIN_CSV = HEADER + "img/a.jpg,café cup,10.5,20,30,40\nb.jpg,NA,1,2,3,4\n"
RECORDS = [
    {"image": "img/a.jpg", "text": "café cup", "x1": 10.5, "y1": 20, "x2": 30, "y2": 40},
    {"image": "b.jpg", "text": "NA", "x1": 1, "y1": 2, "x2": 3, "y2": 4},
]
TABLE_FILES = {
    "plain.csv": PLAIN_CSV,
    "excel.CSV": PLAIN_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode-text.tsv": PLAIN_CSV.replace(",", "\t").encode("utf-16"),
    "old-mac.csv": PLAIN_CSV.replace("\n", "\r"),
    "german.csv": "sep=;\n" + PLAIN_CSV.replace(",", ";").replace("10.5", "10,5"),
    "titled.csv": 'My "best" phrases; v2\n,,,\n' + PLAIN_CSV.replace("\nb", "\n\n,,,,,\nb") + ",,\n",
    "typed.csv": PLAIN_CSV.replace(HEADER, HEADER.upper()).replace(",", ", ").replace("/", "\\"),
    "joined.csv": PLAIN_CSV.replace("\nb", f"\n{HEADER}b"),
    "indexed.csv": pd.DataFrame(RECORDS).astype({"y1": float}).to_csv(float_format="%.3f"),
    "script.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "frame.parquet": pd.DataFrame(RECORDS).rename(columns=str.title).to_parquet(),
}


def write_and_read_table(directory, content, name="val.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(directory / name).table


@pytest.mark.parametrize("name", TABLE_FILES)
def test_all_table_formats_give_same_rows(tmp_path, name):
    assert write_and_read_table(tmp_path, TABLE_FILES[name], name).drop(columns="origin").to_numpy().tolist() == [
        [0, str(tmp_path / "img/a.jpg"), "café cup", 10.5, 20, 30, 40, 0, 0],
        [1, str(tmp_path / "b.jpg"), "NA", 1, 2, 3, 4, 0, 0],
    ]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    sentence=st.sampled_from(["null", "007", "1e5", "左边的猫", "long " * 1000])
    | st.text("aé,;|\t\"' \n#", min_size=1).filter(str.strip),
    separator=st.sampled_from(",;\t|"),
)
def test_any_sentence_round_trips_through_csv(tmp_path_factory, sentence, separator):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator).writerows([["image", "text"], ["/images/a.jpg", sentence]])
    table = write_and_read_table(tmp_path_factory.getbasetemp(), stream.getvalue())
    assert table[["path", "text"]].to_numpy().tolist() == [["/images/a.jpg", " ".join(sentence.split())]]
    assert table[BOX_COLUMNS].isna().all(axis=None)


def test_rows_with_same_box_have_distinct_refs(tmp_path):
    table = write_and_read_table(
        tmp_path, HEADER + "a.jpg,cup,1,2,3,4\na.jpg,mug,1,2,3,4\na.jpg,pot,,NA,,\na.jpg,pan\n"
    )
    assert table["ref"].tolist() == [0, 1, 2, 3]
    assert table["x1"].isna().tolist() == [False, False, True, True]


def test_invalid_rows_are_reported_together_with_spreadsheet_row_numbers(tmp_path):
    invalid_rows = {
        "a.jpg,cup,0.1,0.2,0.5,0.9": "normalised",
        "a.jpg,cup,50,20,30,40": "inverted",
        "a.jpg,cup,1,2,,4": "is missing some",
        "a.jpg,cup,1,2,3px,4": "not a plain number",
        "a.jpg,cup,1,2,inf,4": "not a plain number",
        'a.jpg,cup,1,2,"1,250",4': "could be 1250 or 1.25",
        "a.jpg, ,1,2,3,4": "empty",
        f"a.jpg,{'a' * 10_001},1,2,3,4": "over the limit",
        ",cup,1,2,3,4": "no image",
    }
    with pytest.raises(SvcrError) as error:
        write_and_read_table(tmp_path, f'Title\n{HEADER}\na.jpg,"two\nlines",1,2,3,4\n' + "\n".join(invalid_rows))
    for number, cause in enumerate(invalid_rows.values(), 5):
        error.match(rf"val\.csv row {number}: .*{cause}")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "it is empty"),
        ("a.csv", HEADER, "no rows"),
        ("a.csv", "bild,satz\na.jpg,cup\n", "image and text; it begins with 'bild,satz'"),
        ("a.csv", "image,text,Text\na.jpg,cup,mug\n", "two columns named text"),
        ("a.csv", "image,text,x,y\na.jpg,cup,1,2\n", "only x,y"),
        ("a.csv", "image,text,\na.jpg,big, red cup\n", "row 2 has more cells"),
        ("a.csv", 'image,text\na.jpg,"cup\nb.jpg,mug\n', "row 2 has a stray double quote"),
        ("a.csv", PLAIN_CSV.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.jsonl", '{"image": "a.jpg", "text": "cup"}\n{"image":', "line 2 is not one JSON object"),
        ("a.jsonl", '{"image": "a.jpg", "text": [["cup"]]}', "line 1: its text is a list"),
        ("a.jsonl", '{"image": "a.jpg", "text": NaN}', "line 1: the phrase is empty"),
        ("a.jsonl", '{"image": "a.jpg", "text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.parquet", PLAIN_CSV, "Parquet"),
        ("a.xlsx", PLAIN_CSV, "not a zip file"),
        ("a.ods", PLAIN_CSV, r"Save it as one of \.csv"),
    ],
)
def test_malformed_or_ambiguous_table_is_rejected(tmp_path, name, content, cause):
    with pytest.raises(SvcrError, match=cause):
        write_and_read_table(tmp_path, content, name)


def test_split_requires_exactly_one_table_in_dataset_directory(tmp_path):
    name = SplitName.parse("shelves/val")
    (tmp_path / "shelves").mkdir()
    expected = write_and_read_table(tmp_path / "shelves", PLAIN_CSV)
    pd.testing.assert_frame_equal(read_splits(tmp_path, [name])[name].table, expected)
    write_and_read_table(tmp_path / "shelves", TABLE_FILES["script.jsonl"], "val.jsonl")
    with pytest.raises(SvcrError, match="More than one table"):
        read_splits(tmp_path, [name])
