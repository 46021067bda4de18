#include "lab/texts.h"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "lab/dice.h"

namespace pergola::lab {
namespace {

constexpr std::array people{"The miller",    "A surveyor",         "The harbour master",  "An apprentice",
                            "The beekeeper", "A travelling judge", "The schoolteacher",   "Her neighbour",
                            "The ferryman",  "A retired nurse",    "The archivist",       "His youngest cousin",
                            "The glazier",   "A night porter",     "The orchard's owner", "Our oldest customer"};
constexpr std::array deeds{"repaired", "measured", "painted",  "described", "borrowed", "inspected",
                           "sold",     "moved",    "polished", "sketched",  "forgot",   "asked about",
                           "weighed",  "wrapped",  "found",    "returned"};
constexpr std::array qualities{"narrow", "heavy",  "crooked", "cracked", "plain",  "handsome", "damp",   "spare",
                               "old",    "gilded", "tall",    "dusty",   "wooden", "foreign",  "sturdy", "faded"};
constexpr std::array things{"ladder", "lantern", "cart", "ledger", "gate",    "kettle", "compass", "bench",
                            "barrel", "loom",    "map",  "saddle", "cabinet", "bell",   "anvil",   "telescope"};
constexpr std::array places{"behind the chapel", "near the lower bridge", "in the market hall", "at the crossroads",
                            "beside the canal",  "under the walnut tree", "on the quay",        "outside the bakery",
                            "above the stables", "along the coast road",  "in the cellar",      "by the old quarry"};
constexpr std::array occasions{
    "before the rain began",       "while the others were at supper", "although nobody had asked",
    "soon after the harvest",      "because the road was closed",     "on the morning of the fair",
    "and then walked slowly home", "when the frost had gone",         "as the council had agreed",
    "without saying why",          "during the long vacation",        "but said little of it afterwards"};

constexpr std::array stories{"a lighthouse keeper who receives a letter", "two sisters who inherit a failing vineyard",
                             "a translator stranded in a mountain town",  "the last night of a travelling circus",
                             "an engineer who distrusts her own bridge",  "a boy who learns to mend clocks",
                             "a ship's cook on a polar voyage",           "a village that must move for a reservoir"};
constexpr std::array programs{"an LRU cache with expiry",           "a parser for arithmetic expressions",
                              "a scheduler of dependent tasks",     "a command-line address book",
                              "shortest paths in a weighted graph", "a token-bucket rate limiter",
                              "a converter from Markdown to HTML",  "a trie with prefix search"};
constexpr std::array new_names{"Warehouse", "Depot", "Store", "Stockroom", "Shelf", "Pantry", "Catalog", "Register"};

constexpr size_t question_characters = 600;
constexpr size_t exchange_characters = 2400;

}  // namespace

std::string filler(size_t characters, uint64_t seed) {
  Dice dice(seed, 0);
  std::string text;
  while (text.size() < characters) {
    text.append(dice.pick(people)).append(" ");
    text.append(dice.pick(deeds)).append(" the ");
    text.append(dice.pick(qualities)).append(" ");
    text.append(dice.pick(things)).append(" ");
    text.append(dice.pick(places)).append(" ");
    text.append(dice.pick(occasions));
    text.append(dice.between(0, 5) == 0 ? ".\n\n" : ". ");
  }
  return text.substr(0, characters);
}

std::string source_filler(size_t characters, uint64_t seed) {
  Dice dice(seed, 0);
  std::string text;
  while (text.size() < characters) {
    const char* quality = dice.pick(qualities);
    const char* thing = dice.pick(things);
    const int factor = dice.between(2, 9);
    const int limit = dice.between(10, 999);
    text +=
        fmt::format("def {0}_{1}_{2}({1}):\n    return min({1}.size * {3}, {2})\n\n", quality, thing, limit, factor);
  }
  return text;
}

Json history(size_t characters, uint64_t seed) {
  Json messages = Json::array();
  for (size_t done = 0; done < characters; done += exchange_characters) {
    const size_t size = std::min(exchange_characters, characters - done);
    const size_t asked = std::min(size, question_characters);
    messages.push_back(message("user", "Go on: " + filler(asked, random_bits(seed, done))));
    messages.push_back(message("assistant", "Well. " + filler(size - asked, random_bits(seed, done + 1))));
  }
  return messages;
}

size_t fit_characters(int tokens, const std::function<std::optional<int>(size_t)>& count,
                      const std::function<int(size_t)>& ask) {
  const std::optional<int> counted = count(0);
  const int base = counted ? *counted : ask(0);
  if (base == 0 && !counted) fail("the server does not say how many tokens a prompt has");
  if (base >= tokens) return 0;
  size_t characters = std::min(static_cast<size_t>(tokens - base) * 2, 2 * exchange_characters);
  for (int attempt = 0; attempt < (counted ? 4 : 1); ++attempt) {
    const int found = counted ? count(characters).value_or(0) : ask(characters);
    if (found <= base || std::abs(found - tokens) <= tokens / 2000) break;
    characters = std::llround(static_cast<double>(characters) * (tokens - base) / (found - base));
  }
  return characters;
}

size_t fit_chat(const Client& client, int tokens, const std::function<Json(size_t)>& messages) {
  const auto ask = [&](size_t characters) {
    Json body{{"messages", messages(characters)}, {"max_tokens", 1}};
    set_thinking(body, false);
    return client.generate(body).prompt_tokens;
  };
  return fit_characters(tokens, [&](size_t characters) { return client.count_chat_tokens(messages(characters)); }, ask);
}

std::string workload_prompt(Workload workload, int variant) {
  const size_t subject = variant % stories.size();
  if (workload == Workload::prose) return fmt::format("Write a long story about {}.", stories[subject]);
  if (workload == Workload::code) {
    return fmt::format("Write a complete Python module with {}, and its unit tests. Give only code.",
                       programs[subject]);
  }
  return fmt::format("Rename the class Inventory to {} in this file, and give the whole file.\n\n```python\n{}```",
                     new_names[subject], sample_module());
}

std::string_view sample_module() {
  return R"(import csv
from dataclasses import dataclass


@dataclass
class Item:
    name: str
    price: float
    quantity: int = 0


class Inventory:
    """Keeps the items of a shop by their names."""

    def __init__(self):
        self.items = {}

    def add(self, name, price, quantity):
        if quantity <= 0:
            raise ValueError("the quantity must be positive")
        item = self.items.setdefault(name, Item(name, price))
        item.price = price
        item.quantity += quantity

    def remove(self, name, quantity):
        item = self.items.get(name)
        if item is None or item.quantity < quantity:
            raise KeyError(f"too few of {name} are in stock")
        item.quantity -= quantity
        if item.quantity == 0:
            del self.items[name]

    def total_value(self):
        return sum(item.price * item.quantity for item in self.items.values())

    def running_low(self, limit=5):
        return sorted(name for name, item in self.items.items() if item.quantity < limit)

    def save(self, path):
        with open(path, "w", newline="") as file:
            writer = csv.writer(file)
            for item in self.items.values():
                writer.writerow([item.name, item.price, item.quantity])


def load(path):
    inventory = Inventory()
    with open(path, newline="") as file:
        for name, price, quantity in csv.reader(file):
            inventory.add(name, float(price), int(quantity))
    return inventory
)";
}

Json object_schema(const Json& properties) {
  Json required = Json::array();
  for (const auto& property : properties.items()) required.push_back(property.key());
  return {{"type", "object"}, {"properties", properties}, {"required", required}, {"additionalProperties", false}};
}

Json function_tool(std::string_view name, std::string_view description, const Json& properties) {
  return {{"type", "function"},
          {"function", {{"name", name}, {"description", description}, {"parameters", object_schema(properties)}}}};
}

Json agent_tools(int count, uint64_t seed) {
  Json tools = Json::array();
  for (int index = 0; index < count; ++index) {
    const uint64_t own = random_bits(seed, index);
    const std::string thing = things[index % things.size()];
    const Json properties{
        {thing + "_path", {{"type", "string"}, {"description", filler(60, own + 1)}}},
        {"limit", {{"type", "integer"}, {"description", filler(40, own + 2)}}},
        {"mode", {{"type", "string"}, {"enum", {"read", "write", qualities[own % qualities.size()]}}}},
        {"tags", {{"type", "array"}, {"items", {{"type", "string"}}}}}};
    tools.push_back(function_tool(fmt::format("{}_{}_{}", thing, index, own % 100000), filler(200, own), properties));
  }
  return tools;
}

}  // namespace pergola::lab
