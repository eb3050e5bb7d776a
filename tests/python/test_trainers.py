"""GRPOTrainer and SFTTrainer, as scripts and notebooks use them."""

import dataclasses
import json
import signal
import subprocess
import sys
import threading

import cohort
import datasets
import peft
import psutil
import pytest
import torch
import transformers
from support.data_driver import noise
from support.episodes import ROWS
from support.paths import ROOT
from support.reference import saved_adapter
from support.reward_servers import is_running, wait_until
from support.training import QUESTIONS, Run

pytestmark = pytest.mark.usefixtures("script_folder")
SMALL = {"max_steps": 2, "num_generations": 4, "max_completion_length": 8, "learning_rate": 1e-2}


def grpo(model, reward=None, rows=QUESTIONS, settings=None, **arguments):
    return cohort.GRPOTrainer(
        model=model,
        reward_funcs=reward or (lambda completion_ids, **_: [ids[0] for ids in completion_ids]),
        args=cohort.GRPOConfig("out", **SMALL | (settings or {})),
        train_dataset=rows,
        **{"peft_config": cohort.LoraConfig()} | arguments,
    )


def test_a_closure_scores_a_dataset_with_images_in_memory(tiny):
    rows = [{"prompt": "Total?", "image": noise(64, 64, seed=n), "n": n} for n in range(4)]
    factor = 10

    def tenfold(n, **columns):
        assert columns["image"][0].size == (64, 64)
        return [factor * value for value in n]

    rows = datasets.Dataset.from_list(rows).filter(lambda row: row["n"] % 2)
    settings = {"reward_weights": [0.5], "eval_strategy": "steps", "eval_steps": 1}
    trainer = grpo(tiny("qwen3_vl"), [tenfold], rows, settings, eval_dataset=rows.select([1]))
    assert trainer.train().global_step == 2
    history = trainer.state.log_history
    assert [entry["rewards/tenfold/mean"] for entry in history if "loss" in entry] == [20, 20]
    assert [entry["eval_reward"] for entry in history if "eval_reward" in entry] == [15] * 3


def test_rewards_and_environments_get_a_row_as_the_scripts_dataset_gives_it(tiny):
    prompt = [{"role": "user", "content": [{"type": "text", "text": "Total?"}]}]
    truths = [{"total": 3, "tax": None, "items": [{"a": 1}, {"b": 2}]}, {"total": 4, "tax": 1}]
    rows = [{"prompt": prompt, "truth": truth, "n": n} for n, truth in enumerate(truths)]
    rows = datasets.Dataset.from_list(rows)
    expected = list(rows)

    async def same(prompts, completions, truth, n):
        given = (
            {"prompt": p, "truth": t, "n": i} for p, t, i in zip(prompts, truth, n, strict=True)
        )
        return [float(row == expected[row["n"]]) for row in given]

    class Room:
        def reset(self, **row):
            self.row = row

        def get_reward(self):
            return float(self.row == expected[self.row["n"]])

    trainer = grpo(tiny("qwen3_vl"), same, rows, {"max_steps": 1}, environment_factory=Room)
    trainer.train()
    assert trainer.state.log_history[0]["rewards/same/mean"] == 1
    assert trainer.state.log_history[0]["rewards/Room/mean"] == 1


def test_a_model_object_trains_as_it_is_and_gets_the_adapter(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    with torch.no_grad():
        model.model.norm.weight.zero_()
        model.model.norm.weight[0] = 1e-3
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"]))
    trainer = grpo(model, peft_config=None, settings={"log_completions": True})
    trainer.train()
    logprobs = Run("out").completions(1)[0]["logprobs"]
    assert max(logprobs) - min(logprobs) < 0.01
    trainer.save_model("saved")
    held = peft.get_peft_model_state_dict(model)
    assert any(tensor.any() for name, tensor in held.items() if "lora_B" in name)
    torch.testing.assert_close(held, saved_adapter(Run("saved").folder))


def test_tools_and_environments_of_a_script(caller):
    def look(x: int) -> str:
        """Looks.

        Args:
            x: Where.
        """
        return "seen"

    class Room:
        def reset(self, **row):
            self.looks = 0

        def look(self, x: int) -> str:
            """Looks.

            Args:
                x: Where.
            """
            self.looks += 1
            return "seen"

        def get_reward(self):
            return 0.0

    def looks(environments, **_):
        return [room.looks for room in environments]

    settings = {"max_steps": 1, "max_completion_length": 300, "log_completions": True}
    for arguments in ({"tools": [look]}, {"environment_factory": Room, "reward": looks}):
        grpo(caller(), rows=ROWS, settings=settings, **arguments).train()
        seen = [json.dumps(line["messages"]).count('"seen"') for line in Run("out").completions()]
        assert any(seen)
    assert [line["reward"] for line in Run("out").completions()] == seen
    assert Run("out").metrics[0]["rewards/Room/mean"] == 0
    assert Run("out/earlier-1").checkpoints == [1]


def test_an_unsloth_script(tiny):
    model, tokenizer = cohort.FastLanguageModel.from_pretrained(
        str(tiny()), max_seq_length=64, load_in_4bit=False, fast_inference=True, max_lora_rank=4
    )
    model = cohort.FastLanguageModel.get_peft_model(
        model, r=4, use_gradient_checkpointing="unsloth", random_state=3407, bias="none"
    )
    settings = {"optim": "paged_adamw_8bit", "per_device_train_batch_size": 1, "use_vllm": True}
    settings |= {"bf16": cohort.is_bfloat16_supported(), "fp16": False, "report_to": "none"}
    trainer = grpo(model, settings=settings, peft_config=None, processing_class=tokenizer)
    trainer.train()
    model.save_lora("lora")
    assert trainer.job["prompts_per_step"] == 1
    assert peft.PeftConfig.from_pretrained("lora").r == 4
    assert isinstance(trainer.model, peft.PeftModel)


@pytest.mark.parametrize(
    ("settings", "processes", "expected"),
    [
        ({"gradient_accumulation_steps": 4}, 1, {"prompts_per_step": 8}),
        ({"gradient_accumulation_steps": 4}, 2, {"prompts_per_step": 16}),
        (
            {"num_iterations": 2, "max_steps": 10, "save_steps": 4},
            1,
            {"max_steps": 5, "save_steps": 2},
        ),
        (
            {"save_strategy": "epoch", "warmup_steps": 0.1},
            1,
            {"save_steps": 6, "warmup_ratio": 0.1},
        ),
    ],
)
def test_sizes_mean_what_they_mean_in_trl(tiny, monkeypatch, settings, processes, expected):
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    assert expected.items() <= grpo(tiny(), settings=settings).job.items()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["GRPO", "SFT"])
def test_every_setting_of_trl_is_accepted_at_its_default(tiny, kind):
    import trl

    fields = dataclasses.fields(getattr(trl, f"{kind}Config"))
    given = {f.name: f.default for f in fields if f.init and f.default is not dataclasses.MISSING}
    rewards = {"reward_funcs": len} if kind == "GRPO" else {}
    args = getattr(cohort, f"{kind}Config")(**given)
    make = getattr(cohort, f"{kind}Trainer")
    job = make(
        tiny(), args=args, train_dataset=QUESTIONS, peft_config=peft.LoraConfig(), **rewards
    ).job
    assert (job["learning_rate"], job["lora"]["r"]) == (given["learning_rate"], 8)
    for name, value in type(args).defaults.items():
        assert given.get(name) in (value, None), name


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"settings": {"min_p": 0.1}}, "min_p.*top_p"),
        ({"settings": {"lerning_rate": 1}}, "learning_rate"),
        ({"settings": {"fp16": True}}, "bfloat16"),
        ({"settings": {"optim": "sgd"}}, "AdamW"),
        ({"settings": {"num_generations": 3}}, "no multiple of num_generations"),
        ({"peft_config": peft.LoraConfig(use_dora=True)}, "use_dora"),
        ({"peft_config": peft.IA3Config()}, "only LoRA"),
        ({"callbacks": [transformers.TrainerCallback()]}, "Use report_to"),
        ({"reward": lambda _, lock=threading.Lock(): 0}, "cannot be copied"),  # noqa: B008
    ],
)
def test_what_cannot_be_honoured_is_refused_at_once(tiny, arguments, words):
    with pytest.raises(ValueError, match=words):
        grpo(tiny(), **arguments)


def test_a_formatting_func_for_batches_is_refused(tiny):
    arguments = {"train_dataset": QUESTIONS, "peft_config": cohort.LoraConfig()}
    with pytest.raises(ValueError, match="one string"):
        cohort.SFTTrainer(tiny(), formatting_func=lambda rows: list(rows["prompt"]), **arguments)


def test_a_failure_is_raised_with_its_cause(tiny):
    with pytest.raises(cohort.TrainingError, match="ZeroDivisionError"):
        grpo(tiny(), lambda **_: 1 / 0, settings={"max_steps": 20}).train()
    with pytest.raises(cohort.TrainingError, match="prompt") as raised:
        grpo(tiny(), rows=[{"question": "Why?"}]).train()
    assert raised.value.exit_code == 2


SCRIPT = """
import sys, cohort
trainer = cohort.SFTTrainer(
    sys.argv[1],
    cohort.SFTConfig(
        "out", max_steps=int(sys.argv[2]), lr_scheduler_type="constant", save_strategy="no"),
    train_dataset=[{"text": "One, two."}], peft_config=cohort.LoraConfig())
trainer.train(resume_from_checkpoint=len(sys.argv) > 3)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_script_that_is_ended_saves_and_leaves_no_process(tiny, script_folder, ending):
    command = [sys.executable, "-c", SCRIPT, tiny()]
    log = script_folder / "out/metrics.jsonl"
    heeding = ["env", "--default-signal=INT"]  # A shell's background jobs ignore it.
    with subprocess.Popen([*heeding, *command, "100000"], stderr=subprocess.DEVNULL) as script:
        try:
            wait_until(lambda: log.exists() and log.read_text().count("\n") > 2)
            children = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.send_signal(ending)
    assert script.returncode == -ending
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    (saved,) = Run("out").checkpoints
    subprocess.run([*command, str(saved + 2), "resume"], check=True)
    assert [line["step"] for line in Run("out").metrics] == list(range(1, saved + 3))


def test_the_example_notebook_runs_from_top_to_bottom(tiny_chat, monkeypatch):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/notebook/forms.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_chat()))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", "jupyter")
    monkeypatch.setenv("IPYTHONDIR", "ipython")
    nbclient.execute(notebook, timeout=300)
    assert len(Run("runs/notebook").metrics) == 24
    assert peft.PeftConfig.from_pretrained("runs/notebook-adapter").r == 8
    assert notebook.cells[-1].outputs
