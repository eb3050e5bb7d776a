"""A long episode, of which each turn renders only a part."""

import pytest
import transformers
from support.chains import chain_model
from support.episodes import LOOK, ROWS, call_text, published_template, write_episode_job
from support.training import ONE_PROCESS, train

TURNS = 60
ONE_LATE = "{{- '\\n<tool_response>\\n' }}", "{{- '\\n<tool_response>\\n' ~ (loop.index == 77) }}"


@pytest.mark.parametrize("edit", [("", ""), ONE_LATE], ids=["published", "one late turn"])
def test_its_tokens_are_those_of_the_whole_chat(tmp_path, edit):
    model = chain_model(tmp_path / "model", "qwen2_5", [None, call_text("qwen3", "look", {"x": 1})])
    source = published_template("qwen2_5").read_text()
    assert edit[0] in source
    (model / "chat_template.jinja").write_text(source.replace(*edit))
    sizes = {"prompts_per_step": 1, "num_generations": 2, "max_completion_length": 80 * TURNS}
    job = write_episode_job(
        tmp_path,
        model,
        LOOK.replace("9 * x", "x"),
        ROWS[:1],
        tools=["play.py:look"],
        max_tool_calling_iterations=TURNS - 1,
        **sizes,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    call = {"type": "function", "function": {"name": "look", "arguments": {"x": 1}}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "a door, "}]
    whole = tokenizer.apply_chat_template([*ROWS[0]["prompt"], *turn * TURNS][:-1], tokenize=False)
    expected = whole.partition("<|im_start|>assistant\n")[2].rstrip()
    lines = train(job, *ONE_PROCESS).completions()
    assert [tokenizer.decode(line["completion_ids"]) for line in lines] == [expected] * 2
