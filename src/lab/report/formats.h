#pragma once

#include <string>

#include "lab/client.h"

namespace pergola::lab {

// Markdown that also reads well in a terminal. The heading describes the row's run.
std::string table_heading(const Json& row);
std::string table_line(const Json& row);

std::string csv_heading();
std::string csv_line(const Json& row);

// One page that needs nothing else.
std::string html_report(const Json& rows);

}  // namespace pergola::lab
