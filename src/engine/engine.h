#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "engine/options.h"
#include "engine/plan.h"
#include "engine/request.h"
#include "model/model_files.h"

namespace pergola {

using RequestId = uint64_t;

struct SlotStatus {
  RequestId request = 0;  // 0 in an idle slot.
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int processed_tokens = 0;  // Of the prompt.
  int output_tokens = 0;
};

struct CacheUsage {
  int pages_in_use = 0;  // By running requests.
  int pages_cached = 0;  // On the devices, and free to be taken.
  int pages_free = 0;
  int snapshots = 0;  // Wherever they are.
  size_t host_bytes = 0;
  size_t disk_bytes = 0;
};

struct EngineStatus {
  std::string failure;  // Not empty once a device has failed. Every request then fails; a new Engine may recover.
  int running = 0;
  int queued = 0;
  std::vector<SlotStatus> slots;
  CacheUsage cache;

  // Since the start.
  uint64_t finished_requests = 0;
  uint64_t cached_tokens = 0;
  uint64_t prompt_tokens = 0;
  uint64_t output_tokens = 0;
  uint64_t drafted_tokens = 0;
  uint64_t accepted_tokens = 0;
  uint64_t decode_steps = 0;
  uint64_t encoded_pictures = 0;
  uint64_t suspensions = 0;  // Of running requests, for lack of pages.
  double prompt_seconds = 0;
  double output_seconds = 0;
};

// A loaded model and the thread that runs it. Any thread may call any member, and none waits for a device.
//
//   ModelFiles files = open_model_files(location, draft_location);
//   Plan plan = make_plan(files, probe_devices(options), options);
//   Engine engine(files, plan, options, token_count);
class Engine {
 public:
  // Loads the weights. Ids from `token_count` on are padding, and never picked.
  Engine(const ModelFiles& files, const Plan& plan, const EngineOptions& options, int token_count);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Cancels what is left, and saves the cache if it has a directory.
  ~Engine();

  const Plan& plan() const;

  // Throws RequestError, and never calls the sink, if the request is malformed or its prompt has plan().context tokens
  // or more.
  RequestId submit(Request request, std::shared_ptr<Sink> sink);
  // The request finishes within a step, keeping what it has computed in the cache. A finished one is ignored.
  void cancel(RequestId request);

  EngineStatus status() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pergola
