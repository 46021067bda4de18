#include "convert/cpu/viterbi.h"

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "convert/cpu/trellis_step.h"
#include "convert/trellis_search.h"
#include "formats/trellis.h"

namespace pergola::convert {
namespace {

constexpr int ring_length = trellis_tile_weights;
// The codebook's range just fits 16 bits.
constexpr float units_per_one = 9400;

int16_t to_units(float value) {
  return static_cast<int16_t>(std::lrint(std::clamp(value * units_per_one, -32767.0F, 32767.0F)));
}

size_t place_of(int state, int choice, int leaving) {
  return ((state / state_run << leaving) + choice) * state_run + state % state_run;
}

const int16_t* codebook_for(int leaving) {
  static const auto tables = [] {
    const auto values = codebook_values(Codebook::mul1);
    std::array<hwy::AlignedVector<int16_t>, 9> result;
    for (int bits = 1; bits <= 8; ++bits) {
      result[bits].resize(window_count);
      for (int window = 0; window < window_count; ++window) {
        result[bits][place_of(window % (window_count >> bits), window >> (16 - bits), bits)] = to_units(values[window]);
      }
    }
    return result;
  }();
  return tables[leaving].data();
}

// It keeps every position's costs in place of back-pointers: the trace then repeats a few trials of the 65,536, and
// the search itself needs no comparisons.
class Search {
 public:
  Search(int half_bits, View tile)
      : half_bits_(half_bits), doublings_(std::clamp(half_bits / 2 - 4, 0, 3)), stride_(window_count >> half_bits / 2) {
    thread_local hwy::AlignedVector<uint16_t> costs;
    costs.resize(std::max(costs.size(), (ring_length + 1) * stride_ + cost_slack));
    costs_ = costs.data();
    for (int position = 0; position < ring_length; ++position) {
      targets_[position] = to_units(tile.at(trellis_input(position), trellis_output(position)));
    }
  }

  int new_bits(int position) const { return convert::new_bits(half_bits_, position); }
  int window(int position) const { return windows_[position]; }

  // The cheapest path through `count` positions round the ring from `first` on, between any two states or from
  // `anchor` to itself.
  void run(int first, int count, std::optional<int> anchor) {
    std::fill_n(costs_, stride_, anchor ? 0xFFFF : 0);
    if (anchor) costs_[*anchor] = 0;
    uint16_t least = 0;
    for (int index = 0; index < count; ++index) least = advance(step(first, index, least));

    const uint16_t* last = costs_ + count * stride_;
    int state = anchor ? *anchor : static_cast<int>(std::find(last, last + stride_, least) - last);
    for (int index = count - 1; index >= 0; --index) {
      const TrellisStep traced = step(first, index, 0);
      const int window = cheapest_window(traced, state);
      windows_[(first + index) % ring_length] = window;
      state = window >> traced.entering;
    }
  }

 private:
  TrellisStep step(int first, int index, uint16_t least) const {
    const int leaving = new_bits(first + index + 1);
    return {.entering = new_bits(first + index),
            .leaving = leaving,
            .doublings = doublings_,
            .target = targets_[(first + index) % ring_length],
            .values = codebook_for(leaving),
            .before = costs_ + index * stride_,
            .least_before = least,
            .after = costs_ + (index + 1) * stride_};
  }

  // Nothing saturates here, so that a bad choice still differs from a worse one.
  static int cheapest_window(const TrellisStep& step, int state) {
    int best = 0;
    int64_t least = std::numeric_limits<int64_t>::max();
    for (int choice = 0; choice < 1 << step.leaving; ++choice) {
      const int window = choice << (16 - step.leaving) | state;
      const int64_t error = step.target - step.values[place_of(state, choice, step.leaving)];
      const int64_t cost =
          (int64_t{step.before[window >> step.entering]} << 15) + (error * error << 2 * step.doublings);
      if (cost < least) {
        least = cost;
        best = window;
      }
    }
    return best;
  }

  int half_bits_;
  int doublings_;  // Finer rates make smaller errors, which would otherwise round to nothing.
  size_t stride_;
  uint16_t* costs_;
  std::array<int16_t, ring_length> targets_{};
  std::array<uint16_t, ring_length> windows_{};
};

}  // namespace

void encode_tile(int half_bits, View tile, std::byte* bytes) {
  Search search(half_bits, tile);
  const int reach = seam_reach(half_bits);
  search.run(ring_length - reach, 2 * reach, std::nullopt);
  search.run(0, ring_length, search.window(0) >> search.new_bits(0));

  uint64_t pending = 0;
  int pending_bits = 0;
  std::byte* next_word = bytes;
  for (int position = 0; position < ring_length; ++position) {
    const int bits = search.new_bits(position);
    pending = pending << bits | (search.window(position) & ((1 << bits) - 1));
    pending_bits += bits;
    if (pending_bits < 32) continue;
    pending_bits -= 32;
    const auto word = static_cast<uint32_t>(pending >> pending_bits);
    std::memcpy(next_word, &word, sizeof word);
    next_word += sizeof word;
  }

  const auto values = codebook_values(Codebook::mul1);
  for (int position = 0; position < ring_length; ++position) {
    tile.at(trellis_input(position), trellis_output(position)) = values[trellis_window(bytes, half_bits, position)];
  }
}

}  // namespace pergola::convert
