"""Rewards, episodes, agents, `chat` and `serve` all read an answer alike."""

import json
import runpy

import pytest
import smolagents
import transformers
from support.chains import chain_model
from support.episodes import ROWS, episodes_of, policy_gradient, turns_of, write_episode_job
from support.job_service import cohort
from support.reference import KEEP_GRADIENT, Policy, random_adapter, relative_error, saved_gradient
from support.serving import serving
from support.training import ONE_PROCESS, train, write_rows

GEMMA_THINKS = [None, "<|channel>", "thought\nmaybe 7 or 12", "<channel|>", "4"]
THINKERS = {
    "gemma4": GEMMA_THINKS,
    "qwen3": [None, "<think>", "\nmaybe 7 or 12\n", "</think>", "\n\n4"],
    "qwen3_5_think": [None, "maybe 7 or 12\n", "</think>", "\n\n4"],
}
NOTING = """
    import json
    import pathlib


    def note(*seen):
        with open(pathlib.Path(__file__).parent / "seen.jsonl", "a") as file:
            print(json.dumps(seen), file=file)
        return 0


    def trl(completions, **_):
        return [note("trl", messages) for messages in completions]


    def verl(solution_str):
        return note("verl", solution_str)
"""


def noted(folder):
    return [json.loads(line) for line in set((folder / "seen.jsonl").read_text().splitlines())]


def test_rewards_get_gemmas_answer_apart_from_its_thought(tmp_path):
    cut_off = ["<|channel>", "thought\nso", " it", " is", " 4", " or"]
    model = chain_model(tmp_path / "model", "gemma4", GEMMA_THINKS, cut_off)
    rewards = [{"builtin": name} for name in ("numeric_answer", "exact_match", "think_format")]
    rewards += [{"builtin": "regex", "pattern": "^4$"}]
    rewards += [{"python": f"play.py:{name}", "processes": 1} for name in ("trl", "verl")]
    rows = [row | {"answer": "4"} for row in ROWS]
    job = write_episode_job(tmp_path, model, NOTING, rows, rewards=rewards, max_completion_length=5)
    lines = train(job, *ONE_PROCESS).completions()
    assert {(line["truncated"], line["reward"]) for line in lines} == {(False, 4), (True, 0)}
    assert sorted(noted(tmp_path), key=str) == [
        ["trl", [{"role": "assistant", "content": "", "reasoning_content": "so it is 4"}]],
        ["trl", [{"role": "assistant", "content": "4", "reasoning_content": "maybe 7 or 12"}]],
        ["verl", ""],
        ["verl", "4"],
    ]
    write_rows(tmp_path / "saved.jsonl", [{"row": 0, "text": line["text"]} for line in lines])
    builtins = "--set=rewards=" + json.dumps(rewards[:4])
    scored = cohort("score", job, tmp_path / "saved.jsonl", "--json", builtins).stdout.splitlines()
    assert [json.loads(line)["reward"] for line in scored] == [line["reward"] for line in lines]


@pytest.mark.parametrize("template", THINKERS)
def test_chat_and_serve_keep_the_thought_out_of_the_answer(tmp_path, template):
    model = chain_model(tmp_path / "model", template, THINKERS[template])
    adapter = random_adapter(model, tmp_path / "adapter")
    said = cohort("chat", adapter, "Sum?", "--device=cpu")
    assert said.stdout == "4\n"
    assert "maybe 7 or 12\n" in said.stderr
    request = {"model": "", "messages": ROWS[0]["prompt"]}
    with serving(adapter, tmp_path) as client:
        message = client.chat.completions.create(**request).choices[0].message
        deltas = [
            c.choices[0].delta for c in client.chat.completions.create(**request, stream=True)
        ]
        cut = client.chat.completions.create(**request, max_tokens=len(THINKERS[template]) - 3)
    for field, text in [("content", "4"), ("reasoning_content", "maybe 7 or 12")]:
        assert getattr(message, field) == text
        assert "".join(getattr(delta, field, None) or "" for delta in deltas) == text
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("", "length")


TOOLS = """
    def look(x: str) -> str:
        '''Looks.

        Args:
            x: Where.
        '''
        return f"a door {x!r}"


    def knock(hard: bool) -> str:
        '''Knocks.

        Args:
            hard: How.
        '''
        return f"knocked {hard!r}"
"""


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v5"])
def test_gemma_4_plays_episodes_in_the_tokens_of_its_template(tmp_path, template):
    look = [None, "<|tool_call>", 'call:look{x:"up"}', "<tool_call|>", "<|tool_response>"]
    knock = ["<|tool_call>", "call:knock{hard:false}", "<tool_call|>", *look[1:]]
    model = chain_model(tmp_path / "model", template, look, knock, ["<tool_response|>", "Done."])
    tools = ["play.py:look", "play.py:knock"]
    run = train(write_episode_job(tmp_path, model, TOOLS, tools=tools), *ONE_PROCESS)
    tokenizer, code = (
        transformers.AutoTokenizer.from_pretrained(model),
        runpy.run_path(tmp_path / "play.py"),
    )
    lines = [line for line in run.completions() if line["ended"] == "answer"]
    for line in lines:
        asking, *results, last = line["messages"]
        assert last == {"role": "assistant", "content": "Done."}
        for n, (call, result) in enumerate(zip(asking["tool_calls"], results, strict=True)):
            name, arguments = call["function"].values()
            assert result["content"] == code[name](**arguments)
            call["id"] = result["tool_call_id"] = str(n)
        chat = ROWS[line["row"]]["prompt"] + line["messages"]
        theirs = tokenizer.apply_chat_template(chat, [code["look"], code["knock"]], tokenize=False)
        ours = tokenizer.decode(line["prompt_ids"] + line["completion_ids"])
        assert ours.replace('"up"', '<|"|>up<|"|>') + "\n" == theirs
        assert tokenizer.decode(turns_of(line)[0][-1]) == "<|tool_response>"
    assert any(len({m.get("name") for m in line["messages"]}) == 3 for line in lines)
    assert run.metrics[0]["logprob_gap"] < 1e-4


def test_llama_runs_calls_that_semicolons_part_in_turn_after_turn(tmp_path):
    call = '{"type": "function", "name": "knock", "parameters": {"hard": "False"}}'
    model = chain_model(tmp_path / "model", "llama3_1", [None, f"{call}; {call}"])
    settings = {"tools": ["play.py:knock"], "max_tool_calling_iterations": 2, "prompts_per_step": 1}
    for line in train(
        write_episode_job(tmp_path, model, TOOLS, **settings), *ONE_PROCESS
    ).completions():
        assert [m["content"] for m in line["messages"] if m["role"] == "tool"] == [
            "knocked False"
        ] * 4


LOOK = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
FINAL = {"type": "function", "function": {"name": "final_answer"}}
# Each with the content and the calls of its answer, or the words of its refusal.
REQUESTS = [
    ({}, ("4", [])),
    ({"stream": True, "tools": [LOOK]}, ("4", [])),
    ({"stop": "or"}, ("", [])),
    ({"chat_template_kwargs": {"enable_thinking": False}, "user": "ann"}, ("4", [])),
    ({"tools": [LOOK], "tool_choice": "none"}, ("4", [])),
    ({"tools": [LOOK, FINAL], "tool_choice": "required"}, (None, ["final_answer"])),
    ({"tools": [LOOK, FINAL], "tool_choice": LOOK, "stream": True}, (None, ["look"])),
    ({"tools": [LOOK], "tool_choice": "required"}, (None, ["look"])),
    ({"tool_choice": "required"}, "there are no tools"),
    ({"tools": [LOOK], "tool_choice": FINAL}, "not among the tools"),
    ({"response_format": {"type": "json_object"}}, "response_format is supported only as"),
    ({"frequency_penalty": 0.5}, "frequency_penalty is supported only as"),
    ({"guided_regex": "4"}, "guided_regex is not supported"),
    ({"chat_template_kwargs": 3}, "chat_template_kwargs must be an object"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
    ({"messages": [{"role": "stranger", "content": "a"}]}, "its role is"),
]
ASKING = """
    import json
    import pathlib

    import openai

    HERE = pathlib.Path(__file__).parent


    def ask(client, request):
        request = {"model": "", "messages": [{"role": "user", "content": "Sum?"}]} | request
        plain = {name: request.pop(name) for name in ("model", "messages")}
        try:
            if request.pop("stream", False):
                plain["stream_options"] = {"include_usage": True}
                with client.chat.completions.stream(**plain, extra_body=request) as stream:
                    reply = stream.get_final_completion()
            else:
                reply = client.chat.completions.create(**plain, extra_body=request)
        except openai.BadRequestError as error:
            return error.body["message"]
        message = reply.choices[0].message
        return {
            "content": message.content,
            "thought": getattr(message, "reasoning_content", None),
            "calls": {c.function.name: c.function.arguments for c in message.tool_calls or []},
            "finish_reason": reply.choices[0].finish_reason,
            "usage": [reply.usage.prompt_tokens, reply.usage.completion_tokens],
        }


    def run(base_url, api_key, n, request):
        reply = ask(openai.OpenAI(base_url=base_url, api_key=api_key), json.loads(request))
        (HERE / f"reply-{n}.json").write_text(json.dumps(reply))
        return len(str(reply)) % 7
"""


@pytest.fixture(scope="module")
def reluctant(tmp_path_factory):
    """It thinks and answers, and finishes a call only once that has been begun for it."""
    rest = ['"', 'final_answer", "arguments": {"answer": "door"}}\n</tool_call>']
    named = ['", "arguments":', ' {"x": 1}}\n</tool_call>']
    folder = tmp_path_factory.mktemp("reluctant")
    return chain_model(folder, "qwen3", THINKERS["qwen3"], rest, named)


def test_an_agent_and_serve_get_the_same_reply_to_each_request(tmp_path, reluctant):
    rows = [{"prompt": "?", "n": n, "request": json.dumps(r)} for n, (r, _) in enumerate(REQUESTS)]
    start = random_adapter(reluctant, tmp_path / "start")
    settings = {"agent": {"python": "play.py:run", "processes": 1}, "lora": {"init_from": start}}
    settings |= {"rewards": None, "prompts_per_step": len(rows), "num_generations": 2}
    run = train(write_episode_job(tmp_path, reluctant, ASKING, rows, **settings), *ONE_PROCESS)
    assert run.metrics[0]["episodes/ended/failure"] == 0
    ask = runpy.run_path(tmp_path / "play.py")["ask"]
    with serving(start, tmp_path, context=2000) as client:
        served = [ask(client, request) for request, _ in REQUESTS]
    assert served == [
        json.loads((tmp_path / f"reply-{n}.json").read_text()) for n in range(len(rows))
    ]
    for reply, (_, expected) in zip(served, REQUESTS, strict=True):
        if isinstance(expected, str):
            assert expected in reply
        else:
            assert (reply["content"], [*reply["calls"]]) == expected
            assert reply["thought"].startswith("maybe 7")
            assert (reply["finish_reason"] == "tool_calls") == bool(reply["calls"])
    prompts = [reply["usage"][0] for reply in served[:5]]
    assert prompts[4] == prompts[0] < prompts[3] < prompts[1]


def test_smolagents_gets_the_call_that_it_requires_and_only_drawn_tokens_are_trained(
    tmp_path, reluctant
):
    code = """
        import smolagents

        def run(base_url, api_key, prompt):
            model = smolagents.OpenAIServerModel("policy", api_base=base_url, api_key=api_key)
            tools = [smolagents.UserInputTool()]
            agent = smolagents.ToolCallingAgent(tools, model, max_steps=1, verbosity_level=-1)
            return float(agent.run(prompt[0]["content"]) == "door")
    """
    settings = {"agent": {"python": "play.py:run", "processes": 1}, "rewards": None}
    settings |= {"prompts_per_step": 1, "num_generations": 2, "max_prompt_length": 7000}
    run = train(write_episode_job(tmp_path, reluctant, code, **settings), *ONE_PROCESS)
    tokenizer, lines = transformers.AutoTokenizer.from_pretrained(reluctant), run.completions()
    assert [line["reward"] for line in episodes_of(lines)] == [1, 1]
    assert {tokenizer.decode(turn) for line in lines for turn in turns_of(line)} == {
        "<think>\nmaybe 7 or 12\n</think>\n\n4<|im_end|>",
        'final_answer", "arguments": {"answer": "door"}}\n</tool_call>',
    }
    assert '</think>\n\n<tool_call>\n{"name": "final' in tokenizer.decode(
        lines[1]["completion_ids"]
    )
    with serving(run.folder, tmp_path, context=7000) as client:
        model = smolagents.OpenAIServerModel(
            "out", api_base=str(client.base_url), api_key=client.api_key
        )
        tools = [smolagents.UserInputTool()]
        agent = smolagents.ToolCallingAgent(tools, model, max_steps=1, verbosity_level=-1)
        assert agent.run("?") == "door"


def test_a_model_that_rambles_to_the_limit_still_gives_the_required_call(tmp_path):
    chains = [[None, "on ", "on ", None], ['", "arguments":', " {}}\n</tool_call>"]]
    model = chain_model(tmp_path / "model", "qwen2_5", *chains)
    request = {"messages": ROWS[0]["prompt"], "tools": [LOOK], "tool_choice": "required"}
    with serving(random_adapter(model, tmp_path / "adapter"), tmp_path, context=2000) as client:
        reply = client.chat.completions.create(model="", max_tokens=60, **request)
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["look"]
    assert reply.usage.completion_tokens < 60


def test_the_gradient_of_turns_with_a_required_call_is_pefts(tmp_path, caller):
    code = ASKING.replace("json.loads(request)", repr({"tools": [LOOK], "tool_choice": "required"}))
    start = random_adapter(caller(), tmp_path / "start")
    settings = {"agent": {"python": "play.py:run", "processes": 1}, "lora": {"init_from": start}}
    rows = [row | {"request": ""} for row in ROWS]
    job = write_episode_job(tmp_path, caller(), code, rows, **settings, **KEEP_GRADIENT)
    run = train(job, *ONE_PROCESS)
    assert {line["branch"] for line in run.completions()} == {0, 1}
    theirs = policy_gradient(Policy(caller(), start), run.completions())
    assert relative_error(saved_gradient(run.checkpoint(1)), theirs) < 1e-4
