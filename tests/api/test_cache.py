"""No prompt is read twice. Each test has a text of its own, so that none gains from another's cache."""

from harness import TIMER, TINY, Server, chat_tools, filler, gist, user

HEADER = 16  # More tokens than a turn's markers and empty think block have, and fewer than any message here.


def cached(reply):
    assert reply.timings["cache_n"] + reply.timings["prompt_n"] == reply.usage.prompt_tokens
    return reply.timings["cache_n"]


def opening(start):
    return {"role": "system", "content": filler(15, start)}


def size(server, messages):
    return server.call("/v1/token/encode", text=messages)["length"]


def said(text):
    return {"role": "assistant", "content": text}


def test_a_tool_result_costs_only_its_own_tokens(dense):
    history = [user("Set a timer for 25 minutes called 1200")]
    first = dense.chat(history, tools=chat_tools(TIMER))
    history += [first.choices[0].message, {"role": "tool", "content": "done"}]
    assert cached(dense.chat(history, tools=chat_tools(TIMER), max_tokens=1)) >= first.usage.total_tokens - 1


def test_dropping_old_thinking_resumes_at_that_turn(dense):
    history = [opening(100), user(filler(3, 150) + "Hello")]
    first = dense.chat(history, max_tokens=30)
    second = dense.chat([*history, said("Hello!"), user("Count to 5.")], max_tokens=1)
    assert cached(second) >= size(dense, history) > first.usage.prompt_tokens - HEADER


def test_a_shared_opening(tiny):
    tiny.chat([opening(200), user("Hello")], max_tokens=1)
    shared = size(tiny, [opening(200), user("x")]) - size(tiny, [user("x")])
    assert cached(tiny.chat([opening(200), user("Count to 5.")], max_tokens=1)) >= shared


def test_a_swipe_and_an_edit(tiny):
    history = [opening(300)]
    for turn in range(4):
        history.append(user(filler(3, 350 + 3 * turn)))
        last = tiny.chat(history, max_tokens=8)
        history.append(said(f"Reply {turn}."))
    assert cached(tiny.chat(history[:-1], max_tokens=8, seed=2)) >= last.usage.prompt_tokens - HEADER
    assert cached(tiny.chat([*history[:5], user("Hello")], max_tokens=1)) >= size(tiny, history[:4])


def test_side_requests_do_not_evict_a_conversation(tiny):
    history = [opening(400), user("Hello")]
    tiny.chat(history, max_tokens=4)
    for side in range(12):
        tiny.chat(filler(2, 450 + 2 * side), max_tokens=2)
    assert cached(tiny.chat([*history, said("Hi."), user("Hello")], max_tokens=1)) >= size(tiny, history)


def test_a_changing_billing_line(tiny):
    for stamp in ("1a2b3", "4c5d6"):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={stamp};", filler(15, 500))
        ]
        usage = tiny.call("/v1/messages", system=system, messages=[user("Hello")], max_tokens=1)["usage"]
    assert usage["input_tokens"] < HEADER < usage["cache_read_input_tokens"]


def test_a_later_system_message_moves_nothing(tiny):
    history = [opening(600), user("Hello")]
    tiny.chat(history, max_tokens=4)
    reminded = [*history, said("Hi."), {"role": "system", "content": "A reminder."}, user("Hello")]
    assert cached(tiny.chat(reminded, max_tokens=1)) >= size(tiny, history)


def test_the_kept_state_ends_where_a_stop_ended_the_reply(tiny):
    prompt = tiny.prompt([user("Count to 41.")], enable_thinking=False)
    text = tiny.call("/completion", prompt=prompt, temperature=0, stop=", 30")["content"]
    assert text.endswith("29")
    again = tiny.call("/completion", prompt=prompt + text + "<|im_end|>", n_predict=1)
    assert again["tokens_cached"] >= again["tokens_evaluated"] - 2


def test_the_cache_can_be_bypassed_and_changes_nothing(tiny):
    question = "The secret code is 830417.\n" + filler(15, 700) + "What is the secret code?"
    cold, warm, bypassed = (tiny.chat(question, cache_prompt=flag, max_tokens=30) for flag in (True, True, False))
    assert cached(warm) >= warm.usage.prompt_tokens - HEADER and cached(bypassed) == 0
    assert gist(cold) == gist(warm) == gist(bypassed)


def test_the_cache_outlives_a_restart_for_the_same_cache_type(tmp_path):
    def cached_after_start(kv):
        with Server(TINY, "--cache-dir", tmp_path / "cache", "--kv", kv) as server:
            return cached(server.chat([opening(800), user("Hello")], max_tokens=4))

    assert cached_after_start("8") == 0
    assert cached_after_start("8") > 250
    assert cached_after_start("6,4") == 0
