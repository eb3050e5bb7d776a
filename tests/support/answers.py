"""Rows with answers, and their targets and loss by transformers."""

import torch
import transformers


def chat(*texts):
    """Alternating user and assistant messages."""
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


CONVERSATIONS = [
    {"messages": chat("What is 3 + 4?", "It's 7.", "And 250 more?", "257 tables", "Why?", "Café")},
    {"messages": [{"role": "system", "content": "Be brief."}, *chat("Read the form.", "12")]},
    {
        "messages": chat(
            "Think first. " * 9 + "Total?", "The total is 12, and the name is on the first line."
        )
    },
    {"messages": chat("Name?", "Zürich", "Number?", "2024")},
]


def text_of(content):
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def encode(model, messages, images=None, template=None):
    """The model's inputs, with labels on each assistant message and the token after it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    text = tokenizer.apply_chat_template(messages, tokenize=False, chat_template=template)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ranges, position = [], 0
    for message in messages:
        begin = text.index(text_of(message["content"]), position)
        position = begin + len(text_of(message["content"]))
        if message["role"] == "assistant":
            ranges.append((begin, position + 1))
    is_target = [
        any(a < end and b > begin for begin, end in ranges) for a, b in encoded.offset_mapping
    ]
    inputs = {"input_ids": torch.tensor([encoded.input_ids])}
    if images:
        processor = transformers.AutoProcessor.from_pretrained(model)
        inputs = dict(processor(text=[text], images=images, return_tensors="pt"))
        plain = iter(
            t
            for t, i in zip(is_target, encoded.input_ids, strict=True)
            if i != processor.image_token_id
        )
        is_target = [
            i != processor.image_token_id and next(plain) for i in inputs["input_ids"][0].tolist()
        ]
    return inputs | {"labels": inputs["input_ids"].masked_fill(~torch.tensor([is_target]), -100)}


def mean_loss(policy, batch):
    """transformers' own loss, over the targets of all rows."""
    targets = sum((inputs["labels"] != -100).sum() for inputs in batch)
    return sum(policy.model(**inputs, num_items_in_batch=targets).loss for inputs in batch)
