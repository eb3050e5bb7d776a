"""The gRPC face of a server."""

import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from statistics import fmean
from typing import Any

import grpc

from cohort._rewards.messages import Completion, Failure, Group, Scores
from cohort._rewards.monitor import Monitor
from cohort.v1.reward_pb2 import ScoreRequest, ScoreResponse

# grpc.health.v1.HealthCheckResponse, as bytes. Its own package would pin the user's protobuf.
_SERVING = b"\x08\x01"
_NOT_SERVING = b"\x08\x02"


def to_group(request: ScoreRequest) -> Group:
    return Group(
        prompt=request.prompt,
        messages_json=request.messages_json,
        columns_json=request.columns_json,
        completions=[
            Completion(
                c.text,
                [*c.token_ids],
                c.truncated,
                c.messages_json,
                c.prompt_messages_json,
                c.sample,
            )
            for c in request.completions
        ],
        images=list(request.images),
        step=request.step,
        max_steps=request.max_steps,
        prompt_column_json=request.prompt_column_json,
    )


def reward_methods(
    score: Callable[[ScoreRequest], Awaitable[Scores]], monitor: Monitor
) -> dict[str, Any]:
    async def answer(request: ScoreRequest, context: Any) -> ScoreResponse:
        if not request.completions:
            return ScoreResponse()
        start = time.monotonic()
        scores = await score(request)
        monitor.record_request(scores, time.monotonic() - start)
        response = ScoreResponse(metrics={k: fmean(v) for k, v in scores.metrics.items()})
        for value in scores.values:
            if isinstance(value, Failure):
                response.scores.add(error=value.summary)
            else:
                response.scores.add(value=value)
        return response

    handler = grpc.unary_unary_rpc_method_handler(
        answer, ScoreRequest.FromString, ScoreResponse.SerializeToString
    )
    return {"/cohort.v1.RewardService/Score": handler}


class Service(grpc.GenericRpcHandler):
    """Methods by their full names, behind a token, and a health check that needs none."""

    def __init__(self, methods: Mapping[str, Any], healthy: Callable[[], bool], token: str) -> None:
        self._methods = methods
        self._healthy = healthy
        self._authorization = f"Bearer {token}".encode() if token else None

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        if details.method == "/grpc.health.v1.Health/Check":
            return grpc.unary_unary_rpc_method_handler(self._check_health)
        if details.method in self._methods and not self._admits(details):
            # As a stream, the call is refused before its request is read.
            return grpc.stream_unary_rpc_method_handler(self._refuse)
        return self._methods.get(details.method)

    def _admits(self, details: grpc.HandlerCallDetails) -> bool:
        if self._authorization is None:
            return True
        given = dict(details.invocation_metadata).get("authorization", "")
        return hmac.compare_digest(str(given).encode(), self._authorization)

    async def _refuse(self, requests: AsyncIterator[bytes], context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

    async def _check_health(self, request: bytes, context: Any) -> bytes:
        return _SERVING if self._healthy() else _NOT_SERVING
