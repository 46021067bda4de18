#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "lab/client.h"

namespace pergola {
class File;
}

namespace pergola::lab {

// Of the rows in saved results. A later release may add fields without raising it.
inline constexpr int results_version = 1;

enum class OutputFormat : uint8_t { table, json_lines, json, csv, html };

struct OutputSettings {
  OutputFormat format = OutputFormat::table;  // Of standard output.
  std::filesystem::path save;                 // Rows are added to this file of JSON Lines.
  std::filesystem::path report;               // This page is rewritten after each row.
  std::vector<std::filesystem::path> shown;   // Saved results that come before the new ones.
};

// Writes rows as they come, so that an interrupted sweep keeps them. A row is a flat JSON object with its run's fields
// and `test`, then `value` and `unit`, or else `error`. One with `item` is a single trial, which tables leave out.
class Results {
 public:
  // Fails at once if a file cannot be read or written.
  explicit Results(OutputSettings settings);
  ~Results();

  // The rows that follow get these fields.
  void begin_run(std::string_view command, const Json& fields);
  void add(const Json& row);
  // Adds the row once `fill` has run. If that throws an Error, the row says so, and this returns false. A server that
  // is gone ends the run.
  bool attempt(Json& row, const std::function<void()>& fill);
  // Ends the formats that are one document.
  void finish();

  const Json& rows() const { return *rows_; }

 private:
  void print(const Json& row);

  OutputSettings settings_;
  std::unique_ptr<File> saved_;
  std::unique_ptr<Json> run_;
  std::unique_ptr<Json> rows_;
  std::string heading_;  // The last that was printed.
};

// The rows of a file that --save, -o jsonl or -o json wrote.
Json read_results(const std::filesystem::path& path);

}  // namespace pergola::lab
