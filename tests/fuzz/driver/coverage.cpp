// GCC can only report each basic block that runs, which libFuzzer refuses to hear. So the linker sends the reports
// here, and they go into counters in the section that libFuzzer reads for feedback of any other kind.
#include <cstdint>

namespace {

constexpr int counter_bits = 16;

[[gnu::used, gnu::section("__libfuzzer_extra_counters")]] alignas(64) uint8_t counters[1 << counter_bits];

}  // namespace

extern "C" void __wrap___sanitizer_cov_trace_pc() {
  // Relative, so that a block has the same counter wherever the program is loaded.
  const uint64_t block =
      reinterpret_cast<uintptr_t>(__builtin_return_address(0)) - reinterpret_cast<uintptr_t>(counters);
  uint8_t& counter = counters[block * 0x9E3779B97F4A7C15ULL >> (64 - counter_bits)];
  counter += counter < UINT8_MAX ? 1 : 0;
}
