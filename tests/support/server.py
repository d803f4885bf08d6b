"""An OpenAI-compatible server on loopback, whose model copies the last label that it was shown."""

import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lever_grpo.episodes.rewards import judge
from lever_grpo.selector.readers import endpoint


class CopyingServer(ThreadingHTTPServer):
    """A completions and chat server that answers with the prompt's last label.

    It serves inside a `with` block, and records what it receives in `requests`. The fixed request
    that identifies its model is neither recorded nor interfered with.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.echoes = True  # whether `echo` returns the prompt's log-probs
        self.retry_after = 0.01
        self.interfere = lambda request: None  # may return a (status, text) to send instead

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore connection errors, since some tests have a client that gives up waiting."""

    @property
    def overrides(self):
        """The overrides that make this server the selector's reader."""
        return ["model=endpoint", "model.name=copier", f"model.base_url={self.url}"]

    def reply(self, request):
        """Return the one entry of `choices` that answers a request."""
        prompt = request.get("prompt") or request["messages"][-1]["content"]
        labels = re.findall(r"Label: (.+)\n", prompt) or ["none"]
        if "messages" in request:
            return {"message": {"role": "assistant", "content": labels[-1]}}
        if not (request.get("echo") and self.echoes):
            return {"text": f" {labels[-1]}"}
        start = prompt.rindex("Label:") + len("Label:")
        answer = prompt[start:].strip()
        probability = 0.05 + 0.6 * (answer == labels[-1]) + 0.3 * (answer == labels[0])
        tokens = [prompt[:1], prompt[1:start], prompt[start:], "!"]
        log_probs = [None, -7.0, math.log(probability), -9.0]
        return {"text": prompt + "!", "logprobs": {"tokens": tokens, "token_logprobs": log_probs}}


class _Handler(BaseHTTPRequestHandler):
    """Answers each POST with the server's reply, or with what its `interfere` returns."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request["authorization"] = self.headers["Authorization"]
        prompt = request.get("prompt") or request["messages"][-1]["content"]
        status, text = 200, None
        if not str(prompt).endswith((judge._PROBE, endpoint._PROBE)):
            self.server.requests.append(request)
            status, text = self.server.interfere(request) or (200, None)
        body = (text or json.dumps({"choices": [self.server.reply(request)]})).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", str(self.server.retry_after))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
