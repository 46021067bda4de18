#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "lab/eval/scorer.h"
#include "lab/report/results.h"

namespace pergola::lab {

struct TextSettings {
  // Plain text, or a JSON object with "ids" or with "rows" of them. Without it: the reference's tokens, or else a
  // built-in passage.
  std::optional<std::string> text;
  int row_tokens = 2048;               // Plain text is cut into rows, each read from an empty context.
  int max_tokens = 0;                  // 0 is all.
  std::filesystem::path reference;     // Logits to compare with, as safetensors.
  bool reference_is_optional = false;  // Then one of another vocabulary is no error.
  std::filesystem::path save_logits;
};

// Adds rows for the perplexity and, with a reference, for KL and top-1 agreement.
void score_text(Scorer& scorer, const TextSettings& settings, Results& results);

}  // namespace pergola::lab
