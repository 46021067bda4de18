#pragma once

#include <string>
#include <vector>

#include "server/generation/request.h"
#include "server/json/field.h"

// The parts of requests that several protocols share. Every spelling of a setting is taken on every route.
namespace pergola::server {

// The model's name, samplers, limits, stops, constraints and thinking controls.
GenerationRequest read_settings(const Field& body);

Role read_role(const Field& role);
// One text or picture, in any protocol's form. Other media become a note that they were left out.
Part read_part(const Field& part, GenerationRequest& request);
// A string, a part, a list of parts, or nothing.
std::vector<Part> read_parts(const Field& content, GenerationRequest& request);
// The same, for places where only text can be; `separator` goes between parts.
std::string read_text(const Field& content, std::string_view separator = "");
// JSON text, from a string or an object.
std::string read_arguments(const Field& arguments);

// A tool as the templates take it. `parameters` may be absent.
std::string tool_text(const std::string& name, const Field& description, const Field& parameters);
// tool_choice and parallel_tool_calls.
ToolChoice read_tool_choice(const Field& body);

}  // namespace pergola::server
