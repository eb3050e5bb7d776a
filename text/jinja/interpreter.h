#pragma once

#include <string>

#include "text/jinja/syntax.h"
#include "text/jinja/value.h"

namespace cohort::jinja {

// Renders a parsed template. The keys of `variables` are strings. Throws Error, with the line.
std::string Interpret(const Block& block, Entries variables, Heap& heap);

}  // namespace cohort::jinja
