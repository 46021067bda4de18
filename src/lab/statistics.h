#pragma once

#include <span>
#include <vector>

namespace pergola::lab {

// All of these need at least one value.
double mean(std::span<const double> values);
double standard_deviation(std::span<const double> values);  // Of a sample; 0 for one value.
double quantile(std::vector<double> values, double share);
inline double median(std::vector<double> values) { return quantile(std::move(values), 0.5); }

// An estimate and its 95% interval.
struct Interval {
  double value = 0;
  double low = 0;
  double high = 0;

  bool excludes_zero() const { return low > 0 || high < 0; }
};

// Student's interval. It needs two values.
Interval mean_interval(std::span<const double> values);
// Wilson's interval.
Interval share_interval(int successes, int count);
// The first's share of successes less the second's, over `count` pairs, by Bonett and Price's interval.
Interval paired_share_interval(int only_first, int only_second, int count);
// McNemar's exact test: the chance of a split at least so uneven between two that are equally good.
double chance_of_split(int only_first, int only_second);

}  // namespace pergola::lab
