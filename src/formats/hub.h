#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

// Turns what a user calls a model into something that open_checkpoint takes, downloading it if need be.
namespace pergola {

struct PullProgress {
  std::string file;  // The one being fetched.
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;  // Over all the files that the cache lacked.
};

struct HubOptions {
  std::string endpoint;
  std::string token;            // Sent to the endpoint alone, never to where it redirects.
  std::filesystem::path cache;  // In the layout that Hugging Face's own clients use.
  bool offline = false;
  int attempts = 5;                    // Failures in a row, with nothing gained, before giving up.
  int first_retry_milliseconds = 500;  // Doubles with each.

  // Called many times a second while downloading. It may throw to stop; the next pull resumes.
  std::function<void(const PullProgress&)> progress;
  // A sentence for the user: a retry, a wait for another download, a substitute for the default model.
  std::function<void(const std::string&)> notice;

  // From HF_ENDPOINT, HF_TOKEN, HF_HOME, HF_HUB_CACHE, HF_HUB_OFFLINE and the token that `hf auth login` stores.
  static HubOptions from_environment();
};

// Brings the newest owner/repo[:branch or quant] into the cache, and returns its folder or first GGUF file.
std::string pull_model(const std::string& model, const HubOptions& options);

// The location of a folder, a GGUF file, a synthetic model or owner/repo[:branch or quant], which is pulled only if
// the cache lacks it. An empty `model` means the default one, or its stand-in where the hub refuses that.
std::string resolve_model(const std::string& model, const HubOptions& options);

}  // namespace pergola
