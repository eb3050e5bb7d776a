"""What a script's code refers to, and a fingerprint of it all that is the same in each process."""

import collections
import contextlib
import functools
import hashlib
import os
import re
import sys
import sysconfig
import types
from collections.abc import ItemsView, Iterator, KeysView, MappingView
from pathlib import Path
from typing import Any

CACHED = type(functools.cache(len))
_PLAIN = (str, bytes, int, float, complex, type(None), range, os.PathLike)
_HELD_BY_WRAPPERS = ("__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords")
_WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property),
    *(functools.partial, functools.cached_property, CACHED),
)
# The state of these libraries' types differs between two runs of one script.
_VARYING = re.compile(r"_?random\.|numpy\.random\.|torch\._C\.Generator$|os\._Environ$|.*Logger$")
_DERIVED_ATTRIBUTE = re.compile(r"_.*(hash|cache)")

Parts = Iterator[tuple[str, Any]]


def _is_own(module: Any) -> bool:
    """Whether the user wrote it, as against installed it."""
    if module == "__main__" or module not in sys.modules:
        return True
    file = getattr(sys.modules[module], "__file__", None)
    installed = file and not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return bool(file) and not installed and not str(file).startswith(sysconfig.get_path("stdlib"))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _variables(function: types.FunctionType) -> Parts:
    code, defaults = function.__code__, function.__defaults__ or ()
    for name in _names_in(code):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _is_a(value: Any, module: str, name: str) -> bool:
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_client(kind: type) -> bool:
    closes = any(hasattr(kind, name) for name in ("close", "aclose", "__exit__", "__aexit__"))
    holds_data = hasattr(kind, "__len__") or hasattr(kind, "tobytes")
    return kind.__name__.endswith("Client") or (closes and not holds_data)


def _attributes(name: str, value: Any, *keys: str) -> Parts:
    return ((f"{name}.{key}", getattr(value, key, None)) for key in keys)


def _state(name: str, value: Any, is_own: bool) -> Parts:
    """What a pickle of the object holds."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        reduced = None, getattr(value, "__name__", None), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        reduced = None, reduced
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    yield name, arguments
    if isinstance(state, dict) and all(isinstance(key, str) for key in state):
        for key in sorted(state):
            if is_own or not _DERIVED_ATTRIBUTE.match(key):
                yield f"{name}.{key}", state[key]
    else:
        yield name, state
    yield name, list(items or ())
    yield name, (list if isinstance(value, collections.OrderedDict) else dict)(pairs or ())


def _object_parts(name: str, value: Any) -> Parts:
    kind = type(value)
    if _is_own(kind.__module__):
        yield kind.__name__, kind
        yield from _state(name, value, is_own=True)
    elif _is_a(value, "datasets", "Dataset"):  # Its state names files of a cache.
        yield name, value.to_dict()
    elif hasattr(kind, "get_vocab"):  # A tokenizer keeps the options of its last call.
        yield name, value.get_vocab()
        yield from _attributes(name, value, "chat_template", "bos_token", "eos_token")
    elif _is_client(kind):
        yield from _attributes(name, value, *sorted({"model", "base_url"}.intersection(dir(value))))
    elif not _VARYING.match(f"{kind.__module__}.{kind.__name__}"):
        yield from _state(name, value, is_own=False)


def parts(name: str, value: Any) -> Parts:
    """What a value refers to, each as the script would name it."""
    if type(value) in (dict, types.MappingProxyType):
        yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
    elif type(value) in (list, tuple, set, frozenset) or isinstance(value, MappingView):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, _WRAPPERS):
        yield from ((name, getattr(value, a)) for a in _HELD_BY_WRAPPERS if hasattr(value, a))
    elif isinstance(value, types.CodeType):
        yield name, value.co_consts
    elif isinstance(value, types.FunctionType):
        if _is_own(value.__module__):
            yield name, value.__code__
            yield from _variables(value)
        elif value.__closure__ or "<locals>" in value.__qualname__:  # Of a library's factory.
            yield from (p for p in _variables(value) if p[0] not in value.__code__.co_names)
        yield from ((f"{name}.{key}", item) for key, item in vars(value).items())
    elif isinstance(value, type):
        if _is_own(value.__module__):
            yield from ((base.__name__, base) for base in value.__bases__)
            for key, item in sorted(vars(value).items()):
                if not key.startswith(("__", "_abc_")) or isinstance(item, types.FunctionType):
                    yield f"{name}.{key}", item
    elif not (isinstance(value, (*_PLAIN, types.ModuleType)) or _is_a(value, "torch", "Tensor")):
        yield from _object_parts(name, value)


def _tensor_essence(tensor: Any) -> Any:
    """Its pickle holds its place in memory."""
    if tensor.is_meta:
        return tensor.dtype, tensor.shape
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = dense.new_empty(dense.shape, device="cpu").copy_(dense).reshape(-1)
    content = flat.view(sys.modules["torch"].uint8).numpy()
    return tensor.dtype, tensor.shape, hashlib.sha256(content).digest()


def _essence(value: Any) -> Any:
    """What a value is apart from its parts, without its place in memory or in a file."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).digest()
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, types.ModuleType):
        file = getattr(value, "__file__", None) or ""
        is_own = _is_own(value.__name__) and os.path.isfile(file)
        return Path(file).read_bytes() if is_own else value.__name__
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return "named", value.__name__
    if _is_a(value, "torch", "Tensor"):
        return _tensor_essence(value)
    return "of type", type(value).__name__


def fingerprint(root: Any) -> str:
    """Of the user's code and of the values that it refers to. A pickle varies by chance."""
    known: dict[int, tuple[Any, str]] = {}  # While a value is held, no other has its id.

    def digest(value: Any) -> str:
        if isinstance(value, _PLAIN):
            return ascii(_essence(value))
        if id(value) in known:
            return known[id(value)][1]
        found = [ascii(_essence(value))]
        known[id(value)] = value, found[0]  # For its parts that refer back to it.
        if type(value) in (dict, types.MappingProxyType):
            pairs = [(digest(key), item) for key, item in value.items()]
            for key, item in sorted(pairs, key=lambda pair: pair[0]):
                found += key, digest(item)
        elif isinstance(value, set | frozenset | KeysView | ItemsView):
            found += sorted(map(digest, value))
        else:
            for name, part in parts("", value):
                found += name, digest(part)
        known[id(value)] = value, hashlib.sha256(ascii(found).encode()).hexdigest()
        return known[id(value)][1]

    return digest(root)
