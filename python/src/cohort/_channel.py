"""Connects to a learner by the same access rules as the command line."""

import os
from pathlib import Path
from typing import Any

import grpc

from cohort._address import Address

FilePath = str | os.PathLike[str]

_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A watch has no deadline, so only pings can tell a quiet job from a cut link.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def default_token() -> str:
    """What a learner that this user started on loopback asks for. Empty if there has been none."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    try:
        return (Path(config) / "cohort/token").read_text().strip()
    except OSError:
        return ""


def plain_channel(server: str) -> grpc.Channel:
    return grpc.insecure_channel(f"dns:///{Address.parse(server)}", _OPTIONS)


def tls_channel(
    server: str,
    authority: FilePath | None,
    cert: FilePath | None,
    key: FilePath | None,
    server_name: str | None,
) -> grpc.Channel:
    if (cert is None) != (key is None):
        raise ValueError("tls_cert and tls_key go together")
    files = [Path(path).read_bytes() if path else None for path in (authority, key, cert)]
    # The certificate must name the host as the user wrote it, which may be `localhost`.
    name = ("grpc.ssl_target_name_override", server_name or server.rpartition(":")[0])
    credentials = grpc.ssl_channel_credentials(*files)
    return grpc.secure_channel(f"dns:///{Address.parse(server)}", credentials, [*_OPTIONS, name])
