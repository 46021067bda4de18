#pragma once

#include "lab/report/results.h"

namespace pergola::lab {

// The rows of the last evaluation among `rows`, or none.
Json last_evaluation(const Json& rows);

// Adds a row for each suite that both evaluations have, with the first's difference from the second. False if they have
// nothing in common.
bool compare_evaluations(const Json& first, const Json& second, Results& results);

}  // namespace pergola::lab
