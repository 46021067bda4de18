#include <cstdio>
#include <exception>

#include "core/error.h"
#include "folder_writer.h"
#include "formats/synthetic.h"
#include "gguf_writer.h"

int main(int count, char** arguments) {
  using namespace pergola;
  if (count != 3) {
    std::fputs("usage: write-synthetic synthetic:SHAPE:WEIGHTS[:layers=N] FOLDER|FILE.gguf\n", stderr);
    return 2;
  }
  try {
    const auto checkpoint = open_synthetic(arguments[1]);
    const std::filesystem::path output = arguments[2];
    if (std::filesystem::exists(output)) fail("{} exists already", output.string());
    if (output.extension() == ".gguf") {
      to_gguf(*checkpoint).write(output);
    } else {
      write_folder(*checkpoint, output);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "write-synthetic: %s\n", error.what());
    return 1;
  }
}
