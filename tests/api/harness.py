"""Starts the real program, and talks to it as users' clients do."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import anthropic
import openai

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("PERGOLA_PROGRAM", ROOT / "build/cpu/bin/pergola")).resolve()
FAULTY_PROGRAM = PROGRAM.with_name("pergola_with_faults")  # See tests/faults.
TINY = ROOT / "models/tiny"
SHARED = Path(os.environ.get("PERGOLA_SHARED", ROOT.parent / "shared"))
FIXTURES = SHARED / "fixtures"
GREETING = "Hello! I am a tiny test model."
ENDLESS = {"prompt": "def", "ignore_eos": True, "temperature": 1}
PATIENCE = 120  # Seconds. Only a hang should reach it.


def user(text):
    return {"role": "user", "content": text}


def function(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description, "parameters": parameters}


def chat_tools(*functions):
    return [{"type": "function", "function": one} for one in functions]


# The tools that the tiny models were trained to call.
STRING = {"type": "string"}
WEATHER = function("get_weather", "Get the weather in a city", city=STRING)
TIMER = function("set_timer", "Set a timer", minutes={"type": "integer"}, label=STRING, repeat={"type": "boolean"})
WRITE_FILE = function("write_file", "Write a file", path=STRING, content=STRING)
CODE = "def total(values):\n    result = 0\n    for value in values:\n        result += value\n    return result"


def filler(count, start=0):
    """About 20 tokens of Python for each count."""
    return "".join(f"def step_{i}(x):\n    return x * {i % 9} + {i % 7}\n\n" for i in range(start, start + count))


def written_call(name, *values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values)
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def writing(server, text):
    """Fields that make the model write exactly `text`: a grammar spells it, and a ban rules out calls of its own."""
    grammar = "root ::= " + json.dumps(text, ensure_ascii=False)
    return {"grammar": grammar, "banned_tokens": server.tokens("<tool_call>"), "enable_thinking": False}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def run(*arguments, stdin=b"", program=PROGRAM, **options):
    result = subprocess.run([program, *map(str, arguments)], input=stdin, capture_output=True, timeout=600, **options)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        lines = [line.removeprefix("data: ") for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]


class Server:
    """`pergola serve` on a free loopback port, for the length of a `with`."""

    def __init__(self, *arguments, key="none", context=8192, environment=None, program=PROGRAM):
        self.key = key
        self.exit_status = 0  # That it must end with.
        self.arguments = [program, "serve", "--port", "0", "-c", str(context), *map(str, arguments)]
        self.environment = os.environ | (environment or {})

    def __enter__(self):
        self.log_file = tempfile.NamedTemporaryFile()
        self.process = subprocess.Popen(self.arguments, stderr=self.log_file, env=self.environment)
        try:
            self.port = int(wait_until(self._announced_port)[1])
            self.url = f"http://127.0.0.1:{self.port}"
            wait_until(self._ready)
        except BaseException:
            self.process.kill()
            raise
        settings = {"api_key": self.key, "max_retries": 0, "timeout": PATIENCE}
        self.openai = openai.OpenAI(base_url=self.url + "/v1", **settings)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **settings)
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGTERM)
        try:
            assert self.process.wait(PATIENCE) == self.exit_status, self.log
        finally:
            self.process.kill()
            self.log_file.close()

    def _announced_port(self):
        assert self.process.poll() is None, self.log
        return re.search(r"listening on http://\S+:(\d+)\n", self.log)

    def _ready(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(ConnectionError):
            return self.get("/health").status == 200

    @property
    def log(self):
        return Path(self.log_file.name).read_text()

    def send(self, method, path, body=None, headers=None):
        """Sends a request, and returns the connection without waiting for the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, {"Authorization": f"Bearer {self.key}"} | (headers or {}))
        return connection

    def request(self, method, path, body=None, headers=None):
        with contextlib.closing(self.send(method, path, body, headers)) as connection:
            reply = connection.getresponse()
            return Response(reply.status, reply.headers, reply.read().decode())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def call(self, path, **body):
        reply = self.post(path, body)
        assert reply.status == 200, reply.text
        return reply.json

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def metric(self, name):
        return float(re.search(rf"^\w+:{name} (\S+)$", self.get("/metrics").text, re.MULTILINE)[1])

    def memory(self, name):
        """The bytes that the kernel gives under this name, such as VmHWM."""
        return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])

    def tokens(self, text):
        return self.call("/tokenize", content=text)["tokens"]

    def prompt(self, messages, **fields):
        return self.call("/apply-template", messages=messages, **fields)["prompt"]

    def _create(self, messages, fields, **options):
        messages = [user(messages)] if isinstance(messages, str) else messages
        fields = {"temperature": 0, "max_tokens": 400} | fields
        return self.openai.chat.completions.create(model="any", messages=messages, extra_body=fields, **options)

    def chat(self, messages, **fields):
        """A greedy reply through the official client."""
        return self._create(messages, fields)

    def chunks(self, messages, **fields):
        return list(self._create(messages, fields, stream=True, stream_options={"include_usage": True}))

    def answer(self, messages, **fields):
        return self.chat(messages, **{"enable_thinking": False} | fields).choices[0].message.content

    def both_ways(self, messages, **fields):
        """The plain reply's gist, having checked that the stream's pieces join to the same."""
        plain = gist(self.chat(messages, **fields))
        assert join(self.chunks(messages, **fields)) == plain
        return plain


class EndlessServer(Server):
    """A server on the CPU whose replies can be made to outlast any test, on any machine."""

    def __init__(self, *arguments):
        self.folder = tempfile.TemporaryDirectory()
        self.faults = Path(self.folder.name)  # See tests/faults.
        environment = {"PERGOLA_FAULTS": self.folder.name}
        super().__init__(*arguments, context=65536, environment=environment, program=FAULTY_PROGRAM)

    def __exit__(self, *exception):
        with self.folder:
            super().__exit__(*exception)

    @contextlib.contextmanager
    def slowed(self):
        """A round, of at most 16 tokens, takes 50 ms, so filling the context takes longer than PATIENCE."""
        (self.faults / "slow-step").touch()
        try:
            yield
        finally:
            (self.faults / "slow-step").unlink()


@dataclass
class Gist:
    reasoning: str
    content: str
    calls: list  # Of names and argument texts.
    finish: str
    output_tokens: int

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def gist(completion):
    (choice,) = completion.choices
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", "")
    return Gist(reasoning, message.content or "", calls, choice.finish_reason, completion.usage.completion_tokens)


def join(chunks):
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices == []
    whole = Gist("", "", [], None, chunks[-1].usage.completion_tokens)
    for chunk in chunks[:-1]:
        (choice,) = chunk.choices
        assert whole.finish is None
        whole.finish = choice.finish_reason
        whole.reasoning += getattr(choice.delta, "reasoning_content", "")
        whole.content += choice.delta.content or ""
        for call in choice.delta.tool_calls or []:
            if call.index == len(whole.calls):
                assert call.id and call.type == "function"
                whole.calls.append((call.function.name, ""))
            name, arguments = whole.calls[call.index]
            whole.calls[call.index] = (name, arguments + call.function.arguments)
    return whole
