#include "engine/planner/cards.h"

#include <array>
#include <cctype>

#include "core/strings.h"

namespace pergola {
namespace {

// Where a card comes with two sizes of memory, this is the larger; a cap gives the other.
constexpr auto cards = std::to_array<Card>({
    {"rtx3060", 12, 360, 102, 28},      {"rtx3060ti", 8, 448, 130, 38},       {"rtx3070", 8, 448, 163, 46},
    {"rtx3070ti", 8, 608, 174, 48},     {"rtx3080", 10, 760, 238, 68},        {"rtx3080ti", 12, 912, 273, 80},
    {"rtx3090", 24, 936, 285, 82},      {"rtx3090ti", 24, 1008, 320, 84},     {"rtx4060", 8, 272, 121, 24},
    {"rtx4060ti", 16, 288, 177, 34},    {"rtx4070", 12, 504, 233, 46},        {"rtx4070super", 12, 504, 284, 56},
    {"rtx4070ti", 12, 504, 321, 60},    {"rtx4070tisuper", 16, 672, 353, 66}, {"rtx4080", 16, 717, 390, 76},
    {"rtx4080super", 16, 736, 418, 80}, {"rtx4090", 24, 1008, 661, 128},      {"rtx5060", 8, 448, 153, 30},
    {"rtx5060ti", 16, 448, 190, 36},    {"rtx5070", 12, 672, 247, 48},        {"rtx5070ti", 16, 896, 352, 70},
    {"rtx5080", 16, 960, 450, 84},      {"rtx5090", 32, 1792, 838, 170},      {"a100", 80, 2039, 624, 108},
    {"h100", 80, 3350, 1979, 132},      {"h200", 140, 4800, 1979, 132},
});

}  // namespace

const Card* find_card(std::string_view name) {
  std::string compact = lower_case(name);
  std::erase_if(compact, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  const bool from_driver = compact.starts_with("nvidia");
  const Card* found = nullptr;
  // A key comes after those that it extends.
  for (const Card& card : cards) {
    if (from_driver ? compact.find(card.key) != std::string::npos : compact == card.key) found = &card;
  }
  return found;
}

std::string card_keys() {
  std::string keys;
  for (const Card& card : cards) keys.append(keys.empty() ? "" : ", ").append(card.key);
  return keys;
}

}  // namespace pergola
