"""Anthropic's Messages, through the official client."""

import anthropic
import pytest
from harness import CODE, GREETING, WEATHER, WRITE_FILE, chat_tools, filler, user

THINKING = {"thinking": {"type": "adaptive"}}


def tools(*functions):
    return [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]


def arguments(messages, fields):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return {"model": "any", "max_tokens": 300, "messages": messages, "extra_body": {"temperature": 0}} | fields


def create(server, messages, **fields):
    """The plain reply, having checked that the stream builds the same."""
    plain = server.anthropic.messages.create(**arguments(messages, fields))
    with server.anthropic.messages.stream(**arguments(messages, fields)) as stream:
        streamed = stream.get_final_message()
    assert contents(streamed) == contents(plain)
    assert (streamed.stop_reason, streamed.stop_sequence) == (plain.stop_reason, plain.stop_sequence)
    assert prompt_size(streamed) == prompt_size(plain)
    assert streamed.usage.output_tokens == plain.usage.output_tokens
    return plain


def contents(message):
    field = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    assert all(block.signature for block in message.content if block.type == "thinking")
    return [(block.type, getattr(block, field[block.type])) for block in message.content]


def prompt_size(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_thinking_comes_only_when_asked_for(tiny):
    reply = create(tiny, "Hello")
    assert (contents(reply), reply.stop_reason) == ([("text", GREETING)], "end_turn")
    assert contents(create(tiny, "Hello", **THINKING)) == [("thinking", "I will say hello."), ("text", GREETING)]


def test_stops_and_limits(tiny):
    stopped = create(tiny, "Count to 6.", stop_sequences=[", 4"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("1, 2, 3", "stop_sequence", ", 4")
    assert create(tiny, "Count to 6.", max_tokens=3).stop_reason == "max_tokens"


def test_a_tool_round_trip_hits_the_cache(tiny):
    history = [user("What is the weather in Toronto?")]
    first = create(tiny, history, tools=tools(WEATHER), **THINKING)
    assert (contents(first)[1], first.stop_reason) == (("tool_use", {"city": "Toronto"}), "tool_use")
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "3 C, snow"}
    history += [{"role": "assistant", "content": first.content}, user([result])]
    second = tiny.anthropic.messages.create(**arguments(history, {"tools": tools(WEATHER)} | THINKING))
    assert second.content[1].text == "Result: 3 C, snow"
    assert second.usage.cache_read_input_tokens >= prompt_size(first) + first.usage.output_tokens - 1


def test_tool_choices(tiny):
    question = "What is the weather in Paris and Tokyo?"
    assert len(create(tiny, question, tools=tools(WEATHER)).content) == 2
    one = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
    assert contents(create(tiny, question, tools=tools(WEATHER), tool_choice=one)) == [("tool_use", {"city": "Paris"})]
    none = create(tiny, question, tools=tools(WEATHER), tool_choice={"type": "none"}, max_tokens=40)
    assert [block.type for block in none.content] == ["text"]


def test_a_cut_off_call_is_left_out(tiny):
    fields = {"tools": tools(WRITE_FILE), "max_tokens": 36}
    reply = tiny.anthropic.messages.create(**arguments("Save this as total.py:\n" + CODE, fields))
    assert (reply.content, reply.stop_reason) == ([], "max_tokens")


def test_an_agents_history_reads_as_the_same_chat(tiny):
    """The billing line goes, results come before the text beside them, and hosted tools are skipped."""
    billing = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1a2b3;"}
    call = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "3 C"}]}
    count = tiny.anthropic.messages.count_tokens(
        model="any",
        system=[billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        tools=[*tools(WEATHER), {"type": "web_search_20250305", "name": "web_search"}],
        messages=[
            user("Hi"),
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
            user([{"type": "text", "text": "Thanks"}, result]),
            {"role": "system", "content": "A reminder."},
        ],
    )
    chat = [
        {"role": "system", "content": "Be brief."},
        user("Hi"),
        {"role": "assistant", "tool_calls": [{"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}]},
        {"role": "tool", "content": "3 C"},
        user("Thanks"),
        {"role": "system", "content": "A reminder."},
    ]
    assert count.input_tokens == len(tiny.tokens(tiny.prompt(chat, tools=chat_tools(WEATHER), enable_thinking=False)))


def test_each_event_is_named_for_its_type(tiny):
    reply = tiny.post("/v1/messages?beta=true", {"messages": [user("Hello")], "stream": True, "temperature": 0})
    types = [event["type"] for event in reply.events]
    assert [line.removeprefix("event: ") for line in reply.text.splitlines() if line.startswith("event")] == types
    assert [name for name in dict.fromkeys(types) if name != "ping"] == [
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    assert "[DONE]" not in reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_in_the_words_that_make_agents_compact(tiny, stream):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 8191 maximum") as caught:
        tiny.anthropic.messages.create(**arguments(filler(600), {"stream": stream}))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_fault_names_its_field(tiny):
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content\[0\]\.name is required"):
        tiny.anthropic.messages.create(**arguments([{"role": "assistant", "content": [{"type": "tool_use"}]}], {}))
