"""Tells whether a script's model still has the weights that its name stands for."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cohort._trainer import models


@contextlib.contextmanager
def _files_by_tensor(folder: Path) -> Iterator[dict[str, Any]]:
    from safetensors import safe_open

    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(p, "pt")) for p in folder.glob("*.safetensors")]
        yield {name: file for file in files for name in file.keys()}  # noqa: SIM118


def _as_loaded(stored: Any, like: Any, model: Any) -> Any:
    if like.is_floating_point() or not stored.is_floating_point():
        return stored.to(like.dtype)
    from bitsandbytes.functional import quantize_4bit

    state = next(p.quant_state for p in model.parameters() if hasattr(p, "quant_state"))
    return quantize_4bit(stored.to(model.device, state.dtype), quant_type=state.quant_type)[0].cpu()


def name_if_unchanged(model: Any, copy: Path) -> str | None:
    """`copy` holds the model as it was trained. With another base, an adapter would be wrong."""
    from huggingface_hub import try_to_load_from_cache

    name = model.name_or_path
    if not os.path.isdir(folder := name):
        commit = getattr(model.config, "_commit_hash", None)
        config = commit and try_to_load_from_cache(name, "config.json", revision=commit)
        if not isinstance(config, str):
            return None
        folder = os.path.dirname(config)
    with _files_by_tensor(copy) as ours, _files_by_tensor(Path(folder)) as theirs:
        for key, file in ours.items():
            if key in theirs:
                held = file.get_tensor(key)
                if not _as_loaded(theirs[key].get_tensor(key), held, model).equal(held):
                    return None
            elif ".weight." not in key:  # Those are the scales of a quantised matrix.
                return None
        return models.name_model(name) if ours else None


def name_base(adapter: Path, name: str) -> None:
    """For PEFT and for readers. cohort.json still names the copy, whose checksum it has."""
    file, card = adapter / "adapter_config.json", adapter / "README.md"
    config = json.loads(file.read_text())
    copy = Path(config["base_model_name_or_path"])
    file.write_text(json.dumps(config | {"base_model_name_or_path": name}, indent=2))
    shown = Path(name).name if Path(name).is_absolute() else name
    card.write_bytes(card.read_bytes().replace(copy.name.encode(), shown.encode()))
