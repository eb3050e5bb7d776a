"""Rows of each layout become the tokens and pixels that transformers' processor gives."""

import base64
import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from PIL import Image
from support.data_driver import encoded, noise, pillow_picture, pixels, write_jsonl
from support.paths import shared
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

PICTURES = {"a.png": noise(101, 67), "b.png": noise(70, 333, seed=1)}
A, B = (encoded(picture) for picture in PICTURES.values())
IMAGE = {"type": "image"}
PUBLISHED_BOUNDS = {"min_pixels": 65_536, "max_pixels": 16_777_216}


def text(words):
    return {"type": "text", "text": words}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def data_uri(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


@pytest.fixture
def build(driver, vision_model, tmp_path):
    """Writes rows beside a.png and b.png, and returns their prompts."""
    (tmp_path / "a.png").write_bytes(A)
    (tmp_path / "b.png").write_bytes(B)

    def ask(*rows, model=vision_model, **options):
        return driver.prompts(model, write_jsonl(tmp_path / "rows.jsonl", rows), **options)

    return ask


@pytest.fixture(scope="module")
def processor(vision_model):
    return transformers.AutoProcessor.from_pretrained(vision_model)


def pictures_of(inputs):
    """Puts the processor's patches back together, as bytes of [height, width, 3]."""
    start = 0
    for _, rows, columns in inputs.get("image_grid_thw", []):
        patches = inputs["pixel_values"][start : start + rows * columns]
        start += rows * columns
        blocks = patches.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
        values = blocks.transpose(0, 2, 5, 1, 3, 6, 4).reshape(16 * rows, 16 * columns, 3)
        yield np.rint(values * 127.5 + 127.5)


def assert_matches(prompt, processor, messages, pictures=()):
    assert "error" not in prompt, prompt
    rendered = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[rendered], images=list(pictures) or None, return_tensors="np")
    assert prompt["text"] == rendered
    assert prompt["ids"] == inputs["input_ids"][0].tolist()
    starts = np.flatnonzero(inputs["input_ids"][0] == processor.vision_start_token_id) + 1
    assert [image["first_token"] for image in prompt["images"]] == starts.tolist()
    for ours, theirs in zip(prompt["images"], pictures_of(inputs), strict=True):
        np.testing.assert_array_equal(pixels(ours), theirs)


def test_every_way_to_give_one_image_gives_one_prompt(build, processor, tmp_path):
    typed = [user([IMAGE, text("Total?")])]
    rows = [
        {"prompt": "Total?", "image": "a.png"},
        {"Prompt": "Total?", "Image": str(tmp_path / "a.png")},
        {"prompt": [user("Total?")], "images": ["a.png"]},
        {"prompt": [user("Total?")], "images": '["a.png"]'},
        {"prompt": typed, "image": data_uri(A)},
        {"prompt": typed, "image": base64.b64encode(A).decode()},
        {"prompt": json.dumps(typed), "image": {"bytes": None, "path": "a.png"}},
        {"prompt": [user([{"type": "image", "image": "a.png"}, text("Total?")])]},
        {"prompt": [user([{"type": "image_url", "image_url": {"url": data_uri(A)}}, "Total?"])]},
        {"prompt": [user("<image>Total?")], "images": [{"image": f"file://{tmp_path}/a.png"}]},
        {"messages": [user("<image>Total?"), assistant("12")], "images": ["a.png"]},
    ]
    for prompt in build(*rows):
        assert_matches(prompt, processor, typed, [PICTURES["a.png"]])


def test_several_images_keep_their_places(build, processor):
    turns = [user("From <image> to"), assistant("Yes?"), user("this: <image>")]
    marked, unmarked = build(
        {"prompt": turns, "images": ["b.png", "a.png"]},
        {"prompt": [user("Compare")], "images": ["a.png", "b.png"]},
        dataset={"system_prompt": "Be brief."},
    )
    system = {"role": "system", "content": "Be brief."}
    turns[0] = user([text("From "), IMAGE, text(" to")])
    turns[2] = user([text("this: "), IMAGE])
    assert_matches(marked, processor, [system, *turns], reversed(PICTURES.values()))
    expected = [system, user([IMAGE, IMAGE, text("Compare")])]
    assert_matches(unmarked, processor, expected, PICTURES.values())


def test_missing_null_and_empty_images_mean_text_only(build, processor):
    absent = [{}, {"images": None}, {"images": []}, {"image": ""}, {"images": "[]"}]
    absent.append({"image": {"bytes": None, "path": None}})
    for prompt in build(*({"prompt": [user("Total?")], **images} for images in absent)):
        assert_matches(prompt, processor, [user("Total?")])


def test_verls_parquet_gives_its_images_and_its_columns(driver, vision_model, processor, tmp_path):
    columns = {"reward_model": {"ground_truth": "12", "style": "rule"}, "data_source": "forms"}
    images = [{"bytes": A, "path": "gone.png"}]
    rows = [{"prompt": [user("<image>Total?")], "images": images, "blob": b"\xff", **columns}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "verl.parquet")
    [prompt] = driver.prompts(vision_model, tmp_path / "verl.parquet")
    assert_matches(prompt, processor, [user([IMAGE, text("Total?")])], [PICTURES["a.png"]])
    assert prompt["columns"] == {"blob": "/w==", **columns}


def test_images_embedded_by_the_datasets_library(driver, vision_model, processor, tmp_path):
    import datasets

    messages = [user([IMAGE, text("Total?")])]
    rows = datasets.Dataset.from_list([{"prompt": messages, "image": p} for p in PICTURES.values()])
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "rows.parquet")
    for name in ("saved", "rows.parquet"):
        prompts = driver.prompts(vision_model, tmp_path / name)
        for prompt, picture in zip(prompts, PICTURES.values(), strict=True):
            assert_matches(prompt, processor, messages, [picture])


def test_a_final_assistant_turn_is_the_reference_and_not_in_the_prompt(build, processor):
    turns = [user("1 + 1?"), assistant("2"), user("2 + 2?")]
    plain, with_answer = build(
        {"messages": [*turns, assistant("4")]}, {"messages": [*turns, assistant("4")], "answer": 5}
    )
    assert_matches(plain, processor, turns)
    assert plain["columns"] == {"answer": "4", "solution": "4"}
    assert with_answer["columns"] == {"answer": 5, "solution": "4"}


def test_odd_sizes_give_the_processors_pixels(build, processor):
    sizes = [(1, 1), (257, 27), (33, 31), (80, 112), (1200, 800), (17, 3000), (256, 256)]
    pictures = [noise(*size) for size in sizes]
    rows = [{"prompt": "Total?", "image": data_uri(encoded(picture))} for picture in pictures]
    for prompt, picture in zip(build(*rows), pictures, strict=True):
        assert_matches(prompt, processor, [user([IMAGE, text("Total?")])], [picture])


def test_sizes_are_chosen_as_the_processor_chooses_them(driver):
    generator = random.Random(0)
    for _ in range(2000):
        width, height = (generator.choice([1, 16]) * generator.randint(5, 400) for _ in range(2))
        low = generator.choice([1024, 65_536, 200_000])
        high = generator.choice([low, 1_000_000, 16_777_216])
        ours = driver.ask("fit", width=width, height=height, min=low, max=high)
        try:
            theirs = smart_resize(height, width, 32, low, high)
        except ValueError:
            assert "aspect ratio" in ours["error"]
        else:
            assert ours[::-1] == list(theirs)


def test_the_jobs_pixel_bounds_replace_the_models(build):
    def sizes(*originals, **bounds):
        files = (encoded(Image.new("1", size)) for size in originals)
        prompts = build(*({"prompt": "?", "image": data_uri(file)} for file in files), **bounds)
        return [(prompt["images"][0]["width"], prompt["images"][0]["height"]) for prompt in prompts]

    assert sizes((1232, 800), (1, 1)) == [(288, 192), (64, 64)]
    # 1232 is 38.5 cells, and halves round to even.
    published = sizes((1232, 800), (1, 1), (257, 27), **PUBLISHED_BOUNDS)
    assert published == [(1216, 800), (256, 256), (800, 96)]


def test_a_prompt_over_the_limit_is_refused_with_both_numbers(build):
    row = {"prompt": "Total?", "image": data_uri(encoded(Image.new("1", (1200, 800))))}
    [whole] = build(row, **PUBLISHED_BOUNDS)
    length = len(whole["ids"])
    assert build(row, max_prompt_length=length, **PUBLISHED_BOUNDS)[0]["ids"] == whole["ids"]
    [refused] = build(row, max_prompt_length=512, **PUBLISHED_BOUNDS)
    assert (
        f"rows.jsonl row 0 (line 1): the prompt has {length} tokens (950 from its image) but "
        "max_prompt_length is 512" in refused["error"]
    )
    [refused] = build(row, max_completion_length=8193 - length, **PUBLISHED_BOUNDS)
    assert "over the model's context of 8,192" in refused["error"]


def test_each_bad_row_is_refused_with_its_place_and_reason(build, tmp_path):
    jpeg = encoded(noise(64, 64), "JPEG")
    (tmp_path / "half.jpg").write_bytes(jpeg[: len(jpeg) // 2])
    (tmp_path / "empty.png").touch()
    noise(4100, 18).save(tmp_path / "strip.png")
    cases = [
        ({"prompt": "<image><image>", "image": "a.png"}, "2 <image> marks"),
        ({"prompt": [user([IMAGE])]}, "the row has 0 images"),
        ({"prompt": "?", "image": "strip.png"}, "4100x18 its aspect ratio is over 200"),
        ({"prompt": "?", "image": "empty.png"}, "empty.png): the file is empty"),
        ({"prompt": "?", "images": ["a.png", "half.jpg"]}, "half.jpg): the JPEG file is cut short"),
        ({"prompt": "?", "image": "missing.png"}, "No such file"),
        ({"prompt": "?", "image": "."}, "Is a directory"),
        ({"prompt": "?", "image": "https://example.com/a.png?key=secret"}, "it is a URL"),
        ({"prompt": "?", "image": "data:image/png;base64,!"}, "base64 is invalid"),
        ({"prompt": "?", "image": 3}, "of type number"),
        ({"prompt": "?", "videos": ["a.mp4"]}, "only text and images"),
        ({"prompt": [user([{"type": "video"}])]}, 'a part of type "video"'),
        ({"prompt": "A <|image_pad|>"}, "reserves for pictures"),
        ({"question": "?"}, 'only ["question"]. Set dataset.prompt_column'),
        ({"prompt": " "}, "the prompt is empty"),
        ({"prompt": None}, "the prompt is empty"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": 7}, "not text or a list of messages"),
        ({"prompt": str([user("?")])}, "as Python prints them"),
        ({"prompt": [{"role": "guest", "content": "?"}]}, 'message 1: its role is "guest"'),
        ({"prompt": [user("?"), assistant("!")]}, "ends with an assistant message"),
        ({"prompt": "x" * (17 << 20)}, "over the limit of 16"),
    ]
    answers = build(*(row for row, _ in cases))
    for index, (answer, (_, words)) in enumerate(zip(answers, cases, strict=True)):
        assert answer["code"] == "INVALID_ARGUMENT"
        assert f"rows.jsonl row {index} (line {index + 1}): " in answer["error"]
        assert words in answer["error"]
        assert "secret" not in answer["error"]


def test_a_text_model_refuses_images(build, model_with_bos):
    [answer] = build({"prompt": "?", "image": "a.png"}, model=model_with_bos)
    assert "the model takes only text" in answer["error"]


def test_image_paths_cannot_leave_the_data_root(build, tmp_path, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "a.png"
    outside.write_bytes(A)
    (tmp_path / "link.png").symlink_to(outside)
    paths = ["a.png", "link.png", str(outside), f"../{outside.parent.name}/a.png"]
    rows = [{"prompt": "?", "image": path} for path in paths]
    inside, *others = build(*rows, request={"root": tmp_path})
    assert len(inside["images"]) == 1
    assert all("leads outside" in answer["error"] for answer in others)


def test_chat_and_text_prompts_have_exactly_one_begin_token(build, model_with_bos):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_with_bos)
    prompts = ("Total?", tokenizer.bos_token + "Total?", [user("Total?")])
    raw, typed, chat = build(*({"prompt": prompt} for prompt in prompts), model=model_with_bos)
    assert raw["ids"] == typed["ids"] == tokenizer("Total?").input_ids
    expected = tokenizer.apply_chat_template([user("Total?")], add_generation_prompt=True)
    assert chat["ids"] == expected["input_ids"]
    assert [prompt["ids"].count(tokenizer.bos_token_id) for prompt in (raw, chat)] == [1, 1]


def test_without_a_template_only_chat_rows_are_refused(build, model_with_bos, tmp_path):
    model = shutil.copytree(model_with_bos, tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    raw, chat = build({"prompt": "Total?"}, {"prompt": [user("Total?")]}, model=model)
    assert raw["text"] == "Total?"
    assert "the model has no chat template" in chat["error"]


def test_template_arguments_come_from_the_job_and_then_from_the_row(build):
    row = {"prompt": [user("Total?")]}
    thinking = {**row, "chat_template_kwargs": {"enable_thinking": True}}
    prompts = build(row, thinking, chat_template_kwargs={"enable_thinking": False})
    assert ["<think></think>" in prompt["text"] for prompt in prompts] == [True, False]


def test_a_whole_number_reaches_the_template_as_one(build):
    numbers = [0, -3, 2.5, 10**15, -(2**53) + 1, {"deep": [2 * 10**15]}, 1e300]
    (prompt,) = build(
        {"prompt": [user("?")]},
        chat_template_text="{{ numbers }}{{ messages[0].content }}",
        chat_template_kwargs={"numbers": numbers},
    )
    assert prompt["text"] == f"{numbers}?"


def test_each_epoch_has_every_row_once_in_an_order_set_by_the_seed(driver, vision_model, tmp_path):
    def epochs(size, **job):
        path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "?"}] * size)
        job = {"model": vision_model, "dataset": {"path": [path]}, **job}
        order = driver.ask("prompts", job=job, rows=[], positions=2 * size)["order"]
        return order[:size], order[size:]

    for size in (1, 2, 7, 256, 257, 1000):
        assert [sorted(epoch) for epoch in epochs(size)] == [list(range(size))] * 2
    first, second = epochs(1000, seed=1)
    assert epochs(1000, seed=1) == (first, second)
    for other in (second, epochs(1000, seed=2)[0], range(1000)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.12  # Four standard deviations.
    assert epochs(7, shuffle_dataset=False) == (list(range(7)),) * 2


def test_turned_photographs_are_counted_upright(build, processor):
    paths = sorted(shared("data/images/exif").iterdir())[4:]
    prompts = build(*({"prompt": "?", "image": str(path)} for path in paths))
    for prompt, path in zip(prompts, paths, strict=True):
        assert prompt["images"][0]["width"] > prompt["images"][0]["height"]
        assert_matches(prompt, processor, [user([IMAGE, text("?")])], [pillow_picture(path)])


def test_the_published_template_and_bounds_give_the_processors_tokens(build, tmp_path):
    model = shutil.copytree(shared("models/Qwen3-VL-8B-Instruct"), tmp_path / "model")
    model.chmod(0o755)
    shutil.copy(shared("models/Qwen3-0.6B/tokenizer.json"), model)
    scan = pillow_picture(shared("data/documents/fw9_scanned.jpg")).resize((1200, 800))
    scan.save(tmp_path / "scan.bmp")
    [prompt] = build({"prompt": "Who signed this?", "image": "scan.bmp"}, model=model)
    assert prompt["ids"].count(151655) == 950
    published = transformers.AutoProcessor.from_pretrained(model)
    assert_matches(prompt, published, [user([IMAGE, text("Who signed this?")])], [scan])
