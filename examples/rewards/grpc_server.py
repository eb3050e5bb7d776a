"""A reward server written straight against proto/cohort/v1/reward.proto.

It gives 1 to an answer whose numbers are the row's `numbers`, in order, and otherwise 0.
"""

import argparse
import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
from cohort.v1.reward_pb2 import ScoreRequest, ScoreResponse


def score(request: ScoreRequest, context: grpc.ServicerContext) -> ScoreResponse:
    numbers = json.loads(request.columns_json or "{}").get("numbers")
    response = ScoreResponse()
    for completion in request.completions:
        if numbers is None:
            response.scores.add()  # The reward does not apply to this row.
            continue
        right = re.findall(r"\d+", completion.text) == [str(n) for n in sorted(numbers)]
        response.scores.add(value=float(right))
    response.metrics["cut_off"] = sum(completion.truncated for completion in request.completions)
    return response


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listen", default="127.0.0.1:7100", metavar="HOST:PORT")
    address = parser.parse_args().listen
    method = grpc.unary_unary_rpc_method_handler(
        score, ScoreRequest.FromString, ScoreResponse.SerializeToString
    )
    service = grpc.method_handlers_generic_handler("cohort.v1.RewardService", {"Score": method})
    server = grpc.server(ThreadPoolExecutor(16), [service])
    port = server.add_insecure_port(address)
    server.start()
    print(f"listening on {address.rpartition(':')[0]}:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
