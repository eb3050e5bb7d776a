"""A run's samples, replayed through the whole of TRL's trainer, lead to the same adapter."""

import pytest
import torch
from safetensors.torch import load_file
from support.reference import Policy, random_adapter, relative_error
from support.training import ONE_PROCESS, QUESTIONS, train, write_job

SETTINGS = {
    "max_steps": 6,
    "num_generations": 4,
    "loss_type": "dapo",
    "learning_rate": 1e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "max_grad_norm": 0.05,
}


def replay(model, start, samples, folder):
    import datasets
    import transformers
    import trl

    waiting = iter(samples)
    batch = []

    class Replayer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            batch[:] = [next(waiting) for _ in prompt_ids]
            assert [sample["prompt_ids"] for sample in batch] == prompt_ids
            return [sample["completion_ids"] for sample in batch], None, None

    def recorded(**_):
        return [sample["reward"] for sample in batch]

    policy = Policy(model, start)
    # Cohort gives no probability to the ids that pad a vocabulary.
    head = policy.model.get_output_embeddings()
    head.bias = torch.nn.Parameter(-1e4 * policy.banned.float(), requires_grad=False)
    config = trl.GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        report_to="none",
        **SETTINGS,
    )
    rows = datasets.Dataset.from_list([QUESTIONS[sample["row"]] for sample in samples[::4]])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    trainer = Replayer(policy.model, recorded, config, rows, processing_class=tokenizer)
    trainer.train()
    policy.model.save_pretrained(folder)
    return [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]


def test_trl_makes_the_same_updates_from_the_same_samples(tmp_path, tiny):
    start = random_adapter(tiny(), tmp_path / "start")
    run = train(write_job(tmp_path, tiny(), lora={"init_from": start}, **SETTINGS), *ONE_PROCESS)
    norms = replay(tiny(), start, run.completions(), tmp_path / "trl")
    assert [line["grad_norm"] for line in run.metrics] == pytest.approx(norms, rel=1e-4)
    assert min(norms) > SETTINGS["max_grad_norm"]

    def update(folder):
        before, after = (load_file(at / "adapter_model.safetensors") for at in (start, folder))
        return {name: after[name] - before[name] for name in before}

    assert relative_error(update(run.folder / "adapter"), update(tmp_path / "trl")) < 1e-3
