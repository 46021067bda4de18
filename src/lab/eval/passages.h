#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "formats/safetensors.h"
#include "formats/tensor_type.h"
#include "lab/eval/perplexity.h"

// The tokens that are scored, and the files that keep their logits.
namespace pergola::lab {

using TokenRows = std::vector<std::vector<Token>>;

// Safetensors with `logits` [token][vocabulary], and perhaps the tokens as `ids`.
class SavedLogits {
 public:
  explicit SavedLogits(const std::filesystem::path& path);

  const TokenRows& rows() const { return rows_; }  // Empty without ids.
  bool fits(const Tokenizer& tokenizer) const;
  // Fails unless these are the logits of those rows.
  void check(const TokenRows& rows) const;
  size_t width() const { return logits_.shape.back(); }
  void read(size_t position, std::span<float> logits) const;

 private:
  std::string metadata(const std::string& key) const;

  std::string name_;
  SafetensorsFile file_;
  Safetensor logits_;
  TensorType type_;
  TokenRows rows_;
};

TokenRows choose_rows(const TextSettings& settings, const SavedLogits* reference, const Scorer& scorer);

// Depends on the rows' lengths, their ids and what those spell.
std::string rows_digest(const TokenRows& rows, const Tokenizer& tokenizer);

// `next` gives the following rows of half-precision logits, each of the tokenizer's size.
void save_logits(const std::filesystem::path& path, const TokenRows& rows, const Scorer& scorer,
                 const std::function<std::span<const uint16_t>()>& next);

}  // namespace pergola::lab
