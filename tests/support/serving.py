"""`cohort serve`, behind OpenAI's client."""

import contextlib
import signal

import openai
from cohort._channel import default_token

from support.training import Process


@contextlib.contextmanager
def serving(run, folder, context=500):
    """The client's `server` is the process."""
    flags = ("--device=cpu", "--http=127.0.0.1:0", f"--max-context={context}")
    with Process(folder / "serve.log", "serve", run, *flags) as server:
        url = server.wait_for(r"at (http\S+)")[1]
        with openai.OpenAI(base_url=url, api_key=default_token(), max_retries=0) as client:
            client.server = server
            yield client
        server.popen.send_signal(signal.SIGTERM)
        server.wait()
