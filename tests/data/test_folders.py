"""A folder gives the files that the datasets library takes from it."""

import gzip
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from support.job_service import cohort
from support.mock_hub import MockHub
from support.training import write_job

WORDS = ["train", "training", "test", "testing", "eval", "evaluation", "validation", "valid"]
WORDS += ["dev", "val", "train", "train", "rows", "trainset", "contest", "Train"]
FORMS = ["{}", "{}", "{}1", "{}2", "{}-00001", "{}_sft", "my_{}", "2024{}", "a.{}.b", "old {}"]
FOLDERS = ["", "", "", "", "data/", "raw/", "a/b/", ".hidden/", "__cache__/"]


def fill(folder, names):
    """Each file holds one row, which is its name."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        row = json.dumps({"prompt": name}).encode()
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"prompt": [name]}), path)
        elif name.endswith(".csv"):
            path.write_text(f"prompt,answer\n{name},1\n")
        else:
            path.write_bytes(gzip.compress(row) if name.endswith(".gz") else row)
    return folder


def taken(driver, folder, **options):
    rows = driver.rows(folder, only="prompt", **options)
    return rows["error"] if isinstance(rows, dict) else rows


def their_splits(folder, cache):
    import datasets

    files = datasets.load_dataset_builder(str(folder), cache_dir=str(cache)).config.data_files
    # It lists a file twice if two of its patterns match.
    return {
        str(split): list(dict.fromkeys(str(Path(path).relative_to(folder)) for path in paths))
        for split, paths in files.items()
    }


def random_layout(rng):
    def name():
        return rng.choice(FORMS).format(rng.choice(WORDS))

    def stem():
        kind = rng.random()
        if kind < 0.06:
            split = rng.choice(["train", "test", "train_sft", "dev"])
            return f"data/{split}-0000{rng.randrange(3)}-of-00003"
        if kind < 0.2:
            return f"{rng.choice(FOLDERS)}{name()}/{rng.choice(['part', name()])}"
        return rng.choice(FOLDERS) + name()

    extensions = rng.choice([[".jsonl"], [".jsonl", ".json", ".jsonl.gz"], [".parquet"], [".csv"]])
    stems = sorted({"rows", *(stem() for _ in range(rng.randint(1, 6)))})
    return [stem + rng.choice(extensions) for stem in stems] + rng.choice([[], ["config.json"]])


def test_random_layouts_give_the_files_that_datasets_takes(driver, tmp_path):
    rng = random.Random(0)
    for number in range(150):
        names = random_layout(rng)
        folder = fill(tmp_path / str(number), names)
        splits = their_splits(folder, tmp_path / "cache")
        for split, files in splits.items():
            assert taken(driver, folder, split=split) == files, (names, split)
        default = taken(driver, folder)
        if "train" in splits or list(splits) == ["train_sft"]:
            assert default == splits.get("train", splits.get("train_sft")), names
        else:
            assert "dataset.split" in default, names


@pytest.mark.parametrize(
    ("train", "test", "neither"),
    [
        (["training.jsonl"], ["test.jsonl"], []),
        (["train1.jsonl", "train2.jsonl"], ["test.jsonl"], []),
        (["training.jsonl"], ["testing.jsonl"], []),
        (["train.jsonl", "train2.jsonl"], ["test.jsonl"], ["notes.jsonl"]),
        (
            ["data/train-00000-of-00001.jsonl"],
            ["data/test-00000-of-00001.jsonl"],
            ["raw/train.jsonl"],
        ),
        (["train.parquet"], ["test.parquet"], ["train.jsonl", "test.csv"]),
    ],
)
def test_training_and_held_out_files_stay_apart_here_and_on_the_hub(
    driver, tmp_path, monkeypatch, tiny, train, test, neither
):
    folder = fill(tmp_path / "rows", train + test + neither)
    assert their_splits(folder, tmp_path / "cache") == {"train": train, "test": test}
    assert (taken(driver, folder), taken(driver, folder, held_out=True)) == (train, test)

    hub = MockHub("datasets/org/rows")
    hub.publish({name: (folder / name).read_bytes() for name in train + test + neither})
    hub.use(monkeypatch, tmp_path / "home")
    cohort("check", write_job(tmp_path, tiny(), dataset={"path": "org/rows"}), "--gpus=0")
    hub.close()
    assert sorted(hub.downloads()) == train


@pytest.mark.parametrize(
    "config",
    [
        {"data_files": [{"split": "train", "path": ["b/*", "test.jsonl"]}]},
        {"data_files": "**/one.jsonl"},
        {"data_dir": "b"},
    ],
)
def test_a_folders_card_says_which_files(driver, tmp_path, config):
    folder = fill(tmp_path / "rows", ["train.jsonl", "test.jsonl", "b/one.jsonl", "b/two.jsonl"])
    other = {"config_name": "other", "data_files": "train.jsonl"}
    card = {"configs": [other, {"config_name": "chosen", "default": True, **config}]}
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n# Rows\n")
    assert taken(driver, folder) == their_splits(folder, tmp_path / "cache")["train"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"train": "a.jsonl", "test": "b.jsonl"}, "no list"),
        ([{"split": "train", "path": ["a.jsonl", "gone.jsonl"]}], "gone.jsonl"),
        ([{"split": "train", "path": ["a.jsonl", "c.parquet"]}], "a.jsonl"),
    ],
)
def test_no_file_that_a_card_names_is_lost_or_misplaced(driver, tmp_path, files, cause):
    card = {"configs": [{"config_name": "default", "data_files": files}]}
    folder = fill(tmp_path, ["a.jsonl", "b.jsonl", "c.parquet"])
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    refusal = taken(driver, folder)
    assert "has a card" in refusal and cause in refusal


@pytest.mark.parametrize(
    "card", ["configs: &a [*a]", "configs: [{data_files: [{}]}]", "configs: ["]
)
def test_a_card_that_makes_no_sense_is_an_input_error(driver, tmp_path, card):
    (fill(tmp_path, ["train.jsonl"]) / "README.md").write_text(f"---\n{card}\n---\n")
    assert driver.rows(tmp_path)["code"] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    "name", ["train.jsonl", "training/a.jsonl", "data/train_sft-00000-of-00001.parquet"]
)
def test_a_folder_with_only_training_rows_has_none_to_hold_out(driver, tmp_path, name):
    assert "has no held-out split" in taken(driver, fill(tmp_path, [name]), held_out=True)


def test_held_out_rows_are_trained_on_only_by_name(driver, tmp_path):
    fill(tmp_path, ["rows.jsonl", "test.jsonl"])
    assert "set dataset.split: test" in taken(driver, tmp_path)
    assert taken(driver, tmp_path, split="test") == ["test.jsonl"]


def test_a_split_may_be_named_by_a_word_of_its_files(driver, tmp_path):
    fill(tmp_path, ["train.jsonl", "dev.jsonl", "val.jsonl", "hard.jsonl"])
    for word in ("dev", "val", "hard"):
        assert taken(driver, tmp_path, split=word) == [f"{word}.jsonl"]


def test_a_model_beside_the_rows_is_not_read_and_what_is_left_out_is_named(tmp_path, tiny):
    folder = fill(tmp_path / "all", ["a.jsonl", "model/tokenizer.json"])
    job = write_job(tmp_path, tiny(), dataset={"path": "all"})
    assert json.loads(cohort("check", job, "--json", "--gpus=0").stdout)["rows"] == 1
    fill(folder, ["train.jsonl"])
    assert f"leaving out {folder}/a.jsonl" in cohort("check", job, "--gpus=0").stderr
    fill(folder, ["train2.jsonl.xz"])
    assert "train2.jsonl.xz. Unpack it" in cohort("check", job, "--gpus=0", code=2).stderr


@pytest.mark.parametrize("names", [["a.jsonl", "b.jsonl"], ["train.jsonl", "train_and_test.jsonl"]])
def test_no_training_file_is_scored_as_held_out(tmp_path, tiny, names):
    fill(tmp_path / "all", names)
    job = write_job(tmp_path, tiny(), dataset={"path": "all"}, eval={"path": "all"})
    assert "holds training rows" in cohort("check", job, "--gpus=0", code=2).stderr
    cohort("check", job, "--gpus=0", "--set=dataset.path=rows.jsonl")


def test_a_job_names_a_configuration_of_a_folders_card(tmp_path, tiny):
    folder = fill(tmp_path / "all", ["a/train.jsonl", "b/train1.jsonl", "b/train2.jsonl"])
    card = {"configs": [{"config_name": name, "data_dir": name} for name in "ab"]}
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    check = ("check", write_job(tmp_path, tiny(), dataset={"path": "all"}), "--gpus=0", "--json")
    assert "the configurations a, b. Set dataset.name" in cohort(*check, code=2).stderr
    assert json.loads(cohort(*check, "--set=dataset.name=b").stdout)["rows"] == 2
