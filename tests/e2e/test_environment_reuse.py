"""Environments are made once, reset often, and closed."""

import itertools

import pytest
import transformers
from support.episodes import ROWS, write_episode_job
from support.training import ONE_PROCESS, train

SESSION = """
    import pathlib
    import threading


    def note(event):
        with open(pathlib.Path(__file__).parent / "sessions", "a") as file:
            print(event, file=file)


    class Session:
        def __init__(self):
            self._thread = threading.get_ident()
            note("open")

        @property
        def room(self):
            raise RuntimeError("there has been no reset")

        def reset(self, n, **row):
            assert threading.get_ident() == self._thread
            assert n != BROKEN
            return f"Room {n}."

        def look(self, x: int) -> str:
            '''Looks.

            Args:
                x: Where.
            '''
            return "a door"

        def get_reward(self):
            return 1

        CLOSER(self):
            note("close")
"""


def play(folder, model, closer="def close", broken=None, rows=ROWS, processes=1, **settings):
    code = SESSION.replace("CLOSER", closer).replace("BROKEN", str(broken))
    environment = {"python": "play.py:Session", "processes": processes}
    settings |= {"environment": environment, "max_tool_calling_iterations": 1, "rewards": None}
    return train(write_episode_job(folder, model, code, rows, **settings), *ONE_PROCESS)


def sessions(folder):
    """How many were opened, the most that were open at once, and how many were left open."""
    events = (folder / "sessions").read_text().split()
    counts = [*itertools.accumulate(1 if event == "open" else -1 for event in events)]
    return events.count("open"), max(counts), counts[-1]


@pytest.mark.parametrize(
    "closer", ["def close", "async def _close", "def __del__"], ids=["close", "async", "del"]
)
def test_eight_sessions_serve_every_step_and_are_closed(tmp_path, caller, closer):
    run = play(tmp_path, caller(), closer, prompts_per_step=2, max_steps=3, max_staleness=None)
    assert [line["reward"] for line in run.completions()] == [1] * 24
    assert sessions(tmp_path) == (8, 8, 0)


def test_several_processes_hold_no_more_sessions_than_a_step_needs(tmp_path, caller):
    sizes = {"prompts_per_step": 10, "num_generations": 2, "max_steps": 8}
    run = play(tmp_path, caller(), processes=3, **sizes)
    assert {line["reward"] for line in run.completions()} == {1}
    opened, most, left = sessions(tmp_path)
    assert 20 < opened <= 40
    assert (most, left) == (20, 0)


def test_an_environment_whose_episode_failed_is_closed_and_not_used_again(tmp_path, caller):
    run = play(tmp_path, caller(), broken=1, max_steps=2, num_generations=2)
    assert {line["reward"] for line in run.completions() if line["row"] != 1} == {1}
    opened, most, left = sessions(tmp_path)
    assert opened > 8 >= most
    assert left == 0


def test_a_reset_fills_an_empty_user_message(tmp_path, caller):
    rows = [{"prompt": [{"role": "user", "content": ""}], "n": n} for n in range(4)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(caller())
    for line in play(tmp_path, caller(), rows=rows).completions():
        assert f"user\nRoom {line['row']}.<|im_end|>" in tokenizer.decode(line["prompt_ids"])
