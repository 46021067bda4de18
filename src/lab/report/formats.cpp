#include "lab/report/formats.h"

#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "lab/assets.h"

namespace pergola::lab {
namespace {

constexpr double per_gibibyte = 1.0 / (1 << 30);

constexpr std::string_view csv_columns =
    "command,run,test,item,value,unit,low,high,note,error,n_prompt,n_gen,n_depth,n_streams,workload,shape,draft_depth,"
    "tree_rows,avg_ts,stddev_ts,avg_ns,stddev_ns,round_ms,tokens_per_round,rows_per_round,roofline_share,teraflops,"
    "outside_engine_ms,repeated_ms,prompt_tokens,cached_tokens,output_tokens,outcome,expected,reply,thinking,"
    "model_filename,model_type,model_size,synthetic,url,build_info,devices,layer_split,n_gpu_layers,kv,type_k,type_v,"
    "spec,n_ctx,n_parallel,n_ubatch,memory_bytes,gpu_bytes_in_use,gpu_bytes_after,load_seconds,temperature,top_k,top_p,"
    "test_time,"
    "run_id,pergola_results";

std::string text_of(const Json& row, std::string_view key) {
  const auto found = row.find(key);
  if (found == row.end() || found->is_null()) return "";
  return found->is_string() ? found->get<std::string>() : to_text(*found);
}

std::optional<double> number_of(const Json& row, std::string_view key) {
  const auto found = row.find(key);
  return found != row.end() && found->is_number() ? std::optional(found->get<double>()) : std::nullopt;
}

// Four figures, without an exponent.
std::string figure(double value) {
  const int magnitude = value == 0 ? 3 : static_cast<int>(std::floor(std::log10(std::abs(value))));
  return fmt::format("{:.{}f}", value, std::clamp(3 - magnitude, 0, 7));
}

// Names and messages come from servers and files, and must neither end a cell nor command a terminal.
std::string cell(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    if (letter == '|' || letter == '<') safe += '\\';
    safe += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return safe;
}

class Phrases {
 public:
  explicit Phrases(const Json& row) : row_(row) {}

  void add(std::string phrase) {
    if (!phrase.empty()) phrases_.push_back(std::move(phrase));
  }
  void text(std::string_view key, fmt::format_string<std::string> format) {
    if (std::string value = text_of(row_, key); !value.empty()) add(fmt::format(format, std::move(value)));
  }
  void number(std::string_view key, fmt::format_string<double> format, double scale = 1) {
    if (const auto value = number_of(row_, key)) add(fmt::format(format, *value * scale));
  }
  std::string joined() const { return fmt::to_string(fmt::join(phrases_, "; ")); }

 private:
  const Json& row_;
  std::vector<std::string> phrases_;
};

std::string describe_run(const Json& row) {
  Phrases phrases(row);
  phrases.add(text_of(row, "synthetic") == "true" ? "random weights" : "");
  for (const char* key : {"model_type", "devices"}) phrases.text(key, "{}");
  if (text_of(row, "layer_split").find('/') != std::string::npos) phrases.text("layer_split", "layers {}");
  if (row.contains("url")) phrases.text("build_info", "{}");
  phrases.text("kv", "kv {}");
  phrases.text("spec", "spec {}");
  phrases.text("n_ctx", "-c {}");
  phrases.text("n_parallel", "-np {}");
  phrases.text("n_ubatch", "-ub {}");
  if (row.contains("thinking")) phrases.add(row["thinking"] == true ? "thinking on" : "thinking off");
  phrases.number("memory_bytes", "{:.2f} GiB planned", per_gibibyte);
  phrases.number("gpu_bytes_in_use", "{:.2f} GiB in use", per_gibibyte);
  phrases.number("load_seconds", "loaded in {:.2f} s");
  if (row.contains("bytes_per_second")) {
    for (const Json& rate : row["bytes_per_second"]) {
      if (rate.is_number()) phrases.add(fmt::format("reads {:.0f} GB/s", rate.get<double>() / 1e9));
    }
  }
  return phrases.joined();
}

std::string bench_details(const Json& row) {
  Phrases phrases(row);
  const std::string kind = text_of(row, "kind");
  const double cached = number_of(row, "cached_tokens").value_or(0);
  const double prompt = number_of(row, "prompt_tokens").value_or(0);
  if (number_of(row, "rows_per_round") > 1) {
    phrases.number("rows_per_round", "{:.1f} rows");
    phrases.number("tokens_per_round", "{:.2f} tokens a round");
  }
  if (number_of(row, "output_tokens").value_or(INFINITY) < number_of(row, "n_gen")) {
    phrases.number("output_tokens", "ended after {} tokens");
  }
  phrases.number("teraflops", "{:.3g} TFLOP/s");
  if (row.contains("cached_tokens") && (kind == "turn" || (kind == "prefill" && number_of(row, "n_depth") > 0))) {
    phrases.add(fmt::format("{} cached + {} new", cached, prompt - cached));
  }
  phrases.number("outside_engine_ms", "{:.1f} ms outside the engine");
  if (kind == "tools") phrases.number("prompt_tokens", "{} tokens");
  phrases.number("repeated_ms", "{:.1f} ms when sent again");
  phrases.text("error", "{}");
  phrases.number("gpu_bytes_after", "{:.2f} GiB in use", per_gibibyte);
  return phrases.joined();
}

std::string result_of(const Json& row) {
  const std::optional<double> value = number_of(row, "value");
  if (row.contains("error")) return "failed";
  if (!value) return text_of(row, "outcome");
  return std::string(trim(figure(*value) + " " + text_of(row, "unit")));
}

std::string range_of(const Json& row) {
  const std::optional<double> low = number_of(row, "low");
  const std::optional<double> high = number_of(row, "high");
  return low && high && *low != *high ? figure(*low) + " to " + figure(*high) : "";
}

constexpr std::string_view bench_line = "| {:<24} | {:>12} | {:>16} | {:>8} | {:>8} | {}\n";
constexpr std::string_view eval_line = "| {:<24} | {:>14} | {:>22} | {}\n";

}  // namespace

std::string table_heading(const Json& row) {
  const std::string details = cell(describe_run(row));
  const std::string title = fmt::format("{}{}{}\n\n", cell(text_of(row, "run")), details.empty() ? "" : ": ", details);
  const auto rule = [](size_t width) { return std::string(width - 1, '-') + ":"; };
  const std::string left(24, '-');
  if (text_of(row, "command") == "bench") {
    return title + fmt::format(bench_line, "test", "median", "range", "round ms", "roofline", "details") +
           fmt::format(bench_line, left, rule(12), rule(16), rule(8), rule(8), "-------");
  }
  return title + fmt::format(eval_line, "test", "result", "95% interval", "details") +
         fmt::format(eval_line, left, rule(14), rule(22), "-------");
}

std::string table_line(const Json& row) {
  const std::string test = cell(text_of(row, "test"));
  if (text_of(row, "command") != "bench") {
    return fmt::format(eval_line, test, cell(result_of(row)), range_of(row),
                       cell(text_of(row, "note") + text_of(row, "error")));
  }
  const std::optional<double> round = number_of(row, "round_ms");
  const std::optional<double> share = number_of(row, "roofline_share");
  return fmt::format(bench_line, test, cell(result_of(row)), range_of(row), round ? figure(*round) : "",
                     share ? fmt::format("{:.0f}%", 100 * *share) : "", cell(bench_details(row)));
}

std::string csv_heading() { return fmt::format("{}\n", csv_columns); }

std::string csv_line(const Json& row) {
  std::vector<std::string> cells;
  for (const std::string_view key : split(csv_columns, ',')) {
    const std::string text = text_of(row, key);
    std::string& quoted = cells.emplace_back(text);
    if (text.empty() || number_of(row, key)) continue;
    // A spreadsheet would run text that starts like a formula.
    const bool is_formula = text.find_first_of("=+-@\t\r") <= text.find_first_not_of(" \n");
    quoted = is_formula && !trim(text).empty() ? "\"'" : "\"";
    for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
    quoted += '"';
  }
  return fmt::format("{}\n", fmt::join(cells, ","));
}

std::string html_report(const Json& rows) {
  Json shown = Json::array();
  for (const Json& row : rows) {
    if (row.contains("item") && row["test"] != "needles") continue;
    Json& copy = shown.emplace_back(row);
    copy["shown"] = {
        {"run", describe_run(row)},
        {"result", result_of(row)},
        {"range", range_of(row)},
        {"details", row["command"] == "bench" ? bench_details(row) : text_of(row, "note") + text_of(row, "error")}};
  }
  // Without a "<", no text can end the element that holds it.
  std::string data;
  for (const char letter : to_text(shown)) data += letter == '<' ? std::string("\\u003c") : std::string(1, letter);
  return fmt::format(
      "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
      "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
      "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; script-src 'unsafe-inline'; "
      "style-src 'unsafe-inline'\">\n<title>Pergola measurements</title>\n<style>\n{}</style>\n"
      "<main><h1>Pergola measurements</h1><noscript>This page draws itself with JavaScript.</noscript></main>\n"
      "<script type=\"application/json\" id=\"rows\">{}</script>\n<script>\n{}</script>\n</html>\n",
      assets::report_css, data, assets::report_js);
}

}  // namespace pergola::lab
