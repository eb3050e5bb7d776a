"""Resume, `eval`, `export` and the service know what a run was made of."""

import json
import re
import shutil
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cohort.v1.job_service_pb2 import Job
from PIL import Image
from safetensors.torch import load_file, save_file
from support.job_service import cohort, finish, submit
from support.training import (
    ONE_PROCESS,
    QUESTIONS,
    Run,
    Service,
    start_training,
    train,
    write_job,
    write_rows,
    write_sft_job,
)

LONGER = (*ONE_PROCESS, "--set=max_steps=3")
HELD_OUT = {"path": "test.jsonl", "every_steps": 1, "num_generations": 1}
CONSTANT = "def score(completions, {}**_):\n    return [{}] * len(completions)\n"
TOOL = 'def look():\n    """Looks."""\n    return {}\n'


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def evaluate(job, *flags, code=0):
    result = cohort("eval", job, "--device=cpu", "--json", *flags, code=code)
    return json.loads(result.stdout) if code == 0 else result.stderr


def test_other_weights_are_refused_by_a_finished_run_and_by_export_and_eval(tmp_path, model):
    job = write_job(tmp_path, model, eval={"path": "rows.jsonl"})
    run = train(job, *ONE_PROCESS)
    cohort("export", run.folder, tmp_path / "adapter")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] += 1
    save_file(weights, model / "model.safetensors")
    assert "another model" in train(job, *ONE_PROCESS, code=2).log
    for source in (run.folder, run.checkpoint(2), tmp_path / "adapter"):
        assert "weights" in cohort("export", source, tmp_path / "merged", "--merge", code=2).stderr
    assert "another model" in evaluate(job, "--adapter", run.folder, code=2)
    cohort("export", run.folder, tmp_path / "merged", "--merge", "--allow-other-base")


@pytest.mark.parametrize("name", ["train.jsonl", "train.parquet"])
def test_rewritten_rows_are_refused_by_name_and_moved_ones_are_not(tmp_path, tiny, name):
    def write(path, rows):
        if name.endswith("jsonl"):
            return write_rows(path, rows)
        return pq.write_table(pa.Table.from_pylist(rows), path, compression="none")

    job = write_job(tmp_path, tiny(), dataset={"path": name})
    write(tmp_path / name, QUESTIONS)
    train(job, *ONE_PROCESS)
    shutil.copy(tmp_path / name, tmp_path / f"moved-{name}")
    write(tmp_path / name, [*QUESTIONS[:6], QUESTIONS[6] | {"answer": "43"}, *QUESTIONS[7:]])
    refusal = train(job, *LONGER, code=2).log
    assert f"{name} has changed" in refusal
    train(job, *LONGER, f"--set=dataset.path={tmp_path}/moved-{name}")
    way_on = re.search(r"add (\w+): (\S+) to the job", refusal)
    run = train(job, *ONE_PROCESS, "--set=max_steps=4", f"--set={way_on[1]}={way_on[2]}")
    assert "resuming with a change" in run.log
    assert len(run.metrics) == 4


def test_a_changed_template_or_end_token_is_refused(tmp_path, model):
    job = write_job(tmp_path, model)
    train(job, *ONE_PROCESS)
    for name, text, named in [
        ("chat_template.jinja", "{{ messages[0].content }}", "chat template"),
        ("generation_config.json", '{"eos_token_id": 7}', "end tokens"),
    ]:
        original = (model / name).read_bytes()
        (model / name).write_text(text)
        assert named in train(job, *LONGER, code=2).log
        (model / name).write_bytes(original)
    train(job, *LONGER)


def test_a_template_that_shows_the_date_shows_that_of_the_runs_start(tmp_path, model):
    (model / "chat_template.jinja").write_text("{{ strftime_now('%s') }}{{ messages[0].content }}")
    job = write_job(tmp_path, model, [{"prompt": [{"role": "user", "content": "When?"}]}])
    train(job, *ONE_PROCESS)
    samples = train(job, *LONGER).completions()
    assert len({tuple(sample["prompt_ids"]) for sample in samples}) == 1


@pytest.mark.parametrize("changed", ["code", "imported code", "rows"])
def test_the_best_starts_again_when_its_measure_changes(tmp_path, tiny, changed):
    def write(code=9, imported=1, rows=1):
        (tmp_path / "helper.py").write_text(f"FACTOR = {imported}\n")
        score = CONSTANT.format("level, ", f"{code} * FACTOR * level[0]")
        (tmp_path / "r.py").write_text("from helper import FACTOR\n" + score)
        write_rows(tmp_path / "test.jsonl", [{"prompt": "Held out", "level": rows}])

    rows = [row | {"level": 1} for row in QUESTIONS]
    settings = {"rewards": [{"python": "r.py:score"}], "load_best_model_at_end": True}
    job = write_job(tmp_path, tiny(), rows, eval=HELD_OUT, **settings)
    write()
    train(job, *ONE_PROCESS)
    write(**{changed.split()[0]: 0.25})
    run = train(job, *LONGER, "--set=allow_changes=[rewards]")
    assert ("the code of the reward score has changed" in run.log) == (changed != "rows")
    state = json.loads((run.checkpoint(3) / "state.json").read_text())
    assert (state["best_step"], state["best_reward"]) == (2, run.evaluations[-1]["reward"])


def test_eval_takes_the_newest_checkpoint_of_a_run_that_has_not_finished(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), eval={"path": "rows.jsonl"}, learning_rate=0.05)
    for finished_before in (False, True):
        with start_training(job, *ONE_PROCESS, "--set=max_steps=9999") as process:
            process.wait_for("step +\\d+/")
            process.popen.send_signal(signal.SIGINT)
            process.wait(1)
        run = Run(tmp_path / "out")
        assert (run.folder / "adapter").exists() == finished_before
        newest = evaluate(job, "--adapter", run.checkpoint(run.checkpoints[-1]))
        assert evaluate(job, "--adapter", run.folder)["reward"] == newest["reward"]
        train(job, *ONE_PROCESS, f"--set=max_steps={run.checkpoints[-1]}")


def test_a_paused_job_is_downloaded_from_its_newest_checkpoint(tmp_path, tiny):
    with Service(tmp_path, f"--model-dir={tiny()}", "--local-worker", workers=0) as service:
        job_id = submit(service, tiny(), max_steps=9999)
        service.api.await_step(job_id, 1)
        service.api.PauseJob(id=job_id)
        run = finish(service, job_id, Job.PAUSED)
        service.client("download", job_id, tmp_path / "got")
    name = "adapter_model.safetensors"
    newest = run.checkpoint(run.checkpoints[-1]) / name
    assert (tmp_path / "got" / name).read_bytes() == newest.read_bytes()
    assert not (tmp_path / "got/optimizer.safetensors").exists()


def test_a_downloaded_adapter_carries_its_pixel_limit(tmp_path, tiny):
    model = tiny("qwen3_vl")
    Image.new("RGB", (256, 256), "teal").save(tmp_path / "a.png")
    rows = [{"prompt": "Read it.", "image": str(tmp_path / "a.png")}]
    with Service(tmp_path, f"--model-dir={model}", "--local-worker", workers=0) as service:
        job_id = submit(service, model, rows, max_pixels=20000)
        finish(service, job_id)
        service.client("download", job_id, tmp_path / "got")
    cohort("export", tmp_path / "got", tmp_path / "exported")
    processor = json.loads((tmp_path / "exported/preprocessor_config.json").read_text())
    assert processor["size"]["longest_edge"] == 20000
    # The model's own limit gives the image 64 tokens, and this one 16.
    job = write_job(
        tmp_path / "job", model, rows, eval={"path": "rows.jsonl"}, max_prompt_length=60
    )
    assert "max_prompt_length" in evaluate(job, code=2)
    assert evaluate(job, "--adapter", tmp_path / "got")["rows"] == 1


@pytest.mark.parametrize("remedy", ["max_prompt_length", "max_completion_length", "the row"])
def test_the_remedy_that_an_error_gives_can_be_followed(tmp_path, tiny, remedy):
    context = json.loads((tiny() / "config.json").read_text())["max_position_embeddings"]
    rows = [*QUESTIONS[:8], {"prompt": "7" * (context - 8)}, *QUESTIONS[8:11]]
    limit = 0 if remedy == "max_completion_length" else 30
    job = write_job(
        tmp_path,
        tiny(),
        rows,
        shuffle_dataset=False,
        max_prompt_length=limit,
        max_completion_length=4 if limit else 16,
    )
    train(job, *ONE_PROCESS)
    error = train(job, *LONGER, code=2).log
    if remedy == "the row":
        assert "shorten the prompt" in error
        write_rows(tmp_path / "rows.jsonl", QUESTIONS)
        flags = []
    else:
        assert remedy in error
        flags = [f"--set={remedy}={context if limit else 4}"]
    assert "seed" in train(job, *LONGER, *flags, "--set=seed=1", code=2).log
    assert len(train(job, *LONGER, *flags).metrics) == 3


@pytest.mark.parametrize(
    ("stages", "steps"),
    [
        ([(6, 1), (2, 1), (2, 1.5), (2, 2)], [2, 2, 5, 8]),
        ([(2, 1), (6, 2), (6, 3)], [6, 8, 10]),
        ([(8, 1), (2, 1)], [2, 2]),
    ],
    ids=["smaller", "larger", "past the end"],
)
def test_epochs_count_rows_whatever_size_the_steps_had(tmp_path, tiny, stages, steps):
    taken = []
    for size, epochs in stages:
        settings = {"prompts_per_step": size, "num_train_epochs": epochs, "max_steps": None}
        job = write_job(tmp_path, tiny(), allow_changes=["prompts_per_step"], **settings)
        taken.append(len(train(job, *ONE_PROCESS).metrics))
    assert taken == steps


def test_a_glob_leaves_out_the_runs_own_logs_and_init_from_names_the_adapter(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), dataset={"path": "**/*.jsonl"})
    train(job, *ONE_PROCESS)
    assert len(train(job, *LONGER).metrics) == 3
    further = write_job(tmp_path / "further", tiny(), lora={"init_from": "../out"})
    assert f"Give its adapter, {tmp_path}/out/adapter" in train(further, code=2).log


@pytest.mark.parametrize("changed", ["weights", "chat template"])
def test_init_from_is_refused_on_another_base_unless_allowed(tmp_path, tiny, model, changed):
    adapter = train(write_job(tmp_path / "first", tiny()), *ONE_PROCESS).folder / "adapter"
    job = write_job(tmp_path, model, lora={"init_from": adapter}, eval={"path": "rows.jsonl"})
    if changed == "weights":
        weights = load_file(model / "model.safetensors")
        weights["model.layers.1.mlp.up_proj.weight"][3, 5] += 1
        save_file(weights, model / "model.safetensors")
    else:
        (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for refusal in (train(job, *ONE_PROCESS, code=2).log, evaluate(job, code=2)):
        assert f"differs in its {changed}" in refusal and "lora.allow_other_base" in refusal
    evaluate(job, "--allow-other-base")
    train(job, *ONE_PROCESS, "--set=lora.allow_other_base=true")
    assert len(train(job, *LONGER).metrics) == 3


@pytest.mark.parametrize("setting", ["rewards", "tools"])
def test_changed_code_needs_allow_changes_also_under_another_name(tmp_path, caller, setting):
    def write(number):
        (tmp_path / "r.py").write_text(CONSTANT.format("", number))
        (tmp_path / "t.py").write_text(TOOL.format(number))

    rows = [{"prompt": [{"role": "user", "content": "Look."}]}]
    code = ["t.py:look"] if setting == "tools" else [{"python": "r.py:score"}]
    job = write_job(tmp_path, caller("qwen3"), rows, **{setting: code})
    write(1)
    train(job, *ONE_PROCESS)
    write(2)
    renamed = "--set=rewards[0].name=other"
    assert f"allow_changes: [{setting}]" in train(job, *LONGER, renamed, code=2).log
    assert "has changed" in train(job, *LONGER, f"--set=allow_changes=[{setting}]").log


def test_code_that_failed_may_be_mended(tmp_path, tiny):
    (tmp_path / "r.py").write_text(
        CONSTANT.format("trainer_state, ", "1 / (1 - trainer_state.global_step)")
    )
    job = write_job(tmp_path, tiny(), rewards=[{"python": "r.py:score"}])
    train(job, *ONE_PROCESS, code=1)
    (tmp_path / "r.py").write_text(CONSTANT.format("", 1))
    assert "resuming from step 1" in train(job, *ONE_PROCESS).log


@pytest.mark.parametrize("place", ["column", "message", "text of messages"])
def test_a_changed_image_file_needs_allow_changes_and_a_moved_one_does_not(tmp_path, tiny, place):
    messages = [{"role": "user", "content": [{"type": "image", "path": "scan"}]}]
    row = {"prompt": messages if place == "message" else json.dumps(messages)}
    row = {"prompt": "Read it.", "image": "scan"} if place == "column" else row
    write_job(tmp_path / "first", tiny("qwen3_vl"), [row], max_steps=1)
    Image.new("RGB", (64, 64), "teal").save(tmp_path / "first/scan", "BMP")
    train(tmp_path / "first/job.yaml", *ONE_PROCESS)
    job = shutil.copytree(tmp_path / "first", tmp_path / "moved", copy_function=shutil.copy)
    job /= "job.yaml"
    train(job, *ONE_PROCESS, "--set=max_steps=2")
    Image.new("RGB", (64, 64), "red").save(tmp_path / "moved/scan", "BMP")
    assert "an image file that the rows name has changed" in train(job, *LONGER, code=2).log
    train(job, *LONGER, "--set=allow_changes=[dataset]")


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_rows_of_varied_length_resume_bit_for_bit(tmp_path, tiny, method):
    lengths = [2, 3, 2, 4, 90, 5, 170, 30, 8, 220, 60, 3, 3, 2, 5, 4]
    rows = [{"prompt": "a b " * n, "completion": " yes" * (1 + n % 7)} for n in lengths]
    write = write_sft_job if method == "sft" else write_job
    settings = {"max_steps": 4, "shuffle_dataset": False, "max_completion_length": 4}
    unbroken = train(write(tmp_path / "unbroken", tiny(), rows, **settings), *ONE_PROCESS)
    job = write(tmp_path, tiny(), rows, **settings)
    for steps in (1, 2, 4):
        broken = train(job, *ONE_PROCESS, f"--set=max_steps={steps}")
    assert broken.adapter_bytes == unbroken.adapter_bytes
