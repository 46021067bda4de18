"""The tokenizer against Hugging Face's `tokenizers`, and templates against Jinja2 as transformers sets it up."""

import json
import os
import random
import subprocess
from functools import cache
from pathlib import Path

import huggingface_hub
import jinja2.ext
import jinja2.sandbox
import pytest
import tokenizers

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("PERGOLA_SHARED", ROOT.parent / "shared"))
PROBE = Path(os.environ.get("PERGOLA_PROGRAM", ROOT / "build/cpu/bin/pergola")).with_name("text_probe")
TEMPLATES = [ROOT / "src/formats/chat_template.jinja", *sorted(SHARED.glob("templates/*.jinja"))]


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"{relative} is not here")
    return SHARED / relative


@cache
def smollm2():
    try:
        return Path(
            huggingface_hub.snapshot_download(
                "HuggingFaceTB/SmolLM2-135M-Instruct",
                allow_patterns=["*config.json", "tokenizer.json", "*.safetensors"],
            )
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 could not be fetched: {error}")


def probe(requests, model="synthetic:tiny:f16"):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [PROBE, model]
    output = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=True, timeout=120).stdout
    return [json.loads(line) for line in output.split(b"\n")[:-1]]


class Generation(jinja2.ext.Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@cache
def reference_template(source):
    def refuse(message):
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    environment.globals["raise_exception"] = refuse
    return environment.from_string(source)


def reference_render(source, variables):
    """None where Jinja2 refuses."""
    try:
        return reference_template(source).render(variables)
    except (jinja2.TemplateError, TypeError, ValueError, ZeroDivisionError):
        return None


WORDS = [
    *("the", "The", "HTTPServer", "snake_case", "it's", "WE'LL", "'\u017f", "x", "12345", "3.14", "\u0663\u00b2\u2167"),
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u2003", "\u180e", "\x85", "\x1c"),
    *(".", "...", "->", "{}", '"', "'", "\\", "<", "<|", "|>", "&", "=" * 70, "a" * 90, "\x00", "\x04", "\x7f"),
    *("caf\u00e9", "cafe\u0301", "\u0301", "q\u0307\u0323", "\u212b", "\u1100\u1161\u11a8", "\uac00\u11a8", "\u0344"),
    *("你好", "Привет", "नमस्ते", "สวัสดี", "مَرْحَبًا", "🚀", "👩\u200d💻", "\ufeff", "\ufffd", "\u0958", "\u2028"),
]
MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_response>", "</tool_response>", "<|think_off|>"]


def random_text(rng, words=WORDS, longest=12):
    return "".join(rng.choices(words, k=rng.randint(0, longest)))


def sample_texts():
    rng = random.Random(1)
    # The scripts of Unicode 9, which both normalisers know alike, are tried character by character.
    ranges = [(0x20, 0x530), (0x900, 0x97F), (0xE00, 0xE5B), (0x1100, 0x11FF), (0x1E00, 0x2BFF), (0x3000, 0x30FF)]
    letters = [chr(code) for low, high in ranges for code in range(low, high)]
    return [
        *(random_text(rng, WORDS + MARKERS, 30) for _ in range(3000)),
        *(random_text(rng, [*rng.sample(letters, 8), " ", "a", "\u0301"], 30) for _ in range(2000)),
        *(unit * 5000 for unit in (" ", "\n", "ab", " \n", "=", "e\u0301\u0323")),
        *(path.read_text() for path in sorted(ROOT.glob("src/text/*.cpp"))),
    ]


@pytest.mark.parametrize("model", ["dense-bf16", "gguf/dense-Q4_K_M.gguf", "smollm2"])
def test_tokens_match_the_tokenizers_library(model):
    location = smollm2() if model == "smollm2" else shared(f"fixtures/{model}")
    folder = location if location.is_dir() else shared("fixtures/dense-bf16")
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = sample_texts()
    for text, ours in zip(texts, probe([{"text": text} for text in texts], location), strict=True):
        assert ours["ids"] == reference.encode(text, add_special_tokens=False).ids, ascii(text[:200])


def test_smollm2_gives_its_recorded_prompts():
    chats = [json.loads(line) for line in shared("fixtures/expected/smollm2-chats.jsonl").read_text().splitlines()]
    answers = probe([{"messages": chat["messages"]} for chat in chats], smollm2())
    assert answers == [{"text": chat["prompt"], "ids": chat["prompt_ids"]} for chat in chats]


def random_json(rng, words, depth=2):
    scalars = [None, True, False, 0, -7, 2**63, 10**30, 1.5, 100.0, 1e-7, 1e22, 0.1 + 0.2, random_text(rng, words)]
    if depth == 0 or rng.random() < 0.5:
        return rng.choice([*scalars, random_text(rng, words)])
    items = [random_json(rng, words, depth - 1) for _ in range(rng.randint(0, 3))]
    return items if rng.random() < 0.5 else {random_text(rng, words, 2): item for item in items}


def random_message(rng, role, words):
    message = {"role": role, "content": random_text(rng, [*words, "Error: ", "Traceback"])}
    if role in ("user", "tool") and rng.random() < 0.3:
        texts = [{"type": "text", "text": random_text(rng, words)} for _ in range(2)]
        message["content"] = rng.sample([*texts, {"type": "image"}], rng.randint(1, 3))
    if role == "assistant" and rng.random() < 0.6:
        message["reasoning_content"] = random_text(rng, words)
    if role == "assistant" and rng.random() < 0.6:
        arguments = [{key: random_json(rng, words) for key in rng.sample("zyx", rng.randint(0, 3))} for _ in range(2)]
        message["tool_calls"] = [
            {"id": "1", "type": "function", "function": {"name": "act", "arguments": each}}
            for each in arguments[: rng.randint(1, 2)]
        ]
    return message


def random_request(rng, well_formed):
    words = WORDS if well_formed else WORDS + MARKERS
    roles = rng.choices(["user", "assistant", "tool"], k=rng.randint(0, 7))
    if well_formed:
        roles = [*["system"] * rng.randint(0, 1), "user", *roles, rng.choice(["user", "tool"])]
    elif rng.random() < 0.6:
        roles.insert(rng.choice([0, 0, len(roles) // 2]), rng.choice(["system", "system", "developer"]))
    tool = {"name": "act", "description": random_text(rng, words), "parameters": random_json(rng, words)}
    options = {
        "enable_thinking": [True, False],
        "preserve_thinking": [True, False],
        "add_vision_id": [True],
        "tool_call_format": ["json"],
        "max_tool_response_chars": [0 if well_formed else 5],
        "reasoning_effort": ["low", "medium", "xhigh"] + ([] if well_formed else ["high"]),
    }
    return {
        "messages": [random_message(rng, role, words) for role in roles],
        "tools": [{"type": "function", "function": tool}] * rng.randint(0, 2),
        "variables": {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.4},
    }


def all_variables(request, add_generation_prompt=True):
    fields = {"messages": request["messages"], "tools": request["tools"]}
    return {**request["variables"], **fields, "add_generation_prompt": add_generation_prompt}


@pytest.mark.parametrize("path", [*TEMPLATES, None], ids=lambda path: path.stem if path else "smollm2")
def test_templates_render_and_refuse_as_jinja2_does(path):
    source = (
        path.read_text() if path else json.loads((smollm2() / "tokenizer_config.json").read_text())["chat_template"]
    )
    rng = random.Random(2)
    cases = [all_variables(random_request(rng, index % 2 == 0), index % 5 != 0) for index in range(400)]
    expected = [reference_render(source, case) for case in cases]
    assert sum(text is not None for text in expected) > 150
    for case, text, ours in zip(
        cases, expected, probe([{"template": source, "variables": case} for case in cases]), strict=True
    ):
        assert ours.get("text") == text, (ours, case)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_well_formed_conversation_is_not_mended(path):
    rng = random.Random(3)
    source = path.read_text()
    requests = [{**random_request(rng, True), "template": source} for _ in range(150)]
    for request, ours in zip(requests, probe(requests), strict=True):
        assert ours.get("text") == reference_render(source, all_variables(request))


def test_the_language_behaves_as_jinja2_does():
    sources = [line.replace("¶", "\n") for line in Path(__file__).with_name("jinja_cases.txt").read_text().splitlines()]
    people = [{"name": "b", "age": 3}, {"name": "A", "age": 1}, {"name": "c", "age": 2, "pet": {"kind": "cat"}}]
    variables = {
        "text": " héllo, Wörld\n",
        "numbers": [3, 1, 2],
        "table": {"b": 1, "a": [None, "é🚀"]},
        "people": people,
    }
    for source, ours in zip(
        sources, probe([{"template": source, "variables": variables} for source in sources]), strict=True
    ):
        expected = reference_render(source, variables)
        assert (expected is None) == source.startswith("{# refused #}"), source
        assert ours.get("text") == expected, (source, ours)
