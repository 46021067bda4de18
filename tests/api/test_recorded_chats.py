"""The replies that transformers gave, through the whole stack."""

import json
import re

import pytest
from harness import FIXTURES, Server, gist


def recorded(name):
    path = FIXTURES / "expected" / f"{name}-chats.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def text_chats(name):
    chats = [chat for chat in recorded(name) if all(isinstance(one["content"], str) for one in chat["messages"])]
    return [pytest.param(chat, id=chat["name"] + "-thinking" * chat["thinking"]) for chat in chats]


def expected_calls(answer, tools):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools or []}
    calls = []
    for name, body in re.findall(r"<function=(\w+)>(.*?)</function>", answer, re.DOTALL):
        values = re.findall(r"<parameter=(\w+)>\n(.*?)\n</parameter>", body, re.DOTALL)
        typed = {key: text if schemas[name][key]["type"] == "string" else json.loads(text) for key, text in values}
        calls.append((name, typed))
    return calls


def check(server, chat):
    fields = {"tools": chat["tools"], "chat_template_kwargs": {"enable_thinking": chat["thinking"]}}
    assert server.prompt(chat["messages"], **fields) == chat["prompt"]
    assert server.call("/v1/chat/completions/input_tokens", messages=chat["messages"], **fields)["input_tokens"] == len(
        chat["prompt_ids"]
    )
    reply = server.both_ways(chat["messages"], max_tokens=len(chat["reply_ids"]), **fields)
    reasoning, _, answer = chat["reply"].removesuffix("<|im_end|>").rpartition("\n</think>\n\n")
    calls = expected_calls(answer, chat["tools"])
    assert (reply.reasoning, reply.content, reply.parsed_calls) == (reasoning, "" if calls else answer, calls)
    assert reply.finish == ("tool_calls" if calls else "stop" if chat["reply"].endswith("<|im_end|>") else "length")
    assert reply.output_tokens == len(chat["reply_ids"])


@pytest.mark.parametrize("chat", text_chats("dense"))
def test_dense(dense, chat):
    check(dense, chat)


@pytest.fixture(scope="module")
def moe(fixtures):
    with Server(fixtures / "moe-bf16", "--kv", "f16") as server:
        yield server


@pytest.mark.parametrize("chat", text_chats("moe"))
def test_moe(moe, chat):
    check(moe, chat)


@pytest.mark.parametrize(
    "model",
    [
        "dense-exl3-4.0-mul1",
        "dense-exl3-3.5-mcg",
        "dense-exl3-3.5-half",
        "moe-exl3-4.0-mul1",
        "gguf/dense-Q4_K_M.gguf",
        "gguf/moe-IQ4_XS.gguf",
    ],
)
def test_quantized_models_give_the_clear_replies(fixtures, model):
    chats = [case.values[0] for case in text_chats("moe" if "moe" in model else "dense")]
    with Server(fixtures / model) as server:
        for chat in chats:
            if chat["least_margin"] > 4 and chat["name"] != "needle":
                check(server, chat)


def test_token_ids_as_the_prompt(dense):
    chat = recorded("dense")[1]
    reply = dense.call("/completion", prompt=chat["prompt_ids"], temperature=0, return_tokens=True)
    assert reply["tokens"] == chat["reply_ids"][:-1]


@pytest.fixture(scope="module")
def smollm(smollm_folder):
    with Server("HuggingFaceTB/SmolLM2-135M-Instruct", "--kv", "f16", context=1024) as server:
        yield server


def test_smollm_knows_the_capital_of_france(smollm):
    assert smollm.openai.models.list().data[0].id == "SmolLM2-135M-Instruct"
    assert (
        gist(smollm.chat("What is the capital of France?", max_tokens=7)).content == "The capital of France is Paris."
    )


@pytest.mark.parametrize("chat", recorded("smollm2"))
def test_smollm_up_to_the_first_near_tie(smollm, chat):
    assert smollm.prompt(chat["messages"]) == chat["prompt"]
    assert smollm.tokens(chat["prompt"]) == chat["prompt_ids"]
    clear = next((i for i, margin in enumerate(chat["margins"]) if margin < 0.1), len(chat["margins"]))
    expected = smollm.call("/detokenize", tokens=chat["reply_ids"][:clear])["content"].removesuffix("<|im_end|>")
    assert gist(smollm.chat(chat["messages"], max_tokens=clear)).content == expected
