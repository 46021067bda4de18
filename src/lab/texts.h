#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "lab/client.h"

// The prompts that measurements are made with. Changing one changes what a saved result means.
namespace pergola::lab {

// Dull English of exactly this many characters, without a digit. A shorter one is the start of a longer one.
std::string filler(size_t characters, uint64_t seed);

// Whole Python functions, each followed by a blank line, of at least this many characters.
std::string source_filler(size_t characters, uint64_t seed);

// A chat whose messages hold this much filler in all, and which ends with the assistant's. It too grows at its end.
Json history(size_t characters, uint64_t seed);

// How many characters make a prompt of about `tokens`, or 0 if even none make more. `count` gives the tokens for some
// characters, or nothing if the server cannot tell; `ask` then finds out by a real request, and is given short ones
// only.
size_t fit_characters(int tokens, const std::function<std::optional<int>(size_t)>& count,
                      const std::function<int(size_t)>& ask);
size_t fit_chat(const Client& client, int tokens, const std::function<Json(size_t)>& messages);

enum class Workload : uint8_t { prose, code, edit };

// A request for a long reply. Variants differ in their subject.
std::string workload_prompt(Workload workload, int variant);

// A small Python module, which the edit workload copies.
std::string_view sample_module();

Json function_tool(std::string_view name, std::string_view description, const Json& properties);
// An object that has all of these properties and no others.
Json object_schema(const Json& properties);

// Tools of the size that coding agents send. No two seeds share one.
Json agent_tools(int count, uint64_t seed);

}  // namespace pergola::lab
