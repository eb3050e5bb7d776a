"""Cohort's tokenizer against the tokenizers library."""

import json
import random
import shutil
import unicodedata
from pathlib import Path

import pytest
from support.text_probe import AWKWARD_TEXTS, ask, gsm8k, published
from support.tiny_tokenizers import tiny_tokenizer
from tokenizers import AddedToken, Tokenizer

PUBLISHED = ["SmolLM2", "Qwen3-0.6B"]
TINY = ["llama", "llama3", "qwen3", "gemma3"]


def folder_of(name, tmp_path):
    if name in PUBLISHED:
        return Path(published(name))
    tiny_tokenizer(name)[0].save_pretrained(tmp_path)
    return tmp_path


def reference(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def assert_same(folder, texts, special=False):
    """Compares the ids of the texts, and the texts that those ids decode to."""
    theirs = reference(folder)
    ids = [one.ids for one in theirs.encode_batch_fast(texts, add_special_tokens=special)]
    requests = [{"encode": text, "special": special} for text in texts]
    requests += [{"decode": one, "special": special} for one in ids]
    expected = ids + theirs.decode_batch(ids, skip_special_tokens=not special)
    answers = zip(texts * 2, ask(folder, requests), expected, strict=True)
    assert [ascii(text[:200]) for text, ours, right in answers if ours != right] == []


def edit(folder, change, name="tokenizer.json"):
    settings = json.loads((folder / name).read_text())
    change(settings)
    (folder / name).write_text(json.dumps(settings))


@pytest.mark.parametrize("name", PUBLISHED)
def test_all_answers_of_gsm8k_give_the_same_ids(name):
    """The questions are compared as prompts, with the chat templates."""
    folder, texts = Path(published(name)), [row["answer"] for row in gsm8k()]
    assert len(texts) == 8792
    expected = [one.ids for one in reference(folder).encode_batch_fast(texts)]
    answers = zip(texts, ask(folder, [{"encode": text} for text in texts]), expected, strict=True)
    assert [text for text, ours, right in answers if ours != right] == []


@pytest.mark.parametrize("name", PUBLISHED + TINY)
def test_awkward_unicode_gives_the_same_ids(name, tmp_path):
    draw = random.Random(0)
    pieces = [
        text[at : at + n] for text in AWKWARD_TEXTS for at in range(len(text)) for n in (1, 4)
    ]
    mixed = ["".join(draw.choices(pieces, k=12)) for _ in range(1500)]
    assert_same(folder_of(name, tmp_path), AWKWARD_TEXTS + mixed, special=True)


def assigned_characters():
    """All but the private, the empty and the long runs of ideographs and syllables."""
    spans = [(0, 0x3500), (0xA000, 0xAD00), (0xD700, 0xD800), (0xF900, 0x17100), (0x18700, 0x20100)]
    spans += [(0x2B700, 0x2B900), (0x2EB00, 0x2FB00), (0x31300, 0x31400), (0xE0000, 0xE0200)]
    return [chr(code) for span in spans for code in range(*span)]


def in_batches(texts, size=64):
    return ["".join(texts[at : at + size]) for at in range(0, len(texts), size)]


def test_every_character_is_split_as_the_same_class(tmp_path):
    # These merges join a character's first byte to a letter, digit or space before it, but only if
    # the two are in one word.
    def add_merges(settings):
        model = settings["model"]
        alphabet = [token for token in model["vocab"] if len(token) == 1]
        model["merges"] = [[left, right] for left in "a1!" for right in alphabet]
        tokens = alphabet + ["".join(merge) for merge in model["merges"]]
        model["vocab"] = {token: index for index, token in enumerate(tokens)}
        settings.update(added_tokens=[], post_processor=None)

    folder = folder_of("llama3", tmp_path)
    edit(folder, add_merges)
    assert_same(folder, in_batches([f"a{c}\n!{c}\n" for c in assigned_characters()]))


def test_every_character_is_normalised_the_same(tmp_path):
    texts = [f"a\u0301{c}\u0334 {unicodedata.normalize('NFD', c)} " for c in assigned_characters()]
    assert_same(folder_of("qwen3", tmp_path), in_batches(texts))


@pytest.mark.parametrize("name", PUBLISHED + TINY)
def test_any_ids_decode_to_the_same_valid_text(name, tmp_path):
    folder = folder_of(name, tmp_path)
    theirs = reference(folder)
    size = theirs.get_vocab_size()
    draw = random.Random(1)
    # The low ids are single bytes, which seldom form a character. Ids past the end have no token.
    pool = [*range(300), *range(size - 30, size + 5)]
    samples = [draw.choices(pool, k=6) for _ in range(2000)] + [list(range(size))]
    for special in (False, True):
        ours = ask(folder, [{"decode": ids, "special": special} for ids in samples])
        assert ours == theirs.decode_batch(samples, skip_special_tokens=not special)


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_very_long_words_are_encoded(name, tmp_path):
    n = 70_000
    texts = ["the" * n, " " * n + "x", "!" * n, "a" + "\u0301\u0323" * (n // 2), "<|im_" * (n // 5)]
    assert_same(folder_of(name, tmp_path), texts)


def test_added_tokens_strip_and_normalise_as_told(tmp_path):
    folder = folder_of("qwen3", tmp_path)
    tokenizer = reference(folder)
    tokenizer.add_tokens(
        [
            AddedToken("<l>", lstrip=True, normalized=False),
            AddedToken("<r>", rstrip=True, normalized=False),
            AddedToken("<r>>", normalized=False),
            AddedToken("<\u00e9>", normalized=True),
        ]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    assert_same(folder, ["a \n<l> b <r>\u3000 c<r>> <r> <l>", "<e\u0301> <\u00e9>"], special=True)


def test_a_word_in_the_vocabulary_is_not_merged_if_the_file_says_so(tmp_path):
    def add_word(settings):
        settings.update(added_tokens=[], post_processor=None)
        settings["model"]["vocab"]["zebra"] = len(settings["model"]["vocab"])

    folder = folder_of("llama3", tmp_path)
    edit(folder, add_word)
    assert len(ask(folder, [{"encode": "zebra"}])[0]) == 1
    assert_same(folder, ["zebra", "zebras"])


def test_a_word_in_the_vocabulary_that_merges_otherwise_does_so_each_time(tmp_path):
    def add_word(settings):
        settings.update(added_tokens=[])
        settings["model"]["vocab"]["zebra"] = len(settings["model"]["vocab"])

    folder = folder_of("qwen3", tmp_path)
    edit(folder, add_word)
    assert len(reference(folder).encode("zebra").ids) > 1
    assert_same(folder, ["zebra", " the", "zebras"] * 3)


def test_a_process_builds_a_tokenizer_once_unless_its_files_differ(tmp_path):
    first = folder_of("qwen3", tmp_path / "first")
    others = [shutil.copytree(first, tmp_path / name) for name in ("same", "merges", "end", "more")]
    edit(others[1], lambda settings: settings["model"]["merges"].reverse())
    edit(others[2], lambda config: config.update(eos_token="</think>"), "tokenizer_config.json")
    more = {"added_tokens_decoder": {"900": {"content": "<new>", "special": True}}}
    edit(others[3], lambda config: config.update(more), "tokenizer_config.json")
    shared = ask(first, [{"shares_with": str(folder)} for folder in others])
    assert shared == [True, False, False, False]


@pytest.mark.parametrize("fuse", [False, True])
def test_characters_without_a_token_become_the_unknown_token(fuse, tmp_path):
    folder = folder_of("gemma3", tmp_path)
    edit(folder, lambda settings: settings["model"].update(byte_fallback=False, fuse_unk=fuse))
    assert_same(folder, AWKWARD_TEXTS, special=True)


def test_merges_may_be_written_as_strings(tmp_path):
    def join(settings):
        settings["model"]["merges"] = [" ".join(pair) for pair in settings["model"]["merges"]]

    folder = folder_of("llama", tmp_path)
    edit(folder, join)
    assert_same(folder, ["What is the total on this form?"])


@pytest.mark.parametrize("name", PUBLISHED + TINY)
def test_the_begin_and_end_ids_are_those_of_transformers(name, tmp_path):
    from transformers import AutoTokenizer

    folder = folder_of(name, tmp_path)
    theirs = AutoTokenizer.from_pretrained(folder)
    bos = -1 if theirs.bos_token_id is None else theirs.bos_token_id
    assert ask(folder, [{}]) == [{"bos": bos, "eos": theirs.eos_token_id, "size": len(theirs)}]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": {"type": "Unigram", "vocab": [["a", -1.0]]}}, "model Unigram"),
        ({"model": {"type": "WordPiece", "vocab": {"a": 0}}}, "model WordPiece"),
        ({"model": {"type": "BPE", "dropout": 0.1}}, "dropout"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}}, "merge 0"),
        ({"model": {"type": "BPE", "vocab": {"a": 2**31}}}, "id is too large"),
        ({"normalizer": {"type": "Lowercase"}}, "normalizer Lowercase"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "pre-tokenizer Metaspace"),
        ({"post_processor": {"type": "BertProcessing"}}, "post-processor BertProcessing"),
        ({"decoder": {"type": "WordPiece"}}, "decoder [WordPiece]"),
        ({"added_tokens": [{"id": 1}]}, "'content' not found"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(change, named, tmp_path):
    folder = folder_of("llama", tmp_path)
    edit(folder, lambda settings: settings.update(change))
    error = ask(folder, [{}])[0]["error"]
    assert error.startswith(f"INVALID_ARGUMENT: {folder}/tokenizer.json")
    assert named in error


def test_a_pattern_that_backtracks_without_end_is_an_error(tmp_path):
    def set_pattern(settings):
        settings["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": "(a+)+[bc]"}

    folder = folder_of("qwen3", tmp_path)
    edit(folder, set_pattern)
    assert "split pattern failed" in ask(folder, [{"encode": "a" * 100}])[0]["error"]
