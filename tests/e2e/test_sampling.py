"""What is drawn, where it ends, and what the rewards and the learner are given."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.reference import Policy, largest_gap, saved_gradient
from support.reward_servers import GrpcServer, lengths
from support.tiny_models import load_reference, tiny_model
from support.training import ONE_PROCESS, QUESTIONS, train, write_job

CHAT = [{"prompt": [{"role": "user", "content": "What is 3 + 4?"}]}]


def one_step(folder, model, rows=QUESTIONS, flags=ONE_PROCESS, code=0, **settings):
    return train(write_job(folder, model, rows, max_steps=1, **settings), *flags, code=code)


def change_output_layer(model, change):
    weights = load_file(model / "model.safetensors")
    change(weights["lm_head.weight"])
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})


def test_samples_of_one_prompt_all_differ(tmp_path):
    model = tiny_model("qwen3", tmp_path / "model")
    change_output_layer(model, lambda weight: weight.mul_(0.01))
    settings = {"prompts_per_step": 2, "num_generations": 8}
    run = one_step(tmp_path, model, QUESTIONS[:1], ("--workers", 2), **settings)
    assert len({tuple(sample["completion_ids"]) for sample in run.completions()}) == 16


def test_dropout_masks_differ_between_samples(tmp_path, tiny):
    """Two equal completions with opposite advantages cancel, unless their masks differ."""
    norms = []
    with GrpcServer(lambda texts: [0, 1]) as server:
        for dropout in (0, 0.5):
            settings = {"rewards": [{"grpc": server.address}], "lora": {"lora_dropout": dropout}}
            settings |= {"num_generations": 2, "top_k": 1}
            run = one_step(tmp_path / str(dropout), tiny(), **settings)
            norms.append(run.metrics[0]["grad_norm"])
    assert norms[0] < 1e-5 * norms[1]


def test_the_learner_gets_ids_and_the_rewards_get_valid_text(tmp_path):
    model = tiny_model("qwen3", tmp_path / "model")
    with GrpcServer(lengths) as server:
        run = one_step(tmp_path, model, rewards=[{"grpc": server.address}], num_generations=128)
    samples, tokenizer = run.completions(), transformers.AutoTokenizer.from_pretrained(model)
    sent = {tuple(one.token_ids): one.text for call in server.requests for one in call.completions}
    for sample in samples:
        text = tokenizer.decode(sample["completion_ids"], skip_special_tokens=True)
        assert sample["text"] == sent[tuple(sample["completion_ids"])] == text
    assert any("\ufffd" in sample["text"] for sample in samples)
    pairs = [s["completion_ids"][i : i + 2] for s in samples for i in range(15)]
    texts = [tokenizer.decode(pair) for pair in pairs if len(pair) == 2]
    assert any(len(tokenizer.encode(text)) == 1 for text in texts), "no pair would merge"
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert largest_gap(Policy(model), samples[::16]) < 1e-4


def test_an_adapter_that_forces_a_tag_reaches_every_worker_and_the_reward(tmp_path, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    think = tokenizer.convert_tokens_to_ids("<think>")
    prompt = tokenizer.apply_chat_template(
        CHAT[0]["prompt"], add_generation_prompt=True, enable_thinking=False
    )["input_ids"]
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        load_reference(tiny()), peft.LoraConfig(target_modules=["up_proj"])
    )
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=0.05)
    for _ in range(30):
        optimizer.zero_grad()
        (-adapted(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[think]).backward()
        optimizer.step()
    adapted.save_pretrained(tmp_path / "start")

    settings = {"lora": {"init_from": "start"}, "chat_template_kwargs": {"enable_thinking": False}}
    settings |= {"rewards": [{"builtin": "regex", "pattern": "^<think>"}], "temperature": 0.2}
    samples = one_step(tmp_path, tiny(), CHAT, ("--workers", 2), **settings).completions()
    assert {(s["completion_ids"][0], s["reward"]) for s in samples} == {(think, 1)}
    assert samples[0]["prompt_ids"] == prompt


def test_end_tokens_end_a_sample_and_are_trained_on(tmp_path):
    """The end ids are the config's, the generation config's and the tokenizer's, which pads."""
    model = tiny_model("llama3", tmp_path / "model")
    ends = json.loads((model / "generation_config.json").read_text())["eos_token_id"]
    assert transformers.AutoTokenizer.from_pretrained(model).pad_token_id == ends[1]

    def favour_ends(weight):
        weight[ends[0]] *= 5
        weight[ends[1]] = -weight[ends[0]]

    change_output_layer(model, favour_ends)
    run = one_step(
        tmp_path, model, max_completion_length=3, num_generations=32, prompts_per_step=12
    )
    samples = run.completions()
    for sample in samples:
        *body, last = sample["completion_ids"]
        assert not set(body) & set(ends)
        assert sample["truncated"] == (last not in ends)
    endings = {(len(s["completion_ids"]), s["completion_ids"][-1]) for s in samples}
    assert endings >= {(3, ends[0]), (3, ends[1]), (2, ends[0])}
    cut_off = sum(sample["truncated"] for sample in samples) / len(samples)
    assert run.metrics[0]["completions/clipped_ratio"] == pytest.approx(cut_off)
    live = [sample for sample in samples if sample["advantage"] != 0]
    prefixes = {sample["row"]: len(sample["prompt_ids"]) - 1 for sample in live}
    trained = sum(len(sample["completion_ids"]) for sample in live)
    assert run.metrics[0]["rank_tokens/max"] == trained + sum(prefixes.values())


def test_one_begin_token(tmp_path, tiny):
    model = tiny("llama3")
    begin = transformers.AutoTokenizer.from_pretrained(model).bos_token_id
    run = one_step(tmp_path, model, [*CHAT, {"prompt": "What is 3 + 4?"}], prompts_per_step=2)
    for sample in run.completions():
        assert sample["prompt_ids"][0] == begin
        assert sample["prompt_ids"].count(begin) == 1


def test_spare_rows_and_placeholders_are_never_drawn(tmp_path):
    model = tiny_model("qwen3_vl", tmp_path / "model", tie_word_embeddings=False)
    policy = Policy(model)

    def favour_banned(weight):
        weight[-1] *= 100
        weight[policy.image_id] = -weight[-1]

    change_output_layer(model, favour_banned)
    run = one_step(tmp_path, model)
    assert not any(policy.banned[s["completion_ids"]].any() for s in run.completions())
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert largest_gap(Policy(model), run.completions()) < 1e-4


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.json", None])
def test_the_template_is_found_wherever_it_is(tmp_path, tiny, place):
    model = shutil.copytree(tiny(), tmp_path / "model")
    template = (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").unlink()
    if place is None:
        assert "no chat template" in one_step(tmp_path, model, CHAT, code=2).log
        return
    held = json.loads((model / place).read_text()) if (model / place).exists() else {}
    (model / place).write_text(json.dumps({**held, "chat_template": template}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    expected = tokenizer.apply_chat_template(CHAT[0]["prompt"], add_generation_prompt=True)
    assert one_step(tmp_path, model, CHAT).completions()[0]["prompt_ids"] == expected["input_ids"]


@pytest.mark.parametrize("narrowing", [{"top_k": 3}, {"top_p": 0.2}])
@torch.no_grad()
def test_narrowing_changes_the_draw_but_not_the_log_prob(tmp_path, tiny, narrowing):
    samples, policy = one_step(tmp_path, tiny(), **narrowing).completions(), Policy(tiny())
    assert largest_gap(policy, samples) < 1e-4
    places = set()
    for sample in samples:
        chances = policy.distributions(sample).exp()
        better = chances > policy.logprobs(sample).exp()[:, None]
        places |= set(better.sum(1).tolist())
        assert (chances * better).sum(1).max() < narrowing.get("top_p", 1)
    assert places == {0, 1, 2} if "top_k" in narrowing else len(places) > 3


def test_stop_strings(tmp_path):
    model = tiny_model("qwen3", tmp_path / "model")
    stops, tokenizer = ["e", "t "], transformers.AutoTokenizer.from_pretrained(model)
    samples = one_step(tmp_path, model, stop_strings=stops).completions()

    def stopped(ids):
        return any(stop in tokenizer.decode(ids) for stop in stops)

    assert not any(stopped(sample["completion_ids"][:-1]) for sample in samples)
    ended = [sample for sample in samples if stopped(sample["completion_ids"])]
    assert ended
    assert not any(sample["truncated"] for sample in ended)


def test_every_completion_cut_off_and_masked(tmp_path):
    model = tiny_model("qwen3", tmp_path / "model")
    settings = {"max_completion_length": 2, "mask_truncated_completions": True, "beta": 0.1}
    run = one_step(tmp_path, model, flags=("--learners", 2), **settings)
    (metrics,) = run.metrics
    assert (metrics["completions/clipped_ratio"], metrics["completions/mean_length"]) == (1, 2)
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)
    assert None not in metrics.values()
    assert not any(gradient.any() for gradient in saved_gradient(run.checkpoint(1)).values())
