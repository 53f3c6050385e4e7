"""An OpenAI-compatible server that stands for a judge."""

import http.server
import json
import re
import threading
import time
from contextlib import contextmanager


def responses_in(question):
    return [json.loads(line) for line in re.findall(r"^Response(?: \d+)?:\n(.*)$", question, re.MULTILINE)]


def by_length(question):
    scores = [len(str(response)) % 11 for response in responses_in(question)]
    verdict = {"scores": scores} if '"scores"' in question else {"score": scores[0]}
    return json.dumps({"reason": "It is <b>long</b>.", **verdict})


@contextmanager
def judge_server(answer=by_length, seconds=0):
    """Yields its base URL, and the requests that it gets. `answer` gives the verdict's text, or an HTTP status."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            request |= {"path": self.path, "key": self.headers["authorization"], "began": time.monotonic()}
            requests.append(request)
            verdict = answer(request["messages"][0]["content"])
            time.sleep(seconds)
            request["ended"] = time.monotonic()
            self.send_response(verdict if isinstance(verdict, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    requests = []
    with Server(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{running.server_port}/v1", requests
        finally:
            running.shutdown()
