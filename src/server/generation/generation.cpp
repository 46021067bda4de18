#include "server/generation/generation.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "server/generation/constraints.h"
#include "server/generation/reply_sink.h"

namespace pergola::server {
namespace {

template <typename Value>
std::optional<Value> either(const std::optional<Value>& requested, const std::optional<Value>& configured) {
  return requested ? requested : configured;
}

std::vector<Prompt> prompts_of(const LoadedModel& model, const GenerationRequest& request) {
  std::vector<Prompt> prompts;
  if (request.raw_prompts.empty()) prompts.push_back(model.build_prompt(request));
  size_t raw_bytes = 0;
  for (const std::vector<TextOrTokens>& pieces : request.raw_prompts) {
    std::vector<Token>& tokens = prompts.emplace_back().tokens;
    for (const TextOrTokens& piece : pieces) {
      if (const auto* text = std::get_if<std::string>(&piece))
        model.check_text_size(raw_bytes += text->size(), "prompt");
      std::ranges::copy(to_tokens(piece, model.tokenizer(), "prompt"), std::back_inserter(tokens));
    }
  }
  const char* field = request.raw_prompts.empty() ? "messages" : "prompt";
  const int context = model.card()->plan.context;
  for (const Prompt& prompt : prompts) {
    const auto size = static_cast<int>(prompt.tokens.size());
    if (size == 0) throw RequestError(field, fmt::format("{} is empty", field));
    if (size >= context) throw ContextOverflow(field, size, context);
  }
  if (std::ssize(prompts) * request.choices_per_prompt > max_choices) {
    throw RequestError("n", fmt::format("n times the number of prompts must be at most {}", max_choices));
  }
  return prompts;
}

std::vector<Boundary> boundaries_of(const Prompt& prompt) {
  std::vector<Boundary> boundaries;
  std::optional<size_t> latest_reply;
  for (const TurnBoundary& boundary : prompt.boundaries) {
    if (boundary.kind == TurnBoundary::Kind::reply_after_user) latest_reply = boundaries.size();
    boundaries.push_back({boundary.offset, boundary.kind == TurnBoundary::Kind::system_end});
  }
  if (latest_reply) boundaries[*latest_reply].anchor = true;
  return boundaries;
}

std::vector<std::pair<Token, float>> biases_of(const GenerationRequest& request, const Tokenizer& tokenizer) {
  std::map<Token, float> sums;
  for (const TokenBias& entry : request.biases) {
    for (const Token token : to_tokens(entry.target, tokenizer, entry.field)) sums[token] += entry.bias;
  }
  return {sums.begin(), sums.end()};
}

Request engine_request(const LoadedModel& model, const GenerationRequest& request, Prompt& prompt) {
  const Tokenizer& tokenizer = model.tokenizer();
  Request made{
      .prompt = std::move(prompt.tokens),
      .boundaries = boundaries_of(prompt),
      .pictures = model.prepare_pictures(request, prompt),
      .sampler = model.sampler(request.sampling, prompt.reply.thinking == ThinkingStart::inside),
      .max_tokens = either(request.max_tokens, model.defaults().max_tokens).value_or(-1),
      .stop_tokens = to_tokens(request.stop_tokens, tokenizer, "stop"),
      .cache_prompt = request.cache_prompt,
      .top_token_count = request.top_token_count,
      .token_text = [&tokenizer](Token token) { return tokenizer.piece(token); },
      .fixed_drafts = request.fixed_drafts,
  };
  std::ranges::copy(model.stop_tokens(), std::back_inserter(made.stop_tokens));
  made.ignore_eos = request.ignore_eos || (made.max_tokens > 0 && request.min_tokens >= made.max_tokens);
  made.sampler.logit_bias = biases_of(request, tokenizer);
  made.sampler.banned_strings = request.banned_strings;
  return made;
}

ReplySink::Settings sink_settings(const RequestDefaults& defaults, const GenerationRequest& request) {
  return {
      .stop_strings = request.stop_strings,
      .thinking_budget = either(request.thinking_budget, defaults.thinking_budget),
      .budget_message = either(request.budget_message, defaults.budget_message).value_or(""),
      // A benchmark wants every token that it asked for, however dull.
      .loop_window = request.loop_window.value_or(
          request.ignore_eos ? 0 : defaults.loop_window.value_or(LoopGuard::default_window)),
  };
}

// Folds the parser's events into a choice's blocks.
class BlockBuilder {
 public:
  void add(ReplyEvent& event, Choice& choice, Update& update) {
    switch (event.kind) {
      case ReplyEvent::Kind::call_start:
        return open({.kind = Block::Kind::call, .name = event.text, .call = event.call}, choice, update);
      case ReplyEvent::Kind::call_end:
        choice.blocks.back().whole = true;
        return close(choice, update);
      case ReplyEvent::Kind::call_arguments:
        break;
      case ReplyEvent::Kind::reasoning:
      case ReplyEvent::Kind::content:
        const auto kind = event.kind == ReplyEvent::Kind::content ? Block::Kind::content : Block::Kind::reasoning;
        if (!open_ || choice.blocks.back().kind != kind) open({.kind = kind}, choice, update);
    }
    choice.blocks.back().text += event.text;
    if (!update.changes.empty() && update.changes.back().kind == Change::Kind::extend) {
      update.changes.back().text += event.text;
    } else {
      update.changes.push_back({Change::Kind::extend, last(choice), std::move(event.text)});
    }
  }

  void close(const Choice& choice, Update& update) {
    if (std::exchange(open_, false)) update.changes.push_back({Change::Kind::close, last(choice)});
  }

 private:
  static int last(const Choice& choice) { return static_cast<int>(choice.blocks.size()) - 1; }

  void open(Block block, Choice& choice, Update& update) {
    close(choice, update);
    block.id = Reply::random_id();
    choice.blocks.push_back(std::move(block));
    update.changes.push_back({Change::Kind::open, last(choice)});
    open_ = true;
  }

  bool open_ = false;
};

}  // namespace

ContextOverflow::ContextOverflow(std::string field, int prompt_token_count, int context_size)
    : RequestError(std::move(field),
                   fmt::format("request ({} tokens) exceeds the available context size ({} tokens), try increasing it",
                               prompt_token_count, context_size)),
      prompt_tokens(prompt_token_count),
      context(context_size) {}

std::vector<Token> to_tokens(const TextOrTokens& piece, const Tokenizer& tokenizer, const std::string& field) {
  if (const auto* text = std::get_if<std::string>(&piece)) return tokenizer.encode(*text);
  const auto& tokens = std::get<std::vector<Token>>(piece);
  for (const Token token : tokens) {
    if (token >= 0 && token < tokenizer.size()) continue;
    throw RequestError(field, fmt::format("{}: {} is not a token id; this model's run from 0 to {}", field, token,
                                          tokenizer.size() - 1));
  }
  return tokens;
}

struct Generation::Job {
  Request request;
  std::shared_ptr<ReplySink> sink;
  RequestId id = 0;                            // 0 until submitted.
  std::shared_ptr<GrammarConstraint> grammar;  // The engine's until the choice ends.
  BlockBuilder blocks;
};

Generation::Generation(const LoadedModel& model, const GenerationRequest& request, const std::function<void()>& wake)
    : engine_(model.engine()), shape_field_(request.shape.field) {
  reply_.model = model.card()->name;
  const ReplySink::Settings settings = sink_settings(model.defaults(), request);
  for (Prompt& prompt : prompts_of(model, request)) {
    const std::shared_ptr<const Grammar> grammar = model.grammars().compile(request.shape, prompt.reply);
    Request common = engine_request(model, request, prompt);
    std::optional<Constraint> start;
    if (grammar) start.emplace(grammar, prompt.reply);
    if (grammar) common.ignore_eos = false;  // A whole answer leaves nothing but a stop token to pick.
    for (int i = 0; i < request.choices_per_prompt; ++i) {
      Job& job =
          jobs_.emplace_back(common, std::make_shared<ReplySink>(model.tokenizer(), prompt.reply, settings, wake));
      job.request.sampler.seed += i;
      job.request.forced_tokens = job.sink->opening_tokens();
      if (start) {
        job.request.constraint = job.grammar = std::make_shared<GrammarConstraint>(*start);
      } else if (request.min_tokens > 0 && !common.ignore_eos) {
        job.request.constraint = std::make_shared<LeastLength>(request.min_tokens, common.stop_tokens);
      }
      reply_.choices.push_back({.prompt = static_cast<int>(reply_.prompt_sizes.size())});
    }
    reply_.prompt_sizes.push_back(static_cast<int>(common.prompt.size()));
  }
  submit(jobs_.front());
}

Generation::~Generation() {
  for (size_t i = 0; i < jobs_.size(); ++i) {
    if (jobs_[i].id != 0 && !reply_.choices[i].ending) engine_.cancel(jobs_[i].id);
  }
}

void Generation::submit(Job& job) {
  if (job.id == 0) job.id = engine_.submit(std::move(job.request), job.sink);
}

std::vector<Update> Generation::advance() {
  std::vector<Update> updates;
  for (int i = 0; i < std::ssize(jobs_); ++i) {
    Job& job = jobs_[i];
    std::optional<ReplySink::News> news = job.sink->collect();
    if (!news) continue;
    if (!news->faulty_field.empty()) throw RequestError(news->faulty_field, news->failure);
    if (!news->failure.empty()) throw DeviceError(news->failure);
    if (news->ending && job.grammar && !job.grammar->failure().empty()) {
      throw RequestError(shape_field_, job.grammar->failure());
    }
    Choice& choice = reply_.choices[i];
    Update& update = updates.emplace_back(Update{.choice = i,
                                                 .progress = news->progress,
                                                 .first_token = choice.tokens.size(),
                                                 .ended = news->ending.has_value()});
    for (ReplyEvent& event : news->events) job.blocks.add(event, choice, update);
    if (update.ended) job.blocks.close(choice, update);
    std::ranges::move(news->tokens, std::back_inserter(choice.tokens));
    choice.timings = news->timings;
    choice.reasoning_tokens = news->reasoning_tokens;
    choice.ending = news->ending;
    choice.stop_string = std::move(news->stop_string);
  }
  // The other choices start once the first has put its prompt in the cache.
  if (const Choice& first = reply_.choices.front(); first.ending || !first.tokens.empty()) {
    for (Job& job : jobs_) submit(job);
  }
  return updates;
}

bool Generation::finished() const {
  return std::ranges::all_of(reply_.choices, [](const Choice& choice) { return choice.ending.has_value(); });
}

}  // namespace pergola::server
