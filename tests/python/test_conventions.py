"""How a reward function is called, and what is made of its result."""

import asyncio
import functools
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from cohort._rewards.conventions import ConventionError, RewardFunction
from cohort._rewards.messages import Completion, Failure, Group
from PIL import Image

CHAT = [{"role": "user", "content": "2 + 2?"}]


def group(chat=False, **columns):
    completions = [Completion("4", [7, 2], False), Completion("five", [8], True)]
    messages = json.dumps(CHAT) if chat else ""
    return Group("2 + 2 =", messages, json.dumps(columns), completions, [], step=3, max_steps=10)


def keywords_of(group):
    seen = {}
    RewardFunction(lambda **keywords: seen.update(keywords) or [0, 0])(group)
    return seen


def test_a_text_row_gives_trl_strings_and_repeated_columns():
    seen = keywords_of(group(answer="4", tags=["a"]))
    assert seen["prompts"] == ["2 + 2 ="] * 2
    assert seen["completions"] == ["4", "five"]
    assert seen["completion_ids"] == [[7, 2], [8]]
    assert seen["truncated"] == [False, True]
    assert (seen["answer"], seen["tags"]) == (["4", "4"], [["a"], ["a"]])
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (3, 10)


def test_a_chat_row_gives_trl_lists_of_messages():
    seen = keywords_of(group(chat=True))
    assert seen["prompts"] == [CHAT, CHAT]
    assert seen["completions"][1] == [{"role": "assistant", "content": "five"}]


def test_images_arrive_upright():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(file, "JPEG", exif=exif)
    seen = keywords_of(replace(group(), images=[file.getvalue()]))
    assert [[image.size for image in row] for row in seen["images"]] == [[(20, 30)]] * 2


def test_verl_gets_one_completion_at_a_time_and_may_answer_with_a_dict():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info) == ("sums", {"index": 9})
        return {"score": solution_str == ground_truth, "size": len(solution_str), "pred": "text"}

    row = group(data_source="sums", reward_model={"ground_truth": "4"}, extra_info={"index": 9})
    scores = RewardFunction(compute_score)(row)
    assert (scores.values, scores.metrics) == ([1.0, 0.0], {"size": [1, 4]})


def test_verl_batch_form_gets_lists():
    def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
        return [a == b for a, b in zip(solution_strs, ground_truths, strict=True)]

    assert RewardFunction(compute_score)(group(answer="five")).values == [0.0, 1.0]


def test_async_functions_share_one_loop_and_run_together():
    loops, arrived = set(), []

    async def compute_score(solution_str, **_):
        loops.add(asyncio.get_running_loop())
        arrived.append(solution_str)
        await asyncio.sleep(0)
        return len(arrived)

    function = RewardFunction(compute_score)
    assert [function(group()).values for _ in range(2)] == [[2, 2], [4, 4]]
    assert len(loops) == 1


def test_an_async_trl_function_may_be_partial_and_log_metrics():
    async def reward(completions, log_metric, scale):
        log_metric("calls", 1)
        return np.array([len(text) * scale for text in completions], dtype=np.float32)

    scores = RewardFunction(functools.partial(reward, scale=0.5))(group())
    assert (scores.values, scores.metrics) == ([0.5, 2.0], {"calls": [1]})


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), "1.0", [1, 2], {"acc": 1}])
def test_a_score_that_is_no_finite_number_fails_alone(bad):
    first, second = RewardFunction(lambda completions: [bad, None])(group()).values
    assert isinstance(first, Failure)
    assert second is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda text: 1, "must take completions"),
        (lambda completions, gold: [1, 1], "needs gold"),
        (lambda completions: 1.0, "gave a float, not a list"),
        (lambda completions: None, "gave a NoneType"),
        (lambda completions: [1.0], "one score for each"),
    ],
)
def test_a_function_that_does_not_fit_is_told_why(function, message):
    with pytest.raises(ConventionError, match=message):
        RewardFunction(function)(group())
