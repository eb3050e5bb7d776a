#pragma once

#include "cohort/v1/prompt.pb.h"

// A Prompt as no more than its token ids and the images among them.
namespace cohort {

// How many tokens the two start with alike. An image counts only if it is the same one.
int SharedLength(const v1::Prompt& a, const v1::Prompt& b);

// The tokens from `begin` to `end`, neither of which is inside an image.
v1::Prompt Slice(const v1::Prompt& path, int begin, int end);

void Append(const v1::Prompt& more, v1::Prompt& path);
// Makes `copy` equal to `path`, whose first `shared` tokens it has already.
void CopyRest(const v1::Prompt& path, int shared, v1::Prompt& copy);

}  // namespace cohort
