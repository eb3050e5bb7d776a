"""Decoding, measuring and resizing images, against Pillow and torchvision."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.data_driver import encoded, noise, pillow_picture, pixels
from support.paths import shared
from torchvision.transforms.v2 import functional as tv

ORIENTATION = 0x112
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")


@pytest.fixture
def decode(driver, tmp_path):
    def ask(file, **options):
        path = tmp_path / "picture.txt"  # The content tells the format.
        path.write_bytes(file)
        return driver.ask("image", path=path, **options)

    return ask


def assert_decodes_as(answer, expected, name=""):
    np.testing.assert_array_equal(pixels(answer), np.asarray(expected), name)
    assert answer["measured"] == list(expected.size), name
    assert answer["verified"], name


def assert_refused_from_header(answer, words):
    assert answer["code"] == "INVALID_ARGUMENT"
    assert words in answer["error"]
    assert answer["measured"]["error"] == answer["error"]


@pytest.mark.parametrize(
    ("folder", "count"),
    [("images/exif", 8), ("images/pngsuite", 161), ("images/formats", 11), ("documents", 3)],
)
def test_public_images_decode_as_in_pillow(driver, folder, count):
    paths = [p for p in shared(f"data/{folder}").iterdir() if p.suffix not in (".json", ".txt")]
    assert len(paths) == count
    for path in paths:
        answer = driver.ask("image", path=path)
        if path.name == "multipage.tiff":
            assert_refused_from_header(answer, "the TIFF file is multi-page")
        else:
            assert_decodes_as(answer, pillow_picture(path), path.name)


@pytest.mark.parametrize(
    ("format", "modes", "options"),
    [
        ("JPEG", "L RGB CMYK", {}),
        ("JPEG", "L RGB", {"progressive": True, "subsampling": 0}),
        ("PNG", "1 L LA P RGB RGBA", {}),
        ("PNG", "L P", {"transparency": 3}),
        ("WEBP", "RGB RGBA", {}),
        ("WEBP", "RGB RGBA", {"lossless": True}),
        ("TIFF", "1 L LA P RGB RGBA CMYK", {}),
        ("TIFF", "L RGB", {"big_tiff": True}),
        ("TIFF", "1", {"compression": "group3"}),
        ("TIFF", "1", {"compression": "group4"}),
        ("TIFF", "L RGB", {"compression": "jpeg"}),
        ("TIFF", "L RGBA", {"compression": "tiff_lzw"}),
        ("BMP", "1 L P RGB RGBA", {}),
        ("GIF", "1 L P", {"interlace": False}),
        ("GIF", "P", {"interlace": True, "transparency": 3}),
    ],
)
def test_each_format_and_mode_decodes_as_in_pillow(decode, format, modes, options):
    for mode in modes.split():
        image = Image.frombytes("CMYK", (37, 29), noise(37, 29, "RGBA").tobytes())
        file = encoded(image if mode == "CMYK" else noise(37, 29, mode), format, **options)
        assert_decodes_as(decode(file), pillow_picture(io.BytesIO(file)), mode)


def bitmap(bits, compression, data, table=b"", height=2):
    info = struct.pack("<IiiHHII16x", 40, 4, height, 1, bits, compression, len(data))
    start = 14 + len(info) + len(table)
    return b"BM" + struct.pack("<I4xI", start + len(data), start) + info + table + data


def test_bitmaps_that_pillow_reads_but_cannot_write(decode):
    table = random.Random(0).randbytes
    for name, file in {
        "RLE8": bitmap(8, 1, bytes([4, 9, 0, 0, 0, 4, 1, 2, 3, 4, 0, 1]), table(1024)),
        "RLE4": bitmap(4, 2, bytes([4, 0x3A, 0, 0, 0, 4, 0x12, 0x34, 0, 1]), table(64)),
        "555": bitmap(16, 0, table(16)),
        "565": bitmap(16, 3, table(16), struct.pack("<3I", 0xF800, 0x7E0, 0x1F)),
        "top down": bitmap(24, 0, table(24), height=-2),
    }.items():
        assert_decodes_as(decode(file), pillow_picture(io.BytesIO(file)), name)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_comes_out_upright(decode, format):
    for code in range(1, 9):
        exif = Image.Exif()
        exif[ORIENTATION] = code
        file = encoded(noise(75, 20), format, exif=exif)
        answer = decode(file)
        assert answer["measured"] == ([20, 75] if code >= 5 else [75, 20])
        assert_decodes_as(answer, pillow_picture(io.BytesIO(file)), str(code))


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "GIF"])
def test_black_text_on_a_transparent_background_stays_readable(decode, format):
    image = Image.new("RGBA", (40, 20), (0, 0, 0, 0))
    ImageDraw.Draw(image).rectangle((5, 5, 9, 9), fill="black")
    expected = np.full((20, 40, 3), 255)
    expected[5:10, 5:10] = 0
    np.testing.assert_array_equal(pixels(decode(encoded(image, format, lossless=True))), expected)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_values_are_scaled_and_not_clipped(decode, format):
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    answer = decode(encoded(Image.fromarray(levels * 257), format))
    np.testing.assert_array_equal(pixels(answer)[..., 1], levels)


def test_resizing_gives_the_same_bytes_as_torchvision(decode):
    draw = random.Random(0).randint
    sizes = [((1, 1), (64, 64)), ((1200, 800), (1216, 800)), ((900, 700), (32, 32))]
    sizes += [((draw(1, 150), draw(1, 150)), (draw(1, 150), draw(1, 150))) for _ in range(40)]
    for before, after in sizes:
        image = noise(*before)
        resized = pixels(decode(encoded(image, "BMP"), resize=after))
        expected = tv.resize(tv.pil_to_tensor(image), after[::-1], tv.InterpolationMode.BICUBIC)
        np.testing.assert_array_equal(resized, expected.permute(1, 2, 0))


@pytest.mark.parametrize("format", FORMATS)
def test_half_a_file_is_found_from_its_header(decode, format):
    file = encoded(noise(64, 64), format)
    assert_refused_from_header(decode(file[: len(file) // 2]), "is cut short")


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "GIF"])
def test_several_pages_or_frames_are_refused(decode, format):
    file = encoded(noise(8, 8), format, save_all=True, append_images=[noise(8, 8, seed=1)])
    assert_refused_from_header(decode(file), "multi-page or animated")


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "the file is empty"),
        (b"%PDF-1.7\n", "a PDF document"),
        (b"\0\0\0\x18ftypheic", "a HEIC image"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        (b"hello", "not JPEG, PNG, WebP, TIFF, BMP or GIF"),
    ],
)
def test_other_files_are_refused_by_name(decode, file, words):
    assert_refused_from_header(decode(file), words)


def test_too_many_pixels_are_refused_before_any_are_allocated(decode):
    png, jpeg, gif = (bytearray(encoded(noise(8, 8), name)) for name in ("PNG", "JPEG", "GIF"))
    struct.pack_into(">II", png, 16, 60_000, 60_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    struct.pack_into("<HH", gif, 6, 60_000, 60_000)
    bmp = bytearray(bitmap(8, 1, bytes([0, 1]), bytes(1024), height=60_000))
    struct.pack_into("<i", bmp, 18, 60_000)
    for file in (png, jpeg, gif, bmp):
        answer = decode(file)
        assert_refused_from_header(answer, "60000x60000 pixels, over the limit of 200,000,000")
        assert answer["peak_bytes"] < 100e6


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_refused_or_decodes_at_its_measured_size(decode, format):
    generator = random.Random(format)
    original = encoded(noise(24, 16), format)
    assert decode(original)["sound"] == (format == "PNG")
    refused = 0
    for _ in range(150):
        file = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            file[generator.randrange(generator.choice([64, len(file)]))] ^= generator.randint(1, 15)
        answer = decode(file)
        # What the leader verifies, a worker must be able to decode.
        assert answer["verified"] == ("error" not in answer), answer
        assert answer["sound"] == (format == "PNG" and file == original)
        if "error" in answer:
            assert answer["code"] == "INVALID_ARGUMENT"
            refused += 1
        else:
            assert list(pixels(answer).shape[1::-1]) == answer["measured"]
    assert refused > 0
