#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lab/texts.h"

namespace pergola::lab {

enum class Shape : uint8_t { plain, tools, schema };

inline const std::vector<std::string_view> workload_names{"prose", "code", "edit"};
inline const std::vector<std::string_view> shape_names{"plain", "tools", "schema"};

inline constexpr int max_bench_tokens = 1 << 21;
inline constexpr int max_streams = 256;
inline constexpr int max_tools = 1024;
inline constexpr int max_repetitions = 10000;

// One row of a benchmark.
struct BenchCase {
  enum class Kind : uint8_t { prefill, decode, turn, tools };

  Kind kind = Kind::decode;
  int count = 0;  // Of tokens, or of tools.
  int depth = 0;
  int repetitions = 0;  // 0 leaves it to the run.

  // Decoding alone has these. Without the last two the server drafts as it sees fit.
  int streams = 1;
  Workload workload = Workload::prose;
  Shape shape = Shape::plain;
  std::optional<int> draft_depth;
  std::optional<int> tree_rows;
};

// "pp512", "tg128 @ d4096 x8 mtp4 rows16 code schema", "turn40 @ d60000", "tools60".
std::string case_name(const BenchCase& test);

}  // namespace pergola::lab
