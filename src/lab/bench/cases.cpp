#include "lab/bench/cases.h"

#include <fmt/format.h>

#include <array>

namespace pergola::lab {

std::string case_name(const BenchCase& test) {
  std::string name =
      std::array{"pp", "tg", "turn", "tools"}[static_cast<size_t>(test.kind)] + std::to_string(test.count);
  if (test.depth > 0) name += fmt::format(" @ d{}", test.depth);
  if (test.streams > 1) name += fmt::format(" x{}", test.streams);
  if (test.draft_depth) name += fmt::format(" mtp{}", *test.draft_depth);
  if (test.tree_rows) name += fmt::format(" rows{}", *test.tree_rows);
  if (test.workload != Workload::prose) name.append(" ").append(workload_names[static_cast<size_t>(test.workload)]);
  if (test.shape != Shape::plain) name.append(" ").append(shape_names[static_cast<size_t>(test.shape)]);
  return name;
}

}  // namespace pergola::lab
