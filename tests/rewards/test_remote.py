"""gRPC and HTTP rewards, against servers on loopback that misbehave on purpose."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.reward_servers import NO_BACKUP_POLL, GrpcServer, HttpServer, Refusal, closed_port


@pytest.fixture(params=[GrpcServer, HttpServer], ids=["grpc", "http"])
def serve(request):
    return request.param


def as_numbers(texts):
    return [None if text == "none" else float(text) for text in texts]


def refuse(how):
    def answer(texts):
        raise Refusal(how)

    return answer


def reward(server, **settings):
    return {server.kind: server.address, "name": "judge", **settings}


def dead_address(serve, port):
    return port if serve.kind == "grpc" else f"http://{port}/get_reward"


def test_a_grpc_request_carries_the_whole_group(write_job, score):
    messages = [{"role": "user", "content": "Hi"}]
    rows = [{"prompt": "unused"}, {"prompt": messages, "gold": {"a": [1]}}]
    ids = {"completion_ids": [5, 6], "truncated": True}
    saved = [{"row": 1, "step": 3, "text": text, **ids} for text in ("1", "2")]
    with GrpcServer(as_numbers) as server:
        score(write_job([reward(server)], rows, max_steps=9), saved)
    (request,) = server.requests
    assert (request.reward, request.row, request.step, request.max_steps) == ("judge", 1, 2, 9)
    assert request.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert json.loads(request.messages_json) == messages
    assert json.loads(request.columns_json) == {"gold": {"a": [1]}}
    sent = [(one.text, one.token_ids, one.truncated) for one in request.completions]
    assert sent == [("1", [5, 6], True), ("2", [5, 6], True)]


def test_an_http_request_is_in_the_format_of_openrlhf(write_job, score):
    with HttpServer(as_numbers) as server:
        score(write_job([reward(server)]), ["1", "2"])
    assert server.requests == [
        {"query": ["Count: 1", "Count: 2"], "prompts": ["Count: "] * 2, "labels": ["1", "1"]}
    ]


def test_no_score_keeps_the_other_rewards_and_a_non_finite_one_fails(serve, write_job, score):
    with serve(as_numbers) as server:
        job = write_job([reward(server, weight=2), {"builtin": "regex", "pattern": "."}])
        result = score(job, ["1", "none", "0", "nan", "inf", "-inf"], code=1)
    assert result.rewards == [3, 1, 1, None, None, None]
    assert ["errors" in line for line in result.lines] == [False] * 3 + [True] * 3
    assert result.lines[0]["metrics"] == {"judge": {"size": 6}}
    assert "not a finite number" in result.stderr


def test_an_integer_past_64_bits_is_a_score(write_job, score):
    with HttpServer(lambda texts: list(map(int, texts))) as server:
        assert score(write_job([reward(server)]), ["2", str(2**70)]).rewards == [2, 2**70]


def test_a_server_that_fails_twice_and_then_answers_gives_right_scores(serve, write_job, score):
    def answer(texts):
        if len(server.requests) <= 2:
            raise Refusal("unavailable")
        return as_numbers(texts)

    with serve(answer) as server:
        assert score(write_job([reward(server)]), ["0.25", "4"]).rewards == [0.25, 4]
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("answer", "tries", "error"),
    [
        (refuse("unavailable"), 2, "UNAVAILABLE|503"),
        (refuse("invalid"), 1, "INVALID_ARGUMENT|400"),
        (refuse("forbidden"), 1, "PERMISSION_DENIED|403"),
        (lambda texts: [1], 2, "1 scores for 2 completions"),
    ],
    ids=["down", "invalid", "forbidden", "short"],
)
def test_a_lasting_failure_is_no_score_and_never_zero(
    serve, write_job, score, answer, tries, error
):
    with serve(answer) as server:
        result = score(write_job([reward(server, max_retries=1)]), ["1", "2"], code=1)
    assert result.rewards == [None, None]
    assert len(server.requests) == tries
    assert f"reward judge: {server.address}" in result.stderr
    assert any(words in result.stderr for words in error.split("|"))


def test_a_call_has_a_deadline(serve, write_job, score):
    with serve(lambda texts: [server.closing.wait()]) as server:
        job = write_job([reward(server, timeout_seconds=3, max_retries=0)])
        result = score(job, ["1"], code=1)
    assert result.rewards == [None]
    assert "no answer within 3s" in result.stderr


def test_calls_are_concurrent_up_to_the_limit(serve, write_job, score):
    three = threading.Barrier(3, timeout=30)
    inside, counts = set(), []

    def answer(texts):
        inside.add(texts[0])
        three.wait()
        server.closing.wait(0.05)  # Time for a fourth call to arrive, if one could.
        counts.append(len(inside))
        inside.remove(texts[0])
        return as_numbers(texts)

    saved = [{"row": 0, "step": n, "text": str(n)} for n in range(9)]
    with serve(answer) as server:
        assert score(write_job([reward(server, max_concurrency=3)]), saved).rewards == [*range(9)]
    assert max(counts) == 3


def test_work_is_spread_over_the_addresses_that_live(serve, write_job, score):
    saved = [{"row": 0, "step": n, "text": str(n)} for n in range(12)]
    with serve(as_numbers) as one, serve(as_numbers) as two, closed_port() as port:
        addresses = ",".join([dead_address(serve, port), one.address, two.address])
        result = score(write_job([{serve.kind: addresses, "max_concurrency": 1}]), saved)
    assert result.rewards == [*range(12)]
    assert min(len(one.requests), len(two.requests)) >= 4
    assert f"starts without {dead_address(serve, port)}" in result.stderr


def test_an_unreachable_server_is_reported_before_any_work(serve, write_job, score):
    with closed_port() as port:
        job = write_job([{serve.kind: dead_address(serve, port), "max_retries": 0}])
        result = score(job, ["1"], code=1)
    assert f"cannot reach {dead_address(serve, port)}" in result.stderr
    assert result.lines == []


def test_a_grpc_server_that_comes_up_is_found_by_the_retries(write_job, score):
    with ThreadPoolExecutor() as pool:
        with socket.create_server(("127.0.0.1", 0)) as absent:
            port = absent.getsockname()[1]
            job = write_job([{"grpc": f"127.0.0.1:{port}"}])
            result = pool.submit(score, job, ["1"], **NO_BACKUP_POLL)
            absent.settimeout(60)
            for _ in range(2):  # gRPC makes the second attempt by itself, between two calls.
                absent.accept()[0].close()
        with GrpcServer(as_numbers, port):
            assert result.result().rewards == [1]


def test_the_token_comes_from_the_environment(serve, write_job, score):
    with serve(as_numbers) as server:
        job = write_job([reward(server, token_env="COHORT_REWARD_TOKEN_A")])
        assert "COHORT_REWARD_TOKEN_A must hold" in score(job, ["1"], code=2).stderr
        score(job, ["1"], COHORT_REWARD_TOKEN_A="s3\n")
    assert server.authorization == "Bearer s3"
