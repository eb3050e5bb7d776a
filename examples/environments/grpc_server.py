"""An environment over gRPC, in which the model guesses a row's `secret`: grpc_server.py HOST:PORT

The job says environment: {grpc: HOST:PORT, token_env: COHORT_REWARD_TOKEN}, and both sides have the
same secret in that variable.
"""

import asyncio
import hmac
import json
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc
from cohort.v1.environment_pb2 import DescribeRequest, DescribeResponse, PlayRequest, PlayResponse
from cohort.v1.environment_pb2_grpc import add_EnvironmentServiceServicer_to_server

GUESS = {
    "name": "guess",
    "description": "Says whether the number is higher, lower or right.",
    "parameters": {
        "type": "object",
        "properties": {"number": {"type": "integer"}},
        "required": ["number"],
    },
}


def say(text: str, failed: bool = False) -> PlayResponse.Result:
    return PlayResponse.Result(content=[PlayResponse.Block(text=text)], failed=failed)


class Game:
    def __init__(self, secret: int) -> None:
        self.secret = secret
        self.won = False

    def guess(self, call: PlayRequest.Call) -> PlayResponse.Result:
        arguments = json.loads(call.arguments_json)
        number = arguments.get("number") if isinstance(arguments, dict) else None
        if call.name != "guess" or not isinstance(number, int):
            return say("Call guess with a whole number.", failed=True)
        self.won |= number == self.secret
        return say(
            "higher" if self.secret > number else "lower" if self.secret < number else "right"
        )


async def check_token(context: Any) -> None:
    given = dict(context.invocation_metadata()).get("authorization", "")
    if not hmac.compare_digest(given, "Bearer " + os.environ["COHORT_REWARD_TOKEN"]):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")


class Guessing:
    async def Describe(self, request: DescribeRequest, context: Any) -> DescribeResponse:
        await check_token(context)
        return DescribeResponse(
            tools_json=json.dumps([{"type": "function", "function": GUESS}]), has_reward=True
        )

    async def Play(
        self, requests: AsyncIterator[PlayRequest], context: Any
    ) -> AsyncIterator[PlayResponse]:
        await check_token(context)
        async for request in requests:
            if request.HasField("reset"):
                game = Game(json.loads(request.reset.columns_json)["secret"])
                yield PlayResponse()
            elif request.HasField("calls"):
                yield PlayResponse(results=map(game.guess, request.calls.calls))
            else:
                yield PlayResponse(reward=float(game.won))


async def serve(address: str) -> None:
    server = grpc.aio.server()
    add_EnvironmentServiceServicer_to_server(Guessing(), server)  # type: ignore[no-untyped-call]
    port = server.add_insecure_port(address)
    await server.start()
    print(f"listening on {address.rpartition(':')[0]}:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
