"""Calls a reward function the way that TRL or verl would."""

import asyncio
import inspect
import io
import json
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cohort._rewards.messages import Failure, Group, Loaded, Scores

_IMAGE_KEYWORDS = {"image", "images"}
_TRL_KEYWORDS = {"prompts", "completions", "completion_ids", "truncated", "trainer_state"}
_TRL_KEYWORDS |= {"log_metric", "log_extra"}
_VERL_KEYWORDS = {"data_source", "extra_info", "solution_str"}
_GROUND_TRUTH_COLUMNS = ["ground_truth", "reward_model.ground_truth", "answer"]


class ConventionError(Exception):
    """The function does not fit the call. The message holds no row's contents."""


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' TrainerState that rewards use to follow a schedule."""

    global_step: int
    max_steps: int


def _as_float(value: Any) -> float | None:
    """Also takes the scalars of NumPy and PyTorch, but no text."""
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def as_score(value: Any) -> float | Failure | None:
    if value is None:
        return None
    score = _as_float(value)
    if score is None:
        return Failure("error", f"the function gave a {type(value).__name__} as a score")
    if not math.isfinite(score):
        return Failure("error", f"the function gave {score} as a score")
    return score


def _log_metric(scores: Scores, name: str, value: Any) -> None:
    number = _as_float(value)
    if number is not None and math.isfinite(number):
        scores.metrics.setdefault(str(name), []).append(number)


def open_images(files: list[bytes]) -> list[Any]:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ConventionError("images need Pillow in the reward's environment") from None
    return [ImageOps.exif_transpose(Image.open(io.BytesIO(data))) for data in files]


def _ground_truth(columns: Mapping[str, Any]) -> dict[str, Any]:
    """verl's place for it, or the plain column of another layout."""
    reward_model = columns.get("reward_model")
    if isinstance(reward_model, dict) and "ground_truth" in reward_model:
        return {"ground_truth": reward_model["ground_truth"]}
    for name in ("ground_truth", "answer"):
        if name in columns:
            return {"ground_truth": columns[name]}
    return {}


class RewardFunction:
    """A user's function, whose parameters tell which convention it follows."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        # One loop for the life of the process, since async clients bind to the first that they see.
        self._loop = asyncio.new_event_loop()
        self._environments: list[Any] | None = None  # Of the call under way.
        if "solution_str" in self._names:
            self._call = self._call_verl
        elif "solution_strs" in self._names:
            self._call = self._call_verl_batch
        elif self._takes_any or self._names & {"completions", "completion_ids", "environments"}:
            self._call = self._call_trl
        else:
            raise ConventionError(
                "the function must take completions, as in TRL, or solution_str, as in verl"
            )

    def describe(self, has_environments: bool = False) -> Loaded:
        given, truth = _TRL_KEYWORDS | ({"environments"} if has_environments else set()), ""
        if self._call == self._call_verl:
            given, truth = _VERL_KEYWORDS, "ground_truth"
        elif self._call == self._call_verl_batch:
            given, truth = {f"{name}s" for name in _VERL_KEYWORDS}, "ground_truths"
        columns = [name for name in self._required if name not in given | _IMAGE_KEYWORDS]
        return Loaded(
            needs=[_GROUND_TRUTH_COLUMNS if name == truth else [name] for name in columns],
            takes_images=bool(self._names & _IMAGE_KEYWORDS),
            needs_images=bool(_IMAGE_KEYWORDS.intersection(self._required)),
        )

    def _columns(self, group: Group) -> dict[str, Any]:
        columns: dict[str, Any] = json.loads(group.columns_json or "{}")
        for name, value in json.loads(group.prompt_column_json or "{}").items():
            if name in self._names or name not in ("prompt", "messages"):
                columns.setdefault(name, value)
        if group.images:
            images = open_images(group.images)
            columns |= {"images": images, "image": images[0]}
        # A spreadsheet's "Answer" also goes by the name that the function knows.
        spelling = {name.lower(): name for name in self._names}
        for name, value in list(columns.items()):
            columns.setdefault(spelling.get(name.lower(), name.lower()), value)
        return columns

    def __call__(self, group: Group, environments: list[Any] | None = None) -> Scores:
        scores = Scores([])
        self._environments = environments
        results = self._call(group, self._columns(group), scores)
        if isinstance(results, str | Mapping) or not isinstance(results, Iterable):
            raise ConventionError(f"the function gave a {type(results).__name__}, not a list")
        for result in results:
            if isinstance(result, Mapping) and "score" in result:
                for name in result.keys() - {"score"}:
                    _log_metric(scores, name, result[name])
                result = result["score"]
            scores.values.append(as_score(result))
        if len(scores.values) != len(group.completions):
            raise ConventionError("the function did not give one score for each completion")
        return scores

    def _call_trl(self, group: Group, columns: dict[str, Any], scores: Scores) -> Any:
        count = len(group.completions)
        arguments: dict[str, Any] = {"truncated": [c.truncated for c in group.completions]}
        arguments |= {name: [value] * count for name, value in columns.items()}
        texts = [c.text for c in group.completions]
        if any(c.messages_json for c in group.completions):
            arguments["prompts"] = [json.loads(c.prompt_messages_json) for c in group.completions]
            arguments["completions"] = [json.loads(c.messages_json) for c in group.completions]
        elif group.messages_json:
            arguments["prompts"] = [json.loads(group.messages_json) for _ in texts]
            arguments["completions"] = [[{"role": "assistant", "content": t}] for t in texts]
        else:
            arguments["prompts"] = [group.prompt] * count
            arguments["completions"] = texts
        arguments["completion_ids"] = [c.token_ids for c in group.completions]
        arguments["trainer_state"] = TrainerState(group.step, group.max_steps)
        arguments["log_metric"] = lambda name, value: _log_metric(scores, name, value)
        arguments["log_extra"] = lambda column, values: None
        if self._environments is not None:
            arguments["environments"] = self._environments
        return self._invoke([arguments])[0]

    def _call_verl(self, group: Group, columns: dict[str, Any], scores: Scores) -> Any:
        row = self._verl_row(columns)
        row = {name: columns[name] for name in self._names & columns.keys()} | row
        return self._invoke([{**row, "solution_str": c.text} for c in group.completions])

    def _call_verl_batch(self, group: Group, columns: dict[str, Any], scores: Scores) -> Any:
        texts = [c.text for c in group.completions]
        row = {name: columns[name] for name in self._names & columns.keys()}
        row |= {f"{name}s": value for name, value in self._verl_row(columns).items()}
        arguments = {name: [value] * len(texts) for name, value in row.items()}
        return self._invoke([{**arguments, "solution_strs": texts}])[0]

    @staticmethod
    def _verl_row(columns: dict[str, Any]) -> dict[str, Any]:
        extra_info = columns.get("extra_info") or {}
        if "images" in columns:
            extra_info = {**extra_info, "images": columns["images"]}
        row = {"data_source": columns.get("data_source"), "extra_info": extra_info}
        return row | _ground_truth(columns)

    def _invoke(self, calls: list[dict[str, Any]]) -> list[Any]:
        """Calls the function with each set of keywords; an async one with all at once."""
        for name in self._required:
            if name not in calls[0]:
                raise ConventionError(f"the function needs {name}, but the row has no such column")
        if not self._takes_any:
            calls = [{k: v for k, v in call.items() if k in self._names} for call in calls]
        results = [self._function(**call) for call in calls]
        if any(inspect.isawaitable(result) for result in results):
            return self._loop.run_until_complete(_gather(results))
        return results


async def _gather(calls: list[Awaitable[Any]]) -> list[Any]:
    # Waits for all before raising, so that none runs on into the next group's time.
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
