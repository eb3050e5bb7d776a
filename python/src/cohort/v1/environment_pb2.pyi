from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("tools_json", "has_reward")
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    HAS_REWARD_FIELD_NUMBER: _ClassVar[int]
    tools_json: str
    has_reward: bool
    def __init__(self, tools_json: _Optional[str] = ..., has_reward: _Optional[bool] = ...) -> None: ...

class PlayRequest(_message.Message):
    __slots__ = ("reset", "calls", "finish", "answer_json")
    class Reset(_message.Message):
        __slots__ = ("row", "columns_json", "images", "group", "sample", "again")
        ROW_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_JSON_FIELD_NUMBER: _ClassVar[int]
        IMAGES_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        SAMPLE_FIELD_NUMBER: _ClassVar[int]
        AGAIN_FIELD_NUMBER: _ClassVar[int]
        row: int
        columns_json: str
        images: _containers.RepeatedScalarFieldContainer[bytes]
        group: int
        sample: int
        again: bool
        def __init__(self, row: _Optional[int] = ..., columns_json: _Optional[str] = ..., images: _Optional[_Iterable[bytes]] = ..., group: _Optional[int] = ..., sample: _Optional[int] = ..., again: _Optional[bool] = ...) -> None: ...
    class Call(_message.Message):
        __slots__ = ("name", "arguments_json")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ARGUMENTS_JSON_FIELD_NUMBER: _ClassVar[int]
        name: str
        arguments_json: str
        def __init__(self, name: _Optional[str] = ..., arguments_json: _Optional[str] = ...) -> None: ...
    class Calls(_message.Message):
        __slots__ = ("calls",)
        CALLS_FIELD_NUMBER: _ClassVar[int]
        calls: _containers.RepeatedCompositeFieldContainer[PlayRequest.Call]
        def __init__(self, calls: _Optional[_Iterable[_Union[PlayRequest.Call, _Mapping]]] = ...) -> None: ...
    RESET_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    ANSWER_JSON_FIELD_NUMBER: _ClassVar[int]
    reset: PlayRequest.Reset
    calls: PlayRequest.Calls
    finish: bool
    answer_json: str
    def __init__(self, reset: _Optional[_Union[PlayRequest.Reset, _Mapping]] = ..., calls: _Optional[_Union[PlayRequest.Calls, _Mapping]] = ..., finish: _Optional[bool] = ..., answer_json: _Optional[str] = ...) -> None: ...

class PlayResponse(_message.Message):
    __slots__ = ("results", "reward", "request_json")
    class Block(_message.Message):
        __slots__ = ("text", "image")
        TEXT_FIELD_NUMBER: _ClassVar[int]
        IMAGE_FIELD_NUMBER: _ClassVar[int]
        text: str
        image: bytes
        def __init__(self, text: _Optional[str] = ..., image: _Optional[bytes] = ...) -> None: ...
    class Result(_message.Message):
        __slots__ = ("content", "failed")
        CONTENT_FIELD_NUMBER: _ClassVar[int]
        FAILED_FIELD_NUMBER: _ClassVar[int]
        content: _containers.RepeatedCompositeFieldContainer[PlayResponse.Block]
        failed: bool
        def __init__(self, content: _Optional[_Iterable[_Union[PlayResponse.Block, _Mapping]]] = ..., failed: _Optional[bool] = ...) -> None: ...
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_JSON_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[PlayResponse.Result]
    reward: float
    request_json: str
    def __init__(self, results: _Optional[_Iterable[_Union[PlayResponse.Result, _Mapping]]] = ..., reward: _Optional[float] = ..., request_json: _Optional[str] = ...) -> None: ...
