"""OpenAI's chat and text completions: fields, sampling, constraints and errors."""

import json
import math
import re

import openai
import pytest
from harness import GREETING, filler, gist, user

PYTHON = "Write some Python."


def test_usage_and_timings_add_up(tiny):
    reply = tiny.chat("Hello")
    usage, timings = reply.usage, reply.timings
    assert usage.prompt_tokens == len(tiny.tokens(tiny.prompt([user("Hello")])))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens
    assert timings["cache_n"] + timings["prompt_n"] == usage.prompt_tokens
    assert timings["cache_n"] == usage.prompt_tokens_details.cached_tokens
    assert timings["predicted_n"] == usage.completion_tokens
    assert timings["predicted_per_second"] > 0


def test_a_stream_is_framed_as_clients_expect(tiny):
    reply = tiny.post("/chat/completions?beta=true", {"messages": [user("Hello")], "stream": True, "temperature": 0})
    assert reply.headers["Content-Type"] == "text/event-stream"
    assert reply.text.endswith("\n\ndata: [DONE]\n\n")
    assert {event["object"] for event in reply.events} == {"chat.completion.chunk"}
    assert reply.events[-1]["choices"][0]["finish_reason"] == "stop"
    assert "timings" in reply.events[-1]


def test_progress_and_live_timings(tiny):
    chunks = tiny.chunks(filler(60, 7000) + "Hello", return_progress=True, timings_per_token=True, max_tokens=5)
    progress = [chunk.prompt_progress for chunk in chunks if hasattr(chunk, "prompt_progress")]
    assert progress and {step["total"] for step in progress} == {chunks[-1].usage.prompt_tokens}
    assert [step["processed"] for step in progress] == sorted(step["processed"] for step in progress)
    assert chunks[-2].timings["predicted_n"] == chunks[-1].usage.completion_tokens


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict", "max_new_tokens", "max_length"])
def test_the_limit_in_every_spelling(tiny, name):
    reply = tiny.call("/v1/chat/completions", messages=[user("Count to 40.")], temperature=0, **{name: 4})
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (4, "length")


def test_a_limit_of_zero_only_reads_the_prompt(tiny):
    assert gist(tiny.chat("Hello", max_tokens=0)).output_tokens == 0


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"ban_eos_token": True}, {"min_tokens": 50}])
def test_benchmarks_get_every_token(tiny, fields):
    assert gist(tiny.chat("Hello", enable_thinking=False, max_tokens=50, **fields)).output_tokens == 50


def test_min_tokens_only_delays_the_end(tiny):
    assert tiny.answer("Hello", min_tokens=3) == GREETING
    assert gist(tiny.chat("Hello", enable_thinking=False, min_tokens=20, max_tokens=30)).output_tokens >= 20


@pytest.mark.parametrize(("stop", "content"), [("4, 5", "1, 2, 3, "), (["zebra", ", 3"], "1, 2"), ("6, x", None)])
def test_stops_are_held_back_and_released(tiny, stop, content):
    reply = tiny.both_ways("Count to 6.", stop=stop)
    assert (reply.content, reply.finish) == (content or "1, 2, 3, 4, 5, 6", "stop")


def test_stops_spare_the_thinking(tiny):
    reply = tiny.both_ways("Count to 6.", stop="count")
    assert (reply.reasoning, reply.content) == ("I will count from 1 to 6.", "1, 2, 3, 4, 5, 6")


def test_a_token_id_as_a_stop(tiny):
    assert tiny.answer("Count to 6.", stop=tiny.tokens("3")) == "1, 2, "


def test_characters_that_span_tokens_stream_whole(tiny):
    text = "café 你好 🚀 Привет"
    assert tiny.both_ways("Repeat: " + text, enable_thinking=False).content == text
    for limit in range(4, 17):
        cut = tiny.both_ways("Repeat: " + text, enable_thinking=False, max_tokens=limit).content
        assert text.startswith(cut.removesuffix("\ufffd"))


def test_a_seed_fixes_the_text(tiny):
    texts = [tiny.answer(PYTHON, temperature=1, max_tokens=40, seed=seed) for seed in (1, 1, 2**63 + 5)]
    assert texts[0] == texts[1] != texts[2]
    assert len({tiny.answer(PYTHON, temperature=1.5, max_tokens=40, seed=-1) for _ in range(3)}) > 1


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_cut_can_leave_one_token(tiny, fields):
    assert tiny.answer(PYTHON, temperature=2, max_tokens=30, **fields) == tiny.answer(PYTHON, max_tokens=30)


def test_the_models_own_samplers_are_the_default(tiny):
    parameters = tiny.get("/props").json["default_generation_settings"]["params"]
    own = {"temperature": 1, "top_k": 20, "top_p": 0.95}
    assert own.items() <= parameters.items()
    fields = {"seed": 3, "max_tokens": 60}
    assert tiny.answer(PYTHON, temperature=None, **fields) == tiny.answer(PYTHON, **own, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 50},
        {"frequency_penalty": 50},
        {"repeat_penalty": 50},
        {"repetition_penalty": 50, "rep_pen_range": 0},
        {"dry_multiplier": 50, "dry_allowed_length": 1, "dry_sequence_breakers": '["\\n"]'},
    ],
)
def test_penalties_break_up_repetition(tiny, fields):
    assert tiny.answer("Count to 9.", max_tokens=30, **fields) != tiny.answer("Count to 9.", max_tokens=30)


def test_the_presence_penalty_spares_the_prompts_tokens(tiny):
    assert tiny.answer("Repeat: return result", presence_penalty=50) == "return result"


def test_a_sampler_that_we_lack_is_logged(tiny):
    tiny.answer("Hello", typical_p=0.5, top_a=0, tfs=1, mirostat=0, unheard_of=3)
    assert "ignored: typical_p\n" in tiny.log


def test_biases_and_bans(tiny):
    (seven,) = tiny.tokens("7")
    assert tiny.answer("Hello", max_tokens=3, logit_bias={seven: 100}) == "777"
    for ban in (
        {"logit_bias": [[seven, False]]},
        {"logit_bias": [["7", -100]]},
        {"custom_token_bans": f"{seven},0"},
        {"banned_strings": ["6, 7"]},
    ):
        text = tiny.answer("Count to 9.", max_tokens=24, **ban)
        assert text.startswith("1, 2, 3, 4, 5") and "6, 7" not in text


def test_several_choices(tiny):
    fields = {"n": 3, "temperature": 1, "seed": 10, "max_tokens": 30, "enable_thinking": False}
    reply = tiny.chat(PYTHON, **fields)
    texts = [choice.message.content for choice in reply.choices]
    assert texts == [tiny.answer(PYTHON, **fields | {"n": 1, "seed": 10 + i}) for i in range(3)]
    assert reply.usage.prompt_tokens == tiny.chat(PYTHON, **fields | {"n": 1}).usage.prompt_tokens
    streamed = ["", "", ""]
    for chunk in tiny.chunks(PYTHON, **fields)[:-1]:
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_log_probabilities(tiny):
    fields = {"enable_thinking": False, "logprobs": True, "top_logprobs": 3}
    entries = tiny.chat("Hello", **fields).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == GREETING
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)
        assert 0.9 < sum(math.exp(rival.logprob) for rival in entry.top_logprobs) < 1.001
    scored = [chunk.choices[0].logprobs for chunk in tiny.chunks("Hello", **fields)[:-1]]
    assert [entry.token for some in scored if some for entry in some.content] == [entry.token for entry in entries]


SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["glad", "sad"]}, "sure": {"type": "boolean"}},
    "required": ["mood", "sure"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("thinking", [{"enable_thinking": False}, {}, {"reasoning_budget": 2}])
@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "mood", "schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA, "grammar": ""},
    ],
)
def test_a_schema_binds_exactly_the_answer(tiny, fields, thinking):
    reply = tiny.both_ways("Hello", **fields, **thinking)
    assert json.loads(reply.content).keys() == {"mood", "sure"}
    assert "I will say hello.".startswith(reply.reasoning)
    assert bool(reply.reasoning) == ("enable_thinking" not in thinking)
    assert ("hello" in reply.reasoning) == (not thinking)


def test_a_grammar_too_costly_to_follow_fails_its_request(tiny):
    body = {"messages": [user("Hello")], "enable_thinking": False, "logit_bias": {tiny.tokens("a")[0]: 100}}
    reply = tiny.post("/v1/chat/completions", body | {"grammar": 'root ::= root root root | [^] | ""'})
    assert (reply.status, reply.json["error"]["param"]) == (400, "grammar")


def test_grammars_and_patterns(tiny):
    assert tiny.answer("Hello", grammar='root ::= "yes" | "no"') in ("yes", "no")
    assert re.fullmatch(r"\d{3}-[a-c]", tiny.answer("Hello", regex_pattern=r"\d{3}-[a-c]"))
    assert tiny.answer("Hello", response_format={"type": "json_object"}, max_tokens=3).startswith("{")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_text_completions(tiny):
    prompt = tiny.prompt([user("Hello")], enable_thinking=False)
    tokens = tiny.tokens(prompt)

    def complete(prompt, **fields):
        return tiny.openai.completions.create(model="any", prompt=prompt, temperature=0, max_tokens=30, **fields)

    for form in (prompt, tokens, [prompt], [tokens], [*tokens[:-1], "\n\n"]):
        assert [choice.text for choice in complete(form).choices] == [GREETING]
    both = complete([prompt, prompt + "Hello!"], echo=True)
    assert [choice.text for choice in both.choices] == [prompt + GREETING] * 2
    assert "".join(chunk.choices[0].text for chunk in complete(prompt, stream=True)) == GREETING
    scores = complete(prompt, logprobs=2).choices[0].logprobs
    assert [GREETING[at:].startswith(token) for at, token in zip(scores.text_offset, scores.tokens, strict=True)] == [
        True
    ] * len(scores.token_logprobs)
    assert len(scores.top_logprobs[0]) == 2


def test_the_native_completion_route(tiny):
    body = {"prompt": tiny.prompt([user("Count to 6.")], enable_thinking=False), "temperature": 0, "stop": [", 4"]}
    reply = tiny.call("/completion", **body)
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == ("1, 2, 3", "word", ", 4")
    events = tiny.post("/completion", body | {"stream": True, "n_predict": 4}).events
    assert "".join(event["content"] for event in events) == "1, 2"
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1]["stop_type"] == "limit"


def test_token_routes(tiny):
    text = "é<|im_end|>"
    tokens = tiny.tokens(text)
    assert tiny.call("/detokenize", tokens=tokens) == {"content": text}
    assert len(tiny.call("/tokenize", content=text, parse_special=False)["tokens"]) > len(tokens)
    pieces = [token["piece"] for token in tiny.call("/tokenize", content=text, with_pieces=True)["tokens"]]
    assert pieces == [[0xC3], [0xA9], "<|im_end|>"]
    assert tiny.call("/v1/token/encode", text=text) == {"tokens": tokens, "length": 3}
    assert tiny.call("/v1/token/decode", tokens=tokens) == {"text": text}
    turn = tiny.call("/v1/token/encode", text=[user("Hi")])["tokens"]
    assert turn == tiny.tokens("<|im_start|>user\nHi<|im_end|>\n")


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_a_400_that_agents_recognise(tiny, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        tiny.openai.chat.completions.create(model="any", messages=[user(filler(600))], stream=stream)
    error = caught.value.body
    assert (error["code"], error["type"], error["n_ctx"]) == (
        "context_length_exceeded",
        "exceed_context_size_error",
        8192,
    )
    assert f"request ({error['n_prompt_tokens']} tokens) exceeds the available context size (8192" in error["message"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [7]}, "messages[0]"),
        ({"messages": [{"role": "wizard"}]}, "messages[0].role"),
        ({"messages": [user(7)]}, "messages[0].content"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"n": 1000}, "n"),
        ({"seed": 0.5}, "seed"),
        ({"stream": "yes"}, "stream"),
        ({"stop": [{}]}, "stop[0]"),
        ({"stop": [999999]}, "stop"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"grammar": 'root ::= "a"', "regex_pattern": "a"}, "regex_pattern"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs.enable_thinking"),
    ],
)
def test_a_fault_names_its_field(tiny, fields, name):
    reply = tiny.post("/v1/chat/completions", {"messages": [user("Hello")]} | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, name)
    assert name in reply.json["error"]["message"]


@pytest.mark.parametrize("prompt", [None, "", [], 7, [-1], [999999], [1.5], [[1], {}]])
def test_a_bad_raw_prompt(tiny, prompt):
    reply = tiny.post("/v1/completions", {"prompt": prompt})
    assert reply.status == 400 and reply.json["error"]["param"].startswith("prompt")


def test_requests_as_people_save_and_type_them(tiny):
    body = {"Messages": [{"Role": "User", "Content": [{"Type": "Text", "Text": "Hello"}]}], "Temperature": 0}
    body |= {"Reasoning_Effort": "None", "max_tokens": 100.0, "tools": [], "stop": None}
    saved = b"\xef\xbb\xbf" + json.dumps(body, indent=2).replace("\n", "\r\n").encode()
    message = tiny.post("/v1/v1/chat/completions/", saved).json["choices"][0]["message"]
    assert message == {"role": "assistant", "content": GREETING}


def test_half_a_surrogate_pair_is_no_fault(tiny):
    assert "a\ufffdb 🚀 \\ud83d \ufffd" in tiny.prompt([user("a\ud83db 🚀 \\ud83d \ude80")])


@pytest.mark.parametrize(
    ("body", "cause"),
    [(b'{"messages": [', "not valid JSON"), (b"[]", "JSON object"), ('"é"'.encode("latin1"), "UTF-8")],
)
def test_a_body_that_is_no_request(tiny, body, cause):
    reply = tiny.post("/v1/chat/completions", body)
    assert reply.status == 400 and cause in reply.json["error"]["message"]
