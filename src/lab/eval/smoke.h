#pragma once

#include "lab/report/results.h"
#include "lab/target.h"

namespace pergola::lab {

// Tries each part of the API once, and adds a row for it. False if any fails.
bool run_smoke_test(const Target& target, Results& results);

}  // namespace pergola::lab
