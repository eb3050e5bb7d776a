"""Dataset files in each format and encoding, as Python's own libraries write them."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data_driver import write_jsonl
from support.paths import shared

ROWS = [
    {"prompt": 'Say "hi", twice;\nthen\tstop', "answer": "007"},
    {"prompt": "Zürich 日本 👍", "answer": "1,5"},
    {"prompt": "[not] {JSON} \\", "answer": None},
]


def table_text(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def json_lines(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


TEXT_FORMATS = {
    "lines.jsonl": json_lines,
    "lines.json": json_lines,
    "indented.jsonl": lambda rows: json_lines(rows, indent=2),
    "array.json": json.dumps,
    "indented.json": lambda rows: json.dumps(rows, ensure_ascii=False, indent=2),
    "commas.csv": table_text,
    "quoted.csv": lambda rows: table_text(rows, quoting=csv.QUOTE_ALL),
    "semicolons.csv": lambda rows: table_text(rows, delimiter=";"),
    "tabs.tsv": lambda rows: table_text(rows, delimiter="\t"),
    "tabs.txt": lambda rows: table_text(rows, delimiter="\t"),
}
SAVINGS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
}


def write_parquet(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def write_arrow(path, table, open_writer=pa.ipc.new_stream, batch_rows=2):
    with open_writer(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=batch_rows)
    return path


@pytest.fixture
def read(driver, tmp_path):
    def ask(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return driver.rows(tmp_path / name)

    return ask


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_however_a_text_file_is_saved_it_gives_the_same_rows(read, name):
    for saving, save in SAVINGS.items():
        assert read(name, save(TEXT_FORMATS[name](ROWS))) == ROWS, saving


@pytest.mark.parametrize(("suffix", "codec"), [(".gz", "gzip"), (".ZST", "zstd")])
@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_a_compressed_file_gives_the_same_rows_also_in_several_parts(read, name, suffix, codec):
    text = TEXT_FORMATS[name](ROWS).encode()
    for parts in ([text], [text[:20], text[20:]]):
        packed = b"".join(pa.compress(part, codec, asbytes=True) for part in parts)
        assert read(name + suffix, packed) == ROWS


def test_a_small_file_may_not_fill_the_disk(read):
    packed = pa.compress(b"\n" * 2**20, "zstd", asbytes=True) * 4096
    assert "200 times its size" in read("a.jsonl.zst", packed)["error"]


@pytest.mark.parametrize(
    "text",
    [
        "Forms, March\n\nprompt,answer\nq,a\n",
        "Forms;;\n;;\nprompt;answer;\nq;a;\n;;\n",
        "Prompt\nprompt,answer\nq,a\n",
        'A 5" title\nprompt,answer\nq,a\n',
        "sep=;\nprompt;answer\nq;a\n",
        'prompt, answer\n\n"q", "a"\n',
        " prompt ,answer\nq,a\n",
    ],
)
def test_titles_and_padding_are_not_rows(read, text):
    assert read("table.csv", text) == [{"prompt": "q", "answer": "a"}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "question,answer\nq,a\n", "Set dataset.prompt_column"),
        ("a.csv", "prompt,answer,answer\nq,a,b\n", "the column 'answer' twice"),
        ("a.json", '[{"prompt": "q"}, {"prompt"', "may be cut short"),
        ("a.json", '[{"prompt": "q"}]\n[{"prompt": "r"}]', "line 2: there is more after"),
        ("a.jsonl", '{"prompt": "q"}'.encode("utf-32"), "UTF-32"),
        ("a.jsonl.gz", gzip.compress(b"{}\n" * 99, mtime=0)[:-9], "damaged or cut short"),
        ("a.jsonl.bz2", bz2.compress(b"{}"), "bzip2"),
        ("a.xlsx", b"PK\3\4", "Excel"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", "PAR1 and no more", "damaged or cut short"),
        ("a.parquet", "", "does not begin as a Parquet file"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, name, content, words):
    error = read(name, content)["error"]
    assert name in error
    assert words in error


@pytest.mark.parametrize(
    ("name", "middle", "words"),
    [
        ("a.jsonl", b'{"prompt": "q', "invalid JSON"),
        ("a.jsonl", b"```json", "a comment or a Markdown fence"),
        ("a.jsonl", b"[1]", "a JSON array, not an object"),
        ("a.jsonl", '{"prompt": "é"}'.encode("cp1252"), "Save the file as UTF-8"),
        ("a.csv", "é".encode("cp1252"), "Save the file as UTF-8"),
        ("a.csv", b'"quoted" and more', "goes on after its closing quote"),
        ("a.csv", b"prompt", "repeats the header"),
    ],
)
def test_a_bad_row_spares_its_neighbours(read, name, middle, words):
    header, good = (b"prompt\n", b"q\n") if name == "a.csv" else (b"", b'{"prompt": "q"}\n')
    before, bad, after = read(name, header + good + middle + b"\n" + good)
    assert before == after == {"prompt": "q"}
    assert bad["code"] == "INVALID_ARGUMENT"
    assert words in bad["error"]


def test_numbers_that_only_python_writes_lose_nothing(read):
    row = {"wide": 10**30, "long": 2**64 - 1, "nan": float("nan"), "low": -float("inf"), "s": "NaN"}
    assert read("a.jsonl", json.dumps(row)) == [
        {"wide": str(10**30), "long": 2**64 - 1, "nan": None, "low": "-Infinity", "s": "NaN"}
    ]


def test_parquet_and_arrow_types_become_json(driver, tmp_path):
    columns = {
        "flag": (pa.array([True]), True),
        "small": (pa.array([-3], pa.int8()), -3),
        "large": (pa.array([2**64 - 1], pa.uint64()), 2**64 - 1),
        "real": (pa.array([0.25], pa.float32()), 0.25),
        "missing": (pa.array([float("nan")]), None),
        "text": (pa.array(["é"], pa.large_string()), "é"),
        "category": (pa.array(["a"]).dictionary_encode(), "a"),
        "nested": (pa.array([[{"a": [1, None]}]]), [{"a": [1, None]}]),
        "map": (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int32())), {"k": 1}),
        "day": (pa.array([datetime.date(2024, 2, 1)]), "2024-02-01"),
        "money": (pa.array([decimal.Decimal("12.50")]), "12.50"),
        "json": (pa.array(['{"a": 1}'], pa.json_()), {"a": 1}),
    }
    table = pa.table({name: array for name, (array, _) in columns.items()})
    expected = [{name: value for name, (_, value) in columns.items()}]
    for compression in ("none", "snappy", "gzip", "zstd"):
        pq.write_table(table, tmp_path / "a.parquet", compression=compression)
        assert driver.rows(tmp_path / "a.parquet") == expected
    for open_writer in (pa.ipc.new_stream, pa.ipc.new_file):
        assert driver.rows(write_arrow(tmp_path / "a.arrow", table, open_writer)) == expected


def test_folders_saved_by_the_datasets_library(driver, tmp_path):
    import datasets

    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    train.save_to_disk(tmp_path / "one", num_shards=2)
    assert driver.rows(tmp_path / "one") == ROWS
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "two")
    assert driver.rows(tmp_path / "two") == ROWS
    assert driver.rows(tmp_path / "two", held_out=True) == ROWS[:1]
    assert driver.rows(tmp_path / "two", split="test") == ROWS[:1]
    assert "has the splits test, train" in driver.rows(tmp_path / "two", split="dev")["error"]


def test_lists_globs_and_repositories_give_their_files_in_order(driver, tmp_path):
    (tmp_path / "data").mkdir()
    for index, row in enumerate(ROWS):
        write_parquet(tmp_path / f"data/train-0000{index}-of-00003.parquet", [row])
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", ROWS[:1])
    assert driver.rows(tmp_path) == ROWS
    assert driver.rows(tmp_path, held_out=True) == ROWS[:1]
    assert driver.rows(tmp_path / "data/train-*") == ROWS
    assert driver.rows(tmp_path / "**/train-0000[12]*") == ROWS[1:]
    lines = write_jsonl(tmp_path / "more[1].jsonl", ROWS[2:])
    assert driver.rows(lines, tmp_path / "data/test*") == [ROWS[2], ROWS[0]]
    assert "no file matches" in driver.rows(tmp_path / "*.csv")["error"]


def test_splits_whose_names_share_a_word_stay_apart(driver, tmp_path):
    (tmp_path / "data").mkdir()
    for name, row in zip(("train_sft", "train_gen"), ROWS, strict=False):
        write_parquet(tmp_path / f"data/{name}-00000-of-00001.parquet", [row])
    assert "train_gen, train_sft. Set dataset.split" in driver.rows(tmp_path)["error"]
    assert driver.rows(tmp_path, split="train_gen") == [ROWS[1]]
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", [ROWS[2]])
    assert driver.rows(tmp_path) == [ROWS[2]]


def test_a_partitioned_folder_is_refused_with_a_glob_that_reads_it(driver, tmp_path):
    for part, row in enumerate(ROWS):
        (tmp_path / f"level={part}").mkdir()
        write_parquet(tmp_path / f"level={part}/0.parquet", [row])
    error = driver.rows(tmp_path)["error"]
    assert "is partitioned" in error
    assert driver.rows(error.split()[-1]) == ROWS


def test_links_and_globs_cannot_leave_the_data_root(driver, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    outside = write_jsonl(tmp_path / "outside.jsonl", ROWS)
    assert driver.rows(write_jsonl(root / "inside.jsonl", ROWS), root=root) == ROWS
    (root / "link.jsonl").symlink_to(outside)
    for path in (root / "link.jsonl", root / "*.jsonl", root / "../*.jsonl", root):
        assert driver.rows(path, root=root)["code"] == "PERMISSION_DENIED"


def test_public_datasets_give_the_rows_that_python_reads(driver):
    folder = shared("data")
    paths = sorted([*folder.glob("*/*.jsonl"), *folder.glob("*/*.parquet")])
    assert len(paths) == 8
    for path in paths:
        if path.suffix == ".parquet":
            expected = pq.read_table(path).to_pylist()
        else:
            expected = [json.loads(line) for line in path.read_bytes().splitlines()]
        assert driver.rows(path) == expected, path


def test_rows_over_a_limit_are_refused_before_they_are_held(driver, tmp_path):
    with open(tmp_path / "a.jsonl", "wb") as file:
        file.write(b'{"prompt": "')
        file.seek(300 << 20)  # A hole, which takes no space.
        file.write(b'"}\n{"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}\n")
        file.write(json.dumps(dict.fromkeys(range(10_001))).encode() + b"\n")
        file.write(b'{"a": [' + b"0," * 10_000_001 + b"0]}\n")
        file.write(b'{"a": ' + b"[" * 99 + b"]" * 99 + b"}\n")
    answer = driver.ask("rows", paths=[tmp_path / "a.jsonl"])
    large, deep, wide, long, allowed = answer["rows"]
    assert "over the limit of 256" in large["error"]
    assert "nests over 100 levels" in deep["error"]
    assert "over 10,000 keys" in wide["error"]
    assert "over 10,000,000 values" in long["error"]
    assert list(allowed) == ["a"]
    assert answer["peak_bytes"] < 100e6


@pytest.mark.parametrize("layout", ["one group", "small groups", "arrow", "jsonl"])
def test_shuffling_a_larger_file_takes_no_more_memory(driver, tmp_path, layout):
    row_bytes, path = 32 << 10, tmp_path / "rows"
    filler = random.Random(0).randbytes(row_bytes // 2).hex()

    def shuffle(count):
        rows = [{"id": index, "filler": f"{index}{filler}"} for index in range(count)]
        if layout == "jsonl":
            write_jsonl(path, rows)
        elif layout == "arrow":
            write_arrow(path, pa.Table.from_pylist(rows), batch_rows=200)
        else:
            group = count if layout == "one group" else 100
            options = {"write_batch_size": 16, "use_dictionary": False, "compression": "none"}
            write_parquet(path, rows, row_group_size=group, **options)
        order = random.Random(1).sample(range(count), 100)
        answer = driver.ask("rows", paths=[path], rows=order, only="id")
        path.unlink()
        assert answer["rows"] == order
        return answer

    small, large = shuffle(400), shuffle(2400)
    assert large["peak_bytes"] - small["peak_bytes"] < 2000 * row_bytes / 10
    # A large group is decoded once, and not again for each row.
    assert large["read_bytes"] - small["read_bytes"] < 4 * 2400 * row_bytes


def random_text(generator):
    return (
        "".join(generator.choices('ab ,;\t|"\\\n{}[]:é👍\u2028', k=generator.randrange(12))) + "x"
    )


def random_value(generator, depth=0):
    items = range(generator.randrange(4) if depth < 3 else 0)
    return generator.choice(
        [
            lambda: random_text(generator),
            lambda: generator.choice([None, True, generator.getrandbits(63), generator.random()]),
            lambda: [random_value(generator, depth + 1) for _ in items],
            lambda: {random_text(generator): random_value(generator, depth + 1) for _ in items},
        ]
    )()


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_random_rows_come_back_as_they_were_written(read, name):
    generator = random.Random(name)
    value = random_value if ".json" in name else random_text
    for _ in range(100):
        names = ["prompt", "a", "b c"][: generator.randint(1, 3)]
        generator.shuffle(names)
        rows = [{key: value(generator) for key in names} for _ in range(generator.randint(1, 5))]
        if names == ["prompt"] and name in ("semicolons.csv", "tabs.txt"):
            continue  # Nothing in such a file tells its separator.
        content = generator.choice(list(SAVINGS.values()))(TEXT_FORMATS[name](rows))
        assert read(name, content) == rows, content


@pytest.mark.parametrize("name", ["lines.jsonl", "indented.json", "commas.csv", "parquet", "arrow"])
def test_a_damaged_file_gives_rows_or_an_input_error(read, tmp_path, name):
    if name == "parquet":
        original = write_parquet(tmp_path / name, ROWS, compression="none").read_bytes()
    elif name == "arrow":
        original = write_arrow(tmp_path / name, pa.Table.from_pylist(ROWS)).read_bytes()
    else:
        original = TEXT_FORMATS[name](ROWS).encode()
    generator = random.Random(name)
    codes = set()
    for _ in range(300):
        content = bytearray(original)
        at = generator.randrange(len(content))
        length = generator.choice([1, 1, 1, 4])
        content[at : at + generator.choice([length, length, 0, 9999])] = generator.randbytes(length)
        answer = read(name, bytes(content))
        results = answer if isinstance(answer, list) else [answer]
        codes |= {result["code"] for result in results if "error" in result}
    assert codes
    assert codes <= {"INVALID_ARGUMENT", "FAILED_PRECONDITION"}
