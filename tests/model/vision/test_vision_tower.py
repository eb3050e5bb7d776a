"""Cohort's vision tower against transformers."""

import json
import shutil
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.paths import BUILD, shared
from support.tiny_models import load_reference, tiny_model

# Heights and widths: below, at and above the position table's size, and one token wide or high.
SIZES = [(32, 32), (96, 96), (32, 224), (160, 32), (96, 352)]
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    # Heads of 72, as in the 8B model, and a block between the two that DeepStack reads.
    tower = {"hidden_size": 144, "depth": 4, "deepstack_visual_indexes": [0, 2]}
    return tiny_model("qwen3_vl", tmp_path_factory.mktemp("model"), vision_config=tower)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def noise(sizes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(256, (*size, 3), generator=generator).byte() for size in sizes]


def probe(folder, images, device="cpu", dtype="float32", weights="saved"):
    save_file({str(i): image.float() for i, image in enumerate(images)}, folder / "images")
    command = [BUILD / "test/vision_probe", folder, device, dtype, weights, "images", "features"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def ours(folder, images, **options):
    result = probe(folder, images, **options)
    assert result.returncode == 0, result.stderr
    return {name: value.float() for name, value in load_file(folder / "features").items()}


@torch.no_grad()
def theirs(folder, images, dtype=torch.float32):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    inputs = processor(
        images, do_resize=False, input_data_format="channels_last", return_tensors="pt"
    )
    tower = load_reference(folder).model.visual.to(dtype)
    output = tower(inputs.pixel_values.to(dtype), grid_thw=inputs.image_grid_thw)
    features = {f"deepstack.{i}": value for i, value in enumerate(output.deepstack_features)}
    return features | {"embeddings": output.pooler_output}


def edit(path, key, **fields):
    settings = json.loads(path.read_text())
    settings[key].update(fields)
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize("device", DEVICES)
def test_images_of_odd_sizes_give_the_features_of_transformers(folder, device):
    images = noise(SIZES)
    actual = ours(folder, images, device=device)
    torch.testing.assert_close(actual, theirs(folder, images), atol=2e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_is_as_close_to_float32_as_it_is_in_transformers(folder, device):
    images = noise(SIZES)
    exact, rounded = theirs(folder, images), theirs(folder, images, torch.bfloat16)
    for name, value in ours(folder, images, device=device, dtype="bfloat16").items():
        assert (value - exact[name]).norm() < 1.25 * (rounded[name] - exact[name]).norm()


@pytest.mark.parametrize("older_file", [False, True])
def test_pixels_are_normalised_as_the_processor_says(folder, older_file):
    path = folder / "processor_config.json"
    edit(path, "image_processor", image_mean=[0.1, 0.4, 0.6], image_std=[0.3, 0.2, 0.7])
    if older_file:
        settings = json.loads(path.read_text())["image_processor"]
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        path.unlink()
    images = noise([(64, 96)])
    torch.testing.assert_close(ours(folder, images), theirs(folder, images), atol=2e-5, rtol=0)


def test_a_published_shape_runs_on_random_weights(tmp_path):
    shutil.copy(shared("models/Qwen3-VL-2B-Instruct/config.json"), tmp_path)
    (tmp_path / "config.json").chmod(0o644)
    edit(tmp_path / "config.json", "vision_config", depth=1, deepstack_visual_indexes=[0])
    features = ours(tmp_path, noise([(64, 96)]), weights="random")
    assert sorted(features) == ["deepstack.0", "embeddings"]
    for value in features.values():
        assert value.shape == (6, 2048)
        assert 0.1 < value.std() < 10


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_heads": 5}, "four times num_heads"),
        ({"num_position_embeddings": 35}, "no square number"),
        ({"deepstack_visual_indexes": [0, 4]}, "deepstack_visual_indexes"),
        ({"depth": 5}, "lacks the tensor model.visual.blocks.4."),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(folder, change, named):
    edit(folder / "config.json", "vision_config", **change)
    result = probe(folder, noise([(32, 32)]))
    assert result.returncode == 2
    assert named in result.stderr
