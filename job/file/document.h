#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace cohort {

// A YAML or JSON value that remembers where it was written. Scalars stay text, since the type of
// the field decides how they are read.
struct Node {
  enum class Kind { kNull, kScalar, kList, kMap };

  // The readings that PyYAML and YAML 1.2 give such text between them: 2e-5, 1_000, yes, off.
  std::optional<double> AsNumber() const;
  std::optional<bool> AsBool() const;

  Kind kind = Kind::kNull;
  std::string text;
  bool quoted = false;
  std::vector<Node> children;
  std::string key;  // Within a map.
  int line = 0;     // From 1, and of the key if there is one. 0 means that --set gave the value.
};

// Reads UTF-8 or UTF-16, with aliases and merge keys expanded. Depth and expanded size
// are bounded, and a key may not repeat. Errors call the file `name`.
absl::StatusOr<Node> ParseDocument(absl::string_view bytes, absl::string_view name);

// Applies key=value, where the key is a path such as lora.r or rewards[0].weight. A value that
// starts with a bracket, a brace or a quote is YAML, and any other is taken as it stands.
absl::Status ApplyOverride(absl::string_view assignment, Node& document);

}  // namespace cohort
