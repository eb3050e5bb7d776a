"""Which columns and tokens of a script's rows SFTTrainer trains on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cohort._trainer.settings import Settings


def first_row(rows: Any) -> Any:
    if iter(rows) is rows:
        raise ValueError("the dataset can be read only once. Give a list or a Dataset.")
    return next(iter(rows), {})


def has_pair(row: Any) -> bool:
    return "prompt" in row and "completion" in row


@dataclass(frozen=True)
class Texts:
    """Finds a row's text, where TRL would train on that and not on its messages."""

    formatting_func: Callable[[Any], str] | None
    field: str
    beside_messages: bool  # Unsloth takes the field whatever else the row has.

    def reader(self, first: Any) -> Callable[[Any], Any] | None:
        """None if rows like this one go to the job as they are."""
        if "input_ids" in first:
            raise ValueError(
                "the rows have input_ids, which Cohort cannot train on. Give their text or"
                " messages, without that column."
            )
        if self.formatting_func is not None:
            if first and not isinstance(self.formatting_func(first), str):
                raise ValueError(
                    "formatting_func must take one row and return one string, as in TRL."
                )
            return self.formatting_func
        others = "messages" if "messages" in first else "a completion" if has_pair(first) else ""
        if isinstance(first.get(self.field), str) and (self.beside_messages or not others):
            return lambda row: row.get(self.field)
        if first and self.field not in ("text", "", "messages", "conversations"):
            why = f"have {others}, which TRL trains on" if others else "have no text of that name"
            raise ValueError(f"dataset_text_field is {self.field!r}, but the rows {why}.")
        return None

    def of(self, rows: Any) -> Any:
        """Other columns are left out, or the job would take the row for a conversation."""
        if (read := self.reader(first_row(rows))) is None:
            return rows

        def document(row: Any) -> dict[str, Any]:
            if row.get("image") or row.get("images"):
                raise ValueError("a row with an image needs messages or a prompt, not just a text.")
            return {"text": read(row)}

        return list(map(document, rows)) if hasattr(rows, "__len__") else map(document, rows)


def translate_masks(job: Settings, first: Any, is_text: bool) -> None:
    """A job without assistant_only_loss trains on answers, whether or not they have a role."""
    completion_only = job.pop("completion_only_loss", None)
    is_pair = has_pair(first) and not is_text
    is_conversation = not is_pair and not {"messages", "conversations"}.isdisjoint(first)
    if job["assistant_only_loss"] and is_text:
        raise ValueError(
            "assistant_only_loss is True, but a text does not say which parts are the assistant's."
            " Give the rows as messages, without a formatting_func or a dataset_text_field."
        )
    if completion_only and (is_text or (is_conversation and not job["assistant_only_loss"])):
        raise ValueError(
            "completion_only_loss needs the columns prompt and completion. For the answers of a"
            " conversation, give its messages and assistant_only_loss=True."
        )
    if job["assistant_only_loss"]:
        if completion_only is False and is_pair:
            raise ValueError(
                "completion_only_loss=False cannot go with assistant_only_loss, since a prompt's"
                " answers are not trained on. Give the whole conversation as messages."
            )
    elif is_pair if completion_only is None else completion_only:
        del job["assistant_only_loss"]
