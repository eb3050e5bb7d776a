"""A task that a tiny model with random weights learns: to begin with a letter or a space."""

from support.training import write_job


def write_learnable_job(folder, model, **settings):
    # Timing decides which policy a stale step samples from, so no two runs are alike. They differ
    # most while the reward climbs, and by step 60 they have all levelled off at 0.92 ± 0.04.
    return write_job(
        folder,
        model,
        rewards=[{"builtin": "regex", "pattern": "^[a-z ]"}],
        max_completion_length=2,
        num_generations=16,
        learning_rate=0.01,
        max_steps=60,
        eval={"path": "rows.jsonl", "num_generations": 8},
        **settings,
    )


def assert_learned(run):
    first, last = run.evaluations[0]["reward"], run.evaluations[-1]["reward"]
    assert last > first + 0.45
