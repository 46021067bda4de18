"""Pictures, through every protocol and the command line."""

import base64
import json
import re

import gguf
import numpy as np
import pytest
from harness import GREETING, ROOT, TINY, Server, run, user
from pictures import data_url, picture_part, png, square

QUESTION = "What color is the square?"
SAMPLES = ROOT / "tests/picture/data"


def asking(file):
    return [user([picture_part(data_url(file)), {"type": "text", "text": QUESTION}])]


def source_part(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


@pytest.fixture(scope="module")
def blind():
    with Server(TINY, "--no-mmproj") as server:
        yield server


@pytest.mark.parametrize("model", ["dense-bf16", "dense-exl3-3.5-half", "gguf/dense-Q4_K_M.gguf"])
def test_recorded_picture_chats(fixtures, model):
    chats = [json.loads(line) for line in (fixtures / "expected/dense-chats.jsonl").read_text().splitlines()]
    chats = [chat for chat in chats if "<|image_pad|>" in chat["prompt"]]
    assert len(chats) == 4
    with Server(fixtures / model, "--reasoning-format", "none") as server:
        for chat in chats:
            messages = asking((fixtures / "expected" / chat["messages"][0]["content"][0]["image"]).read_bytes())
            reply = server.chat(messages, enable_thinking=chat["thinking"])
            assert reply.usage.prompt_tokens == len(chat["prompt_ids"])
            assert reply.choices[0].message.content.endswith(chat["reply"].removesuffix("<|im_end|>"))
        assert server.metric("pictures_encoded_total") == 2


@pytest.mark.parametrize("color", ["red", "blue"])
def test_every_protocol_sees(tiny, color):
    file = square(color)
    assert tiny.answer(asking(file)) == color
    message = tiny.anthropic.messages.create(
        model="any",
        max_tokens=20,
        messages=[user([source_part(file), {"type": "text", "text": QUESTION}])],
        extra_body={"temperature": 0},
    )
    assert message.content[-1].text == color
    parts = [{"type": "input_image", "image_url": data_url(file)}, {"type": "input_text", "text": QUESTION}]
    response = tiny.openai.responses.create(model="any", input=[user(parts)], temperature=0, max_output_tokens=200)
    assert response.output_text == color


def test_tool_results_show_their_pictures(tiny):
    call = {"id": "a", "call_id": "a", "name": "look"}

    def bodies(file):
        function = call | {"arguments": "{}"}
        chat = [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
            {"role": "tool", "tool_call_id": "a", "content": [picture_part(data_url(file))]},
        ]
        messages = [
            {"role": "assistant", "content": [{"type": "tool_use", "input": {}} | call]},
            user([{"type": "tool_result", "tool_use_id": "a", "content": [source_part(file)]}]),
        ]
        output = [{"type": "input_image", "image_url": data_url(file)}]
        items = [
            {"type": "function_call"} | function,
            {"type": "function_call_output", "call_id": "a", "output": output},
        ]
        return [
            ("/v1/chat/completions", {"messages": [user("Look."), *chat], "max_tokens": 1}),
            ("/v1/messages", {"messages": [user("Look."), *messages], "max_tokens": 1}),
            ("/v1/responses", {"input": [user("Look."), *items], "max_output_tokens": 1}),
        ]

    for index in range(3):
        path, body = bodies(square("red", 300 + index))[index]
        before = tiny.metric("pictures_encoded_total")
        tiny.call(path, **body)
        assert tiny.metric("pictures_encoded_total") == before + 1, path


def test_an_unchanged_picture_is_encoded_once(tiny):
    before = tiny.metric("pictures_encoded_total")
    red, blue = asking(square("red", 257)), asking(square("blue", 257))
    assert [tiny.answer(messages) for messages in (red, blue, red)] == ["red", "blue", "red"]
    later = tiny.chat([*red, {"role": "assistant", "content": "red"}, user("Hello")], max_tokens=1)
    assert later.usage.prompt_tokens_details.cached_tokens > 64
    tiny.chat([{"role": "system", "content": "Be brief."}, *blue], max_tokens=1)
    assert tiny.metric("pictures_encoded_total") == before + 2


def test_files_are_judged_by_their_bytes_and_base64_as_clients_write_it(tiny):
    for name in ("cmyk.jpg", "alpha.webp", "animated.gif", "interlaced-16.png"):
        assert tiny.chat(asking((SAMPLES / name).read_bytes()), max_tokens=1).usage.prompt_tokens > 70
    file = square("blue") + b"\xfb\xff\xbf" * 2 + b"\0"
    for text in (base64.encodebytes(file).replace(b"\n", b"\r\n"), base64.urlsafe_b64encode(file).rstrip(b"=")):
        part = picture_part("DATA:application/octet-stream;base64," + text.decode())
        assert tiny.answer([user([part, {"type": "text", "text": QUESTION}])]) == "blue"


def test_large_pictures_shrink_to_the_limit():
    with Server(TINY, "--image-max-tokens", 100) as server:
        small, large = (server.chat(asking(square("red", *size)), max_tokens=1) for size in [(256, 256), (3840, 2160)])
        assert large.usage.prompt_tokens - small.usage.prompt_tokens == 13 * 7 - 64


def test_bad_pictures_are_refused_in_little_memory():
    cases = [
        (data_url(square("red")[:200]), "damaged"),
        (data_url(png(100_000, 100_000, [b""])), "100000 by 100000 pixels"),
        (data_url(png(8000, 8000, [bytes(24_000)])), "damaged"),
        (data_url(png(5000, 2, [bytes(15_000)] * 2)), "200 times"),
        (data_url(b"BM" + bytes(100)), "not a PNG, JPEG, WebP or GIF"),
        ("data:image/png;base64,<<>>", "base64"),
        ("file:///a.png", "fetches no addresses or files"),
    ]
    with Server(TINY) as server:
        before = server.memory("VmHWM")
        for address, reason in cases:
            reply = server.post("/v1/chat/completions", {"messages": [user([picture_part(address)])], "stream": True})
            assert reply.status == 400 and reason in reply.text and "messages[0].content[0]" in reply.text
        many = [picture_part(data_url(png(8000, 8000, [b""])))] * 5000
        assert "context_length_exceeded" in server.post("/v1/chat/completions", {"messages": [user(many)]}).text
        assert server.memory("VmHWM") - before < 50_000 * 1024
        assert server.answer("Hello") == GREETING


def test_run_shows_pictures(tmp_path):
    path = tmp_path / "a photo.JPG"
    path.write_bytes(square("blue"))
    arguments = ["run", TINY, "-c", 2048, "--temp", 0, "-p", QUESTION, "--image", path]
    assert run(*arguments).stdout == "blue\n"
    assert "no vision tower" in run(*arguments, "--no-mmproj").stderr
    assert "not a PNG" in run(*arguments, "--image", TINY / "config.json").stderr


def test_a_tower_by_name_must_fit_and_one_that_is_found_may_be_damaged(fixtures, tmp_path):
    tower = fixtures / "gguf/mmproj-dense-F16.gguf"
    assert "hidden size 256" in run("plan", "synthetic:0.8b:q8_0", "--mmproj", tower).stderr
    model = tmp_path / "model.gguf"
    model.symlink_to(fixtures / "gguf/dense-Q4_K_M.gguf")
    assert "Pictures" not in run("plan", model).stdout
    assert tower.name in run("plan", model, "--mmproj", tower).stdout
    (tmp_path / "mmproj-F16.gguf").write_bytes(tower.read_bytes()[:50_000])
    result = run("run", model, "-c", 2048, "--temp", 0, "-p", "Hello")
    assert result.stdout == GREETING + "\n" and "will not see pictures" in result.stderr


def ollama_tensors(tower):
    """An mmproj file's tensors as Ollama's converter names and shapes them."""
    spellings = {
        "patch_embd": "patch_embed",
        "position_embd": "pos_embed",
        "post_ln": "merger.norm",
        "mm.0": "v.merger.linear_fc1",
        "mm.2": "v.merger.linear_fc2",
        ".ln": ".norm",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }
    tensors = {tensor.name: tensor.data for tensor in tower.tensors}
    frames = [tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")]
    tensors["v.patch_embd.weight"] = np.stack(frames, axis=2).reshape(-1, 2, 16, 16)
    for name, data in tensors.items():
        if "qkv" in name:
            yield from zip([name.replace("qkv", side) for side in "qkv"], np.split(data, 3), strict=True)
        else:
            yield re.sub("|".join(map(re.escape, spellings)), lambda found: spellings[found[0]], name), data


def test_ollamas_tower_inside_the_model(fixtures, tmp_path):
    model = gguf.GGUFReader(fixtures / "gguf/dense-Q4_K_M.gguf")
    writer = gguf.GGUFWriter(tmp_path / "sha256-01", "qwen35")
    for key, field in model.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_uint32("qwen35.vision.block_count", 2)
    writer.add_uint32("qwen35.vision.attention.head_count", 2)
    for tensor in model.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, data in ollama_tensors(gguf.GGUFReader(fixtures / "gguf/mmproj-dense-F16.gguf")):
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    picture = fixtures / "expected/blue-top-right.png"
    result = run("run", tmp_path / "sha256-01", "-c", 2048, "--temp", 0, "-p", QUESTION, "--image", picture)
    assert result.stdout == "blue\n", result.stderr


def test_vision_costs_a_full_card_little_context():
    def context(*options):
        plan = run("plan", "synthetic:27b:exl3-3.5", "--devices", "rtx5060ti=15G", "--kv", "6,4", *options)
        return int(re.search(r"Context +(\d+)", plan.stdout)[1])

    assert context() >= 0.95 * context("--no-mmproj")


def test_without_vision_the_model_is_told_of_each_picture(blind):
    assert blind.get("/props").json["modalities"]["vision"] is False
    assert blind.get("/v1/models").json["data"][0]["architecture"]["input_modalities"] == ["text"]
    data = base64.b64encode(b"\x89PNG").decode()
    address = "data:image/png;base64," + data
    chat = [user([{"type": "image_url", "image_url": {"url": address}}])]
    assert "left out" in blind.prompt(chat)
    source = {"type": "base64", "media_type": "image/png", "data": data}
    counts = [
        blind.call("/v1/chat/completions/input_tokens", messages=chat),
        blind.call("/v1/responses/input_tokens", input=[user([{"type": "input_image", "image_url": address}])]),
        blind.call(
            "/v1/messages/count_tokens",
            messages=[user([{"type": "image", "source": source}])],
            thinking={"type": "adaptive"},
        ),
    ]
    assert {count["input_tokens"] for count in counts} == {len(blind.tokens(blind.prompt(chat)))}
