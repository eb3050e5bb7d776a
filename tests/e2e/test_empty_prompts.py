"""An environment may be all of its rows' prompt."""

import json

from support.answers import chat
from support.training import ONE_PROCESS, train, write_job

GAME = """
import json, pathlib

class Game:
    def reset(self, n, **row):
        return f"Room {n}."

def noted(prompts, completions, **row):
    with open(pathlib.Path(__file__).parent / "seen.jsonl", "a") as file:
        for prompt in prompts:
            print(json.dumps(prompt), file=file)
    return list(range(len(completions)))
"""


def test_reset_fills_an_empty_user_message(tmp_path, caller):
    (tmp_path / "game.py").write_text(GAME)
    rows = [{"prompt": chat(""), "n": n} for n in range(4)]
    settings = {"environment": {"python": "game.py:Game"}, "rewards": [{"python": "game.py:noted"}]}
    run = train(write_job(tmp_path, caller(), rows, max_steps=1, **settings), *ONE_PROCESS)
    assert len(run.metrics) == 1
    seen = [json.loads(line) for line in (tmp_path / "seen.jsonl").read_text().splitlines()]
    assert all(chat(f"Room {n}.") in seen for n in range(4))
