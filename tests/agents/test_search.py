import json

import pytest

from commonweight.errors import UsageError
from tests.agents.scripted import call, environment, play
from tests.toy import write_rows


def paragraph(context, *questions):
    qas = [{"question": q, "answers": [{"text": a, "answer_start": 0} for a in answers]} for q, *answers in questions]
    return {"context": context, "qas": qas}


MILLS = [
    paragraph(
        "The old mill stands on the river Aun.", ("Which river has the mill?", "the Aun", "river Aun"), ("Why?",)
    ),
    paragraph("My aunt bakes bread daily.", ("What does she bake?", "bread")),
]
SQUAD = {
    "version": "2.0",
    "data": [
        {"title": "Old_Mills", "paragraphs": MILLS},
        {"title": "城", "paragraphs": [paragraph("这座城市有三座桥。", ("有几座桥", "三座"))]},
    ],
}


def search(folder, **settings):
    (folder / "squad.json").write_text(json.dumps(SQUAD, indent=1))
    return environment(folder, [], kind="search", data="squad.json", search_results=1, **settings)


async def test_only_the_turn_that_first_finds_the_answer_is_rewarded(tmp_path):
    dummies = [call("search", query=query) for query in ("", "aunt", 'zebra" OR * NEAR(\0', ["Aun"])] + [call("Aun")]
    useful = call("search", query="Mills, standing by rivers?")
    async with search(tmp_path, eval_data="squad.json", eval_rows=2) as source:
        score, sample = await play(source, *dummies, useful, useful, "The Aun.")
        lucky, _ = await play(source, "river Aun")
        chinese, _ = await play(source, call("search", query="城市的桥"), "两座", row=2)
    assert (len(source.training_rows), len(source.held_out_rows)) == (3, 2)
    assert "stands" not in sample.given[0] and "Old Mills: The old mill stands" in sample.given[6]
    assert (score.turn_rewards, score.reward) == ([0, 0, 0, 0, 0, 1, 0, 0], 1)
    assert (score.counts["useful_calls"], score.counts["failed_calls"]) == (2, 0)
    assert (lucky.turn_rewards, lucky.reward) == ([0], 1)
    assert (chinese.turn_rewards, chinese.reward) == ([1, 0], 0)


async def test_an_answer_that_was_cut_from_the_result_is_not_found(tmp_path):
    async with search(tmp_path, max_result_tokens=20) as source:
        assert (await play(source, call("search", query="mill"), "no"))[0].turn_rewards == [0, 0]


async def test_flat_rows_have_contexts_or_a_file_of_passages(tmp_path):
    row = {"question": "Who?", "answers": {"text": ["Ann"], "answer_start": [0]}}
    passages = write_rows(tmp_path / "passages.jsonl", [{"text": "Ann built it."}])
    for rows, settings in [([row | {"context": "Ann built it."}], {}), ([row], {"passages": str(passages)})]:
        async with environment(tmp_path, rows, kind="search", **settings) as source:
            score, _ = await play(source, call("search", query="built"), "Ann")
        assert (score.turn_rewards, score.reward) == ([1, 0], 1)
    with pytest.raises(UsageError, match=r"line 1 has no passage .* `passages`"):
        environment(tmp_path, [row], kind="search")
