"""What is tokenized or graded has the same limit in every format. The rest of a row may be far larger."""

import json
import tracemalloc

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from commonweight.environments.config import BudgetConfig, EnvironmentConfig
from commonweight.environments.data import arrow, open_rows, read_problem
from commonweight.environments.kinds import open_environment
from commonweight.environments.rows import MAX_ROW_CHARACTERS
from commonweight.environments.traces import Traces
from commonweight.errors import UsageError
from tests.commands import commonweight

PLACES = {
    "jsonl": "line 2",
    "wrapped.json": "row 2",
    "by id.json": "row 2",
    "pandas.json": "row 2",
    "parquet": "row 2",
    "data set": r"\(train\), row 2",
}


def saved(folder, form, rows):
    path = folder / f"a.{form}"
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif form == "data set":
        datasets.Dataset(pyarrow.Table.from_pylist(rows)).save_to_disk(path)
    elif form == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        layouts = {
            "wrapped.json": {"data": rows},
            "by id.json": {f"q{n}": row for n, row in enumerate(rows)},
            "pandas.json": {key: {n: row[key] for n, row in enumerate(rows)} for key in rows[0]},
        }
        path.write_text(json.dumps(layouts[form]))
    return path


def read(path):
    config = EnvironmentConfig(kind="exact", data=str(path))
    return [read_problem(row, config) for row in open_rows(config)]


def nested(levels):
    return [nested(levels - 1)] if levels else 1


@pytest.mark.parametrize("form", PLACES)
def test_only_a_row_beyond_the_limit_is_refused_and_it_is_named(tmp_path, form):
    fits, too_large = ("x" * (MAX_ROW_CHARACTERS + more) for more in (-100, 1))
    with pytest.raises(UsageError, match=f"{PLACES[form]} has over 4,000,000 characters"):
        read(saved(tmp_path, form, [{"question": fits}, {"question": too_large}]))


@pytest.mark.parametrize("form", ["wrapped.json", "parquet", "data set"])
def test_a_large_column_that_only_a_reward_reads_is_kept(tmp_path, form):
    [problem] = read(saved(tmp_path, form, [{"question": "?", "tests": "x" * 40_000_000}]))
    assert len(problem.row.fields["tests"]) == 40_000_000


@pytest.mark.parametrize("column", ["answer", "system"])
def test_an_answer_and_a_system_message_have_the_prompts_limit(tmp_path, column):
    with pytest.raises(UsageError, match="row 1 has over 4,000,000 characters"):
        read(saved(tmp_path, "parquet", [{"question": "?", column: "x" * (MAX_ROW_CHARACTERS + 1)}]))


def test_so_has_a_traces_completion(tmp_path):
    path = saved(tmp_path, "parquet", [{"question": "?", "answer": "a", "completion": "x" * (MAX_ROW_CHARACTERS + 1)}])
    source = open_environment(EnvironmentConfig(kind="exact", data=str(path)), BudgetConfig(mode="off"), 64)
    with pytest.raises(UsageError, match="row 1 has over 4,000,000 characters"):
        Traces(path, source)


def test_a_long_article_of_short_passages_is_read(tmp_path):
    paragraph = {"context": "word " * 200, "qas": [{"question": "Which?", "answers": [{"text": "word"}]}]}
    (path := tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph] * 4500}]}))
    source = open_environment(EnvironmentConfig(kind="search", data=str(path)), BudgetConfig(mode="off"), 64)
    assert len(source.training_rows) == 4500


def test_a_saved_data_set_keeps_its_choice_of_columns(tmp_path):
    rows = datasets.Dataset.from_list([{"question": "?", "system": "hidden"}])
    rows.with_format(None, columns=["question"]).save_to_disk(tmp_path / "saved")
    assert [problem.row.fields for problem in read(tmp_path / "saved")] == [{"question": "?"}]


@pytest.mark.parametrize("form", ["jsonl", "wrapped.json", "by id.json", "pandas.json"])
def test_a_row_that_is_nested_too_deeply_is_named(tmp_path, form):
    with pytest.raises(UsageError, match=f"{PLACES[form]} is nested over 64 levels"):
        read(saved(tmp_path, form, [{"question": "?", "more": nested(levels)} for levels in (63, 64)]))


def test_parquet_that_is_nested_too_deeply_is_named(tmp_path):
    value = 1
    for _ in range(64):
        value = {"a": value}
    with pytest.raises(UsageError, match="row 1 is nested over 64 levels"):
        read(saved(tmp_path, "parquet", [{"question": "?", "more": value}]))


def test_the_first_line_of_a_json_file_has_a_rows_limit(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps({"question": "x" * (MAX_ROW_CHARACTERS + 1)}) + "\n{}")
    with pytest.raises(UsageError, match="line 1 has over 4,000,000 characters"):
        read(path)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (("x" * 999 + "\n") * 4001, "has over 4,000,000 characters"),
        (str([{"role": "user", "content": "?", "tool_calls": nested(64)}]), "is nested over 64 levels"),
    ],
    ids=["many lines", "a list"],
)
def test_a_tables_cell_has_the_limits(tmp_path, cell, message):
    (path := tmp_path / "a.csv").write_text(f'question\n"{cell}"\n')
    with pytest.raises(UsageError, match=f"line 2 {message}"):
        read(path)


@pytest.mark.parametrize("form", ["parquet", "data set"])
def test_a_huge_row_of_arrows_never_becomes_python_objects(tmp_path, form, monkeypatch):
    monkeypatch.setattr(arrow, "MAX_WHOLE_ROW_CHARACTERS", 10_000_000)
    path = saved(tmp_path, form, [{"question": "?"}, {"question": "x" * 50_000_000}])
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="row 2 has over"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 25_000_000
    finally:
        tracemalloc.stop()


def test_a_large_dictionary_of_short_texts_is_no_large_row(tmp_path):
    questions = pyarrow.array([f"{n:02}" * 1_000_000 for n in range(20)]).dictionary_encode()
    pyarrow.parquet.write_table(pyarrow.table({"question": questions}), tmp_path / "a.parquet")
    assert len(read(tmp_path / "a.parquet")) == 20


def test_check_refuses_a_huge_prompt_before_it_loads_a_tokenizer(tmp_path):
    saved(tmp_path, "parquet", [{"question": "x" * (MAX_ROW_CHARACTERS + 1), "answer": "1"}])
    (tmp_path / "model").mkdir()
    (tmp_path / "run.toml").write_text('model = "model"\n[[environment]]\nkind = "math"\ndata = "a.parquet"')
    done = commonweight("check", tmp_path / "run.toml", "--groups", 0)
    assert done.returncode == 2 and "a.parquet, row 1 has over 4,000,000 characters" in done.stderr
