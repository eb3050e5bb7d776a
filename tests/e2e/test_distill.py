"""A teacher's term in the loss, against transformers and PEFT."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from support.answers import chat
from support.reference import (
    KEEP_GRADIENT,
    Policy,
    Step,
    random_adapter,
    relative_error,
    saved_adapter,
    saved_gradient,
)
from support.tiny_models import tiny_model
from support.training import ONE_PROCESS, train, write_job

TEMPERATURE = 0.8
ROWS = [{"prompt": chat("What is 3 + 4?", "It's 7.", "And 250 more?")}, {"prompt": "Read the form"}]
ALONE = {"method": "distill", "rewards": None}
LARGER = {"hidden_size": 96, "num_hidden_layers": 4, "vocab_size": 400}


def one_step(folder, model, *flags, rows=ROWS, **settings):
    start = random_adapter(model, folder / "start")
    settings |= {"max_steps": 1, "prompts_per_step": len(rows), "temperature": TEMPERATURE}
    job = write_job(folder, model, rows, lora={"init_from": start}, **KEEP_GRADIENT, **settings)
    return train(job, *flags), Policy(model, start), json.loads(job.read_text())


def assert_step_matches(run, student, job, teacher, pixels=None):
    samples = run.completions()
    own, taught = (
        [policy.logprobs(s, TEMPERATURE, pixels and pixels[s["row"]]) for s in samples]
        for policy in (student, teacher)
    )
    step = Step([s | {"reward": s["reward"] or 0} for s in samples], job, own)
    gaps = torch.nn.utils.rnn.pad_sequence(
        [a - b for a, b in zip(own, taught, strict=True)], True
    ).detach()
    step.advantages = step.advantages.nan_to_num() - job["teacher"].get("coefficient", 1) * gaps
    (metrics,) = run.metrics
    assert metrics["teacher_kl"] == pytest.approx((gaps.sum() / step.mask.sum()).item(), abs=1e-4)
    assert metrics["loss"] == pytest.approx(step.loss().item(), abs=1e-4)
    ours, theirs = saved_gradient(run.checkpoint(1)), student.gradient(step.loss())
    for name in theirs:
        assert relative_error({name: ours[name]}, {name: theirs[name]}) < 1e-4, name


@pytest.mark.filterwarnings("ignore:std")  # Of a group of one.
@pytest.mark.parametrize(
    "settings",
    [
        {**ALONE, "num_generations": 1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        {"rewards": [{"builtin": "regex", "pattern": "^"}]},
    ],
    ids=["alone", "beside rewards", "flat groups"],
)
def test_another_adapter_on_the_same_base(tmp_path, tiny, settings):
    adapter = random_adapter(
        tiny(), tmp_path / "teacher", size=0.3, r=2, target_modules=["v_proj", "up_proj"]
    )
    result = one_step(
        tmp_path, tiny(), *ONE_PROCESS, teacher={"adapter": adapter, "coefficient": 0.5}, **settings
    )
    assert_step_matches(*result, Policy(tiny(), adapter))


def test_the_bare_base_teaches_an_adapter(tmp_path, tiny):
    assert_step_matches(
        *one_step(tmp_path, tiny(), *ONE_PROCESS, teacher={}, **ALONE), Policy(tiny())
    )


@pytest.mark.parametrize("learners", [1, 3])
def test_a_larger_model_with_an_adapter_and_images(tmp_path, tiny, learners):
    larger = tiny_model("qwen3_vl", tmp_path / "larger", seed=1, **LARGER)
    adapter = random_adapter(larger, tmp_path / "teacher")
    image = Image.effect_mandelbrot((90, 70), (-2, -1, 1, 1), 50).convert("RGB")
    image.save(tmp_path / "set.png")
    pixels = dict(
        transformers.AutoProcessor.from_pretrained(larger).image_processor(
            [image], return_tensors="pt"
        )
    )
    rows = [{"prompt": chat("<image>What is it?", "A set.", "Which?"), "image": "set.png"}, *ROWS]
    teacher = {"model": larger, "adapter": adapter}
    result = one_step(
        tmp_path, tiny("qwen3_vl"), "--learners", learners, rows=rows, teacher=teacher, **ALONE
    )
    assert_step_matches(*result, Policy(larger, adapter), [pixels, None, None])


def test_it_nears_its_teacher_alike_on_three_ranks_and_when_resumed(tmp_path, tiny):
    adapter = random_adapter(tiny(), tmp_path / "teacher", size=0.1)
    held_out = {"path": "rows.jsonl", "every_steps": 0, "num_generations": 8}
    settings = {"teacher": {"adapter": adapter}, "eval": held_out, "max_steps": 12, **ALONE}

    def run(name, *flags, code=0):
        return train(
            write_job(tmp_path / name, tiny(), learning_rate=3e-3, **settings), *flags, code=code
        )

    one, three = run("one", *ONE_PROCESS), run("three", "--learners", 3)
    before, after = (line["loss"] for line in one.evaluations)
    assert 0 < after < 0.8 * before
    assert "flat" not in one.log
    assert "reward" not in one.metrics[0]
    assert three.evaluations[-1]["loss"] == pytest.approx(after, abs=1e-4)
    assert relative_error(*(saved_adapter(r.folder / "adapter") for r in (three, one))) < 1e-4

    run("broken", *ONE_PROCESS, "--set=max_steps=5")
    other = random_adapter(tiny(), tmp_path / "other", size=0.2)
    refused = run("broken", *ONE_PROCESS, f"--set=teacher.adapter={other}", code=2)
    assert "allow_changes: [teacher]" in refused.log
    moved = shutil.copytree(adapter, tmp_path / "moved")
    assert (
        run("broken", *ONE_PROCESS, f"--set=teacher.adapter={moved}").adapter_bytes
        == one.adapter_bytes
    )


def without_weights(model, folder, change=None):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    if change:
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        change(tokenizer["model"])
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def swap_two_ids(bpe):
    bpe["vocab"]["a"], bpe["vocab"]["b"] = bpe["vocab"]["b"], bpe["vocab"]["a"]


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gemma3", None, "another tokenizer"),
        ("qwen2", swap_two_ids, "another tokenizer"),
        ("qwen2", lambda bpe: bpe["merges"].pop(), "another tokenizer"),
        ("qwen3_vl", None, "does not turn images"),
        ("qwen2", lambda bpe: bpe.pop("dropout"), None),  # The same tokenizer in another file.
    ],
)
def test_a_teachers_tokenizer_is_judged_before_any_weights_load(
    tmp_path, tiny, family, change, message
):
    student = without_weights(tiny(), tmp_path / "student")
    teacher = without_weights(tiny(family), tmp_path / "teacher", change)
    log = train(
        write_job(tmp_path, student, teacher={"model": teacher}, **ALONE), *ONE_PROCESS, code=2
    ).log
    assert (message or "safetensors") in log
    assert ("loading" in log) == (message is None)


def test_a_missing_teacher_or_an_adapter_of_another_base_is_refused(tmp_path, tiny):
    assert "needs a teacher" in train(write_job(tmp_path, tiny(), **ALONE), code=2).log
    other = tiny_model("qwen3", tmp_path / "other", seed=1)
    trained = train(write_job(tmp_path / "first", other, max_steps=1), *ONE_PROCESS)
    job = write_job(tmp_path, tiny(), teacher={"adapter": trained.folder / "adapter"}, **ALONE)
    assert "Give its base as teacher.model" in train(job, *ONE_PROCESS, code=2).log
