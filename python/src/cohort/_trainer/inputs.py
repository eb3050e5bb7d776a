"""Writes the objects of a script as files that a job can name, and that no other account reads."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path


@functools.cache
def _until_exit() -> Path:
    folder = tempfile.mkdtemp(prefix="cohort-inputs-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _private_root(output_dir: Path) -> Path:
    """Of this machine alone, since another that shares the cache has other output folders."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    inputs = Path(os.environ.get("COHORT_CACHE_DIR") or Path(caches, "cohort"), "inputs").resolve()
    if not inputs.is_relative_to(output_dir.resolve()):
        with contextlib.suppress(OSError):  # A container's user may have no home.
            inputs.mkdir(0o700, parents=True, exist_ok=True)
            inputs.chmod(0o700)
            (root := inputs / socket.gethostname()).mkdir(exist_ok=True)
            return root
    return _until_exit()


def _private_folder(output_dir: Path) -> Path:
    """It lasts as long as the output folder that it links to. Those that have outlasted one go."""
    root = _private_root(output_dir)
    for link in [folder / "output_dir" for folder in root.iterdir()]:
        if os.path.islink(link) and not os.path.exists(link):
            shutil.rmtree(link.parent, ignore_errors=True)
    output_dir.mkdir(parents=True, exist_ok=True)
    folder = root / hashlib.sha256(bytes(output_dir)).hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    with contextlib.suppress(OSError):
        (folder / "output_dir").symlink_to(output_dir)
    return folder


def _keep(parent: Path, kind: str, write: Callable[[Path], object]) -> Path:
    with tempfile.TemporaryDirectory(dir=parent, prefix=".") as scratch:
        made = Path(scratch) / kind
        made.mkdir(0o700)
        write(made)
        digest = hashlib.sha256()
        for path in sorted(filter(Path.is_file, made.rglob("*"))):
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                path.chmod(0o600)
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        kept = parent / f"{kind}-{digest.hexdigest()[:16]}"
        return kept if kept.exists() else made.rename(kept)


class Inputs:
    """Each input is named by its content, so that no run's inputs change under it.

    Both methods return a folder with what `write` puts in the one that it is given.
    """

    def __init__(self, output_dir: Path) -> None:
        self._output_dir = output_dir

    def keep(self, kind: str, write: Callable[[Path], object]) -> Path:
        """Outside the output folder, which may be shared. Code may hold a key in its globals."""
        return _keep(_private_folder(self._output_dir), kind, write)

    def keep_weights(self, kind: str, write: Callable[[Path], object]) -> Path:
        """In the output folder, since what is trained may be of no use without them."""
        (folder := self._output_dir / "inputs").mkdir(0o700, parents=True, exist_ok=True)
        return _keep(folder, kind, write)
