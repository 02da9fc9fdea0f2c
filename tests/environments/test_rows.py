import json
import tracemalloc
from pathlib import Path

import pytest

from commonweight.environments.jsonl import MAX_LINE_CHARACTERS, MAX_NESTING
from commonweight.environments.rows import Row, Rows, read_problem
from commonweight.errors import UsageError

# U+0A0A holds newline bytes in UTF-16, and U+2028 ends a line for str.splitlines.
FIELDS = [{"question": "Café \u0a0a\u2028 🍎?", "answer": "1"}, {"question": "[" * 100, "answer": "2"}]
CLEAN = "".join(json.dumps(fields, ensure_ascii=False) + "\n" for fields in FIELDS)


def saved(folder: Path, data: bytes) -> Path:
    (folder / "train.jsonl").write_bytes(data)
    return folder / "train.jsonl"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_files_read_the_same_however_saved(tmp_path, encoding, newline):
    rows = Rows(saved(tmp_path, CLEAN.strip().replace("\n", newline).encode(encoding)))
    assert [row.fields for row in rows] == FIELDS


def test_rows_are_a_sequence_that_knows_its_lines(tmp_path):
    rows = Rows(saved(tmp_path, b"\n" + CLEAN.encode("utf-8-sig") * 2))
    assert len(rows) == 4
    assert rows[-1] == Row(FIELDS[1], "train.jsonl, line 5")
    assert rows[1:3] == [rows[1], rows[2]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n \n", "has no rows"),
        (b'{"a": 1}\n{"a": \n', "line 2 is not valid JSON"),
        (b'[{"a": 1}]', "line 1 begins a JSON array"),
        (b"question,answer\n1+1,2\n", "line 1 looks like CSV"),
        (b'{"a": 1}\n7', "line 2 is not a JSON object"),
        (b'{"a": 1}\n{"a": "caf\xe9"}', "line 2 is not valid UTF-8"),
        ('{"a": 1}'.encode("utf-16")[:-1], "line 1 is not valid UTF-16"),
        (b'{"a": "\\ud83c"}', "line 1 has half of a"),
        (b'{"a": ' + b"1" * 5000 + b"}", "line 1 has a number with too many digits"),
        (b'{"a": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", "line 1 is nested over 64"),
        (b'{"a": "' + b"x" * MAX_LINE_CHARACTERS + b'"}', "line 1 has over 4,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(tmp_path, data, message):
    with pytest.raises(UsageError, match=f"train.jsonl,? {message}.*; "):
        Rows(saved(tmp_path, data))


def test_a_missing_file_or_a_folder_is_explained(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        Rows(tmp_path / "absent.jsonl")
    with pytest.raises(UsageError, match="is a folder"):
        Rows(tmp_path)


def test_a_file_edited_while_in_use_is_not_misread(tmp_path):
    rows = Rows(saved(tmp_path, b'{"a": 1}'))
    saved(tmp_path, b'{"a": 2}')
    with pytest.raises(UsageError, match="changed while in use"):
        rows[0]


def test_rows_are_not_held_in_memory(tmp_path):
    path = saved(tmp_path, (json.dumps({"question": "x" * 1000}) + "\n").encode() * 3000)
    tracemalloc.start()
    Rows(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize(
    ("value", "text"),
    [(72, "72"), (72.0, "72"), (70.0, "70"), (0, "0"), (1e-7, "0.0000001"), (None, None), (float("nan"), None)],
)
def test_numbers_read_as_text(value, text):
    problem = read_problem(Row({"Problem ": "Why?", "SOLUTION": value}, "here"))
    assert (problem.messages, problem.answer) == ([{"role": "user", "content": "Why?"}], text)


def test_named_columns_and_system_prompts_are_kept():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    problem = read_problem(Row({"question": "no", "Chat": chat, "answer": "no", "gold": 5}, "here"), "chat", "gold")
    assert (problem.messages, problem.answer) == (chat, "5")


@pytest.mark.parametrize(
    ("fields", "answer_column", "message"),
    [
        ({"text": "Why?", "question": " "}, None, "no prompt under .*its columns: 'text', 'question'"),
        ({"question": "Why?"}, "gold", "no answer under 'gold'"),
        ({"question": "Why?", "gold": [1]}, "gold", "an answer that is neither"),
        ({"messages": [{"role": "user"}]}, None, "a prompt that is neither"),
        ({"prompt": {"text": "Why?"}}, None, "a prompt that is neither"),
    ],
)
def test_a_row_that_poses_no_problem_is_explained(fields, answer_column, message):
    with pytest.raises(UsageError, match=f"train.jsonl, line 3 has {message}"):
        read_problem(Row(fields, "train.jsonl, line 3"), answer_column=answer_column)
