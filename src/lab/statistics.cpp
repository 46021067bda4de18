#include "lab/statistics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace pergola::lab {
namespace {

constexpr double normal_quantile = 1.959964;

// Past the table, the Cornish-Fisher series is right to three places.
double student_quantile(size_t freedom) {
  constexpr std::array table{12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262};
  if (freedom <= table.size()) return table.at(freedom - 1);
  const double inverse = 1 / static_cast<double>(freedom);
  return normal_quantile + inverse * (2.37227 + inverse * (2.8225 + inverse * 2.5558));
}

}  // namespace

double mean(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double standard_deviation(std::span<const double> values) {
  if (values.size() < 2) return 0;
  const double centre = mean(values);
  double sum = 0;
  for (const double value : values) sum += (value - centre) * (value - centre);
  return std::sqrt(sum / static_cast<double>(values.size() - 1));
}

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double place = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)], place - static_cast<double>(below));
}

Interval mean_interval(std::span<const double> values) {
  const double centre = mean(values);
  const double reach = student_quantile(values.size() - 1) * standard_deviation(values) / std::sqrt(values.size());
  return {centre, centre - reach, centre + reach};
}

Interval share_interval(int successes, int count) {
  const double square = normal_quantile * normal_quantile;
  const double share = static_cast<double>(successes) / count;
  const double centre = (successes + square / 2) / (count + square);
  const double reach = normal_quantile * std::sqrt(count * share * (1 - share) + square / 4) / (count + square);
  return {share, std::max(centre - reach, 0.0), std::min(centre + reach, 1.0)};
}

Interval paired_share_interval(int only_first, int only_second, int count) {
  const double first = (only_first + 1.0) / (count + 2);
  const double second = (only_second + 1.0) / (count + 2);
  const double centre = first - second;
  const double reach = normal_quantile * std::sqrt((first + second - centre * centre) / (count + 2));
  return {static_cast<double>(only_first - only_second) / count, std::max(centre - reach, -1.0),
          std::min(centre + reach, 1.0)};
}

double chance_of_split(int only_first, int only_second) {
  const int count = only_first + only_second;
  double tail = 0;
  for (int fewer = 0; fewer <= std::min(only_first, only_second); ++fewer) {
    tail += std::exp(std::lgamma(count + 1) - std::lgamma(fewer + 1) - std::lgamma(count - fewer + 1) -
                     count * std::numbers::ln2);
  }
  return std::min(2 * tail, 1.0);
}

}  // namespace pergola::lab
