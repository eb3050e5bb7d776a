from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JobEvent(_message.Message):
    __slots__ = ("step", "evaluation", "phase", "warning", "checkpoint", "resumed_from", "example", "worst_held_out", "printed")
    STEP_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FROM_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_FIELD_NUMBER: _ClassVar[int]
    WORST_HELD_OUT_FIELD_NUMBER: _ClassVar[int]
    PRINTED_FIELD_NUMBER: _ClassVar[int]
    step: Measures
    evaluation: Measures
    phase: str
    warning: str
    checkpoint: int
    resumed_from: int
    example: Example
    worst_held_out: Examples
    printed: str
    def __init__(self, step: _Optional[_Union[Measures, _Mapping]] = ..., evaluation: _Optional[_Union[Measures, _Mapping]] = ..., phase: _Optional[str] = ..., warning: _Optional[str] = ..., checkpoint: _Optional[int] = ..., resumed_from: _Optional[int] = ..., example: _Optional[_Union[Example, _Mapping]] = ..., worst_held_out: _Optional[_Union[Examples, _Mapping]] = ..., printed: _Optional[str] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("generated_tokens", "trained_tokens", "gpu_seconds", "run_seconds", "rollout_gpu_seconds")
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_GPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    generated_tokens: int
    trained_tokens: int
    gpu_seconds: float
    run_seconds: float
    rollout_gpu_seconds: float
    def __init__(self, generated_tokens: _Optional[int] = ..., trained_tokens: _Optional[int] = ..., gpu_seconds: _Optional[float] = ..., run_seconds: _Optional[float] = ..., rollout_gpu_seconds: _Optional[float] = ...) -> None: ...

class Examples(_message.Message):
    __slots__ = ("examples",)
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    examples: _containers.RepeatedCompositeFieldContainer[Example]
    def __init__(self, examples: _Optional[_Iterable[_Union[Example, _Mapping]]] = ...) -> None: ...

class Measures(_message.Message):
    __slots__ = ("step", "total_steps", "values")
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOTAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    step: int
    total_steps: int
    values: _containers.ScalarMap[str, float]
    def __init__(self, step: _Optional[int] = ..., total_steps: _Optional[int] = ..., values: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Example(_message.Message):
    __slots__ = ("step", "row", "prompt", "completions")
    class Turn(_message.Message):
        __slots__ = ("role", "text")
        ROLE_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        role: str
        text: str
        def __init__(self, role: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...
    class Completion(_message.Message):
        __slots__ = ("text", "reward", "advantage", "turns", "ended")
        TEXT_FIELD_NUMBER: _ClassVar[int]
        REWARD_FIELD_NUMBER: _ClassVar[int]
        ADVANTAGE_FIELD_NUMBER: _ClassVar[int]
        TURNS_FIELD_NUMBER: _ClassVar[int]
        ENDED_FIELD_NUMBER: _ClassVar[int]
        text: str
        reward: float
        advantage: float
        turns: _containers.RepeatedCompositeFieldContainer[Example.Turn]
        ended: str
        def __init__(self, text: _Optional[str] = ..., reward: _Optional[float] = ..., advantage: _Optional[float] = ..., turns: _Optional[_Iterable[_Union[Example.Turn, _Mapping]]] = ..., ended: _Optional[str] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    step: int
    row: int
    prompt: str
    completions: _containers.RepeatedCompositeFieldContainer[Example.Completion]
    def __init__(self, step: _Optional[int] = ..., row: _Optional[int] = ..., prompt: _Optional[str] = ..., completions: _Optional[_Iterable[_Union[Example.Completion, _Mapping]]] = ...) -> None: ...
