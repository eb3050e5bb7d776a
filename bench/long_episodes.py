"""How an episode's time grows with its turns, for `episodes.py --turns`.

The model is tiny, and calls a tool in every turn. This file is also the tool and the agent.
"""

import json
import statistics
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

from from_tests import support
from run_job import train

CALL = '<tool_call>\n{"name": "read", "arguments": {"page": 1}}\n</tool_call>'
STEPS = 5


def read(page: int) -> str:
    """Reads a page.

    Args:
        page: Its number.
    """
    return f"Page {page} is blank."


def agent(base_url: str, api_key: str, prompt: list[Any]) -> float:
    tools = [{"type": "function", "function": {"name": "read"}}]
    while True:
        body = json.dumps({"messages": prompt, "tools": tools}).encode()
        headers = {"Authorization": f"Bearer {api_key}"}
        request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
        with urllib.request.urlopen(request) as reply:
            answer = json.load(reply)["choices"][0]["message"]
        if not answer.get("tool_calls"):
            return 0
        prompt = [*prompt, answer, {"role": "tool", "content": read(1)}]


def seconds(cohort: Path, model: Path, kind: str, turns: int, flags: list[str]) -> float:
    """The median time that a group of two episodes takes to play."""
    here = Path(__file__).resolve()
    players: dict[str, dict[str, Any]] = {
        "tools": {"tools": [f"{here}:read"], "rewards": [{"builtin": "random"}]},
        "agent": {"agent": {"python": f"{here}:agent"}},
    }
    job = {
        "model": str(model),
        "dataset": {"path": "rows.jsonl"},
        "max_steps": STEPS,
        "prompts_per_step": 1,
        "num_generations": 2,
        "max_tool_calling_iterations": turns - 1,
        "max_prompt_length": 1024,
        "max_completion_length": 75 * turns,
        "max_staleness": 0,
        **players[kind],
    }
    row = {"prompt": [{"role": "user", "content": "Read the book."}]}
    steps, log = train(cohort, job, {"rows.jsonl": json.dumps(row)}, "--workers=0", *flags)
    if any(step["episodes/turns"] != turns for step in steps):
        raise SystemExit(f"the episodes had {steps[0]['episodes/turns']} turns\n{log}")
    return float(statistics.median(step["time/rollout"] for step in steps))


def compare(cohort: Path, turns: list[int], flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = support("chains").chain_model(Path(folder), "qwen3", [None, CALL])
        for kind in ("tools", "agent"):
            few, many = (seconds(cohort, model, kind, count, flags) for count in turns)
            print(
                f"{kind}: {few:.3f} s for {turns[0]} turns, and {many:.3f} s for {turns[1]}: "
                f"{many / few:.1f} times as long",
                flush=True,
            )
