// A configuration file.
// Words: src/cli/options/config_file.cpp
#include <gtest/gtest.h>

#include "cli/options/config_file.h"
#include "driver/fuzzer.h"
#include "text/utf8.h"

namespace pergola::testing {

std::vector<std::string> seeds() {
  return {"a = 1 # b\n[c]\n\"d\" = [\"e\\n\\u00e9\", # f\n 'g',\n]\n",
          "a.b = \"\"\"\nc\\\n d\"\"\"\ne = '''f'''\ng = h i"};
}

void try_input(std::string_view input) {
  for (const ConfigItem& item : parse_config(to_valid_utf8(input))) {
    for (const std::string& value : item.values) EXPECT_TRUE(is_valid_utf8(value)) << value;
  }
}

}  // namespace pergola::testing
