#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/value.h"

namespace pergola::jinja {

struct Program;

// The part of Jinja that chat templates use, set up as transformers does: trim_blocks, lstrip_blocks, loop controls,
// raise_exception, strftime_now and a plain tojson. There are no includes, inheritance or call blocks.
//
// Templates are untrusted, so all is bounded. A source may have 1 MiB and nest 100 deep. A rendering may nest 400 deep,
// take 2 million steps and handle 256 MiB of text, plus 16 steps (up to 100 million) and 64 bytes for each byte of its
// variables. Its output, like any one string, may have 16 MiB plus 8 times the variables.
class Template {
 public:
  // Throws Error, naming the line.
  explicit Template(std::string_view source);

  // Throws Error, with the template's own message or the line and the fault. Any number of threads may render.
  std::string render(const Dictionary& variables) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace pergola::jinja
