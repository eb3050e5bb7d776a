"""The gRPC face of a pool."""

import hmac
import time
from collections.abc import AsyncIterator
from statistics import fmean
from typing import Any

import grpc

from cohort._rewards.messages import Completion, Failure, Group
from cohort._rewards.monitor import Monitor
from cohort._rewards.pool import Pool
from cohort.v1.reward_pb2 import ScoreRequest, ScoreResponse

# grpc.health.v1.HealthCheckResponse, as bytes. Its own package would pin the user's protobuf.
_SERVING = b"\x08\x01"
_NOT_SERVING = b"\x08\x02"


def _to_group(request: ScoreRequest) -> Group:
    return Group(
        prompt=request.prompt,
        messages_json=request.messages_json,
        columns_json=request.columns_json,
        completions=[Completion(c.text, [*c.token_ids], c.truncated) for c in request.completions],
        images=list(request.images),
        step=request.step,
        max_steps=request.max_steps,
        prompt_column_json=request.prompt_column_json,
    )


class RewardService(grpc.GenericRpcHandler):
    def __init__(self, pool: Pool, monitor: Monitor, token: str) -> None:
        self._pool = pool
        self._monitor = monitor
        self._authorization = f"Bearer {token}".encode() if token else None

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        if details.method == "/grpc.health.v1.Health/Check":
            return grpc.unary_unary_rpc_method_handler(self._check_health)
        if details.method != "/cohort.v1.RewardService/Score":
            return None
        if not self._admits(details):
            # As a stream, the call is refused before its request is read.
            return grpc.stream_unary_rpc_method_handler(self._refuse)
        return grpc.unary_unary_rpc_method_handler(
            self._score, ScoreRequest.FromString, ScoreResponse.SerializeToString
        )

    def _admits(self, details: grpc.HandlerCallDetails) -> bool:
        if self._authorization is None:
            return True
        given = dict(details.invocation_metadata).get("authorization", "")
        return hmac.compare_digest(str(given).encode(), self._authorization)

    async def _refuse(self, requests: AsyncIterator[bytes], context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

    async def _check_health(self, request: bytes, context: Any) -> bytes:
        return _SERVING if self._pool.size > 0 else _NOT_SERVING

    async def _score(self, request: ScoreRequest, context: Any) -> ScoreResponse:
        if not request.completions:
            return ScoreResponse()
        start = time.monotonic()
        scores = await self._pool.score(_to_group(request))
        self._monitor.record_request(scores, time.monotonic() - start)
        response = ScoreResponse(metrics={k: fmean(v) for k, v in scores.metrics.items()})
        for value in scores.values:
            if isinstance(value, Failure):
                response.scores.add(error=value.summary)
            else:
                response.scores.add(value=value)
        return response
