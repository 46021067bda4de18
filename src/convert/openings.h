#pragma once

#include <vector>

#include "core/numeric.h"

namespace pergola {
class Tokenizer;
struct TextAssets;
}  // namespace pergola

namespace pergola::convert {

// The starts of the documents that a model writes for its own calibration: prose, code, several languages, and chats
// with and without tools in its own template.
std::vector<std::vector<Token>> calibration_openings(const Tokenizer& tokenizer, const TextAssets& assets);

}  // namespace pergola::convert
