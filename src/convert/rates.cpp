#include "convert/rates.h"

#include <algorithm>
#include <cmath>

#include "convert/patched_checkpoint.h"
#include "core/error.h"
#include "engine/plan.h"
#include "formats/tensor_list.h"
#include "formats/trellis.h"

namespace pergola::convert {
namespace {

constexpr int lowest_rate = 3;
constexpr int highest_rate = 16;

int next_rate(int rate) { return is_trellis_rate(rate + 1, Codebook::mul1) ? rate + 1 : rate + 2; }

double total_weights(std::span<const Group> groups) {
  double total = 0;
  for (const Group& group : groups) total += static_cast<double>(group.weight_count);
  return total;
}

// Plans a model that has shapes alone. Throws the planner's Error if it does not fit.
void plan_rates(const Checkpoint& source, std::span<const Group> groups, std::span<const int> rates,
                const FixedRates& fixed, const EngineOptions& options) {
  PatchedCheckpoint model(source);
  const auto shrink = [&](const std::string& name, int rate) {
    if (rate == unquantized_rate) return;
    OwnedMatrix shape;
    shape.matrix = quantized_shape(source.matrix(name), rate);
    shape.matrix.name = name;
    model.replace(std::move(shape));
  };
  for (size_t index = 0; index < groups.size(); ++index) {
    for (const BlockMatrix& matrix : groups[index].matrices) shrink(matrix.name, rates[index]);
  }
  shrink("lm_head", fixed.head);
  ModelFiles files = trunk_of(model);
  if (source.contains("mtp.fc")) {
    files.draft = files.trunk;
    visit_mtp_tensors(source.config(), [&](const TensorSpec& spec) {
      if (spec.role == TensorRole::projection) shrink(spec.name(), fixed.mtp);
    });
  }
  make_plan(files, probe_devices(options), options);
}

}  // namespace

std::vector<int> choose_rates(std::span<const Group> groups, std::span<const double> costs, double bits) {
  // A measured cost is too rough to starve a group on.
  int floor = lowest_rate;
  while (next_rate(floor) <= 2 * bits - 3) floor = next_rate(floor);
  std::vector<int> rates(groups.size(), floor);
  double spare = (2 * bits - floor) * total_weights(groups);
  while (true) {
    std::optional<size_t> best;
    double best_gain = -1;
    double best_price = 0;
    for (size_t index = 0; index < groups.size(); ++index) {
      const int next = next_rate(rates[index]);
      const double price = static_cast<double>(groups[index].weight_count) * (next - rates[index]);
      const double gain = std::max(costs[index], 1e-30) * (std::exp2(-rates[index]) - std::exp2(-next)) / price;
      if (next > highest_rate || price > spare || gain <= best_gain) continue;
      best = index;
      best_gain = gain;
      best_price = price;
    }
    if (!best) return rates;
    rates[*best] = next_rate(rates[*best]);
    spare -= best_price;
  }
}

double mean_bits(std::span<const Group> groups, std::span<const int> rates) {
  double total = 0;
  for (size_t index = 0; index < groups.size(); ++index) {
    total += static_cast<double>(groups[index].weight_count) * rates[index] / 2;
  }
  return total / total_weights(groups);
}

double fitting_bits(const Checkpoint& source, const FixedRates& fixed, const std::vector<DeviceChoice>& cards,
                    int context) {
  const std::vector<Group> groups = list_groups(source.config());
  std::vector<double> even_costs;
  for (const Group& group : groups) even_costs.push_back(static_cast<double>(group.weight_count));
  const EngineOptions options{.devices = cards, .context = context};
  const auto try_bits = [&](double bits) {
    const std::vector<int> rates = choose_rates(groups, even_costs, bits);
    plan_rates(source, groups, rates, fixed, options);
    return mean_bits(groups, rates);
  };

  double fitting = 0;
  try {
    fitting = try_bits(2);
  } catch (const Error& error) {
    fail("--fit finds no rate, for even at 2 bits: {}", error.what());
  }
  for (double low = 2, high = 8, next = high; high - low > 0.01; next = (low + high) / 2) {
    try {
      fitting = try_bits(next);
      low = next;
    } catch (const Error&) {
      high = next;
    }
  }
  return fitting;
}

}  // namespace pergola::convert
