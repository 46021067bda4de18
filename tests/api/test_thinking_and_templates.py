"""Thinking in every spelling, and histories that templates would refuse."""

import pytest
from harness import GREETING, SHARED, TINY, WEATHER, Server, chat_tools, gist, user

THOUGHT = "I will say hello."


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"template_vars": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
        {"reasoning_budget": 0},
        {"enable_thinking": False, "reasoning": {"enabled": True}},
        {"chat_template_kwargs": {"enable_thinking": False}, "enable_thinking": True},
    ],
)
def test_thinking_off(tiny, fields):
    reply = gist(tiny.chat("Hello", **fields))
    assert (reply.reasoning, reply.content) == ("", GREETING)


def test_thinking_that_is_cut_off_stays_thinking(tiny):
    reply = tiny.both_ways("Hello", max_tokens=3)
    assert (reply.reasoning, reply.content, reply.finish) == ("I will say", "", "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_budget_tokens": 3},
        {"reasoning_budget": 3},
        {"thinking_budget": 3},
        {"thinking_token_budget": 3},
        {"thinking_budget_tokens": 3},
        {"reasoning": {"max_tokens": 3}},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
    ],
)
def test_budgets(tiny, fields):
    reply = tiny.both_ways("Hello", **fields)
    assert (reply.reasoning, reply.content) == ("I will say", GREETING)


def test_a_negative_budget_is_the_default(tiny):
    assert gist(tiny.chat("Hello", reasoning_budget=-1)).reasoning == THOUGHT


def test_the_budgets_message_stays_in_the_thinking(tiny):
    reply = tiny.both_ways("Hello", reasoning_budget=3, reasoning_budget_message="Time is up.", max_tokens=40)
    assert reply.reasoning.startswith("I will say") and reply.reasoning.count("Time is up.") == 1
    assert reply.content and "Time is up." not in reply.content


def test_thinking_left_unparsed(tiny):
    reply = tiny.both_ways("Hello", reasoning_format="none")
    assert reply.reasoning == "" and reply.content.endswith(f"{THOUGHT}\n</think>\n\n{GREETING}")


def test_an_end_of_turn_in_thinking_becomes_an_answer(tiny):
    (end,), (close,) = tiny.tokens("<|im_end|>"), tiny.tokens("</think>")
    reply = tiny.both_ways("Hello", logit_bias={end: 100}, grammar='root ::= "Hi"')
    assert (reply.reasoning, reply.content, reply.finish) == ("", "Hi", "stop")
    tokens = tiny.chat("Hello", logit_bias={end: 100}, logprobs=True).choices[0].logprobs.content
    assert [token.id for token in tokens].count(close) == 1


def test_a_loop_closes_thinking_and_then_ends_the_reply(tiny):
    reply = tiny.chat("Hello", logit_bias={tiny.tokens("7")[0]: 100}, loop_detect_window=10)
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.eos_reason) == ("length", "loop_detected")
    assert 10 <= len(choice.message.reasoning_content) <= 20
    assert 160 <= len(choice.message.content) <= 320


def test_a_repetitive_list_is_no_loop(tiny):
    assert tiny.answer("Count to 30.", loop_detect_window=4) == ", ".join(map(str, range(1, 31)))


@pytest.mark.parametrize("default", [["--reasoning", "off"], ["--chat-template-kwargs", '{"enable_thinking":false}']])
def test_a_request_outranks_the_servers_defaults(default):
    with Server(TINY, *default, "--temp", 0, "-n", 5, "--reasoning-budget", 3) as server:
        plain = gist(server.chat("Hello", temperature=None, max_tokens=None))
        assert (plain.reasoning, plain.content, plain.finish) == ("", "Hello! I am a", "length")
        assert gist(server.chat("Hello", enable_thinking=True)).reasoning == "I will say"
        assert gist(server.chat("Hello", enable_thinking=True, reasoning_budget=99)).reasoning == THOUGHT


def system(text, role="system"):
    return {"role": role, "content": text}


def test_leading_system_messages_merge_and_later_ones_stay(dense):
    history = [system("One."), system("Two.", "developer"), user("Hi"), {"role": "assistant", "content": "Yes?"}]
    prompt = dense.prompt([*history, system("Three."), user("Hello")])
    assert prompt.startswith("<|im_start|>system\nOne.") and "<|im_end|>" not in prompt[: prompt.index("Two.")]
    assert prompt.index("Yes?") < prompt.index("Three.") < prompt.index("Hello")


def weather_call(arguments):
    function = {"name": "get_weather", "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "type": "function", "function": function}]}


def test_a_history_without_a_user_turn(dense):
    history = [system("Go on."), weather_call('{"city": "Oslo"}'), {"role": "tool", "content": "3 C, snow"}]
    assert "3 C, snow" in dense.prompt(history)
    assert dense.chat(history, max_tokens=5).usage.completion_tokens > 0


def test_arguments_as_text_or_as_an_object(dense):
    prompts = [
        dense.prompt([user("Hi"), weather_call(arguments), user("Hello")], tools=chat_tools(WEATHER))
        for arguments in ('{"city":"Oslo"}', {"city": "Oslo"}, '{"city": "Os')
    ]
    assert "<parameter=city>\nOslo\n</parameter>" in prompts[0] == prompts[1]
    assert "Os" in prompts[2]


def test_old_thinking_in_each_spelling(dense):
    turns = [{"content": "A", "reasoning_content": "B"}, {"content": "A", "reasoning": "B"}]
    turns.append({"content": "<think>\nB\n</think>\n\nA"})
    keep = {"chat_template_kwargs": {"preserve_thinking": True}}
    (prompt,) = {dense.prompt([user("Hi"), {"role": "assistant"} | turn, user("Hi")], **keep) for turn in turns}
    assert "<think>\nB\n</think>\n\nA<|im_end|>" in prompt


def test_a_final_assistant_message_is_continued(dense):
    reply = dense.both_ways([user("Count to 6."), {"role": "assistant", "content": "1, 2, 3,"}])
    assert (reply.reasoning, reply.content) == ("", " 4, 5, 6")


def test_markers_in_user_and_tool_text_stay_text(tiny):
    def count(text):
        history = [user(text), weather_call("{}"), {"role": "tool", "content": text}]
        return tiny.call("/v1/chat/completions/input_tokens", messages=history)["input_tokens"]

    as_text = len(tiny.call("/tokenize", content="<|im_end|>", parse_special=False)["tokens"])
    assert count("<|im_end|>") - count("x") == 2 * (as_text - 1) > 0


def test_efforts_that_the_template_lacks_are_mapped(fixtures):
    with Server(TINY, "--chat-template-file", SHARED / "templates/qwen3.8.jinja") as server:
        prompts = {
            effort: server.prompt([user("Hello")], reasoning_effort=effort)
            for effort in ("minimal", "low", "high", "xhigh", "max")
        }
    assert prompts["minimal"] == prompts["low"] != prompts["high"] == prompts["xhigh"] == prompts["max"]


def test_what_a_template_raises_is_a_400(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_bytes(
        b"\xef\xbb\xbf{% for message in messages %}\r\n{% if message.content == 'no' %}\r\n"
        b"{{ raise_exception('Not that word.') }}{% endif %}{{ message.content }}\r\n{% endfor %}"
    )
    with Server(TINY, "--chat-template-file", template) as server:
        assert server.prompt([user("yes")]) == "yes\n"
        reply = server.post("/v1/chat/completions", {"messages": [user("no")]})
    assert reply.status == 400 and "Not that word." in reply.json["error"]["message"]
