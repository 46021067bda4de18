// Changed bytes rarely get past a JSON parser or spell a keyword, so most changes here are to whole values and words.
#include <fstream>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <random>

#include "fuzzer.h"

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t capacity);

namespace pergola::testing {
namespace {

using Json = nlohmann::ordered_json;

void collect_places(Json& value, std::vector<Json*>& places) {
  if (!value.is_structured()) return;
  for (Json& inner : value) {
    places.push_back(&inner);
    collect_places(inner, places);
  }
}

class Mutator {
 public:
  Mutator() {
    std::ifstream file("words");
    for (std::string word; file >> std::quoted(word);) words_.push_back(word);
    for (const std::string& seed : seeds()) {
      if (Json value = Json::parse(seed, nullptr, false); value.is_object()) samples_.push_back(std::move(value));
    }
    collect_places(samples_, spare_values_);
  }

  std::string mutate(std::string input, size_t capacity, unsigned seed) {
    random_.seed(seed);
    Json root = Json::parse(input, nullptr, false);
    if (!root.is_object() || root.empty() || draw(16) == 0) return mutate_text(std::move(input), capacity);
    std::vector<Json*> places;
    collect_places(root, places);
    mutate_value(*pick(places), *pick(places));
    return root.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

 private:
  size_t draw(size_t bound) { return random_() % bound; }

  template <typename List>
  const typename List::value_type& pick(const List& list) {
    return list[draw(list.size())];
  }

  std::string mutate_text(std::string text, size_t capacity) {
    if (!text.empty() && draw(3) == 0) {
      constexpr const char* letters = "abcdefghijklmnopqrstuvwxyz0123456789_";
      const size_t place = draw(text.size());
      const size_t start = text.find_last_not_of(letters, place) + 1;
      const size_t end = std::min(text.find_first_not_of(letters, start), text.size());
      return text.replace(start, end - start, draw(4) == 0 ? pick(extremes_).dump() : pick(words_));
    }
    const size_t size = text.size();
    text.resize(std::max(capacity, size));
    text.resize(LLVMFuzzerMutate(text.data(), size, text.size()));
    return text;
  }

  Json new_value() {
    if (draw(4) == 0) return pick(words_);
    return draw(2) == 0 || spare_values_.empty() ? pick(extremes_) : *pick(spare_values_);
  }

  void mutate_value(Json& value, Json other) {
    if (draw(4) == 0) {
      value = draw(3) == 0 ? std::move(other) : new_value();
    } else if (value.is_string()) {
      value = mutate_text(value.get<std::string>(), value.get_ref<std::string&>().size() + 64);
    } else if (value.is_structured() && !value.empty() && draw(4) == 0) {
      value.erase(std::next(value.begin(), static_cast<ptrdiff_t>(draw(value.size()))));
    } else if (value.is_object()) {
      value[pick(words_)] = new_value();
    } else if (value.is_array()) {
      value.push_back(value.empty() || draw(2) == 0 ? new_value() : pick(value));
    } else {
      value = draw(2) == 0 ? pick(extremes_) : Json(draw(size_t{2} << draw(20)));
    }
  }

  const Json extremes_ = Json::parse(R"([null, true, false, "", [], {}, 0, 1, 2, -1, 0.5, 1e-40, 1e30, 1e300, -1e300,
    255, 1024, 65536, 2147483647, 2147483648, -2147483648, 4294967296, 9223372036854775807, -9223372036854775808,
    18446744073709551615])");
  std::vector<std::string> words_ = {""};
  Json samples_ = Json::array();
  std::vector<Json*> spare_values_;
  std::minstd_rand random_;
};

}  // namespace
}  // namespace pergola::testing

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t capacity, unsigned seed) {
  static pergola::testing::Mutator mutator;
  return mutator.mutate({data, size}, capacity, seed).copy(data, capacity);
}
