"""Under any template, all that a row says reaches the tokens, or the row is refused by name."""

import collections
import itertools
import json
import random
import re

import jinja2
import pytest
from support.data_driver import DataDriver, write_jsonl
from support.episodes import published_template
from support.templates import all_template_names, target_runs, tokenizer_for, without_weights

WORD = r"w\d+w"
SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "What."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA},
    }
]


def conversation(seed):
    """Each text, thought and argument holds a word of its own. Some rows are only plain turns."""
    draw, numbers = random.Random(seed), itertools.count()
    is_plain = seed % 4 == 0

    def chance(share):
        return not is_plain and draw.random() < share

    def text():
        start = draw.choice(["", "", "The ", "1", "é ", "{", *([] if is_plain else ["\n", " "])])
        return f"{start}w{next(numbers)}w" + draw.choice(["", ".", "\nform", " 日本", "\n"])

    def assistant(calls=0):
        message = {"role": "assistant", "content": text() if not calls or chance(0.2) else ""}
        if chance(0.2):
            message["reasoning_content"] = text()
        elif chance(0.2):
            message["content"] = f"<think>{text()}</think>{message['content']}"
        for _ in range(calls):
            function = {"name": "look", "arguments": {"key": f"w{next(numbers)}w"}}
            call = {"id": f"{next(numbers):09}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return message

    messages = []
    if chance(0.5):
        messages.append({"role": draw.choice(["system", "system", "developer"]), "content": text()})
    has_tools = chance(0.4)
    for _ in range(draw.randint(1, 7 if is_plain else 3)):
        messages.append({"role": "user", "content": text()})
        if has_tools and chance(0.7):
            messages.append(assistant(calls=draw.choice([1, 1, 2])))
            for call in messages[-1]["tool_calls"]:
                result = {"role": "tool", "name": "look", "tool_call_id": call["id"]}
                messages.append(result | {"content": text()})
        messages.append(assistant())
    if has_tools and chance(0.3):
        messages[-1] = assistant(calls=1)
    for message in messages[:-1]:
        if message["role"] == "assistant" and chance(0.2):
            message["weight"] = 0
    row = {"messages": messages} | ({"tools": TOOLS} if has_tools and chance(0.7) else {})
    if chance(0.3):
        row["chat_template_kwargs"] = {"enable_thinking": chance(0.5)}
    return row


def words(value):
    return re.findall(WORD, json.dumps(value))


def without_thought(message):
    bare = {key: value for key, value in message.items() if key != "reasoning_content"}
    return bare | {"content": message["content"].rpartition("</think>")[2]}


def answers(row):
    return [
        index
        for index, message in enumerate(row["messages"])
        if message["role"] == "assistant" and "weight" not in message
    ]


@pytest.fixture(scope="module")
def setting(tiny_chat, tmp_path_factory):
    tokenizer, ends = tokenizer_for(all_template_names())
    folder = without_weights(tokenizer, ends, tiny_chat(), tmp_path_factory.mktemp("model"))
    with DataDriver(tmp_path_factory.mktemp("driver")) as driver:
        yield tokenizer, ends, folder, driver


class Template:
    def __init__(self, name, setting, folder):
        self.name, self.folder = name, folder
        self.source = published_template(name).read_text()
        self.tokenizer, self.ends, self.model, self.driver = setting

    def build(self, rows, **job):
        path = write_jsonl(self.folder / "rows.jsonl", rows)
        job |= {"chat_template": self.name, "chat_template_text": self.source}
        return self.driver.prompts(self.model, path, **job)

    def by_transformers(self, row, count, add_generation_prompt=True):
        """None if the template refuses."""
        try:
            return self.tokenizer.apply_chat_template(
                row["messages"][:count],
                tools=row.get("tools"),
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **row.get("chat_template_kwargs", {}),
            )
        except (jinja2.TemplateError, TypeError):
            return None

    def check_refusal(self, row, error):
        """It names the template, and transformers too fails or leaves out some of that message."""
        assert f"the chat template {self.name}" in error
        if "enable_thinking is false" in error:
            assert row["chat_template_kwargs"] == {"enable_thinking": False}
            return
        counts = [(index, True) for index in answers(row)] + [(i + 1, False) for i in answers(row)]
        texts = {count: self.by_transformers(row, *count) for count in counts}
        if None in texts.values():
            return
        if "there are 'tools'" in error:
            assert "Looks." not in texts[answers(row)[-1], True]
            return
        index = int(re.search(r"does not show .* of message (\d+)", error)[1]) - 1
        shown = [text for (count, _), text in texts.items() if count > index]
        assert any(word not in text for word in words(row["messages"][index]) for text in shown)

    def check_targets(self, row, trained):
        messages = row["messages"]
        runs = {}
        for before, own in target_runs(trained):
            found = re.findall(WORD, self.tokenizer.decode(own))
            (index,) = [i for i in answers(row) if set(found) & set(words(messages[i]))]
            assert collections.Counter(found) == collections.Counter(words(messages[index]))
            assert runs.setdefault(index, before) is before
        assert sorted(runs) == answers(row)
        assert all(sequence["ids"][-1] in self.ends for sequence in trained["sequences"])

        prompts = self.build([row | {"messages": messages[:index]} for index in runs])
        for (index, before), prompt in zip(runs.items(), prompts, strict=True):
            assert before == prompt["ids"]
            said = words([without_thought(message) for message in messages[:index]])
            assert set(said) <= set(re.findall(WORD, self.tokenizer.decode(before)))
            # Elsewhere transformers needs the form of message that the template was written for.
            if all(len(m) == 2 and m["role"] != "developer" for m in messages[:index]):
                text = self.by_transformers(row, index)
                assert before == self.tokenizer(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("name", all_template_names())
def test_a_row_is_trained_as_it_is_written_and_sampled_or_is_refused(setting, tmp_path, name):
    template = Template(name, setting, tmp_path)
    rows = [conversation(seed) for seed in range(24)]
    for row, trained in zip(rows, template.build(rows, method="sft"), strict=True):
        print(json.dumps(row))  # A failure's row is the last that is shown.
        if "error" in trained:
            template.check_refusal(row, trained["error"])
        else:
            template.check_targets(row, trained)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma4_v10", "deepseek_r1_distill"]
)
def test_where_all_is_trained_each_part_is_trained_once_unless_masked(setting, tmp_path, name):
    template = Template(name, setting, tmp_path)
    rows = [conversation(seed) for seed in range(200)]
    built = template.build(rows, method="sft", assistant_only_loss=False)
    taken = [pair for pair in zip(rows, built, strict=True) if "error" not in pair[1]]
    assert len(taken) > 100
    for row, trained in taken:
        found = words([template.tokenizer.decode(own) for _, own in target_runs(trained)])
        expected = words([message for message in row["messages"] if "weight" not in message])
        assert sorted(found) == sorted(expected), json.dumps(row)
