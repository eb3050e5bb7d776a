"""Writes a script's rows as a file that a job can read."""

import base64
import datetime
import decimal
import enum
import io
import itertools
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cohort._trainer.inputs import Inputs


def _as_json(cell: Any) -> Any:
    """Dates and decimals become the text that a job makes of them in a Dataset."""
    if hasattr(cell, "getbands"):  # An image of Pillow's.
        file = io.BytesIO()
        (cell.convert("RGB") if cell.mode == "CMYK" else cell).save(file, "PNG")
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    if type(cell).__name__ in ("NAType", "NaTType"):  # Missing, in pandas.
        return None
    if type(cell).__name__ == "datetime64":  # In nanoseconds, tolist gives a number.
        return cell.astype("datetime64[us]").tolist()
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    if isinstance(cell, datetime.date | datetime.time | decimal.Decimal | uuid.UUID | os.PathLike):
        return str(cell)
    if isinstance(cell, enum.Enum):
        return cell.value
    if isinstance(cell, Mapping):
        return dict(cell)
    if hasattr(cell, "tolist"):
        return cell.tolist()
    raise TypeError(f"it holds a {type(cell).__name__}")


def _line(index: int, row: Any) -> str:
    try:
        return json.dumps(row, default=_as_json) + "\n"
    except (TypeError, ValueError) as error:
        place, cause = f"row {index}", error
    for name, cell in row.items() if isinstance(row, Mapping) else ():
        try:
            json.dumps(cell, default=_as_json)
        except (TypeError, ValueError):
            place = f"the column {name!r} of {place}"
            break
    raise ValueError(f"{place} cannot be written to a file: {cause}. Give text, numbers or lists.")


def has_images(rows: Any) -> bool:
    columns = rows[0] if isinstance(rows, list) and rows else getattr(rows, "features", None)
    return not {"image", "images"}.isdisjoint(columns or ())


def write(inputs: Inputs, rows: Any, most: int | None) -> str:
    """Takes a path, a Dataset or any iterable. Of one without a length, it takes `most`."""
    if isinstance(rows, str | os.PathLike):
        return os.path.abspath(rows) if os.path.exists(rows) else os.fspath(rows)
    if isinstance(rows, Mapping):
        raise ValueError(f"the dataset has the splits {', '.join(rows)}. Give one of them.")
    if hasattr(rows, "save_to_disk") and rows.format["type"] != "custom":
        return str(inputs.keep("rows", lambda folder: rows.save_to_disk(str(folder))))
    taken: Iterable[Any] = rows if hasattr(rows, "__len__") else itertools.islice(rows, most)

    def write_lines(folder: Path) -> None:
        with (folder / "rows.jsonl").open("w") as file:
            file.writelines(itertools.starmap(_line, enumerate(taken)))

    return str(inputs.keep("rows", write_lines) / "rows.jsonl")
