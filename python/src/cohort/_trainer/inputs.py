"""Writes the objects of a script as files that a job can name."""

import base64
import hashlib
import io
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

_LOADER = """\
import pickle, sys
from pathlib import Path

sys.path[:0] = {search_path!r}
# The file's SHA-256 is {digest}.
globals().update(pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes()))
"""


def _as_json(cell: Any) -> Any:
    if hasattr(cell, "getbands"):  # An image of Pillow's.
        file = io.BytesIO()
        (cell.convert("RGB") if cell.mode == "CMYK" else cell).save(file, "PNG")
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    if hasattr(cell, "tolist"):
        return cell.tolist()
    raise TypeError(f"a row holds a {type(cell).__name__}, which cannot be written to a file")


class Inputs:
    """Each input is named by its content, so that no run's inputs change under it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, kind: str, write: Callable[[Path], object]) -> Path:
        """Returns the folder with what `write` puts in the one that it is given."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=".") as scratch:
            made = Path(scratch) / kind
            made.mkdir()
            write(made)
            digest = hashlib.sha256()
            for path in sorted(filter(Path.is_file, made.rglob("*"))):
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
            kept = self._folder / f"{kind}-{digest.hexdigest()[:16]}"
            return kept if kept.exists() else made.rename(kept)

    def rows(self, rows: Any, most: int | None) -> str:
        """Takes a path, a Dataset or any iterable. Of one without a length, it takes `most`."""
        if isinstance(rows, str | os.PathLike):
            return os.path.abspath(rows) if os.path.exists(rows) else os.fspath(rows)
        if isinstance(rows, Mapping):
            raise ValueError(f"the dataset has the splits {', '.join(rows)}. Give one of them.")
        if hasattr(rows, "save_to_disk") and rows.format["type"] != "custom":
            return str(self.keep("rows", lambda folder: rows.save_to_disk(str(folder))))
        taken: Iterable[Any] = rows if hasattr(rows, "__len__") else itertools.islice(rows, most)

        def write(folder: Path) -> None:
            with (folder / "rows.jsonl").open("w") as file:
                file.writelines(json.dumps(row, default=_as_json) + "\n" for row in taken)

        return str(self.keep("rows", write) / "rows.jsonl")

    def code(self, objects: Mapping[str, Any]) -> Path:
        """A Python file that has the objects under their names. They share their globals."""
        try:
            pickled = cloudpickle.dumps(dict(objects))
        except Exception as error:
            raise ValueError(
                "rewards, tools and environments run in other processes, but one of them refers to"
                f" something that cannot be copied there ({error}). Make that object inside the"
                " function, or move the function to a module."
            ) from error
        search_path = [os.path.abspath(folder) for folder in sys.path]
        loader = _LOADER.format(search_path=search_path, digest=hashlib.sha256(pickled).hexdigest())

        def write(folder: Path) -> None:
            (folder / "script_objects.pickle").write_bytes(pickled)
            (folder / "script_objects.py").write_text(loader)

        return self.keep("code", write) / "script_objects.py"
