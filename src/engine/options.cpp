#include "engine/options.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>

#include "core/error.h"
#include "core/strings.h"
#include "engine/planner/cards.h"

namespace pergola {
namespace {

constexpr std::array<std::string_view, 4> speculation_names = {"auto", "off", "mtp", "lookup"};

// Removes the number from the front of `text`.
template <typename Number>
std::optional<Number> take_number(std::string_view& text) {
  Number value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(end - text.data());
  return value;
}

std::optional<int> parse_integer(std::string_view text) {
  const std::optional<int> value = take_number<int>(text);
  return text.empty() ? value : std::nullopt;
}

DeviceChoice parse_device(std::string_view text) {
  DeviceChoice choice;
  const size_t equals = text.find('=');
  if (equals != std::string_view::npos) {
    choice.cap_bytes = parse_bytes(text.substr(equals + 1));
    if (choice.cap_bytes == 0) fail("'{}' leaves the device no memory", text);
  }
  const std::string name = lower_case(trim(text.substr(0, equals)));
  if (name == "cpu") return choice;
  choice.kind = DeviceKind::cuda;
  if (name == "cuda") return choice;
  if (name.starts_with("cuda")) {
    choice.index = parse_integer(std::string_view(name).substr(name[4] == ':' ? 5 : 4)).value_or(-1);
    if (choice.index >= 0) return choice;
  } else if (const size_t link = name.find(":x"); const Card* card = find_card(name.substr(0, link))) {
    choice.card = card->key;
    if (link == std::string::npos) return choice;
    choice.lanes = parse_integer(std::string_view(name).substr(link + 2)).value_or(0);
    if (choice.lanes < 1 || choice.lanes > 32) fail("'{}' is not a link: give 1 to 32 lanes, as in rtx3060:x4", name);
    return choice;
  }
  fail("'{}' is not a device: give cpu, cuda:N, or a card to plan for ({})", trim(text), card_keys());
}

}  // namespace

std::vector<DeviceChoice> parse_devices(std::string_view text) {
  std::vector<DeviceChoice> devices;
  if (lower_case(trim(text)) == "auto") return devices;
  for (const std::string_view piece : split(text, ',')) devices.push_back(parse_device(piece));
  return devices;
}

KvFormat parse_kv_format(std::string_view text) {
  const auto bits = [text](std::string_view piece) {
    const std::string name = lower_case(trim(piece));
    const int value = name == "f16" ? 16 : parse_integer(name).value_or(0);
    if (value != 16 && (value < 2 || value > 8)) {
      fail("'{}' is not a cache type: give f16, 2 to 8 bits, or the keys' and the values' bits, as in 6,4", text);
    }
    return value;
  };
  const size_t comma = text.find(',');
  return {bits(text.substr(0, comma)), bits(comma == std::string_view::npos ? text : text.substr(comma + 1))};
}

Speculation parse_speculation(std::string_view text) {
  const auto* name = std::ranges::find(speculation_names, lower_case(trim(text)));
  if (name == speculation_names.end()) fail("'{}' is none of auto, off, mtp and lookup", text);
  return static_cast<Speculation>(name - speculation_names.begin());
}

size_t parse_bytes(std::string_view text) {
  std::string_view rest = trim(text);
  const double number = take_number<double>(rest).value_or(-1);
  const std::string unit = lower_case(trim(rest));
  const size_t power = unit.empty() ? 0 : std::string_view("bkmgt").find(unit[0]);
  // A bare number would be bytes, where its writer surely meant more.
  const bool has_unit = power != std::string_view::npos &&
                        (unit.size() == 1 || (power > 0 && (unit.substr(1) == "b" || unit.substr(1) == "ib")));
  const double bytes = has_unit ? std::ldexp(number, 10 * static_cast<int>(power)) : number;
  if (!(bytes >= 0 && bytes < 0x1p60) || !(has_unit || (unit.empty() && number == 0))) {
    fail("'{}' is not a size: give a number and a unit, as in 512M or 7.5G", text);
  }
  return static_cast<size_t>(bytes);
}

std::string to_string(KvFormat format) {
  const auto name = [](int bits) { return bits == 16 ? "f16" : std::to_string(bits); };
  return name(format.key_bits) + (format.key_bits == format.value_bits ? "" : "," + name(format.value_bits));
}

std::string to_string(Speculation speculation) {
  return std::string(speculation_names[static_cast<size_t>(speculation)]);
}

std::string format_bytes(size_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  if (mebibytes >= 1000) return fmt::format("{:.2f} GiB", mebibytes / 1024);
  return fmt::format("{:.{}f} MiB", mebibytes, mebibytes < 10 && bytes > 0 ? 1 : 0);
}

std::string format_rate(double bytes_per_second) { return fmt::format("{:.3g} GB/s", bytes_per_second / 1e9); }

}  // namespace pergola
