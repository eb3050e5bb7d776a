"""What a script's model holds before, between and after runs."""

import json
import shutil
from pathlib import Path

import cohort
import datasets
import peft
import pytest
import torch
import transformers
from support.reference import saved_adapter

pytestmark = pytest.mark.usefixtures("script_folder")
TEXTS = [{"text": f"One, two, {n}."} for n in range(8)]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def sft(model, folder="out", peft_config=None, **settings):
    settings = {"max_steps": 2, "learning_rate": 0.02, "lr_scheduler_type": "constant", **settings}
    args = cohort.SFTConfig(folder, **settings)
    return cohort.SFTTrainer(model, args, None, TEXTS, TEXTS, peft_config=peft_config)


def load(folder, quantized=False):
    options = {"quantization_config": transformers.BitsAndBytesConfig(**NF4)} if quantized else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def unsloths(folder):
    model, _ = cohort.FastLanguageModel.from_pretrained(str(folder))
    return cohort.FastLanguageModel.get_peft_model(model, r=2)


def saved(trainer, folder):
    trainer.save_model(folder)
    tensors = saved_adapter(Path(folder))
    assert all(tensor.any() for tensor in tensors.values())
    return tensors


def loss_in_transformers(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer(row["text"] + tokenizer.eos_token).input_ids for row in TEXTS])
    with torch.no_grad():
        return model(ids, labels=ids).loss.item()


GIVEN = {
    "name": lambda folder: (folder, lora()),
    "plain": lambda folder: (load(folder), lora()),
    "wrapped": lambda folder: (peft.get_peft_model(load(folder), lora()), None),
    "wrapped in 4 bits": lambda folder: (peft.get_peft_model(load(folder, True), lora()), None),
    "unsloth": lambda folder: (unsloths(folder), None),
}


@pytest.mark.parametrize("kind", GIVEN)
def test_a_run_goes_on_from_the_last_one_and_takes_changed_settings(tiny_chat, kind):
    model, config = GIVEN[kind](tiny_chat())
    trainer = sft(model, peft_config=config)
    trainer.train()
    trainer.args.max_steps = 3
    assert trainer.train(resume_from_checkpoint=True).global_step == 3
    first = saved(trainer, "first")
    trainer.args.learning_rate, trainer.args.max_steps = 0, 1
    assert trainer.train().global_step == 1
    torch.testing.assert_close(saved(trainer, "second"), first, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["plain", "wrapped", "unsloth", "loaded", "trainer's"])
def test_a_second_trainer_starts_from_the_firsts_adapter(tiny_chat, kind):
    model, config = GIVEN.get(kind, GIVEN["unsloth" if kind == "trainer's" else "name"])(
        tiny_chat()
    )
    first = sft(model, peft_config=config)
    first.train()
    trained = saved(first, "first")
    if kind == "loaded":
        model = load(tiny_chat())
        model.load_adapter("first")
    model = first.model if kind == "trainer's" else model
    with pytest.raises(ValueError, match="already has an adapter"):
        sft(model, peft_config=lora())
    second = sft(model, learning_rate=1e-4)
    second.train()
    further = saved(second, "second")
    assert all(0 < (further[name] - trained[name]).abs().max() < 3e-4 for name in trained)
    held = peft.get_peft_model_state_dict(second.model)
    torch.testing.assert_close(
        [held[k] for k in sorted(held)], [further[k] for k in sorted(further)]
    )
    # The second has taken the first's output_dir. As in TRL, they may also share one object.
    expected = trained if kind in ("unsloth", "loaded") else further
    torch.testing.assert_close(saved(first, "again"), expected, rtol=0, atol=0)


def test_a_refused_run_takes_no_other_trainers_adapter(tiny_chat):
    sft(tiny_chat(), peft_config=lora()).train()
    other = sft(load(tiny_chat()), peft_config=lora(), learning_rate=1)
    with pytest.raises(cohort.TrainingError, match="learning_rate"):
        other.train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="not trained"):
        other.save_model()
    assert not any(v.any() for k, v in other.model.state_dict().items() if "lora_B" in k)


def test_the_rows_and_weights_are_those_at_the_call(tiny_chat):
    trainer = sft(tiny_chat(), peft_config=lora(), max_steps=-1, num_train_epochs=1)
    for name, tensor in trainer.model.named_parameters():
        assert tensor.requires_grad == ("lora_" in name)
        if "lora_B" in name:
            torch.nn.init.constant_(tensor, 0.1)
    before = loss_in_transformers(trainer.model, tiny_chat())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(before, rel=1e-5)
    trainer.train_dataset = datasets.Dataset.from_list(TEXTS * 3)
    assert trainer.train().global_step == 3
    after = loss_in_transformers(trainer.model, tiny_chat())
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == pytest.approx(after, rel=1e-5) != before
    trainer.save_metrics("eval", metrics)
    trainer.save_state()
    assert json.loads(Path("out/eval_results.json").read_text()) == metrics
    assert json.loads(Path("out/trainer_state.json").read_text())["global_step"] == 3
    trainer.job["max_steps"] = 1
    with pytest.raises(ValueError, match=r"Change trainer\.args"):
        trainer.train()


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("changed", [False, True])
def test_the_adapter_names_the_objects_origin_only_if_it_has_those_weights(
    tiny_chat, quantized, changed
):
    model = load(tiny_chat(), quantized)
    if changed:
        model.model.layers[1].mlp.up_proj.weight.data.view(-1)[5] += 1
    trainer = sft(model, peft_config=lora(), max_steps=1)
    trainer.train()
    trainer.save_model("final")
    base = peft.PeftConfig.from_pretrained("final").base_model_name_or_path
    assert base == (trainer.job["model"] if changed else str(tiny_chat()))
    assert Path(base).name in Path("final/README.md").read_text()
    if not changed:
        shutil.rmtree("out")
    peft.AutoPeftModelForCausalLM.from_pretrained("final")


def test_another_end_token_is_refused(tiny_chat):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_chat())
    tokenizer.eos_token = "<|im_start|>"
    with pytest.raises(ValueError, match="another eos_token"):
        cohort.SFTTrainer(tiny_chat(), None, None, TEXTS, None, tokenizer, peft_config=lora())


def test_a_launchers_other_processes_run_the_script_and_write_nothing(tiny_chat, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    trainer = sft(tiny_chat(), peft_config=lora())
    assert trainer.model.get_nb_trainable_parameters()[0] > 0
    trainer.train()
    trainer.save_metrics("eval", trainer.evaluate())
    trainer.save_model()
    assert not Path("out").exists()


def test_the_script_can_train_edit_and_merge_what_it_gets_back(tiny_chat):
    trainer = sft(load(tiny_chat()), peft_config=lora())
    trainer.train()
    adapter = {k: v for k, v in trainer.model.named_parameters() if "lora_" in k}
    assert all(tensor.requires_grad for tensor in adapter.values())
    first = saved(trainer, "first")
    for tensor in adapter.values():
        tensor.data *= 2
    torch.testing.assert_close(saved(trainer, "second"), {k: 2 * v for k, v in first.items()})
    with trainer.model.disable_adapter(), pytest.raises(ValueError, match="active adapter"):
        trainer.evaluate()
    merged = loss_in_transformers(trainer.model.merge_and_unload(), tiny_chat())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(merged, rel=1e-5)


@pytest.mark.parametrize("as_object", [False, True])
def test_a_look_at_the_model_does_not_change_what_is_trained(tiny_chat, as_object):
    """PEFT's all-linear has the experts, and Cohort's does not."""
    folder, results = tiny_chat("qwen3_moe"), []
    for looks in (False, True):
        config = peft.LoraConfig(r=2, target_modules="all-linear")
        trainer = sft(load(folder) if as_object else folder, peft_config=config)
        if looks:
            with pytest.raises(ValueError, match="experts and routers frozen"):
                sft(trainer.model)
        trainer.train()
        results.append(saved(trainer, f"saved-{looks}"))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_unsloths_adapter_goes_on_as_the_refusal_says(tiny_chat):
    first = sft(unsloths(tiny_chat()))
    first.train()
    trained = saved(first, "first")
    with pytest.raises(ValueError, match="init_from"):
        cohort.FastLanguageModel.from_pretrained("first")
    model, _ = cohort.FastLanguageModel.from_pretrained(str(tiny_chat()))
    second = sft(model, lora={"init_from": Path("first").absolute()}, learning_rate=0)
    second.train()
    torch.testing.assert_close(saved(second, "second"), trained, rtol=0, atol=0)
