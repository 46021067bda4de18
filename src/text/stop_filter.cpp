#include "text/stop_filter.h"

#include <algorithm>

#include "text/utf8.h"

namespace pergola {

uint32_t StopFilter::Stop::advanced(uint32_t length, char byte) const {
  while (length > 0 && text[length] != byte) length = borders[length - 1];
  return text[length] == byte ? length + 1 : 0;
}

StopFilter::StopFilter(std::vector<std::string> stop_strings) {
  std::ranges::stable_sort(stop_strings, std::greater(), [](const std::string& text) { return text.size(); });
  for (const std::string& text : stop_strings) {
    if (text.empty()) continue;
    Stop stop{.text = to_valid_utf8(text), .borders = {0}};
    for (const char byte : std::string_view(stop.text).substr(1)) {
      stop.borders.push_back(stop.advanced(stop.borders.back(), byte));
    }
    stops_.push_back(std::move(stop));
  }
}

std::string StopFilter::push(std::string_view text) {
  if (stops_.empty()) return std::string(text);
  if (matched_ || text.empty()) return {};
  size_t unread = text.size();
  size_t longest = 0;
  for (const char byte : text) {
    --unread;
    longest = 0;
    for (Stop& stop : stops_) {
      stop.progress = stop.advanced(stop.progress, byte);
      longest = std::max<size_t>(longest, stop.progress);
      if (stop.progress < stop.text.size()) continue;
      matched_ = stop.text;
      longest = stop.progress;
      break;
    }
    if (matched_) break;
  }
  held_ += text;
  std::string safe = held_.substr(0, held_.size() - longest - unread);
  held_.erase(0, safe.size());
  return safe;
}

std::string StopFilter::flush() {
  if (matched_) return {};
  for (Stop& stop : stops_) stop.progress = 0;
  return std::exchange(held_, {});
}

bool StopFilter::is_stop_string(std::string_view text) const {
  return std::ranges::find(stops_, text, &Stop::text) != stops_.end();
}

}  // namespace pergola
