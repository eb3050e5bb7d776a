"""The gRPC face of a pool of episodes."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from cohort._episodes.host import LostError
from cohort._episodes.pool import EpisodePool
from cohort._rewards.messages import Failure
from cohort.v1.environment_pb2 import DescribeResponse, PlayRequest


def environment_methods(pool: EpisodePool) -> dict[str, Any]:
    """Requests and responses pass through as bytes."""

    async def describe(request: bytes, context: Any) -> bytes:
        assert pool.loaded is not None
        response = DescribeResponse(
            tools_json=pool.loaded.tools_json, has_reward=pool.loaded.has_reward
        )
        return response.SerializeToString()

    async def play(requests: AsyncIterator[bytes], context: Any) -> None:
        key = None
        try:
            async for request in requests:
                is_first = key is None
                if key is None:
                    reset = PlayRequest.FromString(request).reset
                    key = reset.group, reset.sample
                    pool.enter(key, reset.again)
                reply = await pool.play(key, request, is_first)
                if isinstance(reply, Failure):
                    await context.abort(grpc.StatusCode.ABORTED, reply.summary)
                await context.write(reply)
        except LostError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        finally:
            if key is not None:
                await pool.leave(key)  # The next episode may need its environment.

    return {
        "/cohort.v1.EnvironmentService/Describe": grpc.unary_unary_rpc_method_handler(describe),
        "/cohort.v1.EnvironmentService/Play": grpc.stream_stream_rpc_method_handler(play),
    }
