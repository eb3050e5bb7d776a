"""The reward functions that TRL ships give through Cohort what a direct call gives."""

import json
import subprocess
import sys

from support.reward_servers import python_environment

# Run as a program, it calls each reward directly.
REWARDS = """\
from trl.rewards import *

cosine = get_cosine_scaled_reward(max_len=12)
repetition = get_repetition_penalty_reward(ngram_size=2)
overlong = get_soft_overlong_punishment(max_completion_len=12, soft_punish_cache=8)

if __name__ == "__main__":
    import json, sys, trl.rewards

    call = json.load(sys.stdin)
    plain = [n for n in trl.rewards.__all__ if n.endswith("_reward") and "get_" not in n]
    targets = [f"trl.rewards:{name}" for name in plain]
    targets += ["made.py:cosine", "made.py:repetition", "made.py:overlong"]
    print(json.dumps({target: globals()[target.split(":")[1]](**call) for target in targets}))
"""
SOLUTIONS = [r"$\frac{1}{2}$", "$x^2 + 1$", "no formula"]
TEXTS = [
    r"<think>Half.</think> It is \boxed{0.5}",
    r"\boxed{1 + x^2}",
    "<think>\nHm.\n</think>\n" + r"\boxed{x^2+1}",
    r"<think>\boxed{\frac12}",
    "<think><think></think> é",
    "",
]
IDS = [[1, 2, 3], [4] * 12, [1, 2, 1, 2, 7], [5, 6] * 5, [8] * 13, [2]]


def test_every_reward_of_trl_works_unchanged(write_job, score, tmp_path):
    prompt = [{"role": "user", "content": "Solve it."}]
    rows = [{"prompt": prompt, "solution": solution} for solution in SOLUTIONS]
    saved = [
        {"row": row, "text": text, "completion_ids": ids}
        for row in range(len(rows))
        for text, ids in zip(TEXTS, IDS, strict=True)
    ]
    call = {
        "prompts": [prompt] * len(saved),
        "completions": [[{"role": "assistant", "content": line["text"]}] for line in saved],
        "completion_ids": [line["completion_ids"] for line in saved],
        "solution": [SOLUTIONS[line["row"]] for line in saved],
    }
    (tmp_path / "made.py").write_text(REWARDS)
    # Seven processes import SymPy, and only the first need compile it.
    cache = {"PYTHONPYCACHEPREFIX": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.check_output(
        [sys.executable, tmp_path / "made.py"],
        input=json.dumps(call).encode(),
        env=python_environment(**cache),
    )
    direct = {target.split(":")[1]: scores for target, scores in json.loads(output).items()}
    assert len(direct) == 6
    assert all(len(set(scores)) > 1 for scores in direct.values())

    rewards = [{"python": target, "processes": 1} for target in json.loads(output)]
    rewards += [{"builtin": "think_format"}, {"builtin": "length_penalty", "soft_punish_cache": 8}]
    direct |= {"think_format": direct["think_format_reward"], "length_penalty": direct["overlong"]}
    lines = score(write_job(rewards, rows, max_completion_length=12), saved, **cache).lines
    assert {name: [line["rewards"][name] for line in lines] for name in direct} == direct
