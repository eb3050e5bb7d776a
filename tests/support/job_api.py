"""The job API through grpcio, with no conveniences in between."""

import json

import grpc
from cohort._channel import default_token
from cohort.v1 import job_service_pb2 as api
from google.protobuf import json_format, message_factory

from support.reward_servers import wait_until

FINISHED = (api.Job.SUCCEEDED, api.Job.FAILED, api.Job.CANCELLED)
# The first call after a learner's restart may still take the connection to the old one.
_AFTER_A_RESTART = {
    "name": [{"service": "cohort.v1.JobService", "method": "GetJob"}],
    "retryPolicy": {
        "maxAttempts": 3,
        "initialBackoff": "0.1s",
        "maxBackoff": "0.1s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE"],
    },
}


class Api:
    """Each method of JobService, with its request's fields as keyword arguments."""

    def __init__(self, address, timeout=120, token=None):
        self._token = token
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 200),
            ("grpc.service_config", json.dumps({"methodConfig": [_AFTER_A_RESTART]})),
        ]
        self.channel = grpc.insecure_channel(address, options)
        self._timeout = timeout

    def __getattr__(self, name):
        method = api.DESCRIPTOR.services_by_name["JobService"].methods_by_name[name]
        request, reply = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        make = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        call = make(f"/cohort.v1.JobService/{name}", request.SerializeToString, reply.FromString)
        return lambda **fields: call(
            json_format.ParseDict(fields, request()),
            self._timeout,
            self.metadata(),
            wait_for_ready=True,
        )

    def metadata(self):
        return [("authorization", f"Bearer {self._token or default_token()}")]

    def await_step(self, job_id, step):
        def reached():
            job = self.GetJob(id=job_id)
            assert job.step >= step or job.state not in FINISHED, job
            return job.step >= step

        wait_until(reached, self._timeout)

    def await_state(self, job_id, *states):
        wait_until(lambda: self.GetJob(id=job_id).state in (*states, *FINISHED), self._timeout)
        job = self.GetJob(id=job_id)
        assert job.state in states, job
        return job
