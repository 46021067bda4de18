// libFuzzer's entry points. The working folder holds the corpus.
#include <spdlog/spdlog.h>

#include "formats/helpers.h"
#include "fuzzer.h"

extern "C" int LLVMFuzzerInitialize(int* /*argument_count*/, char*** /*arguments*/) {
  using namespace pergola::testing;
  GTEST_FLAG_SET(throw_on_failure, true);
  spdlog::set_level(spdlog::level::off);
  std::filesystem::create_directory("corpus");
  for (int number = 0; const std::string& seed : seeds()) write_file(fmt::format("corpus/seed-{}", number++), seed);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    pergola::testing::try_input({data, size});
  } catch (const pergola::DeviceError&) {
    throw;  // No input may bring the engine down.
  } catch (const pergola::Error&) {
    return 0;
  }
  return 0;
}
