"""Keeps what a trainer chose by itself for a stored run from stopping that run."""

import contextlib
import json
import warnings
from pathlib import Path

from cohort._trainer import output
from cohort._trainer.settings import Settings

_FORMAT = 3  # Of the first release that derives settings from a script as this one does.


def _state(checkpoint: Path) -> Settings:
    """Empty if it cannot be read. The program says what is wrong with a checkpoint."""
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((checkpoint / "state.json").read_bytes()))
    return {}


def _keep_earlier(job: Settings, stored: Settings, earlier: Settings) -> list[str]:
    """Returns what it has changed in the job."""
    kept = []
    if "target_modules" in earlier:  # Nothing lets an adapter change its shape.
        job["lora"] = job["lora"] | {"target_modules": earlier["target_modules"]}
        kept.append(f"lora.target_modules={earlier['target_modules']!r}")
    for name, value in earlier.items():
        if name == "target_modules" or name in job.get("allow_changes", []):
            continue
        was = stored.get(name, False)
        value = was if value is ... and name in stored else value
        if was in (value, str(value)) and job.get(name) != value:  # A seed is stored as text.
            job[name] = value
            kept.append(f"{name}={value!r}")
    return kept


def as_stored(job: Settings, folder: Path, earlier: Settings) -> Settings:
    """The job that goes on with the run in the folder.

    `earlier` has what earlier releases derived from this script, where this one may differ. In it,
    `...` stands for whatever the run has.
    """
    if (checkpoint := output.newest_checkpoint(folder)) is None:
        return job
    job, state = dict(job), _state(checkpoint)
    stored = state.get("job", {})
    if isinstance(job.get("allow_changes"), str):
        job["allow_changes"] = [job["allow_changes"]]
    # The run's later checkpoints have this release's format.
    mark = checkpoint.with_name(".keeps_earlier_settings")
    is_earlier = state.get("format_version", 1) < _FORMAT or mark.exists()
    if stored and is_earlier and (kept := _keep_earlier(job, stored, earlier)):
        mark.touch()
        warnings.warn(
            f"an earlier release began the run in {folder}, so it goes on with {', '.join(kept)}."
            " A new run of this script would differ.",
            stacklevel=3,
        )
    # Code that lies in the output folder has no fingerprint to compare.
    for name in ("environment", "tools", "rewards"):
        if "/inputs/code-" in json.dumps(stored.get(name)):
            job["allow_changes"] = [name, *job.get("allow_changes", [])]
    return job
