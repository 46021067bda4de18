#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "server/generation/generation.h"
#include "server/protocols/protocol.h"
#include "server/routes/routes.h"

namespace pergola::server {
namespace {

using Clock = std::chrono::steady_clock;

void log_reply(const Call& call, const Reply& reply, std::string_view note) {
  const Usage usage = reply.usage();
  const Timings& timings = reply.choices.front().timings;
  const std::string drafts = timings.drafted_tokens > 0
                                 ? fmt::format(", {} of {} drafts", timings.accepted_tokens, timings.drafted_tokens)
                                 : "";
  spdlog::info("{}: {} tokens in ({} cached, {:.0f} ms), {} out ({:.1f} tok/s{}){}", call.exchange.request().path,
               usage.prompt_tokens, usage.cached_tokens, 1000 * timings.prompt_seconds, usage.output_tokens,
               output_tokens_per_second(timings), drafts, note);
}

void answer_whole(const Call& call, Generation& generation, ReplyWriter& writer) {
  while (!generation.finished()) {
    call.exchange.wait(std::chrono::minutes(1));
    generation.advance();
  }
  call.send_json(writer.whole(generation.reply()));
}

// A client that reads slowly holds up only this thread: the engine runs on, and its tokens come in larger pieces.
void answer_streamed(const Call& call, Generation& generation, ReplyWriter& writer) {
  const Reply& reply = generation.reply();
  call.exchange.begin_stream();
  writer.begin(reply);
  try {
    Clock::time_point due = Clock::now() + call.settings.keep_alive;
    while (!generation.finished()) {
      std::string events = writer.take_events();
      if (events.empty() && Clock::now() >= due) {
        writer.keep_alive(reply);
        events = writer.take_events();
      }
      if (!events.empty()) due = Clock::now() + call.settings.keep_alive;
      call.exchange.write(events);
      call.exchange.wait(std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now()));
      for (const Update& update : generation.advance()) writer.update(reply, update);
    }
    writer.end(reply);
  } catch (const http::Departure&) {
    throw;
  } catch (const std::exception& error) {
    spdlog::error("{}: {}", call.exchange.request().path, error.what());
    writer.fail(reply, Failure(error));
  }
  call.exchange.write(writer.take_events());
}

void generate(const Call& call, const Protocol& protocol) {
  const Json json = call.read_json();
  const Field body(json);
  const GenerationRequest request = protocol.read(body);
  const bool streamed = body["stream"].boolean_or(false);
  const ModelHost::Lease model = call.acquire(request.model);
  const std::unique_ptr<ReplyWriter> writer = protocol.make_writer({body, request, model->tokenizer()});
  const EngineStatus status = model->engine().status();
  if (status.running + status.queued - model->card()->plan.slot_count >= call.settings.max_queue) {
    throw http::Refusal(503,
                        fmt::format("{} requests are already waiting; try again shortly", call.settings.max_queue));
  }

  std::optional<Generation> generation;
  try {
    generation.emplace(*model, request, call.exchange.waker());
  } catch (const ContextOverflow& overflow) {
    if (!streamed || !writer->streams_overflow()) throw;
    spdlog::warn("{}: {}", call.exchange.request().path, overflow.what());
    const Reply reply{.model = model->card()->name};
    writer->begin(reply);
    writer->fail(reply, Failure(overflow));
    call.exchange.begin_stream();
    return call.exchange.write(writer->take_events());
  }

  try {
    (streamed ? answer_streamed : answer_whole)(call, *generation, *writer);
  } catch (const http::Departure&) {
    log_reply(call, generation->reply(), "; the client left");
    throw;
  }
  log_reply(call, generation->reply(),
            generation->reply().choices.front().ending == Ending::loop ? "; ended in a loop" : "");
}

Route generation_route(std::string path, const Protocol& protocol) {
  return {"POST", std::move(path), [&protocol](const Call& call) { generate(call, protocol); }};
}

}  // namespace

std::vector<Route> generation_routes() {
  return {
      generation_route("/chat/completions", chat_protocol),
      generation_route("/completions", completions_protocol),
      generation_route("/completion", native_completion_protocol),
      generation_route("/messages", messages_protocol),
      generation_route("/responses", responses_protocol),
  };
}

}  // namespace pergola::server
