#pragma once

#include <string>

#include "lab/dice.h"

namespace pergola::lab {

// A data address of a PNG file: a square on a plain ground, in a size and a colour that seldom come twice.
std::string random_picture(Dice& dice);

}  // namespace pergola::lab
