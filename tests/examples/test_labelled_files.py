import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import text_files
from common.errors import InputError
from common.labelled_files import read_examples

ROWS = [("Café, warm", "1"), ('She said "no"', "0"), ("好看; 真的", "1"), ("Too long", "0")]
CSV = 'text,label\n"Café, warm",1\n"She said ""no""",0\n好看; 真的,1\nToo long,0\n'
RECORDS = [{"id": 7, "text": text, "label": int(label)} for text, label in ROWS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, **options):
        path = tmp_path / "rows.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(path, **options)

    return save_and_read


SAVED_FORMS = {
    "clean": CSV,
    "Excel's UTF-8": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac line ends": CSV.replace("\n", "\r"),
    "decomposed accents": CSV.replace("é", "e\u0301"),
    "title and empty rows": "My reviews\n\n" + CSV.replace(",0\n", ",0\n,\n\n"),
    "typed header": CSV.replace("text,label", " Text , LABEL,,"),
    "labels as floats": CSV.replace(",1\n", ",1.0\n", 1),
    "two files joined": CSV.replace("Too long", "\ufefftext,label\nToo long"),
    "semicolons": 'sep=;\nlabel;text\n1;Café, warm\n0;She said "no"\n1;"好看; 真的"\n0;Too long',
    "tabs": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "JSON Lines": JSON_LINES,
    "commented JSON Lines": "# reviews\n" + JSON_LINES,
    "JSON array": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_gives_the_same_rows(read, form, capsys):
    assert read(SAVED_FORMS[form]) == ROWS
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_other_columns_and_encodings_can_be_named(read, encoding):
    content = CSV.replace("text,label", "评论,类别").encode(encoding)
    assert read(content, text_column="评论", label_column="类别", encoding=encoding) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.encode("gbk"), "line 2: this is not utf-8 text.*--encoding"),
        (CSV.encode("utf-16"), "line 1: this is not utf-8 text.*--encoding.*utf-16"),
        (CSV + "Fine, but slow,1\n", "line 6: more cells than the header"),
        (CSV + '"Never closed,1\nGood,1\n', "line 6: the quotes do not pair up"),
        (CSV + '"Two\nlines",1\nNo label,\n', "line 8: the label is missing"),
        (CSV + "a,Good\nb,good\n", "line 7: the label 'good' was spelled 'Good'"),
        (CSV.partition("\n")[2], "no header names 'text' and 'label'"),
        ("text,label,Label\na,1,2\n", "the same column twice"),
        ("text,label\na,1\nb,1\n", "fewer than two labels"),
        (JSON_LINES + '{"text": "a", "label": NaN}', "line 5: the label is missing"),
        (JSON_LINES + '{"text": "a", "label": [1, 2]}', "line 5: 'label' must be one string or number"),
        (JSON_LINES[:-5], "line 4: not valid JSON"),
        (json.dumps(RECORDS)[:-1], "cut short"),
        (b"PK\x03\x04...", "save it as CSV"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_label_that_occurs_once_gets_a_warning(read, capsys):
    read(CSV + "Total,2\n")
    assert "only one row has each of ['2']" in capsys.readouterr().err


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(text_files, "LARGEST_FILE_MIB", 1)
    with pytest.raises(InputError, match="larger than the 1 MiB"):
        read(CSV + "a,1\n" * 300_000)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.text('a,;|\t"\n #{', min_size=1).filter(str.strip), min_size=2), st.sampled_from(",;\t|"))
def test_any_text_that_csv_writes_comes_back(tmp_path_factory, texts, delimiter):
    rows = [(text, str(index % 2)) for index, text in enumerate(texts)]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("text", "label"), *rows])
    path = tmp_path_factory.getbasetemp() / "generated.csv"
    path.write_bytes(content.getvalue().encode())
    assert read_examples(path) == [(" ".join(text.split()), label) for text, label in rows]
