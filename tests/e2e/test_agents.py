"""Agents that play through the endpoint, with the clients that people use."""

import pytest
import transformers
from PIL import Image
from support.episodes import (
    ROWS,
    calling_model,
    episodes_of,
    policy_gradient,
    turns_of,
    write_episode_job,
)
from support.reference import KEEP_GRADIENT, Policy, random_adapter, relative_error, saved_gradient
from support.training import ONE_PROCESS, train

AGENT = {"agent": {"python": "play.py:run", "processes": 1}, "rewards": None}
OPENAI = """
    import json
    import openai

    TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks."}}]


    def ask(client, messages, streams):
        model = client.models.list().data[0].id
        request = {"model": model, "messages": messages, "tools": TOOLS, "temperature": 0}
        if not streams:
            return client.chat.completions.create(**request)
        request["stream_options"] = {"include_usage": True}
        with client.chat.completions.stream(**request) as stream:
            return stream.until_done().current_completion_snapshot


    def run(base_url, api_key, prompt, n):
        client, messages, sampled = openai.OpenAI(base_url=base_url, api_key=api_key), prompt, 0
        while True:
            reply = ask(client, messages, streams=n % 2)
            sampled += reply.usage.completion_tokens
            message = reply.choices[0].message
            assert (reply.choices[0].finish_reason == "tool_calls") <= bool(message.tool_calls)
            if not message.tool_calls:
                return sampled
            messages = [*messages, message.model_dump(exclude_none=True)]
            for call in message.tool_calls:
                x = json.loads(call.function.arguments)["x"]
                messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{x} doors"})
"""
# The standard library starts faster.
PLAIN = """
    import base64
    import json
    import pathlib
    import time
    import urllib.error
    import urllib.request

    HERE = pathlib.Path(__file__).parent


    def ask(base_url, api_key, messages, **more):
        body = json.dumps({"messages": messages, "max_tokens": 5, **more}).encode()
        headers = {"Authorization": "Bearer " + api_key}
        request = urllib.request.Request(base_url + "/chat/completions", body, headers)
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["choices"][0]["message"]


    def user(content):
        return {"role": "user", "content": content}
"""


def assert_gradient_matches(run, model, start, pixels=lambda line: None):
    theirs = policy_gradient(Policy(model, start), run.completions(), pixels)
    assert relative_error(saved_gradient(run.checkpoint(1)), theirs) < 1e-4


def test_the_openai_package_trains_streaming_and_not(tmp_path, caller):
    start = random_adapter(caller(), tmp_path / "start")
    settings = {
        "lora": {"init_from": start},
        "max_tool_calling_iterations": 2,
        "max_completion_length": 600,
    }
    # A proxy that is not there, which the agent's requests must pass by.
    run = train(
        write_episode_job(tmp_path, caller(), OPENAI, **AGENT, **settings, **KEEP_GRADIENT),
        *ONE_PROCESS,
        env={"http_proxy": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""},
    )
    lines = run.completions()
    assert lines == episodes_of(lines)
    assert [line["reward"] for line in lines] == [sum(line["completion_mask"]) for line in lines]
    assert {line["row"] % 2 for line in lines if len(turns_of(line)) > 1} == {0, 1}
    assert {line["ended"] for line in lines} == {"answer", "turn_limit"}
    assert_gradient_matches(run, caller(), start)


def test_smolagents_trains(tmp_path):
    code = """
        import smolagents

        @smolagents.tool
        def look(x: int) -> str:
            '''Looks.

            Args:
                x: Where.
            '''
            return "a door"

        def run(base_url, api_key, prompt, **row):
            model = smolagents.OpenAIServerModel("policy", api_base=base_url, api_key=api_key)
            agent = smolagents.ToolCallingAgent([look], model, max_steps=3, verbosity_level=-1)
            return float(agent.run(prompt[0]["content"]) == "door")
    """
    model = calling_model(
        "qwen3", tmp_path / "model", [("look", {"x": 1}), ("final_answer", {"answer": "door"})]
    )
    sizes = {"prompts_per_step": 1, "num_generations": 6, "max_prompt_length": 7000}
    run = train(write_episode_job(tmp_path, model, code, **AGENT, **sizes), *ONE_PROCESS)
    (metrics,) = run.metrics
    assert 0 < metrics["reward"] < 1
    assert metrics["episodes/turns"] > 1
    assert metrics["episodes/ended/failure"] == 0
    assert metrics["logprob_gap"] < 1e-4 < metrics["grad_norm"]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe", "gemma3_vision"])
def test_an_episode_that_forks_trains_each_token_once_and_counts_once(tmp_path, tiny, family):
    code = """
    async def run(base_url, api_key, prompt, n):
        first = ask(base_url, api_key, prompt)
        assert ask(base_url, api_key, prompt) == first  # A retry.
        go_on = [*prompt, {"role": "assistant", "content": " " + first["content"]}]
        second = ask(base_url, api_key, [*go_on, user("Sure?")])
        if len(second["content"]) % 2:
            for picture in ("0.png", "1.png"):
                data = base64.b64encode((HERE / picture).read_bytes()).decode()
                part = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + data}}
                ask(base_url, api_key, [*go_on, user([part])])
            system = {"role": "system", "content": "Sum up."}
            ask(base_url, api_key, [system, user(first["content"])])
        return len(first["content"])
    """
    model = tiny(family)
    pictures = [
        Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), depth).convert("RGB") for depth in (5, 50)
    ]
    for index, picture in enumerate(pictures):
        picture.save(tmp_path / f"{index}.png")
    start = random_adapter(model, tmp_path / "start")
    job = write_episode_job(
        tmp_path, model, PLAIN + code, **AGENT, lora={"init_from": start}, **KEEP_GRADIENT
    )
    run = train(job, "--learners=3", "--workers=1")
    lines, (metrics,) = run.completions(), run.metrics
    episodes = episodes_of(lines)
    assert {line["branch"] for line in lines} == {0, 1, 2, 3}
    assert len(episodes) == 16 < len(lines) < 64
    assert metrics["reward"] == pytest.approx(sum(e["reward"] for e in episodes) / 16)
    assert metrics["completion_tokens"] == sum(sum(line["completion_mask"]) for line in lines)
    for line in lines:
        trunk = next(
            e for e in episodes if (e["serial"], e["sample"]) == (line["serial"], line["sample"])
        )
        assert len(turns_of(line)) == (2 if line is trunk else 1)
        if line["branch"] in (1, 2):
            first = turns_of(trunk)[0]
            assert line["completion_ids"][: len(first)] == first
            assert not any(line["completion_mask"][: len(first)])
    processor = transformers.AutoProcessor.from_pretrained(model).image_processor
    pixels = {
        1 + index: {
            n: t for n, t in processor([p], return_tensors="pt").items() if n != "num_crops"
        }
        for index, p in enumerate(pictures)
    }
    assert_gradient_matches(run, model, start, lambda line: pixels.get(line["branch"]))


def test_limits_end_an_agent_that_never_stops(tmp_path, tiny):
    code = """
    def run(base_url, api_key, prompt, n):
        while n < 3:
            try:
                prompt = [*prompt, ask(base_url, api_key, prompt), user("more " * (1, 1, 90)[n])]
            except urllib.error.HTTPError:
                if n == 1:
                    raise
                time.sleep(0.01)
        ask(base_url, api_key, prompt)
        time.sleep(600)
    """
    agent = {"python": "play.py:run", "timeout_seconds": 5}
    job = write_episode_job(
        tmp_path, tiny(), PLAIN + code, agent=agent, max_tool_calling_iterations=2
    )
    run = train(job, *ONE_PROCESS)
    ends = {(line["row"], line["ended"], len(turns_of(line))) for line in run.completions()}
    assert ends == {
        (0, "turn_limit", 3),
        (1, "turn_limit", 3),
        (2, "length_limit", 1),
        (3, "failure", 1),
    }
    assert "no result within 5 s" in run.log


def test_the_endpoint_refuses_other_keys_old_episodes_and_bad_requests(tmp_path, tiny):
    code = """
    import http.client

    earlier = []


    def status(*arguments, **more):
        try:
            ask(*arguments, **more)
        except urllib.error.HTTPError as error:
            return error.code


    def run(base_url, api_key, prompt, n):
        assert base_url.startswith("http://127.0.0.1:")
        assert status(base_url, "wrong", prompt) == 401
        assert status(base_url, api_key, [{"content": "no role"}]) == 400
        assert status(base_url, api_key, prompt, n=2) == 400
        large = http.client.HTTPConnection(base_url.split("/")[2])
        headers = {"Authorization": "Bearer " + api_key, "Content-Length": 1 << 30}
        path = "/" + base_url.split("/", 3)[3] + "/chat/completions"
        large.request("POST", path, headers=headers)
        assert large.getresponse().status == 413
        for step, url, key in earlier:
            assert status(base_url, key, prompt) == 401
            assert step == n or status(url, key, prompt) == 401
        earlier.append((n, base_url, api_key))
        if n == 2:
            prompt = [user([{"type": "image_url", "image_url": {"url": str(HERE / "own.png")}}])]
        ask(base_url, api_key, prompt)
        return 1
    """
    Image.new("RGB", (64, 64)).save(tmp_path / "own.png")
    sizes = {"prompts_per_step": 1, "max_steps": 3, "num_generations": 2, "shuffle_dataset": False}
    run = train(
        write_episode_job(tmp_path, tiny("qwen3_vl"), PLAIN + code, ROWS[:3], **AGENT, **sizes),
        *ONE_PROCESS,
        code=1,
    )
    assert [line["reward"] for line in run.metrics] == [1, 1]
    assert "an image must be a data URI" in run.log
