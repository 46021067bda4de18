#include "lab/report/results.h"

#include <fmt/chrono.h>
#include <spdlog/spdlog.h>

#include <cstdio>
#include <nlohmann/json.hpp>
#include <random>

#include "core/file.h"
#include "core/mapped_file.h"
#include "core/strings.h"
#include "formats/http.h"
#include "lab/report/formats.h"

namespace pergola::lab {
namespace {

constexpr std::string_view page_start = "<!doctype html>";

std::string read_whole(const std::filesystem::path& path) { return std::string(MappedFile(path).text()); }

bool has_contents(const std::filesystem::path& path) {
  return std::filesystem::is_regular_file(path) && std::filesystem::file_size(path) > 0;
}

void check_row(const Json& row, const std::string& place) {
  const auto has_text = [&](const char* key) { return row.contains(key) && row[key].is_string(); };
  if (!row.contains("pergola_results") || !has_text("command") || !has_text("run") || !has_text("run_id") ||
      !has_text("test")) {
    fail("{} is not a result of pergola bench or eval", place);
  }
  if (row["pergola_results"] != results_version) {
    fail("{} is in a later format; this release reads version {}", place, results_version);
  }
}

std::unique_ptr<File> open_for_adding(const std::filesystem::path& path) {
  const std::string text = has_contents(path) ? read_whole(path) : "";
  if (trim(without_byte_order_mark(text)).starts_with('['))
    fail("{} is not JSON Lines, so rows cannot be added", path.string());
  if (!text.empty()) read_results(path);
  auto file = std::make_unique<File>(path, O_WRONLY | O_CREAT | O_APPEND);
  if (!text.empty() && !text.ends_with('\n')) file->write("\n");
  return file;
}

}  // namespace

Json read_results(const std::filesystem::path& path) {
  const std::string whole = read_whole(path);
  const std::string_view text = trim(without_byte_order_mark(whole));
  if (text.starts_with('[')) {
    Json rows = server::parse_object(fmt::format(R"({{"rows":{}}})", text), path.string())["rows"];
    for (const Json& row : rows) check_row(row, "an entry of " + path.string());
    return rows;
  }
  Json rows = Json::array();
  int number = 0;
  for (const std::string_view line : split(text, '\n')) {
    const std::string place = fmt::format("line {} of {}", ++number, path.string());
    if (trim(line).empty()) continue;
    if (line.starts_with(R"({"pergola_results")") && !Json::accept(line)) {
      spdlog::warn("{} was cut short, and is left out", place);
      continue;
    }
    check_row(rows.emplace_back(server::parse_object(std::string(line), place)), place);
  }
  return rows;
}

Results::Results(OutputSettings settings)
    : settings_(std::move(settings)), run_(std::make_unique<Json>()), rows_(std::make_unique<Json>(Json::array())) {
  for (const std::filesystem::path& path : settings_.shown) {
    for (const Json& row : read_results(path)) rows_->push_back(row);
  }
  if (!settings_.save.empty()) saved_ = open_for_adding(settings_.save);
  if (const std::filesystem::path& path = settings_.report; !path.empty()) {
    const bool taken = has_contents(path) ||
                       (saved_ && std::filesystem::exists(path) && std::filesystem::equivalent(path, settings_.save));
    if (taken && !read_whole(path).starts_with(page_start))
      fail("--report would overwrite {}, which is no report", path.string());
    if (!taken || !rows_->empty()) replace_file(path, html_report(*rows_));
  }
  for (const Json& row : *rows_) print(row);
}

Results::~Results() = default;

void Results::begin_run(std::string_view command, const Json& fields) {
  std::random_device random;
  *run_ = {{"pergola_results", results_version},
           {"command", command},
           {"run_id", fmt::format("{:08x}{:08x}", random(), random())}};
  run_->update(fields);
}

void Results::add(const Json& row) {
  Json& whole = rows_->emplace_back(*run_);
  whole["test_time"] =
      fmt::format("{:%FT%TZ}", std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now()));
  whole.update(row);
  if (saved_) saved_->write(to_text(whole) + "\n");
  if (!settings_.report.empty() && !whole.contains("item")) replace_file(settings_.report, html_report(*rows_));
  print(whole);
}

bool Results::attempt(Json& row, const std::function<void()>& fill) {
  try {
    fill();
  } catch (const NetworkError&) {
    throw;
  } catch (const Error& error) {
    row["error"] = error.what();
  }
  add(row);
  return !row.contains("error");
}

void Results::print(const Json& row) {
  const OutputFormat format = settings_.format;
  if (format == OutputFormat::json_lines) fmt::print("{}\n", to_text(row));
  if (format == OutputFormat::csv || (format == OutputFormat::table && !row.contains("item"))) {
    const bool is_csv = format == OutputFormat::csv;
    const std::string heading = is_csv ? csv_heading() : table_heading(row);
    if (heading != heading_) fmt::print("{}{}", heading_.empty() ? "" : "\n", heading);
    heading_ = heading;
    fmt::print("{}", is_csv ? csv_line(row) : table_line(row));
  }
  std::fflush(stdout);
}

void Results::finish() {
  if (settings_.format == OutputFormat::json)
    fmt::print("{}\n", rows_->dump(2, ' ', false, Json::error_handler_t::replace));
  if (settings_.format == OutputFormat::html) fmt::print("{}", html_report(*rows_));
}

}  // namespace pergola::lab
