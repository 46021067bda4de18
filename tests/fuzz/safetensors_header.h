#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace pergola::testing {

// The start of a safetensors file that has this header.
inline std::string with_length(std::string_view header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header);
}

}  // namespace pergola::testing
