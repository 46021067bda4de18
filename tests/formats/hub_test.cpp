#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <map>

#include "core/scratch_folder.h"
#include "core/strings.h"
#include "formats/hub_client.h"
#include "helpers.h"
#include "mock_server.h"

namespace pergola::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::EndsWith;
using ::testing::Not;
using Files = std::map<std::string, std::string>;

std::string hash_of(const std::string& text, bool git_hash) {
  FileHasher hasher(git_hash, text.size());
  hasher.add(text);
  return hasher.finish();
}

TEST(FileHasher, AgreesWithGitAndSha256sum) {
  EXPECT_EQ(hash_of("hello\n", true), "ce013625030ba8dba906f756967f9e9ca394464a");
  EXPECT_EQ(hash_of("abc", false), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

// A hub that lists one file to a page, and sends downloads on to a second server, as the real one does.
class Hub : public ::testing::Test {
 protected:
  Hub() {
    for (size_t index = 0; index < weights_.size(); ++index) weights_[index] = static_cast<char>(random_bits(1, index));
    model_ = {{"config.json", "{}"}, {"tokenizer.json", "{ }"}, {"model.safetensors", weights_}, {"other.onnx", "x"}};
    branches_["a/model@main"] = model_;
  }

  std::string answer_as_hub(const std::string& request) {
    const std::string path(split(request, ' ')[1]);
    for (const auto& [key, files] : branches_) {
      const std::string repository(split(key, '@')[0]);
      const std::string api = "/api/models/" + repository;
      const std::string commit = hash_of(key + files.begin()->second, true);
      if (path == api + "/revision/" + std::string(split(key, '@')[1]))
        return MockServer::answer(200, R"({"sha": ")" + commit + "\"}");
      if (path == api + "/refs")
        return MockServer::answer(200, R"({"branches": [{"name": "main"}, {"name": "4.0bpw"}]})");
      if (path.starts_with(api + "/tree/" + commit)) return list_page(files, api + "/tree/" + commit, path);
      if (const std::string base = "/" + repository + "/resolve/" + commit + "/"; path.starts_with(base)) {
        const std::string& text = files.at(path.substr(base.size()));
        if (text != weights_) return MockServer::answer(200, text);
        return MockServer::answer(302, "", "Location: " + storage_.url() + "/weights\r\n");
      }
    }
    return MockServer::answer(path.find("Qwen") == std::string::npos ? 404 : 403);
  }

  std::string list_page(const Files& files, const std::string& base, const std::string& path) const {
    const size_t page = path.ends_with("true") ? 0 : std::stoul(path.substr(path.rfind('=') + 1));
    const auto& [name, text] = *std::next(files.begin(), static_cast<int>(page));
    const std::string large = text == weights_ ? R"(, "lfs": {"oid": ")" + hash_of(text, false) + "\"}" : "";
    const std::string next = "Link: <" + (pages_elsewhere_ ? storage_ : hub_).url() + base +
                             "?cursor=" + std::to_string(page + 1) + ">; rel=\"next\"\r\n";
    return MockServer::answer(200,
                              R"([{"type": "file", "path": ")" + name + R"(", "oid": ")" + hash_of(text, true) +
                                  R"(", "size": )" + std::to_string(text.size() + overstated_bytes_) + large + "}]",
                              page + 1 < files.size() ? next : "");
  }

  std::string answer_as_storage(const std::string& request) {
    const size_t range = ignores_ranges_ ? std::string::npos : request.find("bytes=");
    std::string body = weights_.substr(range == std::string::npos ? 0 : std::stoul(request.substr(range + 6)));
    if (damaged_answers_-- > 0) body[0] ^= 1;
    const std::string answer = MockServer::answer(range == std::string::npos ? 200 : 206, body);
    return answer.substr(0, answer.size() - body.size() + cut_after_);
  }

  void expect_whole(const fs::path& folder) const {
    EXPECT_TRUE(read_file(folder / "model.safetensors") == weights_);
    EXPECT_EQ(read_file(folder / "config.json"), "{}");
  }

  std::string refusal_to_resolve(const std::string& model) const {
    return refusal([&] { resolve_model(model, options_); });
  }

  std::string weights_ = std::string(100'000, 0);
  Files model_;
  std::map<std::string, Files> branches_;
  std::atomic<size_t> cut_after_ = 1'000'000;
  std::atomic<size_t> overstated_bytes_ = 0;
  std::atomic<int> damaged_answers_ = 0;
  std::atomic<bool> ignores_ranges_ = false;
  std::atomic<bool> pages_elsewhere_ = false;
  std::string notices_;
  ScratchFolder cache_;
  MockServer storage_{[this](const std::string& request) { return answer_as_storage(request); }};
  MockServer hub_{[this](const std::string& request) { return answer_as_hub(request); }};
  HubOptions options_{.endpoint = hub_.url(),
                      .token = "secret",
                      .cache = cache_.path(),
                      .first_retry_milliseconds = 1,
                      .notice = [this](const std::string& sentence) { notices_ += sentence; }};
};

TEST_F(Hub, FillsTheStandardCacheOnce) {
  PullProgress last;
  options_.progress = [&](const PullProgress& progress) { last = progress; };
  const fs::path folder = resolve_model("a/model", options_);
  expect_whole(folder);
  EXPECT_EQ(folder,
            cache_.path() / "models--a--model/snapshots" / read_file(cache_.path() / "models--a--model/refs/main"));
  EXPECT_EQ(fs::read_symlink(folder / "model.safetensors"), "../../blobs/" + hash_of(weights_, false));
  EXPECT_FALSE(fs::exists(folder / "other.onnx"));
  EXPECT_EQ(last.done_bytes, 100'005);
  EXPECT_EQ(last.total_bytes, 100'005);
  EXPECT_THAT(hub_.take_log(), HasSubstr("Authorization: Bearer secret"));
  EXPECT_THAT(storage_.take_log(), AllOf(HasSubstr("GET"), Not(HasSubstr("secret"))));

  EXPECT_EQ(resolve_model("hf.co/a/model", options_), folder);
  EXPECT_EQ(hub_.take_log(), "");
  branches_["a/model@main"]["chat_template.jinja"] = "new";
  EXPECT_EQ(read_file(fs::path(pull_model("a/model", options_)) / "chat_template.jinja"), "new");
  EXPECT_EQ(storage_.take_log(), "");
}

TEST_F(Hub, FollowsNoPageToAnotherServer) {
  pages_elsewhere_ = true;
  EXPECT_THAT(refusal_to_resolve("a/model"), HasSubstr("incomplete"));
  EXPECT_EQ(storage_.take_log(), "");
}

TEST_F(Hub, ChoosesQuantsAndBranches) {
  branches_["a/gguf@main"] = {{"M-UD-Q4_K_M.gguf", "1"},
                              {"M-Q4_K_M.gguf", "2"},
                              {"mmproj-F16.gguf", "3"},
                              {"Q8_0/M-Q8_0-00001-of-00002.gguf", "4"},
                              {"Q8_0/M-Q8_0-00002-of-00002.gguf", "5"}};
  const fs::path first_part = resolve_model("a/gguf:q8_0", options_);
  EXPECT_EQ(read_file(first_part), "4");
  EXPECT_EQ(read_file(first_part.parent_path() / "M-Q8_0-00002-of-00002.gguf"), "5");
  EXPECT_EQ(read_file(first_part.parent_path() / "../mmproj-F16.gguf"), "3");
  EXPECT_EQ(read_file(resolve_model("a/gguf", options_)), "2");
  EXPECT_EQ(read_file(resolve_model("a/gguf:UD-Q4_K_M", options_)), "1");
  EXPECT_EQ(read_file(resolve_model("a/gguf:Q4_K_M", options_)), "2");
  EXPECT_THAT(refusal_to_resolve("a/gguf:F16"), EndsWith("one of Q4_K_M, UD-Q4_K_M, Q8_0"));

  branches_["a/exl3@main"] = {{"README.md", ""}};
  branches_["a/exl3@4.0bpw"] = model_;
  EXPECT_THAT(refusal_to_resolve("a/exl3"), EndsWith("one of 4.0bpw"));
  expect_whole(resolve_model("a/exl3:4.0bpw", options_));
  options_.offline = true;
  expect_whole(resolve_model("a/exl3:4.0bpw", options_));
  EXPECT_THAT(refusal_to_resolve("a/model"), HasSubstr("HF_HUB_OFFLINE"));
}

TEST_F(Hub, ACachedQuantNeverStandsInForAnother) {
  branches_["a/gguf@main"] = {{"M-UD-Q4_K_M.gguf", "1"}, {"M-Q4_K_M.gguf", "2"}};
  EXPECT_EQ(read_file(resolve_model("a/gguf:UD-Q4_K_M", options_)), "1");
  EXPECT_EQ(read_file(resolve_model("a/gguf:Q4_K_M", options_)), "2");
}

TEST_F(Hub, ResumesAfterEveryCut) {
  cut_after_ = 9000;
  expect_whole(resolve_model("a/model", options_));
  EXPECT_THAT(storage_.take_log(), HasSubstr("Range: bytes=99000-"));
}

TEST_F(Hub, GivesUpWithoutProgressThenRestartsWhereRangesAreIgnored) {
  cut_after_ = 9000;
  ignores_ranges_ = true;
  EXPECT_THAT(refusal_to_resolve("a/model"), HasSubstr("cannot download model.safetensors"));
  cut_after_ = weights_.size();
  expect_whole(resolve_model("a/model", options_));
}

TEST_F(Hub, KeepsNoDamagedFile) {
  damaged_answers_ = 3;
  EXPECT_THAT(refusal_to_resolve("a/model"), HasSubstr("hash is wrong"));
  expect_whole(resolve_model("a/model", options_));
}

TEST_F(Hub, ResumesAfterAFullDisk) {
  overstated_bytes_ = size_t{1} << 55;
  EXPECT_THAT(refusal_to_resolve("a/model"), HasSubstr("GB free"));
  overstated_bytes_ = 0;

  // A limit on file sizes stands in for a disk that fills up meanwhile.
  std::signal(SIGXFSZ, SIG_IGN);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{30'000, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string message = refusal_to_resolve("a/model");
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_THAT(message, HasSubstr("cannot write"));
  expect_whole(resolve_model("a/model", options_));
  EXPECT_THAT(storage_.take_log(), HasSubstr("Range: bytes=30000-"));
}

TEST_F(Hub, TwoAtOnceDownloadOnce) {
  std::atomic<bool> second_is_waiting = false;
  HubOptions second_options = options_;
  second_options.notice = [&](const std::string&) { second_is_waiting = true; };
  std::jthread second;
  options_.progress = [&](const PullProgress& progress) {
    if (progress.done_bytes == 0 || second.joinable()) return;
    second = std::jthread([&] { expect_whole(resolve_model("a/model", second_options)); });
    for (int tries = 0; tries < 5000 && !second_is_waiting; ++tries) usleep(1000);
  };
  expect_whole(resolve_model("a/model", options_));
  second.join();
  EXPECT_TRUE(second_is_waiting);
  const std::string log = storage_.take_log();
  EXPECT_EQ(log.rfind("GET"), 0);
}

TEST_F(Hub, WritesNothingOutsideTheCache) {
  branches_["a/odd@main"] = {{"../M-Q4_K_M.gguf", "1"}};
  EXPECT_THAT(refusal_to_resolve("a/odd"), HasSubstr("impossible file"));
  for (const char* name : {"../no-such-model", "a/model:../x", "a/b/c", "models/absent.gguf"}) {
    EXPECT_THAT(refusal_to_resolve(name), HasSubstr("does not exist"));
  }
  EXPECT_TRUE(fs::is_empty(cache_.path()));
}

TEST_F(Hub, ReplacesOnlyTheDefaultModel) {
  const MockServer broken([](const std::string&) { return MockServer::answer(503); });
  options_.endpoint = broken.url();
  EXPECT_THAT(refusal_to_resolve(""), AllOf(HasSubstr("cannot reach"), EndsWith("models/tiny")));

  options_.endpoint = hub_.url();
  branches_["HuggingFaceTB/SmolLM2-135M-Instruct@main"] = model_;
  EXPECT_THAT(refusal_to_resolve("Qwen/Qwen3.5-0.8B"), HasSubstr("refuses Qwen/Qwen3.5-0.8B"));
  EXPECT_THAT(resolve_model("", options_), HasSubstr("SmolLM2"));
  EXPECT_THAT(notices_, HasSubstr("refused"));

  options_.endpoint = broken.url();
  EXPECT_THAT(resolve_model("", options_), HasSubstr("SmolLM2"));
  options_.endpoint = hub_.url();
  branches_["Qwen/Qwen3.5-0.8B@main"] = model_;
  EXPECT_THAT(resolve_model("", options_), HasSubstr("Qwen3.5"));
}

}  // namespace
}  // namespace pergola::testing
