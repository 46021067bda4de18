import json

import pytest
from harness import CODE, STRING, TIMER, WEATHER, WRITE_FILE, chat_tools, function, gist, user, writing, written_call

TWO_CITIES = "What is the weather in Paris and Tokyo?"
SAVE = "Save this as total.py:\n" + CODE


def scripted(server, text, *functions):
    return server.both_ways("Hello", tools=chat_tools(*functions), **writing(server, text))


def test_a_whole_round_trip(tiny):
    history = [user("What is the weather in Toronto?")]
    first = tiny.chat(history, tools=chat_tools(WEATHER)).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Toronto"})
    history += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "3 C, snow"}]
    assert gist(tiny.chat(history, tools=chat_tools(WEATHER))).content == "Result: 3 C, snow"


def test_parallel_calls_have_their_own_ids(tiny):
    replies = [tiny.chat(TWO_CITIES, tools=chat_tools(WEATHER)) for _ in range(2)]
    assert len({call.id for reply in replies for call in reply.choices[0].message.tool_calls}) == 4


def test_one_call_at_most(tiny):
    reply = tiny.both_ways(TWO_CITIES, tools=chat_tools(WEATHER), parallel_tool_calls=False)
    assert (reply.parsed_calls, reply.finish) == ([("get_weather", {"city": "Paris"})], "tool_calls")


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_weather"}}])
def test_a_choice_is_enforced(tiny, choice, thinking):
    weather = function("get_weather", WEATHER["description"], city={"enum": ["Oslo", "Lima"]})
    fields = {"tool_choice": choice, "enable_thinking": thinking, "parallel_tool_calls": False}
    reply = tiny.both_ways("Hello", tools=chat_tools(weather), **fields)
    assert (reply.calls[0][0], reply.content, reply.finish) == ("get_weather", "", "tool_calls")


def test_a_choice_of_none(tiny):
    assert tiny.both_ways(TWO_CITIES, tools=chat_tools(WEATHER), tool_choice="none", max_tokens=60).calls == []


def test_without_declared_tools_a_call_stays_text(tiny):
    text = written_call("get_weather", ("city", "Oslo"))
    assert scripted(tiny, text).content == text


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "1.10", "1.10"),
        (STRING, "null", "null"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, "    x = 1\n", "    x = 1\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "7", 7),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, '["a", 1]', ["a", 1]),
        ({"$ref": "#/$defs/point"}, '{"x": 1}', {"x": 1}),
    ],
)
def test_the_schema_decides_the_type(tiny, schema, written, value):
    tool = function("f", "", v=schema)
    tool["parameters"]["$defs"] = {"point": {"type": "object"}}
    assert scripted(tiny, written_call("f", ("v", written)), tool).parsed_calls == [("f", {"v": value})]


def test_any_order_and_repeats_give_valid_json(tiny):
    tool = function("read", "", start={"type": "integer"}, count={"type": "integer"})
    reply = scripted(tiny, written_call("read", ("count", 5), ("start", 2), ("count", 5)), tool)
    assert reply.parsed_calls == [("read", {"count": 5, "start": 2})]


def test_a_call_inside_thinking_counts_if_the_turn_ends_on_it(tiny):
    reply = tiny.both_ways(
        "What is the weather in Oslo?", tools=chat_tools(WEATHER), logit_bias={tiny.tokens("</think>")[0]: False}
    )
    assert (reply.parsed_calls, reply.finish) == ([("get_weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_big_schemas_never_block_a_request(tiny, choice):
    tools = [function(f"t{i}", "", v={"type": "string", "maxLength": 50000}) for i in range(60)]
    assert tiny.chat("Hello", tools=chat_tools(*tools), tool_choice=choice, max_tokens=2).usage.completion_tokens == 2


def test_a_cut_off_call_is_not_passed_off_as_whole(tiny):
    reply = tiny.both_ways(SAVE, tools=chat_tools(WRITE_FILE), enable_thinking=False, max_tokens=36)
    assert reply.finish == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(reply.calls[0][1])


def test_a_long_call_streams_as_it_is_written(tiny):
    text = written_call("write_file", ("path", "a.py"), ("content", CODE * 8))
    chunks = tiny.chunks("Hello", tools=chat_tools(WRITE_FILE), max_tokens=2000, **writing(tiny, text))
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks[:-1]) > 3


def test_a_string_that_looks_like_a_number(tiny):
    reply = tiny.both_ways("Set a timer for 25 minutes called 1200", tools=chat_tools(TIMER))
    assert reply.parsed_calls == [("set_timer", {"minutes": 25, "label": "1200", "repeat": False})]


def test_a_tool_needs_only_a_name(tiny):
    assert '"name": "ping"' in tiny.prompt([user("Hello")], tools=chat_tools({"name": "ping"}))
