"""Serves a reward function, written for TRL or verl, over Cohort's gRPC reward API."""

import argparse
import asyncio
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import grpc

from cohort._address import Address
from cohort._episodes.messages import Setup
from cohort._episodes.pool import EpisodePool
from cohort._episodes.service import environment_methods
from cohort._rewards.messages import Target
from cohort._rewards.monitor import Monitor, printable
from cohort._rewards.pool import Pool
from cohort._rewards.service import Service, reward_methods, to_group

__all__ = ["main"]

_TOKEN_VARIABLE = "COHORT_REWARD_TOKEN"
# From the learner: a certificate and its key, as PEM.
_TLS_VARIABLE = "COHORT_REWARD_TLS"
_MAX_REQUEST_BYTES = 512 << 20
# How long the calls under way get to finish after SIGTERM.
_GRACE_SECONDS = 20

_PROTOCOL = 1  # kPythonProtocol of the program that starts this server.


class _StartError(Exception):
    pass


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="cohort-reward-server",
        description=__doc__,
        epilog=f"If {_TOKEN_VARIABLE} is set, callers need that bearer token.",
    )
    add = parser.add_argument
    add("function", help="file.py:function or package.module:function")
    add("--listen", default="127.0.0.1:7100", metavar="HOST:PORT", help="default: %(default)s")
    add("--http", metavar="HOST:PORT", help="where to serve /healthz and /metrics")
    add("--processes", type=int, default=8, help="the most that run the function; default: 8")
    add("--timeout-seconds", type=float, default=60, help="the limit on a call; default: 60")
    add("--tls-cert", type=Path, help="the server's certificate chain, as PEM")
    add("--tls-key", type=Path, help="the key of --tls-cert, as PEM")
    add("--insecure", action="store_true", help="allow the network without a token")
    add("--log-exceptions", action="store_true", help="log their messages, which may quote rows")
    # The learner starts the server with this, and reads one line from its standard output.
    add("--announce", action="store_true", help=argparse.SUPPRESS)
    # With this, `function` is JSON that names a job's tools, environment or agent, and rewards.
    add("--episodes", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    try:
        args.listen = Address.parse(args.listen)
        args.http = args.http and Address.parse(args.http)
    except ValueError as error:
        parser.error(str(error))
    if args.processes < 1 or not args.timeout_seconds > 0:
        parser.error("--processes and --timeout-seconds must be positive")
    if (args.tls_cert is None) != (args.tls_key is None):
        parser.error("give both --tls-cert and --tls-key")
    return args


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _StartError(f"cannot read {path}: {error.strerror}") from None


def _find_target(text: str) -> Target:
    source, _, name = text.rpartition(":")
    if not source or not name:
        raise _StartError(f"{text} must be file.py:function or package.module:function")
    if not source.endswith(".py"):
        return Target(source, name, None)
    return Target(os.path.abspath(source), name, _read(Path(source)))


def _find_setup(text: str) -> Setup:
    named = json.loads(text)
    return Setup(
        tools=[_find_target(tool) for tool in named["tools"]],
        environment=_find_target(named["environment"]) if named["environment"] else None,
        agent=_find_target(named["agent"]) if named["agent"] else None,
        rewards={r["name"]: _find_target(r["python"]) for r in named["rewards"]},
        reward_timeouts={r["name"]: r["timeout_seconds"] for r in named["rewards"]},
    )


def _make_pool(args: argparse.Namespace) -> tuple[Pool | EpisodePool, Monitor, dict[str, Any]]:
    """Also returns its gRPC methods."""
    # The learner passes what its own server prints to the job's owner.
    shows_messages = args.announce or args.log_exceptions
    if args.episodes:
        setup = _find_setup(args.function)
        monitor = Monitor(
            "agent" if setup.agent else "environment" if setup.environment else "tool",
            shows_messages,
        )
        episodes = EpisodePool(setup, args.processes, args.timeout_seconds, monitor.record_failure)
        rewards = reward_methods(
            lambda asked: episodes.score(asked.reward, asked.group, to_group(asked)), monitor
        )
        return episodes, monitor, rewards | environment_methods(episodes)
    target = _find_target(args.function)
    monitor = Monitor(f"reward {target.name}", shows_messages)
    pool = Pool(target, args.processes, args.timeout_seconds, monitor.record_failure)
    return pool, monitor, reward_methods(lambda asked: pool.score(to_group(asked)), monitor)


def _bind(server: grpc.aio.Server, args: argparse.Namespace, pem: bytes) -> int:
    try:
        if args.tls_cert is None and not pem:
            return server.add_insecure_port(str(args.listen))
        pair = (pem, pem) if pem else (_read(args.tls_key), _read(args.tls_cert))
        credentials = grpc.ssl_server_credentials([pair])
        return server.add_secure_port(str(args.listen), credentials)
    except RuntimeError:
        files = ", and the TLS files a PEM certificate and its key" if args.tls_cert else ""
        raise _StartError(
            f"cannot listen on {args.listen}. The port must be free{files}."
        ) from None


async def _serve(args: argparse.Namespace) -> None:
    token = os.environ.pop(_TOKEN_VARIABLE, "").strip()  # The function need not see it.
    pem = os.environ.pop(_TLS_VARIABLE, "").encode()
    if not (token or args.insecure or args.listen.is_loopback):
        raise _StartError(f"anyone could call {args.listen}. Set {_TOKEN_VARIABLE} or --insecure.")
    pool, monitor, methods = _make_pool(args)
    server = grpc.aio.server(
        handlers=[Service(methods, lambda: pool.size > 0, token)],
        options=[("grpc.max_receive_message_length", _MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)],
    )
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        if failure := await pool.start():
            print(printable(failure.traceback), end="", file=sys.stderr)
            what = "" if args.episodes else f"{args.function}: "
            raise _StartError(f"cannot load {what}{failure.summary}")
        port = _bind(server, args, pem)
        await server.start()
        line = f"listening on {args.listen._replace(port=port)}"
        if args.http:
            try:
                http_port = monitor.serve_http(args.http.host, args.http.port, lambda: pool.size)
            except OSError as error:
                raise _StartError(f"cannot listen on {args.http}: {error.strerror}") from None
            line += f", with metrics at http://{args.http._replace(port=http_port)}/metrics"
        if args.announce and pool.loaded:
            ready = {"protocol": _PROTOCOL, "port": port, **asdict(pool.loaded)}
            line = "cohort-reward-ready " + json.dumps(ready)
        print(line, flush=True)
        await asyncio.Event().wait()
    finally:
        await server.stop(0 if args.announce else _GRACE_SECONDS)
        await pool.close()


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse_arguments(argv)
    try:
        asyncio.run(_serve(args))
    except asyncio.CancelledError:
        pass
    except _StartError as error:
        if args.announce:
            print("cohort-reward-error", *str(error).splitlines(), flush=True)
        else:
            print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
