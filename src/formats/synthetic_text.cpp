#include <array>

#include "formats/stored_checkpoint.h"
#include "formats/synthetic.h"

namespace pergola {
namespace {

// Qwen's, in order of id.
constexpr std::array added_texts = {"<|endoftext|>",
                                    "<|im_start|>",
                                    "<|im_end|>",
                                    "<|object_ref_start|>",
                                    "<|object_ref_end|>",
                                    "<|box_start|>",
                                    "<|box_end|>",
                                    "<|quad_start|>",
                                    "<|quad_end|>",
                                    "<|vision_start|>",
                                    "<|vision_end|>",
                                    "<|vision_pad|>",
                                    "<|image_pad|>",
                                    "<|video_pad|>",
                                    "<tool_call>",
                                    "</tool_call>",
                                    "<|fim_prefix|>",
                                    "<|fim_middle|>",
                                    "<|fim_suffix|>",
                                    "<|fim_pad|>",
                                    "<|repo_name|>",
                                    "<|file_sep|>",
                                    "<tool_response>",
                                    "</tool_response>",
                                    "<think>",
                                    "</think>",
                                    "<|audio_start|>",
                                    "<|audio_end|>",
                                    "<tts_pad>",
                                    "<tts_text_bos>",
                                    "<tts_text_eod>",
                                    "<tts_text_bos_single>",
                                    "<|audio_pad|>"};
constexpr int first_plain_added = 14;
constexpr int last_plain_added = 25;
constexpr int padding_rows = 243;

// The GPT-2 alphabet in its usual order: the bytes that stand for themselves, then U+0100 on for the other 68.
std::vector<std::string> byte_tokens() {
  std::vector<std::string> tokens;
  for (int code = '!'; code < 256 + 68; ++code) {
    if (code <= '~') {
      tokens.emplace_back(1, static_cast<char>(code));
    } else if (code >= 0xA1 && code != 0xAD) {
      tokens.push_back({static_cast<char>(0xC0 | code >> 6), static_cast<char>(0x80 | (code & 63))});
    }
  }
  return tokens;
}

// Adds merges until there are `count` tokens: runs of white space, then words of two, three and four characters.
void add_merges(Vocabulary& vocabulary, size_t count) {
  const auto merge = [&](const std::string& left, const std::string& right) {
    if (vocabulary.tokens.size() == count) return;
    vocabulary.merges.emplace_back(left, right);
    vocabulary.tokens.push_back(left + right);
  };
  const std::string space = "Ġ";
  const std::string newline = "Ċ";
  merge(newline, newline);
  merge(space, space);
  merge(space + space, space);
  merge(space + space, space + space);

  std::vector<std::string> letters;
  for (char letter = 'a'; letter <= 'z'; ++letter) letters.emplace_back(1, letter);
  std::vector<std::string> openings = {space};
  for (const char letter : std::string_view("etaoinshrdlcumwfgypbvkjxqzABCDEFGHIJKLMNOPQRSTUVWXYZ")) {
    openings.emplace_back(1, letter);
  }
  std::vector<std::string> pairs;
  for (const std::string& opening : openings) {
    for (const std::string& letter : letters) {
      merge(opening, letter);
      pairs.push_back(opening + letter);
    }
  }
  for (const std::string& pair : pairs) {
    for (const std::string& letter : letters) merge(pair, letter);
  }
  for (size_t index = 0; vocabulary.tokens.size() < count; ++index) {
    merge(pairs.at(index / 676), letters[index / 26 % 26] + letters[index % 26]);
  }
}

}  // namespace

TextAssets synthetic_text_assets(int vocabulary_size) {
  TextAssets assets{.vocabulary = {.tokens = byte_tokens()},
                    .chat_template = std::string(builtin_chat_template()),
                    .eos_token = "<|im_end|>",
                    .sampling = {.temperature = 1.0F, .top_p = 0.95F, .top_k = 20}};
  Vocabulary& vocabulary = assets.vocabulary;
  add_merges(vocabulary, vocabulary_size - padding_rows - added_texts.size());
  for (int index = 0; index < std::ssize(added_texts); ++index) {
    vocabulary.added.push_back({static_cast<Token>(vocabulary.tokens.size()), added_texts[index],
                                index < first_plain_added || index > last_plain_added});
    vocabulary.tokens.emplace_back(added_texts[index]);
  }
  assets.stop_tokens = {vocabulary.added[2].id, vocabulary.added[0].id};
  return assets;
}

}  // namespace pergola
