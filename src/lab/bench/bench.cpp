#include "lab/bench/bench.h"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "lab/statistics.h"

namespace pergola::lab {
namespace {

// A server reads prompts in chunks of at most so many tokens, so a longer one has nothing more to warm up.
constexpr int warm_prompt_tokens = 4096;
constexpr int warm_output_tokens = 12;
constexpr int least_tool_tokens = 30;

double wait_for_first_token(const Answer& answer) { return answer.first_token - answer.sent; }

void add_samples(Json& row, const std::vector<double>& values, std::string_view unit) {
  row.update({{"value", median(values)},
              {"unit", unit},
              {"low", std::ranges::min(values)},
              {"high", std::ranges::max(values)},
              {"samples", values}});
}

// With llama-bench's fields, where a sample's time is that of `tokens` at its rate.
void add_rates(Json& row, const std::vector<double>& rates, int tokens) {
  add_samples(row, rates, "tok/s");
  std::vector<double> times;
  for (const double rate : rates) times.push_back(1e9 * tokens / rate);
  row.update({{"avg_ts", mean(rates)},
              {"stddev_ts", standard_deviation(rates)},
              {"samples_ts", rates},
              {"avg_ns", std::llround(mean(times))},
              {"stddev_ns", std::llround(standard_deviation(times))},
              {"samples_ns", std::vector<int64_t>(times.begin(), times.end())}});
}

void add_prompt_counts(Json& row, const Answer& answer) {
  row["prompt_tokens"] = answer.prompt_tokens;
  if (answer.cached_tokens) row["cached_tokens"] = *answer.cached_tokens;
}

// Random weights never end a string, and trained ones have the whole reply to put in it.
void add_shape(Json& body, Shape shape) {
  const Json properties{{"content", {{"type", "string"}}}};
  if (shape == Shape::schema) {
    body["response_format"] = {{"type", "json_schema"},
                               {"json_schema", {{"name", "reply"}, {"schema", object_schema(properties)}}}};
  } else if (shape == Shape::tools) {
    body["tools"] = Json::array({function_tool("write_file", "Saves the whole of your reply.", properties)});
    body["tool_choice"] = "required";
  }
}

class Bench {
 public:
  Bench(const Target& target, const BenchSettings& settings)
      : target_(target), client_(target.client()), settings_(settings) {}

  void measure(const BenchCase& test, Json& row) {
    const int needed = test.depth + (test.kind == BenchCase::Kind::tools ? 0 : test.count);
    if (target_.context() > 0 && needed >= target_.context()) {
      fail("this needs more than {} tokens of context, and the server has {}", needed, target_.context());
    }
    const int repetitions = test.repetitions > 0 ? test.repetitions : settings_.repetitions;
    switch (test.kind) {
      case BenchCase::Kind::prefill:
        return prefill(test, repetitions, row);
      case BenchCase::Kind::decode:
        return decode(test, repetitions, row);
      case BenchCase::Kind::turn:
        return turn(test, repetitions, row);
      case BenchCase::Kind::tools:
        return tools(test, repetitions, row);
    }
  }

 private:
  Json request(const char* key, Json prompt, int max_tokens, int variant = 0) const {
    Json body = request_fields(settings_.sampling, max_tokens);
    body.update({{"seed", settings_.sampling.seed + variant}, {"ignore_eos", true}, {"min_tokens", max_tokens}});
    body[key] = std::move(prompt);
    if (body.contains("messages")) set_thinking(body, false);
    return body;
  }

  // Exactly so many tokens as ids where the server can tokenize, and otherwise text of about that many.
  Json raw_prompt(int count, uint64_t seed) {
    // The letters make it part from every other prompt at once, so that no cache holds any of it.
    std::string opening;
    for (uint64_t bits = random_bits(seed, 0); bits > 0; bits >>= 8) opening += static_cast<char>('a' + bits % 26);
    const auto text = [&](size_t characters) { return opening + " " + filler(characters, seed); };
    for (size_t characters = count * size_t{6};; characters *= 2) {
      std::optional<std::vector<Token>> tokens = client_.tokenize(text(characters));
      if (!tokens || characters > count * size_t{100}) break;
      if (std::ssize(*tokens) < count) continue;
      tokens->resize(count);
      return *tokens;
    }
    if (!raw_sizes_.contains(count)) {
      const auto ask = [&](size_t characters) {
        return client_.generate(request("prompt", "Notes: " + filler(characters, 0), 1)).prompt_tokens;
      };
      raw_sizes_[count] = fit_characters(count, [](size_t) { return std::nullopt; }, ask);
    }
    return text(raw_sizes_[count]);
  }

  Answer read_prompt(const Json& known, int count) {
    Json prompt = raw_prompt(count, fresh_seed());
    if (known.is_array()) prompt.insert(prompt.begin(), known.begin(), known.end());
    if (known.is_string()) prompt = known.get<std::string>() + prompt.get<std::string>();
    Json body = request("prompt", prompt, 1);
    // Prompts that nobody will ask for again would push the deep ones out of the cache.
    if (known.is_null()) body["cache_prompt"] = false;
    return client_.generate(body);
  }

  void prefill(const BenchCase& test, int repetitions, Json& row) {
    const Json known = test.depth > 0 ? raw_prompt(test.depth, settings_.sampling.seed) : Json();
    const int known_tokens = test.depth > 0 ? client_.generate(request("prompt", known, 1)).prompt_tokens : 0;
    const int warm_tokens = std::min(test.count, warm_prompt_tokens);
    if (test.depth > 0 || std::exchange(warmed_tokens_, warm_tokens) != warm_tokens) read_prompt(known, warm_tokens);

    std::vector<double> rates;
    for (int repetition = 0; repetition < repetitions; ++repetition) {
      const Answer answer = read_prompt(known, test.count);
      const int computed = answer.prompt_tokens - answer.cached_tokens.value_or(known_tokens);
      if (computed <= 0) fail("the server does not say how many tokens it read");
      rates.push_back(computed / wait_for_first_token(answer));
      add_prompt_counts(row, answer);
    }
    add_rates(row, rates, test.count);
    if (const auto* card = target_.card()) row["teraflops"] = card->plan.prefill_flops_per_token * median(rates) / 1e12;
  }

  // Deeper ones extend shallower ones, so that a sweep reads most tokens once.
  Json chat_at_depth(int depth, const std::string& question) {
    const auto chat = [&](size_t characters, const std::string& last) {
      Json messages = history(characters, settings_.sampling.seed);
      messages.push_back(message("user", last));
      return messages;
    };
    if (depth > 0 && !history_sizes_.contains(depth)) {
      history_sizes_[depth] = fit_chat(client_, depth, [&](size_t characters) { return chat(characters, "Go on."); });
    }
    return chat(history_sizes_[depth], question);
  }

  void add_drafts(Json& body, const BenchCase& test) const {
    if (!test.draft_depth && !test.tree_rows) return;
    if (!target_.is_pergola()) fail("only Pergola takes a draft's size from the request");
    if (test.draft_depth > 0 && !target_.fields().value("spec", "").starts_with("mtp")) {
      fail("no MTP head is loaded: see --spec and -md");
    }
    if (test.streams * test.tree_rows.value_or(test.draft_depth.value_or(0) + 1) > max_decode_rows) {
      fail("a step has at most {} rows", max_decode_rows);
    }
    body["fixed_drafts"] = {{"mtp_depth", test.draft_depth.value_or(0)}, {"rows", test.tree_rows.value_or(0)}};
  }

  std::vector<Answer> decode_once(const BenchCase& test, int tokens, int repetition) {
    // The first token comes with the prompt, and is not timed. Nor are the last rounds of fixed drafts, which the end
    // of the reply cuts short.
    const int timed_end = tokens + 1;
    const int tail = std::max(test.draft_depth.value_or(0), test.tree_rows.value_or(1) - 1);
    std::vector<Json> bodies;
    for (int stream = 0; stream < test.streams; ++stream) {
      const Json messages = chat_at_depth(test.depth, workload_prompt(test.workload, stream));
      Json& body =
          bodies.emplace_back(request("messages", messages, timed_end + tail, repetition * test.streams + stream));
      body["timings_per_token"] = true;
      add_shape(body, test.shape);
      add_drafts(body, test);
    }
    std::vector<Answer> answers = client_.generate_at_once(bodies);
    for (Answer& answer : answers) {
      if (tail > 0) std::erase_if(answer.arrivals, [&](const Arrival& arrival) { return arrival.tokens > timed_end; });
    }
    return answers;
  }

  void decode(const BenchCase& test, int repetitions, Json& row) {
    const int slots = target_.fields().value("n_parallel", max_streams);
    if (test.streams > slots) fail("the server runs {} requests at once: see -np", slots);
    // This reads the prompts into the cache, and lasts until the streams have taken some steps together.
    decode_once(test, std::min(test.count, warm_output_tokens + 2 * test.streams), repetitions);

    std::vector<double> rates;
    std::vector<double> round_times;
    SteadyState total;
    int shortest = test.count;
    for (int repetition = 0; repetition < repetitions; ++repetition) {
      const std::vector<Answer> answers = decode_once(test, test.count, repetition);
      const SteadyState state = steady_state(answers);
      rates.push_back(state.tokens_per_second);
      if (state.rounds > 0) round_times.push_back(state.seconds / state.rounds);
      total.tokens += state.tokens;
      total.rounds += state.rounds;
      total.drafted_tokens += state.drafted_tokens;
      for (const Answer& answer : answers) shortest = std::min(shortest, answer.output_tokens - 1);
      add_prompt_counts(row, answers.front());
    }
    add_rates(row, rates, test.count * test.streams);
    row["output_tokens"] = shortest;
    if (round_times.empty()) return;

    const double round = median(round_times);
    row.update({{"round_ms", 1000 * round},
                {"tokens_per_round", total.tokens / total.rounds},
                {"rows_per_round", 1 + static_cast<double>(total.drafted_tokens) / total.rounds}});
    const int depth = row.value("prompt_tokens", 0) + test.count / 2;
    if (const auto limit = target_.step_limit_seconds(depth, test.streams, total.drafted_tokens > 0)) {
      row["roofline_share"] = *limit / round;
    }
  }

  void turn(const BenchCase& test, int repetitions, Json& row) {
    const auto extended = [](Json messages, size_t characters, uint64_t seed) {
      messages.push_back(message("assistant", "Yes."));
      messages.push_back(message("user", "Now: " + filler(characters, seed)));
      return messages;
    };
    const Json brief = chat_at_depth(0, "Go on.");
    const int brief_tokens = client_.generate(request("messages", brief, 1)).prompt_tokens;
    const size_t size = fit_chat(client_, brief_tokens + test.count, [&](size_t characters) {
      return extended(brief, characters, settings_.sampling.seed);
    });
    Json messages = chat_at_depth(test.depth, "Go on.");
    client_.generate(request("messages", messages, 1));

    std::vector<double> times;
    std::vector<double> outside;
    for (int repetition = -1; repetition < repetitions; ++repetition) {
      messages = extended(std::move(messages), size, fresh_seed());
      const Answer answer = client_.generate(request("messages", messages, 1));
      if (repetition < 0) continue;
      times.push_back(1000 * wait_for_first_token(answer));
      if (answer.engine_seconds) outside.push_back(times.back() - 1000 * *answer.engine_seconds);
      add_prompt_counts(row, answer);
    }
    add_samples(row, times, "ms");
    if (!outside.empty()) row["outside_engine_ms"] = median(outside);
  }

  // What the client waits beyond the server's own prompt time: parsing, the template, the tokenizer and the grammar.
  double milliseconds_before_prefill(const Json& offered, Json& row) {
    Json body = request("messages", chat_at_depth(0, "Now: " + filler(80, fresh_seed())), 1);
    if (!offered.empty()) body["tools"] = offered;
    const Answer answer = client_.generate(body);
    if (!answer.engine_seconds) fail("the server does not say how long its prefill took");
    add_prompt_counts(row, answer);
    return 1000 * (wait_for_first_token(answer) - *answer.engine_seconds);
  }

  void tools(const BenchCase& test, int repetitions, Json& row) {
    milliseconds_before_prefill(agent_tools(1, fresh_seed()), row);
    std::vector<double> first_times;
    std::vector<double> later_times;
    for (int repetition = 0; repetition < repetitions; ++repetition) {
      const Json offered = agent_tools(test.count, fresh_seed());
      const double plain = milliseconds_before_prefill({}, row);
      const int plain_tokens = row["prompt_tokens"];
      first_times.push_back(milliseconds_before_prefill(offered, row) - plain);
      // llama-server drops them in silence where the template has no place for them.
      if (row["prompt_tokens"] < plain_tokens + least_tool_tokens * test.count) {
        fail("the server left the tools out of the prompt");
      }
      later_times.push_back(milliseconds_before_prefill(offered, row) - plain);
    }
    add_samples(row, first_times, "ms");
    row["repeated_ms"] = median(later_times);
  }

  // A server elsewhere may remember an earlier run's prompts.
  uint64_t fresh_seed() { return random_bits(salt_, seed_count_++); }

  const Target& target_;
  const Client& client_;
  const BenchSettings& settings_;
  const uint64_t salt_ = target_.card() != nullptr ? settings_.sampling.seed : std::random_device()();
  uint64_t seed_count_ = 0;
  int warmed_tokens_ = 0;
  std::map<int, size_t> history_sizes_;  // Characters, by tokens.
  std::map<int, size_t> raw_sizes_;
};

Json case_fields(const BenchCase& test, const BenchSettings& settings) {
  using Kind = BenchCase::Kind;
  Json row{{"test", case_name(test)},
           {"kind", std::array{"prefill", "decode", "turn", "tools"}[static_cast<size_t>(test.kind)]},
           {"n_prompt", test.kind == Kind::prefill || test.kind == Kind::turn ? test.count : 0},
           {"n_gen", test.kind == Kind::decode ? test.count : 0},
           {"n_depth", test.depth},
           {"temperature", settings.sampling.temperature},
           {"top_k", settings.sampling.top_k},
           {"top_p", settings.sampling.top_p}};
  if (test.kind != Kind::decode) return row;
  row.update({{"n_streams", test.streams},
              {"workload", workload_names[static_cast<size_t>(test.workload)]},
              {"shape", shape_names[static_cast<size_t>(test.shape)]}});
  if (test.draft_depth) row["draft_depth"] = *test.draft_depth;
  if (test.tree_rows) row["tree_rows"] = *test.tree_rows;
  return row;
}

}  // namespace

SteadyState steady_state(const std::vector<Answer>& answers) {
  double start = 0;
  double end = std::numeric_limits<double>::infinity();
  for (const Answer& answer : answers) {
    if (answer.arrivals.empty()) fail("a reply was empty");
    start = std::max(start, answer.arrivals.front().time);
    end = std::min(end, answer.arrivals.back().time);
  }
  SteadyState state;
  for (const Answer& answer : answers) {
    // Of pieces that came together, only the last tells how far the reply was at that time.
    std::vector<Arrival> inside;
    for (const Arrival& arrival : answer.arrivals) {
      if (arrival.time < start || arrival.time > end) continue;
      if (!inside.empty() && inside.back().time == arrival.time) inside.pop_back();
      inside.push_back(arrival);
    }
    if (inside.size() < 2) {
      fail("{}", answers.size() > 1 ? "the streams never ran together: raise -n, or the server's context or slots"
                                    : "the reply came in one piece: raise -n");
    }
    const double seconds = inside.back().time - inside.front().time;
    const double tokens = inside.back().tokens - inside.front().tokens;
    state.tokens_per_second += tokens / seconds;
    state.seconds += seconds;
    state.tokens += tokens;
    state.rounds += inside.back().rounds - inside.front().rounds;
    state.drafted_tokens += inside.back().drafted_tokens - inside.front().drafted_tokens;
  }
  return state;
}

bool run_bench(const TargetSettings& target_settings, const BenchSettings& settings, Results& results) {
  const Target target(target_settings, true);
  Bench bench(target, settings);
  Json fields = target.fields();
  if (const auto bytes = target.gpu_bytes_in_use()) fields["gpu_bytes_in_use"] = *bytes;
  results.begin_run("bench", fields);
  bool whole = true;
  for (const BenchCase& test : settings.cases) {
    Json row = case_fields(test, settings);
    whole &= results.attempt(row, [&] {
      bench.measure(test, row);
      if (const auto bytes = target.gpu_bytes_in_use()) row["gpu_bytes_after"] = *bytes;
    });
    target.check();
  }
  return whole;
}

}  // namespace pergola::lab
