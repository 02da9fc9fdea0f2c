import json

import torch
from transformers import AutoModelForCausalLM

from tests.commands import commonweight, report
from tests.toy import write_rows, write_toy_inputs


def test_tasks_are_printed_as_they_were_read_with_no_model(tmp_path):
    config = write_toy_inputs(tmp_path)
    chat = [{"role": "system", "content": "Hi."}, {"role": "user", "content": "Why?"}]
    write_rows(tmp_path / "train.jsonl", [{"Problem": "Größe?", "solution": 72.0}, {"messages": chat}])
    printed = commonweight("check", config, "--tasks", "--set", "model=nobody/nothing").stdout
    assert [*map(json.loads, printed.splitlines())] == [
        {"prompt": "Größe?", "answer": "72"},
        {"prompt": chat, "answer": None},
    ]


def test_a_model_that_overflows_in_float16_is_noticed_and_passes_in_bfloat16(tmp_path):
    config = write_toy_inputs(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    with torch.no_grad():
        for projection in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
            projection.weight *= 1e5
    model.save_pretrained(tmp_path / "model")

    refused = commonweight("check", config, "--set", "verification.precision=float16")
    assert refused.returncode == 2 and "overflows in float16" in refused.stderr
    checked = report("check", config, "--set", "verification.precision=bfloat16")
    assert (checked["rows"], checked["held_out_rows"], checked["prompt"].split()[-1] in "28") == (7, 28, True)
