"""The result is what was trained, on the model that was named, or the run says that it is not."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.job_service import cohort
from support.reference import Policy, largest_gap, random_adapter
from support.reward_servers import GrpcServer
from support.tiny_models import tiny_model
from support.training import ONE_PROCESS, train, write_job


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_tensor(model, name, like):
    weights = load_file(model / "model.safetensors")
    torch.manual_seed(0)
    weights[name] = torch.randn_like(weights[like]) * weights[like].std()
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def test_a_head_that_differs_from_a_tied_embedding_is_used(tmp_path):
    model = tiny_model("qwen3", tmp_path / "model", tie_word_embeddings=True)
    add_tensor(model, "lm_head.weight", like="model.embed_tokens.weight")
    run = train(write_job(tmp_path, model, max_steps=1), *ONE_PROCESS)
    assert largest_gap(Policy(model), run.completions()) < 1e-4
    cohort("export", run.folder, tmp_path / "merged", "--merge")


def test_a_tensor_without_a_place_is_refused_by_name(tmp_path, tiny):
    model = shutil.copytree(tiny(), tmp_path / "model")
    name = "model.layers.0.self_attn.o_proj.bias"
    add_tensor(model, name, like="model.norm.weight")
    assert name in train(write_job(tmp_path, model), *ONE_PROCESS, code=2).log


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [("gemma2", "hidden_activation", "relu"), ("qwen3", "is_causal", False)],
)
def test_a_config_key_that_changes_the_output_is_refused_by_name(
    tmp_path, tiny, family, key, value
):
    model = shutil.copytree(tiny(family), tmp_path / "model")
    edit_json(model / "config.json", **{key: value})
    assert key in cohort("check", write_job(tmp_path, model), code=2).stderr


def test_an_adapter_of_altered_base_weights_is_refused_by_name(tmp_path, tiny):
    adapter = random_adapter(tiny(), tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", init_lora_weights="pissa")
    job = write_job(tmp_path, tiny(), lora={"init_from": adapter})
    assert 'init_lora_weights is "pissa"' in train(job, *ONE_PROCESS, code=2).log


def test_a_model_folder_with_an_adapter_in_it_is_refused(tmp_path, tiny):
    model = shutil.copytree(tiny(), tmp_path / "model")
    shutil.copytree(random_adapter(tiny(), tmp_path / "adapter"), model, dirs_exist_ok=True)
    assert "lora.init_from" in train(write_job(tmp_path, model), *ONE_PROCESS, code=2).log


@pytest.mark.parametrize("layout", [ONE_PROCESS, ("--learners", 2, "--workers", 1)])
@pytest.mark.parametrize(("name", "value"), [("learning_rate", 1e39), ("adam_epsilon", 1e-50)])
def test_weights_that_are_not_finite_are_never_saved(tmp_path, tiny, layout, name, value):
    run = train(write_job(tmp_path, tiny(), max_steps=1, **{name: value}), *layout, code=2)
    assert name in run.log.splitlines()[-1]
    assert not list(run.folder.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        ({}, "untrained: every group was flat"),
        ({"load_best_model_at_end": True}, "untrained: no held-out reward beat that of step 0"),
        ({"max_steps": 12, "learning_rate": 0.01}, "the policy has collapsed"),
    ],
)
def test_a_run_that_taught_nothing_says_so_and_so_does_its_export(
    tmp_path, tiny, settings, verdict
):
    def scores(texts):
        informative = settings and len(texts) == 4 and server.requests[-1].step < 2
        return [0, 1, 0, 1] if informative else [0] * len(texts)

    with GrpcServer(scores) as server:
        held_out = {"path": "rows.jsonl", "num_generations": 1}
        job = write_job(
            tmp_path, tiny(), rewards=[{"grpc": server.address}], eval=held_out, **settings
        )
        run = train(job, *ONE_PROCESS)
    assert verdict in "".join(run.log.splitlines()[-2:])
    assert verdict in cohort("export", run.folder, tmp_path / "exported").stderr


def test_a_run_that_trained_has_no_warning(tmp_path, tiny):
    run = train(write_job(tmp_path, tiny()), *ONE_PROCESS)
    assert "warning" not in run.log + cohort("export", run.folder, tmp_path / "exported").stderr
