"""Whatever a script gives a trainer changes the job, is refused by name, or cannot matter.

The names come from TRL, PEFT and transformers themselves, so a new one fails until it is placed.
"""

import ast
import dataclasses
import fnmatch
import inspect
import json
import re
import textwrap
from pathlib import Path

import cohort
import peft
import pytest
import torch
import transformers
import trl
from cohort._trainer import program
from cohort.v1.job_pb2 import JobSpec, LoraSpec
from support.answers import CONVERSATIONS
from support.training import QUESTIONS

pytestmark = [pytest.mark.usefixtures("script_folder"), pytest.mark.filterwarnings("ignore")]
PAIRS = [{"prompt": row["prompt"], "completion": row["answer"]} for row in QUESTIONS]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}

CANNOT_AFFECT_THE_RESULT = {
    "how the work is spread": "ddp_* fsdp* ds3_* local_rank",
    "how rows are loaded and padded": """
        dataloader_[!d]* dataset_num_proc remove_unused_columns pad* eval_packing
        per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches
        eval_use_gather_object batch_eval_metrics""",
    "memory": "*_checkpointing* activation_offloading auto_find_batch_size torch_empty_cache_steps",
    "kernels and rounding": "torch_compile* *liger* tf32 bf16_full_eval trust_remote_code",
    "which sampler runs": """
        use_vllm vllm_server_* vllm_mode* vllm_*_port vllm_*_sleep_mode vllm_gpu_* vllm_max_model_*
        vllm_tensor_* *transformers_* use_cache cache_implementation""",
    "what is logged": """
        logging_[!s]* logging_strategy log_level* log_multimodal log_on_each_node log_unique_prompts
        num_completions_to_print include_* disable_tqdm debug project trackio_* skip_memory_metrics
        eval_on_start prediction_loss_only do_*""",
    "what a checkpoint holds": "save_on* enable_jit_checkpoint restore_callback_*",
    "part of a refused feature": """
        hub_* entropy_coef_* entropy_target ref_model_* vespo_* packing_strategy truncation_mode
        length_column_name""",
}
# Where the default does not tell the type, or the choices. Each value is tried.
OTHER_VALUES = {
    "accelerator_config": [{"split_batches": True}],
    "bf16": [False],
    "completion_only_loss": [False],
    "dataset_kwargs": [{"add_special_tokens": False}],
    "deepspeed": [{"scheduler": {"type": "WarmupLR"}}, "missing.json"],
    "eval_strategy": ["steps", "epoch"],
    "generation_batch_size": [16],
    "greater_is_better": [True, False],
    "importance_sampling_level": ["sequence"],
    "loss_type": ["dft"],
    "lr_scheduler_type": ["cosine", "constant", "constant_with_warmup", "polynomial"],
    "max_steps": [7],
    "metric_for_best_model": ["eval_loss"],
    "model_init_kwargs": [{"dtype": torch.float32}, {"revision": "v2"}, {"sliding_window": 4}],
    "optim": ["sgd", "stable_adamw", "schedule_free_adamw"],
    "report_to": ["wandb"],
    "reward_weights": [[0.5]],
    "save_strategy": ["no", "epoch", "best"],
    "scale_rewards": ["batch", False],
    "steps_per_generation": [8],
    "train_sampling_strategy": ["sequential", "group_by_length", "batch_rebalance"],
    "vllm_importance_sampling_mode": ["token_truncate", "token_mask", "sequence_truncate"],
    "warmup_steps": [3, 0.1],
}
EVALUATING = {"eval_strategy": "steps"}
# The settings beside which one has an effect in TRL.
NEEDS = {
    "eval_delay": EVALUATING | {"load_best_model_at_end": True},
    "eval_steps": EVALUATING,
    "logging_steps": EVALUATING,
    "num_generations_eval": EVALUATING,
    "use_bias_correction_kl": {"beta": 0.1},
}


def make(kind, model="org/model", settings=None, **arguments):
    rewards = {"reward_funcs": {"builtin": "random"}} if kind == "GRPO" else {}
    usual = {"train_dataset": PAIRS, "eval_dataset": PAIRS, "peft_config": cohort.LoraConfig()}
    args = getattr(cohort, f"{kind}Config")(**settings or {})
    return getattr(cohort, f"{kind}Trainer")(model, args=args, **rewards | usual | arguments)


@pytest.fixture
def outcome(monkeypatch):
    """What the program would be given to train, or the trainer's own refusal."""

    def of(*arguments, **options):
        given = {}

        def record(command, file, *flags, **_):
            if command == "train":
                given.update(json.loads(file.read_text()), flags=flags)

        with monkeypatch.context() as patch:
            patch.setattr(program, "run", record)
            try:
                make(*arguments, **options).train()
            except ValueError as error:
                return str(error)
        return given

    return of


def default_of(field):
    return field.default_factory() if field.default is dataclasses.MISSING else field.default


def other_values(field):
    default, kind = default_of(field), str(field.type)
    if field.name in OTHER_VALUES:
        return OTHER_VALUES[field.name]
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, int | float):
        return [type(default)(2 * default or 2)]
    for word, value in [("bool", True), ("dict", {"a": 2}), ("list", ["a"]), ("int", 2)]:
        if word in kind.lower():
            return [value]
    return [0.5 if "float" in kind else "other"]


def assert_the_program_refuses(unknown, make_with):
    """A job's check lists up to 30 keys that it does not know."""
    names = sorted(unknown)
    for start in range(0, len(names), 25):
        with pytest.raises(ValueError) as refusal:
            make_with({name: unknown[name] for name in names[start : start + 25]})
        for name in names[start : start + 25]:
            assert re.search(rf"\b{name} is a setting of|unknown key \S*{name}", str(refusal.value))


def matches(name, patterns):
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns.split())


@pytest.mark.parametrize("kind", ["GRPO", "SFT"])
def test_every_setting_of_trls_configs(outcome, kind):
    in_order = {"train_sampling_strategy": "sequential"}
    needs = NEEDS | ({"shuffle_dataset": in_order} if kind == "SFT" else {})
    dropped, unknown = set(), {}
    fields = dataclasses.fields(getattr(trl, f"{kind}Config"))
    for field in fields:
        name, beside = field.name, needs.get(field.name, {})
        usual = outcome(kind, settings=beside | {name: default_of(field)})
        assert isinstance(usual, dict), usual
        for value in other_values(field):
            if name == "greater_is_better" and value == (kind == "GRPO"):
                continue  # It is the default.
            other = outcome(kind, settings=beside | {name: value})
            if isinstance(other, str):
                assert name in other
            elif other == usual:
                dropped.add(name)
            else:
                # The program does not know these, so a job with one must not start.
                new = other.keys() - JobSpec.DESCRIPTOR.fields_by_name.keys() - {"flags"}
                new = {key for key in new if other[key] != usual.get(key)}
                assert new <= {name}
                unknown |= dict.fromkeys(new, value)
    harmless = " ".join(CANNOT_AFFECT_THE_RESULT.values())
    assert dropped == {field.name for field in fields if matches(field.name, harmless)}
    assert len(unknown) > 10
    context = NEEDS["eval_delay"]
    assert_the_program_refuses(unknown, lambda given: make(kind, settings=context | given))


def test_the_kl_term_has_trls_default():
    assert make("GRPO", settings={"beta": 0.1}).job["use_bias_correction_kl"] is True
    assert trl.GRPOConfig.use_bias_correction_kl is True


def test_every_setting_of_pefts_config(outcome):
    others = {"task_type": "SEQ_CLS", "target_modules": ["o_proj"], "bias": "all"}
    usual, dropped, unknown = outcome("SFT"), set(), {}
    for field in dataclasses.fields(peft.LoraConfig):
        name = field.name
        value = others.get(name) or other_values(field)[0]
        theirs = peft.LoraConfig()
        setattr(theirs, name, value)
        other = outcome("SFT", peft_config=theirs)
        assert other == outcome("SFT", peft_config=cohort.LoraConfig(**{name: value}))
        if other == usual:
            dropped.add(name)
        elif name not in LoraSpec.DESCRIPTOR.fields_by_name:
            unknown[name] = value
    # They only describe a saved adapter, or say where DoRA is set up.
    labels = "peft_type peft_version auto_mapping base_model_name_or_path revision runtime_config"
    assert dropped == set(labels.split())
    assert_the_program_refuses(unknown, lambda k: make("SFT", peft_config=cohort.LoraConfig(**k)))


@pytest.mark.parametrize("kind", ["GRPO", "SFT"])
def test_every_argument_of_trls_trainers(outcome, tiny_chat, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_chat())
    tokenizer.chat_template += " "
    others = {
        "train_dataset": PAIRS[:3],
        "eval_dataset": PAIRS[:3],
        "processing_class": tokenizer,
        "quantization_config": transformers.BitsAndBytesConfig(**NF4),
        "peft_config": peft.LoraConfig(r=2),
        "formatting_func": str,
        "optimizers": (object(), None),
        "tools": [len],
    }
    usual = outcome(kind, tiny_chat(), EVALUATING)
    names = inspect.signature(getattr(trl, f"{kind}Trainer")).parameters.keys() - {"model", "args"}
    for name in names:
        other = outcome(kind, tiny_chat(), EVALUATING, **{name: others.get(name, len)})
        assert name in other if isinstance(other, str) else other != usual, name


LOADING = {"dtype": torch.float32, "load_in_4bit": False, "load_in_16bit": True, "token": "t"}
LOADING |= {"load_in_8bit": True, "load_in_fp8": True, "full_finetuning": True, "random_state": 1}
LOADING |= {"rope_scaling": {"factor": 2}, "resize_model_vocab": 999, "qat_scheme": "int4"}
ADAPTING = {"r": 2, "target_modules": ["o_proj"], "lora_alpha": 3, "lora_dropout": 0.1}
ADAPTING |= {"bias": "all", "layers_to_transform": [0], "random_state": 1, "use_rslora": True}
ADAPTING |= {"modules_to_save": ["lm_head"], "init_lora_weights": "pissa", "loftq_config": {"a": 1}}
ADAPTING |= {f"finetune_{part}": False for part in ("attention_modules", "mlp_modules")}
ADAPTING |= {"finetune_vision_layers": True, "finetune_language_layers": False}
UNSLOTHS_MEMORY = {"max_seq_length": 64, "use_gradient_checkpointing": "unsloth"}
UNSLOTHS_SAMPLER = {"fast_inference": True, "max_lora_rank": 8, "gpu_memory_utilization": 0.5}


@pytest.mark.parametrize("modules", [None, ["q_proj", "up_proj"]])
def test_unsloths_arguments(outcome, tiny_chat, monkeypatch, modules):
    monkeypatch.setattr("cohort._trainer.models.load_processor", lambda *_: None)

    def named(loading=(), adapting=()):
        model, _ = cohort.FastLanguageModel.from_pretrained(str(tiny_chat()), **dict(loading))
        adapting = {"target_modules": modules} | dict(adapting)
        return cohort.FastLanguageModel.get_peft_model(model, **adapting)

    def job(*arguments):
        return outcome("SFT", named(*arguments), peft_config=None)

    usual = job()
    assert job(UNSLOTHS_MEMORY | UNSLOTHS_SAMPLER, UNSLOTHS_MEMORY) == usual
    unknown = [{}, {}]
    for place, (given, spec) in enumerate([(LOADING, JobSpec), (ADAPTING, LoraSpec)]):
        for name, value in given.items():
            try:
                other = job(*[()] * place, {name: value})
            except ValueError as error:
                assert name.split("_")[0] in str(error)
                continue
            assert other != usual, name
            if name in (other["lora"] if place else other).keys() - spec.DESCRIPTOR.fields_by_name:
                unknown[place][name] = value
    with pytest.raises(ValueError) as refusal:
        make("SFT", named(*unknown), peft_config=None)
    assert all(name in str(refusal.value) for name in unknown[0] | unknown[1])


def test_unsloths_arguments_may_come_in_its_order(tiny_chat):
    model, _ = cohort.FastLanguageModel.from_pretrained(str(tiny_chat()), 2048, None, False)
    model = cohort.FastLanguageModel.get_peft_model(model, 4, ["q_proj"], 8, 0.1)
    job = make("SFT", model, peft_config=None).job
    assert job["lora"] == {
        "r": 4,
        "target_modules": ["q_proj"],
        "lora_alpha": 8,
        "lora_dropout": 0.1,
    }
    assert not job["load_in_4bit"]


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("GRPO", {"steps_per_generation": 2, "gradient_accumulation_steps": 2}, {}),
        ("GRPO", {"generation_batch_size": 8, "router_aux_loss_coef": 0.0}, {}),
        ("GRPO", {"deepspeed": {"zero_optimization": {"stage": 3}}, "eval_delay": 5}, {}),
        (
            "GRPO",
            {"vllm_importance_sampling_mode": "token_truncate"},
            {"ratio_baseline": "learner", "importance_cap": 3},
        ),
        (
            "GRPO",
            {"shuffle_dataset": False, "train_sampling_strategy": "random"},
            {"shuffle_dataset": False},
        ),
        ("SFT", {"model_init_kwargs": {"quantization_config": NF4}}, {"load_in_4bit": True}),
        ("SFT", {"max_length": 9, "max_seq_length": 5}, {"max_prompt_length": 5}),
        ("SFT", EVALUATING | {"save_strategy": "best", "eval_steps": 3}, {"save_steps": 3}),
    ],
)
def test_what_cohort_can_honour_is_accepted(kind, settings, expected):
    assert expected.items() <= make(kind, settings=settings).job.items()


def test_a_jobs_own_evaluation_settings_apply(outcome):
    own = {"every_steps": 3, "num_generations": 2, "max_rows": 1}
    assert own.items() <= outcome("GRPO", settings={"eval": own})["eval"].items()


@pytest.mark.parametrize(
    ("kind", "settings", "arguments", "name"),
    [
        ("GRPO", {"rewards": [{"builtin": "exact_match"}]}, {}, "rewards"),
        ("GRPO", {"tools": ["a.py:b"]}, {"tools": [len]}, "tools"),
        ("GRPO", {"environment": {"python": "a.py:B"}}, {"environment_factory": dict}, "python"),
        ("GRPO", {"reward_weights": [2]}, {"reward_funcs": {"weight": 3}}, "weight"),
        ("GRPO", {"dataset": {"path": "a.jsonl"}}, {}, "path"),
        ("GRPO", {"eval": {"path": "a.jsonl"}}, {}, "path"),
        ("GRPO", EVALUATING | {"eval": {"every_steps": 3}}, {}, "every_steps"),
        ("GRPO", {"model": "org/other"}, {}, "model"),
        ("GRPO", {"warmup_steps": 0.1, "warmup_ratio": 0.2}, {}, "warmup_ratio"),
        ("SFT", {"dtype": "float32", "model_init_kwargs": {"dtype": "bfloat16"}}, {}, "dtype"),
        ("SFT", {"method": "distill"}, {}, "method"),
        (
            "SFT",
            {"completion_only_loss": True},
            {"train_dataset": CONVERSATIONS},
            "completion_only",
        ),
        (
            "SFT",
            {},
            {"quantization_config": NF4 | {"llm_int8_skip_modules": ["lm_head", "down_proj"]}},
            "llm_int8_skip_modules has down_proj",
        ),
    ],
)
def test_one_setting_never_replaces_another(kind, settings, arguments, name):
    with pytest.raises(ValueError, match=name):
        make(kind, settings=settings, **arguments)


def test_only_a_run_whose_code_has_no_fingerprint_resumes_without_comparing_it(outcome):
    state = Path("trainer_output/checkpoints/step-2/state.json")
    state.parent.mkdir(parents=True)
    now = outcome("GRPO", reward_funcs=len)["rewards"][0]["python"]
    before = "/runs/out/inputs/code-0123456789abcdef/script_objects.py:reward_0"
    for source, allowed in ((now, None), (before, ["rewards"])):
        state.write_text(json.dumps({"job": {"rewards": [{"python": source}]}}))
        job = outcome("GRPO", settings={"resume_from_checkpoint": True}, reward_funcs=len)
        assert job.get("allow_changes") == allowed


def test_a_config_does_not_lose_to_unsloths_model(tiny_chat):
    model, _ = cohort.FastLanguageModel.from_pretrained(str(tiny_chat()))
    model = cohort.FastLanguageModel.get_peft_model(model)
    for name, value in (("load_in_4bit", False), ("lora", {"r": 2})):
        with pytest.raises(ValueError, match=name):
            make("SFT", model, {name: value}, peft_config=None)


def test_a_change_to_the_processor_applies_or_is_refused(outcome, tiny):
    def changed(**options):
        processor = transformers.AutoProcessor.from_pretrained(tiny("qwen3_vl"), **options)
        return outcome("GRPO", tiny("qwen3_vl"), processing_class=processor)

    assert changed() == outcome("GRPO", tiny("qwen3_vl"))
    assert changed(max_pixels=5000)["max_pixels"] == 5000
    assert "another do_normalize" in changed(do_normalize=False)
    assert "another bos_token" in changed(bos_token="<|im_start|>")


@pytest.mark.parametrize("name", ["lm_head.weight", "lora_A"])
def test_only_the_whole_adapter_can_learn(tiny_chat, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_chat("llama"))
    model = peft.get_peft_model(model, peft.LoraConfig())
    tensor = next(v for k, v in model.named_parameters(remove_duplicate=False) if name in k)
    tensor.requires_grad = not tensor.requires_grad
    with pytest.raises(ValueError, match=f"requires_grad is {tensor.requires_grad}"):
        make("SFT", model, peft_config=None)


@pytest.mark.parametrize("kind", ["GRPO", "SFT"])
def test_every_method_of_trls_trainers_is_cohorts_too_or_cannot_be_overridden(kind):
    ours, theirs = (getattr(package, f"{kind}Trainer") for package in (cohort, trl))
    methods = {
        name
        for name, value in inspect.getmembers_static(theirs)
        if not name.startswith("__") and hasattr(value, "__get__")
    }
    shared = {name for name in methods if hasattr(ours, name)}
    # Only a script calls these, or the result does not depend on who does.
    assert shared == {
        *("train", "evaluate", "save_model", "save_state", "save_metrics", "log_metrics"),
        *("is_world_process_zero", "add_callback", "push_to_hub"),
    }
    trainer = make(kind)
    for name in methods - shared:
        mixin = type("Mixin", (), {name: lambda self: None})
        with pytest.raises(ValueError, match=f"overrides {name},"):
            type("Mine", (mixin, ours), {})("org/model", train_dataset=PAIRS)
        with pytest.raises(ValueError, match=f"overrides {name},"):
            setattr(trainer, name, len)


def test_other_ways_to_override(monkeypatch):
    class Mine(cohort.SFTTrainer):
        def evaluate(self):
            return self.helper()

        def helper(self):
            return {"mine": 1}

    @dataclasses.dataclass
    class MyConfig(cohort.SFTConfig):
        weight_decay: float = 0.1

    arguments = {"train_dataset": PAIRS, "eval_dataset": PAIRS}
    trainer = Mine("org/model", **arguments)
    assert trainer.evaluate() == {"mine": 1}
    with pytest.raises(ValueError, match="overrides evaluate"):
        Mine("org/model", cohort.SFTConfig(**EVALUATING), **arguments)
    with pytest.raises(ValueError, match=r"MyConfig\.weight_decay"):
        Mine("org/model", MyConfig(), **arguments)
    for name in ("optimizer", "data_collator", "beta"):
        with pytest.raises(ValueError, match=name):
            setattr(trainer, name, 1)
    monkeypatch.setattr(cohort.SFTTrainer, "compute_loss", len, raising=False)
    with pytest.raises(ValueError, match="overrides compute_loss"):
        trainer.train()
    assert not Path("trainer_output/checkpoints").exists()


@pytest.mark.parametrize("kind", ["GRPO", "SFT"])
def test_every_attribute_of_trls_trainers_is_cohorts_too_or_cannot_be_set(kind):
    names = {
        node.attr
        for owner in (getattr(trl, f"{kind}Trainer"), transformers.Trainer)
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(owner.__init__))))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self"
    }
    read = {"args", "train_dataset", "eval_dataset", "processing_class", "state"}
    read |= {"reward_funcs", "tools"} if kind == "GRPO" else set()
    trainer = make(kind)
    assert names.intersection(vars(trainer)) == read
    for name in names - read - {"model"}:
        with pytest.raises(ValueError, match=name):
            setattr(trainer, name, 1)
    with pytest.raises(AttributeError):
        trainer.model = 1


def test_a_chat_template_path_is_a_file_or_is_refused_at_once(tiny_chat):
    for path in ("Qwen/Qwen3-0.6B", tiny_chat(), "missing.jinja"):
        with pytest.raises(ValueError, match=r"chat_template_path .* \.jinja file"):
            make("SFT", settings={"chat_template_path": path})
    (file := Path("chat.jinja").absolute()).write_text("{{ messages[0].content }}")
    assert make("SFT", settings={"chat_template_path": file.name}).job["chat_template"] == str(file)


def test_the_advice_on_uploading_names_a_folder_without_logs():
    with pytest.raises(ValueError, match=r"save_model\(.*new folder.*Keep output_dir to yourself"):
        make("SFT").push_to_hub()
