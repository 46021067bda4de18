#include "convert/openings.h"

#include <array>
#include <string>

#include "core/error.h"
#include "formats/checkpoint.h"
#include "text/chat_format.h"
#include "text/tokenizer.h"

namespace pergola::convert {
namespace {

constexpr std::array documents = {
    // Prose.
    "The estuary is the largest on this coast, and has shaped the region's trade since the twelfth century. Its",
    "Abstract\n\nWe study how errors accumulate in long chains of measurements, and show that",
    "Marta had the key in her hand before she noticed that the door was already open. \"Hello?\" she said.",
    "The central bank left its rate at 3.75 percent on Thursday, but three of its nine members",
    "Theorem 4.2. Let $f$ be continuous on $[a, b]$. Then $f$ attains its maximum.\n\nProof.",
    "# Installation\n\nThe package needs a recent compiler. To build it from source, run\n\n```sh\n",
    "Enzymes lower the activation energy of a reaction without being consumed by it. In the cell,",
    "7. Termination\n\n7.1 Either party may end this agreement by giving",
    // Code.
    "import os\nimport re\nimport sys\n\n\ndef ",
    "class Scheduler:\n    \"\"\"Runs jobs in order of their deadlines.\"\"\"\n\n    def __init__(self",
    "import unittest\n\n\nclass ParserTest(unittest.TestCase):\n    def test_",
    "def read_records(path, encoding=None):\n    \"\"\"Return the records of a file.\n\n", "\"\"\"Utilities for",
    "        except OSError as error:\n            if error.errno",
    "#include <algorithm>\n#include <vector>\n\n// A binary heap with a decrease-key operation.\ntemplate <typename",
    "use std::collections::HashMap;\n\n#[derive(Debug, Clone)]\npub struct",
    "import { useEffect, useState } from \"react\";\n\nexport function",
    "package main\n\nimport (\n\t\"context\"\n\t\"net/http\"\n)\n\nfunc",
    "-- Monthly revenue by customer\nWITH orders_by_month AS (\n  SELECT", "#!/usr/bin/env bash\nset -euo pipefail\n\n",
    "diff --git a/src/cache.c b/src/cache.c\n--- a/src/cache.c\n+++ b/src/cache.c\n@@",
    "{\n  \"name\": \"inventory\",\n  \"version\": \"2.4.1\",\n",
    // Other languages.
    "长江流域的农业历史悠久。早在新石器时代，", "今朝は雨が降っていたので、駅まで歩くのをやめて",
    "인공위성은 지구 주위를 돌면서 통신과 기상 관측에",
    "Die Geschichte des Buchdrucks beginnt lange vor Gutenberg, denn",
    "La ville s'est développée autour de son port, où", "El cambio en los precios de los alimentos afecta sobre todo a",
    "Зимой световой день на севере длится всего несколько часов, поэтому",
    "تعد الزراعة من أقدم الأنشطة التي عرفها الإنسان، وقد"};

constexpr std::array questions = {
    "Hello! What can you help me with?",
    "Write a Python function that merges overlapping intervals, with tests.",
    "Why does this loop never end?\n\n```c\nfor (unsigned i = n; i >= 0; --i) sum += a[i];\n```",
    "A train covers 210 km in 2.5 hours, then 90 km in 1.5 hours. What is its mean speed?",
    "List the first 30 prime numbers.",
    "Explain the difference between a process and a thread.",
    "Draft a polite email that moves Tuesday's meeting to Friday.",
    "Correct the spelling: The libary opens erly on weekdays, and is closd on Sundays.",
    "请解释一下什么是快速排序，并给出代码。",
    "¿Cómo se prepara un buen arroz con verduras?"};

constexpr std::array tools = {
    R"({"type": "function", "function": {"name": "read_file", "description": "Read a text file.", "parameters":
       {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}}})",
    R"({"type": "function", "function": {"name": "run_command", "description": "Run a shell command.", "parameters":
       {"type": "object", "properties": {"command": {"type": "string"}, "timeout": {"type": "integer"}},
        "required": ["command"]}}})",
    R"({"type": "function", "function": {"name": "edit_file", "description": "Replace text in a file.", "parameters":
       {"type": "object", "properties": {"path": {"type": "string"}, "old": {"type": "string"},
        "new": {"type": "string"}}, "required": ["path", "old", "new"]}}})"};

// What the user asks of an agent and, for some, the first call and its result.
struct Errand {
  const char* request;
  size_t tool_count;
  const char* tool = nullptr;
  const char* arguments = nullptr;
  const char* result = nullptr;
};

constexpr std::array<Errand, 4> errands = {{
    {"What does config/server.toml set the port to?", 1},
    {"Find the largest files under the current folder.", 2},
    {"Run the tests and tell me what is wrong.", 2, "run_command", R"({"command": "pytest -q"})",
     "..F.\nFAILED tests/test_dates.py::test_leap_year - assert days_in(1900) == 365\n1 failed, 3 passed in 0.12s"},
    {"Make mean() in stats.py safe for an empty list.", 3, "read_file", R"({"path": "stats.py"})",
     "def mean(values):\n    return sum(values) / len(values)\n"},
}};

std::vector<Conversation> conversations() {
  std::vector<Conversation> result;
  for (const char* question : questions) result.push_back({.messages = {{Role::user, {{question}}}}});
  for (const Errand& errand : errands) {
    Conversation& chat = result.emplace_back();
    chat.tools.assign(tools.begin(), tools.begin() + errand.tool_count);
    chat.messages = {{Role::user, {{errand.request}}}};
    if (errand.tool == nullptr) continue;
    chat.messages.push_back({.role = Role::assistant, .tool_calls = {{"call", errand.tool, errand.arguments}}});
    chat.messages.push_back({.role = Role::tool, .parts = {{errand.result}}, .tool_call_id = "call"});
  }
  return result;
}

}  // namespace

std::vector<std::vector<Token>> calibration_openings(const Tokenizer& tokenizer, const TextAssets& assets) {
  std::vector<std::vector<Token>> openings;
  for (const char* text : documents) openings.push_back(tokenizer.encode(text));
  const ChatFormat format(tokenizer, assets);
  for (Conversation& chat : conversations()) {
    for (const bool thinking : {true, false}) {
      chat.thinking = thinking;
      try {
        openings.push_back(format.build_prompt(chat).tokens);
      } catch (const RequestError&) {
        // The model will never see a chat that its template refuses.
        continue;
      }
    }
  }
  return openings;
}

}  // namespace pergola::convert
