"""`pergola bench`, and the outputs that it shares with `eval`. Nothing here depends on how fast the machine is."""

import csv
import io
import json
import shutil
import subprocess

import pytest
from harness import PROGRAM, TINY, run
from mock_model import MockModel, by_test, measure

QUICK = ("bench", TINY, "-c", 2048, "-r", 1)


def talkative(prompt):
    return "word " * 500


def test_rows_have_llama_bench_names_and_the_sizes_asked_for():
    rows = by_test(
        measure("bench", TINY, "-c", 2048, "-r", 3, "-p", "32-64*2", "-n", 48, "-d", "0,600", "--spec", "off")
    )
    assert list(rows) == ["pp32", "pp64", "tg48", "pp32 @ d600", "pp64 @ d600", "tg48 @ d600"]
    deep = rows["pp64 @ d600"]
    assert (deep["n_prompt"], deep["n_gen"], deep["n_depth"]) == (64, 0, 600)
    assert (deep["prompt_tokens"], deep["cached_tokens"]) == (664, 600)
    assert rows["pp64"]["cached_tokens"] == 0
    decoded = rows["tg48 @ d600"]
    assert 600 <= decoded["prompt_tokens"] < 650 and decoded["cached_tokens"] > 590
    assert decoded["value"] == sorted(decoded["samples_ts"])[1]
    assert decoded["avg_ts"] == pytest.approx(sum(decoded["samples_ts"]) / 3)
    assert decoded["roofline_share"] > 0 and decoded["tokens_per_round"] == 1


def test_drafts_shapes_turns_and_tools():
    names = ["tg64 mtp0,3", "TG64 rows8", "tg64 x3 code", "turn40@d1000", "tools2"]
    rows = by_test(measure(*QUICK, *[word for name in names for word in ("--test", name)]))
    assert [rows[name]["rows_per_round"] for name in ("tg64 mtp0", "tg64 mtp3", "tg64 rows8")] == [1, 4, 8]
    assert rows["tg64 x3 code"]["n_parallel"] == 3
    turn = rows["turn40 @ d1000"]
    assert turn["cached_tokens"] >= 990 and 35 <= turn["prompt_tokens"] - turn["cached_tokens"] <= 55
    assert rows["tools2"]["prompt_tokens"] > 300


def test_repeating_an_option_sweeps_it_and_commas_keep_their_meaning():
    sweep = ("--kv", "f16", "--kv", "6,4", "-np", "1,2", "--devices", "cpu,cpu", "-ts", "5,3")
    rows = measure(*QUICK, "--test", "pp8", *sweep)
    assert [(row["kv"], row["n_parallel"]) for row in rows] == [("f16", 1), ("f16", 2), ("6,4", 1), ("6,4", 2)]
    assert {row["layer_split"] for row in rows} == {"5/3"}
    assert len({row["run"] for row in rows}) == 4


def test_settings_are_those_in_effect(tiny):
    (row,) = measure("bench", "--url", tiny.url + "/v1/", "--test", "pp8 r1")
    assert (row["n_ctx"], row["n_parallel"], row["spec"]) == (8192, 4, "mtp+lookup")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("-p", "1,,2"), "--n-prompt"),
        (("-d", "32,000"), "without them"),
        (("-d", "8-4"), "--n-depth"),
        (("-d", "0-8*2"), "above 0"),
        (("-d", "0-64K"), "give a step"),
        (("--spec", "off,mtp"), "--spec"),
        (("--kv", "f16,8,6"), "--kv"),
        (("--test", "pp8 x2"), "does not go with"),
        (("-p", 0, "-n", 0), "nothing to measure"),
        (("--url", "127.0.0.1:1", "--kv", "8"), "another server"),
    ],
)
def test_a_bad_value_is_named(arguments, cause):
    result = run("bench", TINY, *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr


def test_a_row_that_cannot_be_measured_does_not_end_the_sweep():
    rows = measure(*QUICK, "--spec", "off", "--test", "pp4096", "--test", "tg8 mtp2", "--test", "pp8", status=1)
    assert "context" in rows[0]["error"] and "MTP" in rows[1]["error"] and rows[2]["value"] > 0


def test_a_server_with_only_the_standard_routes():
    with MockModel(talkative, pause=0.01) as mock:
        rows = by_test(
            measure("bench", "--url", f"127.0.0.1:{mock.port}", "--url-key", "k", "-r", 1, "-p", 400, "-n", 30)
        )
        assert set(mock.keys) == {"Bearer k"}
        assert {(body["temperature"], body["top_k"], body["top_p"]) for body in mock.bodies} == {(1, 20, 0.95)}
    assert rows["pp400"]["prompt_tokens"] == pytest.approx(400, rel=0.1)
    assert rows["tg30"]["output_tokens"] == 30 and rows["tg30"]["value"] > 0
    gone = run("bench", "--url", f"http://user:hidden@127.0.0.1:{mock.port}")
    assert gone.returncode == 1 and str(mock.port) in gone.stderr and "hidden" not in gone.stderr


def test_tools_that_a_server_ignores_are_not_timed():
    with MockModel(talkative, timings={"prompt_ms": 1}) as mock:
        (row,) = measure("bench", "--url", mock.url, "--test", "tools2 r1", status=1)
    assert "left the tools out" in row["error"]


def test_an_interrupted_sweep_keeps_its_rows(tmp_path):
    saved, page = tmp_path / "rows.jsonl", tmp_path / "page.html"
    arguments = [PROGRAM, *map(str, QUICK), "-n", "0", "-p", "8-2000", "-o", "jsonl", "--save", saved, "--report", page]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert '"pp8"' in page.read_text()
    with saved.open("a") as file:
        file.write('{"pergola_results":1,"comm')
    measure(*QUICK, "--test", "pp4", "--save", saved)
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    names = [row["test"] for row in json.loads(run("bench", "--show", saved, "-o", "json").stdout)]
    assert (names[0], names[-1]) == ("pp8", "pp4")


@pytest.mark.parametrize("option", ["--save", "--report", "--show"])
def test_other_files_are_left_alone(tmp_path, option):
    notes = tmp_path / "notes.txt"
    notes.write_text("my notes\n")
    result = run(*QUICK, option, notes)
    assert result.returncode == 1 and "notes.txt" in result.stderr
    assert notes.read_text() == "my notes\n"


def test_names_stay_text_in_csv_and_in_the_report(tmp_path):
    name = '=1+"2",<img src=x onerror=alert(1)><!--<script>'
    saved, page = tmp_path / "rows.jsonl", tmp_path / "page.html"
    with MockModel(talkative, name=name, pause=0.01) as mock:
        table = run("bench", "--url", mock.url, "--test", "tg20 d0,100 r1", "--save", saved, "-o", "csv").stdout
        run("eval", "--url", mock.url, "--needle-lengths", "100,200", "--show", saved, "--report", page)
    assert [row["model_filename"] for row in csv.DictReader(io.StringIO(table))] == ["'" + name] * 2

    if not (chromium := shutil.which("chromium")):
        pytest.skip("the report needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        errors, requests = [], []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(page.as_uri())
        assert (errors, requests) == ([], [page.as_uri()])
        assert tab.locator("img").count() == 0 and name in tab.inner_text("main")
        assert tab.locator("svg circle").count() == 2
        assert tab.locator(".needles td").all_inner_texts() == ["missed"] * 10
        tab.set_viewport_size({"width": 320, "height": 640})
        assert tab.evaluate("document.documentElement.scrollWidth") == 320
        assert tab.locator("main > .scroll td").first.bounding_box()["width"] >= 170
