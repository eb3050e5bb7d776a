"""What a script does to an output folder."""

import fcntl
import itertools
import json
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from cohort._trainer import program
from cohort._trainer.settings import Settings


def newest_checkpoint(folder: Path) -> Path | None:
    found = (path for path in folder.glob("checkpoints/step-*") if path.name[5:].isdigit())
    return max(found, key=lambda path: int(path.name[5:]), default=None)


def set_earlier_run_aside(folder: Path) -> Path | None:
    """TRL starts afresh unless it is told to resume. Returns where the earlier run now is."""
    listing = folder / ".cohort.json"
    if not listing.exists():
        return None
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another job is using {folder}. Choose another output_dir.") from None
        names = [name for name in json.loads(listing.read_text())["entries"] if "/" not in name]
        if "checkpoints" not in names:
            return None
        places = (folder / f"earlier-{number}" for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.mkdir()
        for path in filter(Path.exists, [*(folder / name for name in names), listing]):
            path.rename(aside / path.name)
        return aside


class Trained:
    """A run's adapter, kept apart from its output folder, which a later run may take over.

    `start` has the job's settings for the weights that the run began with.
    """

    def __init__(self, run: Path, start: Settings) -> None:
        self.run, self.start = run, start
        self.folder = Path(tempfile.mkdtemp(prefix="cohort-adapter-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        # The run has just checked its base, which a second check would read whole.
        program.run("export", run, self.folder, "--allow-other-base", quiet=True)

    def export(
        self, destination: Path, merge: bool, amend: Callable[[Path], None] = lambda folder: None
    ) -> None:
        """Like save_pretrained, it replaces files of the same names. A README.md stays.

        Merged weights have 16 bits, and the program says how much of the update that loses.
        """
        destination.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination, prefix=".") as scratch:
            flags = ["--merge", "--dtype=bfloat16"] if merge else []
            program.run("export", self.folder, scratch, *flags)
            amend(Path(scratch))
            if (destination / "README.md").exists():
                Path(scratch, "README.md").unlink()
            mode = destination.stat().st_mode
            shutil.copytree(scratch, destination, copy_function=shutil.move, dirs_exist_ok=True)
            destination.chmod(mode)
