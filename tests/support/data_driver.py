"""Calls the readers, the image decoders and the prompt builder, through tests/data's driver."""

import io
import itertools
import json
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from support.paths import BUILD


class DataDriver:
    """One process. A refusal is a dictionary with the keys "error" and "code"."""

    def __init__(self, scratch):
        self._outputs = (str(scratch / f"pixels-{index}") for index in itertools.count())
        self._process = subprocess.Popen(
            [BUILD / "test/data_driver"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.__exit__(*exception)

    def ask(self, do, **request):
        request = {"do": do, "out": next(self._outputs), **request}
        self._process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        assert line, f"the driver ended with {self._process.wait()} on {request}"
        return json.loads(line)

    def rows(self, *paths, **options):
        answer = self.ask("rows", paths=paths, **options)
        return answer.get("rows", answer)

    def prompts(self, model, path, dataset=None, request=None, **job):
        job = {"model": model, "dataset": {"path": [path], **(dataset or {})}, **job}
        answer = self.ask("prompts", job=job, **(request or {}))
        return answer.get("prompts", answer)


def pixels(image):
    """Returns, as [height, width, 3], a picture that the driver saved. It may be asked for once."""
    assert "error" not in image, image
    values = np.fromfile(image["rgb"], np.uint8)
    Path(image["rgb"]).unlink()
    return values.reshape(image["height"], image["width"], 3)


def pillow_picture(file):
    """Pillow's decoding: upright, with 16-bit greys scaled and alpha blended onto white."""
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode.startswith("I;16"):
        grey = np.asarray(image)
        hidden = grey == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(hidden, 255, grey >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def noise(width, height, mode="RGB", seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    return Image.fromarray(values).convert(mode)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
