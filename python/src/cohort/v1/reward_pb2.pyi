from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ScoreRequest(_message.Message):
    __slots__ = ("reward", "row", "prompt", "messages_json", "columns_json", "completions", "images", "step", "max_steps", "prompt_column_json", "group")
    class Completion(_message.Message):
        __slots__ = ("text", "token_ids", "truncated", "messages_json", "prompt_messages_json", "sample")
        TEXT_FIELD_NUMBER: _ClassVar[int]
        TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
        TRUNCATED_FIELD_NUMBER: _ClassVar[int]
        MESSAGES_JSON_FIELD_NUMBER: _ClassVar[int]
        PROMPT_MESSAGES_JSON_FIELD_NUMBER: _ClassVar[int]
        SAMPLE_FIELD_NUMBER: _ClassVar[int]
        text: str
        token_ids: _containers.RepeatedScalarFieldContainer[int]
        truncated: bool
        messages_json: str
        prompt_messages_json: str
        sample: int
        def __init__(self, text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., truncated: _Optional[bool] = ..., messages_json: _Optional[str] = ..., prompt_messages_json: _Optional[str] = ..., sample: _Optional[int] = ...) -> None: ...
    REWARD_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_JSON_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_JSON_FIELD_NUMBER: _ClassVar[int]
    COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_COLUMN_JSON_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    reward: str
    row: int
    prompt: str
    messages_json: str
    columns_json: str
    completions: _containers.RepeatedCompositeFieldContainer[ScoreRequest.Completion]
    images: _containers.RepeatedScalarFieldContainer[bytes]
    step: int
    max_steps: int
    prompt_column_json: str
    group: int
    def __init__(self, reward: _Optional[str] = ..., row: _Optional[int] = ..., prompt: _Optional[str] = ..., messages_json: _Optional[str] = ..., columns_json: _Optional[str] = ..., completions: _Optional[_Iterable[_Union[ScoreRequest.Completion, _Mapping]]] = ..., images: _Optional[_Iterable[bytes]] = ..., step: _Optional[int] = ..., max_steps: _Optional[int] = ..., prompt_column_json: _Optional[str] = ..., group: _Optional[int] = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ("scores", "metrics")
    class Score(_message.Message):
        __slots__ = ("value", "error")
        VALUE_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        value: float
        error: str
        def __init__(self, value: _Optional[float] = ..., error: _Optional[str] = ...) -> None: ...
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SCORES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    scores: _containers.RepeatedCompositeFieldContainer[ScoreResponse.Score]
    metrics: _containers.ScalarMap[str, float]
    def __init__(self, scores: _Optional[_Iterable[_Union[ScoreResponse.Score, _Mapping]]] = ..., metrics: _Optional[_Mapping[str, float]] = ...) -> None: ...
