"""The chat page, in headless Chromium."""

import os
import shutil

import pytest
from harness import GREETING, TINY, EndlessServer, Server, wait_until, writing
from pictures import data_url, square
from playwright.sync_api import expect, sync_playwright

MARKDOWN = """## Summing a list

Use **sum**, as in `total(values)`; a vector<int> works alike.

1. Start at zero
2. Add each value

```python
def total(values):
    return sum(value for value in values if value is not None and value > 0)
```

| Values | Total |
|---|---|
| 1, 2 | 3 |

<script>document.title = "changed"</script>

![a picture](/picture.png) and [a link](javascript:alert(1))"""


def test_markdown_keeps_tags_as_text(tiny):
    html = tiny.call("/markdown", text=MARKDOWN)["html"]
    assert "vector&lt;int&gt;" in html and "&lt;script&gt;" in html and "<table>" in html
    assert "<script" not in html and "<img" not in html and "javascript:" not in html
    for costly in ("a" * 200_000, "|a" * 5000 + "\r" + "|-" * 5000 + "\rx" * 5000, "> " * 50_000):
        assert tiny.post("/markdown", {"text": costly}).status == 413
    assert "default-src 'none'" in tiny.get("/").headers["Content-Security-Policy"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if program is None:
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1200, "height": 900})
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    page.close()
    assert faults == []


def add_to_requests(page, fields):
    page.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation(tiny, page):
    page.goto(tiny.url)
    expect(page.locator("#welcome")).to_contain_text("8,192 tokens")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.keyboard.press("Escape")
    say(page, "Hi")
    expect(page.locator(".answer")).to_have_text(GREETING)
    expect(page.get_by_text("I will say hello.")).to_be_hidden()
    page.locator("summary").click()
    expect(page.get_by_text("I will say hello.")).to_be_visible()
    expect(page.locator(".figures")).to_contain_text("tok/s")
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()

    say(page, "Count to 5.")
    expect(page.locator(".answer").nth(1)).to_have_text("1, 2, 3, 4, 5")
    expect(page.locator(".reply").nth(1)).to_have_attribute("aria-busy", "false")
    with page.expect_request("**/chat/completions") as again:
        page.get_by_role("button", name="Regenerate").click()
    assert [message["role"] for message in again.value.post_data_json["messages"]] == ["user", "assistant", "user"]
    expect(page.locator(".reply").nth(1)).to_have_attribute("aria-busy", "false")
    page.reload()
    expect(page.locator(".answer")).to_have_text([GREETING, "1, 2, 3, 4, 5"])
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()


def test_stop_frees_the_slot(page):
    add_to_requests(page, {"ignore_eos": True})
    with EndlessServer(TINY) as server, server.slowed():
        page.goto(server.url)
        say(page, "Write some Python.")
        expect(page.locator(".figures")).to_contain_text("tok/s")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".figures")).to_contain_text("stopped")
        wait_until(lambda: server.metric("requests_processing") == 0)


def test_output_is_formatted_and_stays_text(tiny, page):
    add_to_requests(page, writing(tiny, MARKDOWN) | {"enable_thinking": True, "reasoning_budget": 12})
    page.goto(tiny.url)
    say(page, "How do I sum a <b>list</b>?")
    expect(page.locator(".reply")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".question")).to_contain_text("<b>list</b>")
    expect(page.locator(".answer h2")).to_have_text("Summing a list")
    expect(page.locator(".answer")).to_contain_text('<script>document.title = "changed"</script>')
    assert page.title() == "Pergola" and page.locator(".answer :is(script, img)").count() == 0
    for width, scheme in ((1200, "light"), (360, "dark")):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        assert page.locator("html, main").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")
        if folder := os.environ.get("PERGOLA_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/chat-{width}.png")


def test_a_server_with_a_key(page):
    with Server(TINY, "--api-key", "secret", "--temp", 0, key="secret") as server:
        page.goto(server.url)
        say(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Regenerate").click()
        expect(page.locator(".answer")).to_have_text(GREETING)


GIVE_FILE = """([kind, address, type]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(address.split(",")[1]), (letter) => letter.charCodeAt(0));
  data.items.add(new File([bytes], "shot", { type }));
  const options = { bubbles: true, clipboardData: data, dataTransfer: data };
  document.getElementById("text").dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


def test_pictures_are_pasted_and_dropped(tiny, page):
    page.goto(tiny.url)
    add_to_requests(page, {"temperature": 0, "enable_thinking": False})
    page.evaluate(GIVE_FILE, ["drop", data_url(b"not a picture"), "image/png"])
    expect(page.locator("#refused")).to_have_text("shot is damaged.")
    page.evaluate(GIVE_FILE, ["drop", data_url(square("red")), "image/png"])
    page.get_by_role("button", name="Remove shot").click()
    # Larger than the tab's storage.
    page.evaluate(GIVE_FILE, ["paste", data_url(square("blue") + bytes(6_000_000)), "image/png"])
    expect(page.locator("#attached img")).to_have_count(1)
    say(page, "What color is the square?")
    expect(page.locator(".answer")).to_have_text("blue")
    expect(page.locator(".question img")).to_have_count(1)
    expect(page.locator("#send")).to_be_visible()
    page.reload()
    expect(page.locator(".question")).to_contain_text("[picture]")
