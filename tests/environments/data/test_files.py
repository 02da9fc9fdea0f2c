import csv
import datetime
import gzip
import io
import json
import tracemalloc
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

from commonweight.environments.config import EnvironmentConfig
from commonweight.environments.data import open_file, open_rows, read_problem, write_rows
from commonweight.environments.rows import MAX_NESTING, MAX_ROW_CHARACTERS, Row
from commonweight.errors import UsageError

# U+0A0A holds newline bytes in UTF-16, and U+2028 ends a line for str.splitlines.
TASKS = [
    ("Café \u0a0a\u2028 🍎, or; not?", "5"),
    ('Say "[[{" twice,\n\nthen stop.', "1234.5"),
    ("# What is 3 - 10?", "-7"),
    ("1000 * 12?", "12000"),
]
FIELDS = [{"question": question, "answer": answer} for question, answer in TASKS]
JSONL = "".join(json.dumps(fields, ensure_ascii=False) + "\n" for fields in FIELDS)


def table(rows=TASKS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def with_answers(*answers, **dialect):
    return table(zip([question for question, _ in TASKS], answers, strict=True), **dialect)


CSV = table()


@pytest.fixture
def save(tmp_path):
    def saved(name, data):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return saved


def tasks_in(path, **settings):
    config = EnvironmentConfig(kind="math", data=str(path), **settings)
    problems = [read_problem(row, config) for row in open_rows(config)]
    return [(problem.messages[0]["content"], problem.answer) for problem in problems]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_end_reads_the_same(save, encoding, newline):
    for name, text in {"a.jsonl": JSONL, "a.json": json.dumps(FIELDS, indent=1), "a.csv": CSV}.items():
        assert tasks_in(save(name, text.strip().replace("\n", newline).encode(encoding))) == TASKS


VARIANTS = {
    "blank lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n\n") + "\x1a",
    "a list.jsonl": json.dumps(FIELDS),
    "commas and comments.jsonl": "// exported {today}\n" + JSONL.replace("}\n", "},\n"),
    "fenced.jsonl": f"```json\n{JSONL}```",
    "numbers.jsonl": "\n".join(json.dumps({" Problem": q, "SOLUTION": float(a)}) for q, a in TASKS),
    "indented objects.json": "\n".join(json.dumps(fields, indent=2) for fields in FIELDS),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": FIELDS}, indent=2),
    "by id.json": json.dumps({f"q{n}": fields for n, fields in enumerate(FIELDS)}),
    "from pandas.json": json.dumps({key: {n: row[key] for n, row in enumerate(FIELDS)} for key in FIELDS[0]}),
    "no suffix": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "semicolons.CSV": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "excel's unicode text.txt": table(delimiter="\t").encode("utf-16"),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Sums, term 1,\n,\n" + CSV,
    "title that is a column's name.csv": "Question\n\n" + CSV,
    "sep line.csv": "sep=;\n" + table(delimiter=";"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "blank rows.csv": table([(), TASKS[0], ("", ""), ("  ",), *TASKS[1:], ("", "", "")]),
    "index column.csv": table([(n, *task) for n, task in enumerate(TASKS)], ("", "QUESTION ", " Answer")),
    "closing separators.csv": table([(*task, "") for task in TASKS]),
    "spaces.csv": table([(f" {question} ", f" {answer} ") for question, answer in TASKS]),
    "joined.csv": table(TASKS[:2]).encode("utf-8-sig") + table(TASKS[2:]).encode("utf-8-sig"),
    "from macOS and the web.csv": CSV.replace("é", "e\u0301").replace("What is", "What\u00a0is"),
    "exponents.csv": with_answers("5E+00", "1.2345E+03", "-7.0", "1.2e4"),
    "typography.csv": with_answers("\uff15", "1,234.50", "\u22127", "12\u202f000"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_gives_the_same_tasks(save, name):
    assert tasks_in(save(name, VARIANTS[name])) == TASKS


def test_the_decimal_mark_is_asked_for_and_then_obeyed(save):
    path = save("a.csv", with_answers("5", "1.234,5", "-7", "12.000", delimiter=";"))
    with pytest.raises(UsageError, match=r"line 3 has the answer '1.234,5'.*decimal_mark"):
        tasks_in(path)
    assert tasks_in(path, decimal_mark=",") == TASKS
    assert tasks_in(save("a.csv", 'question,answer\nRoots?,"1,2"'), decimal_mark=".") == [("Roots?", "1,2")]


def test_a_header_is_found_by_the_names_in_the_config(save):
    path = save("a.csv", "Exported;today\n" + table(header=("Frage", "Antwort"), delimiter=";"))
    assert tasks_in(path, prompt_column="frage", answer_column="antwort") == TASKS


def test_tab_separated_text_need_not_be_quoted(save):
    assert tasks_in(save("a.tsv", 'question\tanswer\n"Two" and 2" are?\t4\n')) == [('"Two" and 2" are?', "4")]


def test_rows_are_a_sequence_that_knows_its_lines(save):
    rows = open_file(save("a.jsonl", b"\n" + JSONL.encode("utf-8-sig") * 2))
    assert (len(rows), rows[-1], rows[1:3]) == (8, Row(FIELDS[-1], "a.jsonl, line 9"), [rows[1], rows[2]])
    assert [row.place for row in open_file(save("a.csv", CSV))] == [f"a.csv, line {n}" for n in (2, 3, 6, 7)]
    assert open_file(save("a.json", json.dumps(FIELDS)))[2].place == "a.json, line 1, row 3"


def test_a_list_on_one_long_line_is_read_whole(save):
    fields = [{"question": "é\\" * (n % 97), "answer": n, "flag": True} for n in range(3000)]
    assert [row.fields for row in open_file(save("a.json", json.dumps(fields)))] == fields


BAD_FILES = [
    ("a.jsonl", "\n \n", "has no rows"),
    ("a.csv", "question,answer\n", "has no rows"),
    ("a.jsonl", '{"a": 1}\n{"a": \n{"a": 3}\n{"a": 4}\n', "line 2 is not valid JSON"),
    ("a.jsonl", "{'a': 1}\n", r"line 1 is not valid JSON \(Expecting property name .* at column 2"),
    ("a.json", '[{"a": 1},\n{"a": 2}', "line 2 ends the file within a list"),
    ("a.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', "has rows under both 'train' and 'test'"),
    ("a.jsonl", "question,answer\n1+1,2\n", "line 1 looks like CSV"),
    ("a.jsonl", '{"a": 1}\n7', "line 2 is not a JSON object"),
    ("a.jsonl", b'{"a": 1}\n{"a": "caf\xe9"}', "line 2 is not valid UTF-8"),
    ("a.csv", b"question\ncaf\xe9", "line 2 is not valid UTF-8"),
    ("a.jsonl", '{"a": 1}'.encode("utf-16")[:-1], "line 1 is not valid UTF-16"),
    ("a.jsonl", '{"a": "\\ud83c"}', "line 1 has half of a"),
    ("a.jsonl", '{"a": ' + "1" * 5000 + "}", "line 1 has a number with too many digits"),
    ("a.jsonl", '{"a": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}", "line 1 is nested over 64"),
    ("a.jsonl", '{"a": ' + "[" * 100_000, "line 1 is nested over 64"),
    ("a.jsonl", '{"a": "' + "x" * MAX_ROW_CHARACTERS + '"}', "line 1 has over 4,000,000 characters"),
    ("a.csv", "question\n" + "x" * (MAX_ROW_CHARACTERS + 1), "line 2 has over 4,000,000 characters"),
    ("a.csv", "question,answer\n1+1?,2\nIs 1,000 even?,1\n", "line 3 has more values than the 2 columns"),
    ("a.csv", "question,answer,note\nIs 1,000 even?,1,\n1+1?,2,\n", "line 2 has more values than the 3 columns"),
    ("a.csv", 'question,answer\n"1+1?,2\n2+2?,4\n', "line 2 has a quote that is not closed"),
    ("a.csv", "question,answer,Answer\n1+1?,2,3\n", "line 1 names the column 'answer' twice"),
    ("a.csv", "question,answer\n1+1?,2\n,2\n", "line 3 has no prompt"),
    ("a.csv", "Sums\nq,a\n1+1?,2\n", r"line 3 has no prompt .*its columns: 'q', 'a'\)"),
    ("a.csv", "question;answer\n1+1?;1,234\n", "line 2 has the answer '1,234', whose meaning depends"),
    ("a.csv", "question,answer\n3-10?,(7)\n", r"line 2 has the answer '\(7\)', which may be negative"),
    ("a.csv", "question,answer\nHalf?,2-Jan\n", "line 2 has the answer '2-Jan', a fraction turned into a date"),
    ("a.xlsx", b"PK\x03\x04", "is an Excel workbook"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1", "is only a Git LFS pointer"),
    ("a.parquet", b"PAR1 and no more", "can't be read as Parquet"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "can't be unpacked"),
]


@pytest.mark.parametrize(("name", "data", "message"), BAD_FILES, ids=[message for *_, message in BAD_FILES])
def test_a_bad_file_is_explained(save, name, data, message):
    with pytest.raises(UsageError, match=f"{name},? {message}.*; "):
        tasks_in(save(name, data))


def test_a_missing_file_or_a_folder_is_explained(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        open_file(tmp_path / "absent.jsonl")
    with pytest.raises(UsageError, match="Is a directory"):
        open_file(tmp_path)


def test_parquet_gives_plain_values_that_can_be_saved_again(tmp_path):
    chat = [{"role": "user", "content": "Why?"}]
    columns = {
        "prompt": [chat, chat],
        "answer": pyarrow.array([0.1, None], pyarrow.float32()),
        "price": [Decimal("1.50"), None],
        "day": [datetime.date(2024, 1, 2), None],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=1)
    rows = open_file(tmp_path / "a.parquet")
    assert rows[0] == Row({"prompt": chat, "answer": 0.1, "price": "1.50", "day": "2024-01-02"}, "a.parquet, row 1")
    assert write_rows(tmp_path / "copy.jsonl", rows) == 2
    assert [row.fields for row in open_file(tmp_path / "copy.jsonl")] == [row.fields for row in rows]


def test_a_failed_copy_leaves_the_old_file(save):
    def rows():
        yield Row(FIELDS[0], "here")
        raise KeyboardInterrupt

    path = save("a.jsonl", JSONL)
    with pytest.raises(KeyboardInterrupt):
        write_rows(path, rows())
    assert (list(path.parent.iterdir()), tasks_in(path)) == ([path], TASKS)


def test_rows_outlive_an_edit_of_their_file(save):
    rows = open_file(save("a.jsonl", '{"a": 1}'))
    save("a.jsonl", '{"a": 2}')
    assert rows[0].fields == {"a": 1}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_rows_are_not_held_in_memory(save, name):
    row = {"question": "x" * 4000}
    texts = {"a.jsonl": json.dumps(row) + "\n", "a.json": json.dumps(row) + ",", "a.csv": row["question"] + "\n"}
    start, end = {"a.json": "[]", "a.csv": ("question\n", "")}.get(name, ("", ""))
    path = save(name, start + texts[name] * 3000 + end)
    tracemalloc.start()
    rows = open_file(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(rows), rows[2999].fields) == (3000, row)
    assert peak < path.stat().st_size / 5
