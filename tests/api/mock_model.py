"""An OpenAI-compatible server with nothing but the standard routes, whose replies and pace a test chooses."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import run


class MockModel:
    """`reply` maps a prompt to text, or to a delta and a finish reason. A word is a token."""

    def __init__(self, reply, name="mock", pause=0.0, **last_fields):
        self.bodies = bodies = []
        self.keys = keys = []

        class Handler(BaseHTTPRequestHandler):
            def log_message(self, *arguments):
                pass

            def begin(self, found):
                keys.append(self.headers["Authorization"])
                self.send_response(200 if found else 404)
                self.end_headers()
                return found

            def event(self, **fields):
                self.wfile.write(f"data: {json.dumps(fields)}\r\n\r\n".encode())

            def do_GET(self):
                if self.begin(self.path == "/v1/models"):
                    self.wfile.write(json.dumps({"data": [{"id": name}]}).encode())

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if not self.begin(self.path.endswith("/completions")):
                    return
                bodies.append(body)
                messages = body.get("messages") or [{"content": body["prompt"]}]
                answer = reply(messages[-1]["content"])
                if isinstance(answer, str):
                    words = answer.split(" ")[: body["max_tokens"]]
                    deltas, finish = [{"content": word + " "} for word in words], "stop"
                else:
                    deltas, finish = [answer[0]], answer[1]
                for delta in deltas:
                    time.sleep(pause)
                    self.event(choices=[{"delta": delta}])
                self.event(choices=[{"delta": {}, "finish_reason": finish}])
                size = sum(len(message["content"].split()) for message in messages)
                self.event(choices=[], usage={"prompt_tokens": size, "completion_tokens": len(deltas)}, **last_fields)

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self.server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *exception):
        self.server.shutdown()
        self.server.server_close()


def measure(*arguments, status=0):
    """The rows of `pergola bench` or `pergola eval`."""
    result = run(*arguments, "-o", "jsonl")
    assert result.returncode == status, result.stderr + result.stdout[-2000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def by_test(rows, command=None):
    """The last summary of each name."""
    return {row["test"]: row for row in rows if "item" not in row and command in (None, row["command"])}
