#include "lab/eval/passages.h"

#include <fmt/ranges.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "formats/blocks.h"
#include "lab/assets.h"
#include "lab/eval/trial.h"
#include "lab/texts.h"

namespace pergola::lab {
namespace {

constexpr std::string_view logits_version = "1";

TensorType type_of(const Safetensor& logits, const std::string& name) {
  const std::optional<TensorType> type = find_block_type(logits.dtype);
  if (!type || logits.shape.size() < 2 || logits.bytes.empty())
    fail("the logits in {} are not a table of F32, F16 or BF16", name);
  return *type;
}

template <typename Integer>
std::vector<Token> ids_of(const Safetensor& tensor) {
  std::vector<Integer> ids(tensor.bytes.size() / sizeof(Integer));
  std::ranges::copy(tensor.bytes, reinterpret_cast<std::byte*>(ids.data()));
  return {ids.begin(), ids.end()};
}

size_t count_tokens(const TokenRows& rows) {
  size_t count = 0;
  for (const std::vector<Token>& row : rows) count += row.size();
  return count;
}

// Empty unless the text is a JSON object that holds ids.
TokenRows rows_from_json(const std::string& text) {
  if (!trim(text).starts_with('{') || !Json::accept(text)) return {};
  const Json json = server::parse_object(text, "--text");
  const Field fields(json);
  if (fields["ids"]) return {fields["ids"].tokens()};
  TokenRows rows;
  for (const Field& row : fields["rows"].items()) rows.push_back(row.tokens());
  return rows;
}

TokenRows rows_from_text(const std::string& text, size_t row_tokens, const Tokenizer& tokenizer) {
  const std::vector<Token> tokens = tokenizer.encode(text);
  TokenRows rows;
  for (size_t at = 0; at < tokens.size(); at += row_tokens) {
    rows.emplace_back(&tokens[at], tokens.data() + std::min(at + row_tokens, tokens.size()));
  }
  return rows;
}

}  // namespace

SavedLogits::SavedLogits(const std::filesystem::path& path)
    : name_(path), file_(path), logits_(file_.at("logits")), type_(type_of(logits_, name_)) {
  if (const std::string version = metadata("pergola_logits"); !version.empty() && version != logits_version) {
    fail("{} is in a later format; this release reads version {}", name_, logits_version);
  }
  const auto tensor = std::ranges::find(file_.tensors(), "ids", &Safetensor::name);
  if (tensor == file_.tensors().end()) return;
  if (tensor->dtype != "I32" && tensor->dtype != "I64")
    fail("the ids in {} are {}, not I32 or I64", name_, tensor->dtype);
  const std::vector<Token> ids = tensor->dtype == "I32" ? ids_of<int32_t>(*tensor) : ids_of<int64_t>(*tensor);
  if (ids.empty()) return;

  const std::string listed = metadata("row_lengths");
  const Json json = server::parse_object(fmt::format(R"({{"row_lengths":[{}]}})", listed), name_);
  std::vector<int> lengths = Field(json)["row_lengths"].tokens();
  const size_t last_extent = tensor->shape.empty() ? 1 : tensor->shape.back();
  if (lengths.empty()) lengths.assign(ids.size() / last_extent, static_cast<int>(last_extent));
  auto next = ids.begin();
  for (const int length : lengths) {
    if (length > ids.end() - next) fail("{} has fewer ids than its rows need", name_);
    rows_.emplace_back(next, next + length);
    next += length;
  }
}

std::string SavedLogits::metadata(const std::string& key) const {
  const auto found = file_.metadata().find(key);
  return found == file_.metadata().end() ? "" : found->second;
}

bool SavedLogits::fits(const Tokenizer& tokenizer) const {
  // Other programs keep the padding, which is a few hundred ids at most.
  constexpr int max_padding = 1024;
  if (std::cmp_less(width(), tokenizer.size()) || std::cmp_greater(width(), tokenizer.size() + max_padding))
    return false;
  return metadata("text_id").empty() || metadata("text_id") == rows_digest(rows_, tokenizer);
}

void SavedLogits::check(const TokenRows& rows) const {
  size_t positions = 1;
  for (const uint64_t extent : std::span(logits_.shape).first(logits_.shape.size() - 1)) positions *= extent;
  // --text-tokens may have left out the end.
  bool same = count_tokens(rows) <= positions && (rows_.empty() || rows.size() <= rows_.size());
  for (size_t index = 0; same && !rows_.empty() && index < rows.size(); ++index) {
    const auto [ours, theirs] = std::ranges::mismatch(rows[index], rows_[index]);
    same = ours == rows[index].end() && (theirs == rows_[index].end() || index + 1 == rows.size());
  }
  if (!same) fail("the reference's logits are of another text");
}

void SavedLogits::read(size_t position, std::span<float> logits) const {
  decode_blocks(type_, &logits_.bytes[position * width() * (logits_.dtype == "F32" ? 4 : 2)], logits);
}

TokenRows choose_rows(const TextSettings& settings, const SavedLogits* reference, const Scorer& scorer) {
  TokenRows rows = settings.text          ? rows_from_json(*settings.text)
                   : reference != nullptr ? reference->rows()
                                          : TokenRows();
  if (rows.empty() && !settings.text && reference != nullptr)
    fail("the reference holds no ids, so give its text with --text");
  if (rows.empty()) {
    const std::string text = settings.text.value_or(fmt::format("{}\n{}", assets::passage_txt, sample_module()));
    rows = rows_from_text(text, std::min(settings.row_tokens, scorer.plan().context), scorer.tokenizer());
  }
  size_t room = settings.max_tokens > 0 ? settings.max_tokens : SIZE_MAX;
  for (std::vector<Token>& row : rows) {
    row.resize(std::min(row.size(), room));
    room -= row.size();
    for (const Token token : row) {
      if (token < 0 || token >= scorer.tokenizer().size())
        fail("{} is no token of this model: the text is in another vocabulary", token);
    }
  }
  std::erase(rows, std::vector<Token>());
  if (count_tokens(rows) == rows.size()) fail("the text has fewer than two tokens");
  return rows;
}

std::string rows_digest(const TokenRows& rows, const Tokenizer& tokenizer) {
  std::string all;
  for (const std::vector<Token>& row : rows) {
    for (const Token token : row) all += fmt::format("{}{}", token, tokenizer.piece(token));
    all += '\0';
  }
  return digest(all);
}

void save_logits(const std::filesystem::path& path, const TokenRows& rows, const Scorer& scorer,
                 const std::function<std::span<const uint16_t>()>& next) {
  std::vector<Token> ids;
  std::vector<size_t> lengths;
  for (const std::vector<Token>& row : rows) {
    ids.insert(ids.end(), row.begin(), row.end());
    lengths.push_back(row.size());
  }
  const auto width = static_cast<uint64_t>(scorer.tokenizer().size());
  const size_t bytes = ids.size() * width * sizeof(uint16_t);
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  if (!std::filesystem::is_directory(folder)) fail("there is no folder {}", folder.string());
  if (bytes > std::filesystem::space(folder).available) {
    fail("the logits take {}, which {} has no room for; --text-tokens makes them fewer", format_bytes(bytes),
         folder.string());
  }
  // A model's weights have the same extension.
  if (std::filesystem::exists(path) && !SafetensorsFile(path).metadata().contains("pergola_logits")) {
    fail("--save-logits would overwrite {}, which holds something else", path.string());
  }

  SafetensorsWriter writer;
  writer.add("ids", "I32", {ids.size()}, std::as_bytes(std::span(ids)));
  std::span<const std::byte> ready;
  writer.add("logits", "F16", {ids.size(), width}, [&](size_t /*offset*/, std::span<std::byte> piece) {
    while (!piece.empty()) {
      if (ready.empty()) ready = std::as_bytes(next());
      const size_t size = std::min(piece.size(), ready.size());
      std::memcpy(piece.data(), ready.data(), size);
      piece = piece.subspan(size);
      ready = ready.subspan(size);
    }
  });
  writer.write(path, {{"pergola_logits", std::string(logits_version)},
                      {"model", scorer.checkpoint().name()},
                      {"row_lengths", fmt::to_string(fmt::join(lengths, ","))},
                      {"text_id", rows_digest(rows, scorer.tokenizer())}});
}

}  // namespace pergola::lab
