#pragma once

#include <string>
#include <string_view>

namespace pergola {

// A card's nominal figures.
struct Card {
  std::string_view key;
  int gibibytes;
  int gigabytes_per_second;
  int eight_bit_teraops;  // Dense, on the tensor cores.
  int multiprocessors;
};

// Takes a key or a driver's name, in any case and with any spacing. Null if the card is not known.
const Card* find_card(std::string_view name);
std::string card_keys();

}  // namespace pergola
