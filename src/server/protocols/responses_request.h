#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/generation/request.h"
#include "server/json/field.h"

namespace pergola::server {

// The Responses protocol's tools as the model sees them: plain functions, with no namespaces. A custom tool, which
// takes free text, is a function of one string.
struct ResponsesTools {
  struct Origin {
    std::string name;
    std::string group;  // Its namespace, or empty.
    bool custom = false;
  };

  static constexpr const char* custom_parameter = "input";

  explicit ResponsesTools(const Field& tools);
  static std::string flat_name(const std::string& group, const std::string& name);
  Origin origin_of(const std::string& flat) const;

  std::vector<std::string> texts;
  std::map<std::string, Origin> origins;
};

// Marks a reasoning item's `encrypted_content` as this server's, which is plain text.
inline constexpr std::string_view kept_reasoning_prefix = "pergola-text-1:";

GenerationRequest read_responses_request(const Field& body);

}  // namespace pergola::server
