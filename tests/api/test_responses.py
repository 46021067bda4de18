"""OpenAI's Responses, through the official client."""

import json

import openai
import pytest
from harness import CODE, GREETING, WEATHER, WRITE_FILE, chat_tools, filler, user, writing, written_call


def tools(*functions):
    return [{"type": "function"} | one for one in functions]


def without_ids(items):
    dumps = [item.model_dump(exclude={"id", "call_id", "parsed_arguments"}, exclude_none=True) for item in items]
    return json.dumps(dumps, sort_keys=True)


def create(server, input, **fields):
    """The plain reply, having checked that the stream's deltas and finished items say the same."""
    fields = {"model": "any", "input": input, "temperature": 0, "max_output_tokens": 300} | fields
    plain = server.openai.responses.create(**fields)
    events = list(server.openai.responses.create(stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response." + plain.status)
    assert without_ids(events[-1].response.output) == without_ids(plain.output)
    for index, item in enumerate(events[-1].response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        text = item.content[0].text if hasattr(item, "content") else getattr(item, "input", None) or item.arguments
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
        assert own[0].type == "response.output_item.added"
        half_call = item.type.endswith("call") and item.status == "incomplete"
        assert [event.item for event in own if event.type == "response.output_item.done"] == [item] * (not half_call)
    return plain


def test_thinking_and_text(tiny):
    reply = create(tiny, "Hello")
    assert (reply.output[0].content[0].text, reply.output_text) == ("I will say hello.", GREETING)
    assert reply.usage.total_tokens == reply.usage.input_tokens + reply.usage.output_tokens
    assert [item.type for item in create(tiny, "Hello", reasoning={"effort": "none"}).output] == ["message"]


def test_the_clients_own_stream_helper(tiny):
    question = "What is the weather in Paris and Tokyo?"
    with tiny.openai.responses.stream(model="any", input=question, tools=tools(WEATHER), temperature=0) as stream:
        calls = stream.get_final_response().output[1:]
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Paris"}, {"city": "Tokyo"}]


@pytest.mark.parametrize("dropped", [set(), {"content"}])
def test_a_tool_round_trip_hits_the_cache(tiny, dropped):
    history = [user("What is the weather in Toronto?")]
    first = create(tiny, history, tools=tools(WEATHER), include=["reasoning.encrypted_content"])
    history += [item.model_dump(exclude=dropped) for item in first.output]
    history.append({"type": "function_call_output", "call_id": first.output[1].call_id, "output": "3 C, snow"})
    second = tiny.openai.responses.create(model="any", input=history, tools=tools(WEATHER), temperature=0)
    assert second.output_text == "Result: 3 C, snow"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_custom_tool_takes_free_text(tiny):
    patch = '*** Begin "Patch"\n\tcafé \\ 🚀\n*** End'
    script = writing(tiny, written_call("apply_patch", ("input", patch)))
    (call,) = create(tiny, "Hello", tools=[{"type": "custom", "name": "apply_patch"}], extra_body=script).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", patch)


def test_namespaces_are_flattened_and_restored(tiny):
    group = {"type": "namespace", "name": "mcp__sky", "description": "", "tools": tools(WEATHER)}
    script = writing(tiny, written_call("mcp__sky__get_weather", ("city", "Oslo")))
    (call,) = create(tiny, "Hello", tools=[group, {"type": "web_search"}], extra_body=script).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("mcp__sky", "get_weather", {"city": "Oslo"})


def test_adjacent_assistant_items_are_one_turn(tiny):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Two."}]},
        user("Hi"),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "3 C"}]},
    ]
    count = tiny.openai.responses.input_tokens.count(instructions="One.", input=items, tools=tools(WEATHER))
    call = {"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    chat = [
        {"role": "system", "content": "One."},
        {"role": "system", "content": "Two."},
        user("Hi"),
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Looking.", "tool_calls": [call]},
        {"role": "tool", "content": "3 C"},
    ]
    assert count.input_tokens == len(tiny.tokens(tiny.prompt(chat, tools=chat_tools(WEATHER))))


def test_a_cut_off_call_is_never_declared_done(tiny):
    fields = {"tools": tools(WRITE_FILE), "max_output_tokens": 36, "reasoning": {"effort": "none"}}
    reply = create(tiny, "Save this as total.py:\n" + CODE, **fields)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.output[0].status == "incomplete"


def test_a_schema(tiny):
    text = {"format": {"type": "json_schema", "name": "answer", "schema": {"enum": ["yes", "no"]}}}
    assert json.loads(create(tiny, "Hello", text=text).output_text) in ("yes", "no")


def test_overflow_is_a_failed_event_in_a_stream(tiny):
    last = list(tiny.openai.responses.create(model="any", input=filler(600), stream=True))[-1]
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.BadRequestError) as caught:
        tiny.openai.responses.create(model="any", input=filler(600))
    assert caught.value.code == "context_length_exceeded"


def test_stored_responses_are_refused_by_name(tiny):
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        tiny.openai.responses.create(model="any", input="Hello", previous_response_id="resp_1")
