"""What a script does to an output folder."""

import fcntl
import itertools
import json
import shutil
import tempfile
import weakref
from pathlib import Path

from cohort._trainer import program
from cohort._trainer.settings import Settings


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
        program.run("export", run, self.folder, quiet=True)

    def export(self, destination: Path, merge: bool, base_name: str | None = None) -> None:
        """Like save_pretrained, it replaces files of the same names. A README.md stays."""
        destination.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination, prefix=".") as scratch:
            program.run("export", self.folder, scratch, *(["--merge"] if merge else []))
            if base_name is not None:
                _name_base(Path(scratch), base_name)
            if (destination / "README.md").exists():
                Path(scratch, "README.md").unlink()
            mode = destination.stat().st_mode
            shutil.copytree(scratch, destination, copy_function=shutil.move, dirs_exist_ok=True)
            destination.chmod(mode)


def _name_base(adapter: Path, name: str) -> None:
    """For PEFT and for readers. cohort.json still names the copy, whose checksum it has."""
    file, card = adapter / "adapter_config.json", adapter / "README.md"
    config = json.loads(file.read_text())
    copy = Path(config["base_model_name_or_path"])
    file.write_text(json.dumps(config | {"base_model_name_or_path": name}, indent=2))
    shown = Path(name).name if Path(name).is_absolute() else name
    card.write_bytes(card.read_bytes().replace(copy.name.encode(), shown.encode()))
