#include "job/file/document.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "job/file/encoding.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

using Kind = Node::Kind;

// A Struct takes three of Protobuf's 100 levels of nesting for each one here.
constexpr int kMaxDepth = 24;
// With aliases expanded, counting each value's text and kBytesPerNode.
constexpr int64_t kMaxExpandedBytes = 4 << 20;
constexpr int kBytesPerNode = 32;

int64_t Weight(const Node& node) {
  int64_t weight = kBytesPerNode + node.text.size() + node.key.size();
  for (const Node& child : node.children) weight += Weight(child);
  return weight;
}

int Depth(const Node& node) {
  int depth = 0;
  for (const Node& child : node.children) depth = std::max(depth, 1 + Depth(child));
  return depth;
}

// yaml-cpp reads the escapes \N and \_ as single Latin-1 bytes.
std::string RepairEscapes(const std::string& text) {
  std::string repaired;
  int continuations = 0;
  for (const char c : text) {
    const int leading_ones = std::countl_one(static_cast<uint8_t>(c));
    if (leading_ones == 1 && continuations == 0) repaired += '\xC2';
    continuations = std::max(0, (leading_ones == 1 ? continuations : leading_ones) - 1);
    repaired += c;
  }
  return repaired;
}

// Builds nodes from the parser's events. yaml-cpp's own tree allows cycles and repeated keys.
class Builder final : public YAML::EventHandler {
 public:
  Node TakeRoot() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { Add({}, mark, anchor); }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    const bool quoted = tag == "!" || tag == "tag:yaml.org,2002:str";
    if (tag != "?" && tag != "!" && !tag.starts_with("tag:yaml.org,2002:")) {
      Fail(mark, "tags are not supported. Put a value that starts with ! in quotes");
    }
    Add({.kind = Kind::kScalar, .text = RepairEscapes(text), .quoted = quoted}, mark, anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) Fail(mark, "an alias refers to the value that holds it");
    Spend(Weight(found->second), mark);
    CheckDepth(Depth(found->second), mark);
    Add(found->second, mark, YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    Open(Kind::kList, mark, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    Open(Kind::kMap, mark, anchor);
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapEnd() override { Close(); }

 private:
  struct Level {
    Node node;
    YAML::Mark mark;
    YAML::anchor_t anchor;
    std::optional<Node> key;  // Waits for its value.
    std::map<std::string, int> key_lines;
    std::vector<Node> merged;  // The entries that << brought in.
  };

  [[noreturn]] static void Fail(const YAML::Mark& mark, const std::string& message) {
    throw YAML::ParserException(mark, message);
  }

  void Spend(int64_t bytes, const YAML::Mark& mark) {
    spent_ += bytes;
    if (spent_ > kMaxExpandedBytes) Fail(mark, "the job has too many values");
  }

  void CheckDepth(int more, const YAML::Mark& mark) const {
    if (open_.size() + more <= kMaxDepth) return;
    Fail(mark, absl::StrCat("values are nested more than ", kMaxDepth, " deep"));
  }

  void Open(Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    CheckDepth(1, mark);
    open_.push_back({.node = {.kind = kind}, .mark = mark, .anchor = anchor});
  }

  void Close() {
    Level level = std::move(open_.back());
    open_.pop_back();
    for (Node& entry : level.merged) {
      if (!level.key_lines.emplace(entry.key, entry.line).second) continue;
      level.node.children.push_back(std::move(entry));
    }
    Add(std::move(level.node), level.mark, level.anchor);
  }

  static void Merge(Node& source, Level& level, const YAML::Mark& mark) {
    if (source.kind != Kind::kMap && source.kind != Kind::kList) Fail(mark, "<< needs a mapping");
    for (Node& child : source.children) {
      if (source.kind == Kind::kList) {
        Merge(child, level, mark);
      } else {
        level.merged.push_back(std::move(child));
      }
    }
  }

  void Add(Node node, const YAML::Mark& mark, YAML::anchor_t anchor) {
    Spend(kBytesPerNode + node.text.size(), mark);
    node.line = mark.line + 1;
    if (anchor != YAML::NullAnchor) {
      Spend(Weight(node), mark);
      anchors_[anchor] = node;
    }
    if (open_.empty()) {
      root_ = std::move(node);
      return;
    }
    Level& level = open_.back();
    if (level.node.kind == Kind::kList) {
      level.node.children.push_back(std::move(node));
    } else if (!level.key) {
      if (node.kind != Kind::kScalar) Fail(mark, "a key must be a name");
      const auto [first, is_new] = level.key_lines.emplace(node.text, node.line);
      if (!is_new) Fail(mark, absl::StrCat(node.text, " is already set on line ", first->second));
      level.key = std::move(node);
    } else {
      const Node key = *std::exchange(level.key, std::nullopt);
      if (key.text == "<<" && !key.quoted) return Merge(node, level, mark);
      node.key = key.text;
      node.line = key.line;
      level.node.children.push_back(std::move(node));
    }
  }

  Node root_;
  std::vector<Level> open_;
  std::map<YAML::anchor_t, Node> anchors_;
  int64_t spent_ = 0;
};

// Errors start "line N: ".
absl::StatusOr<Node> ParseYaml(absl::string_view bytes) {
  ASSIGN_OR_RETURN(const std::string text, DecodeTextFile(bytes));
  // At the end of a file yaml-cpp closes an open quote by itself, but not at a document's end mark.
  std::istringstream stream(JoinJsonSurrogates(text) +
                            (text.ends_with('\n') ? "...\n" : "\n...\n"));
  try {
    YAML::Parser parser(stream);
    Builder first;
    Builder second;
    parser.HandleNextDocument(first);
    const bool more = parser.HandleNextDocument(second);
    if (const Node extra = second.TakeRoot(); more && (extra.kind != Kind::kNull || parser)) {
      return InputError("line ", extra.line, ": there is more after the end of the document");
    }
    return first.TakeRoot();
  } catch (const YAML::Exception& error) {
    const int last_line = 1 + std::count(text.begin(), text.end() - text.ends_with('\n'), '\n');
    const std::map<std::string, std::string> clearer = {
        {YAML::ErrorMsg::DOC_IN_SCALAR, "a quote is never closed"},
        {YAML::ErrorMsg::END_OF_MAP_FLOW, "expected a comma or }"},
        {YAML::ErrorMsg::END_OF_SEQ_FLOW, "expected a comma or ]"},
        {YAML::ErrorMsg::END_OF_MAP, "expected a key. Check the indentation"},
        {YAML::ErrorMsg::MAP_VALUE,
         "unexpected colon. Indent with spaces, and put text that holds a colon in quotes"},
        {YAML::ErrorMsg::UNKNOWN_ANCHOR, "unknown alias. Put a value that starts with * in quotes"},
    };
    for (const auto& [mark, cause] :
         {std::pair(":\u00A0", "a no-break space follows the colon. Type a plain one"),
          std::pair("```", "a Markdown fence is no part of a job. Remove it")}) {
      const size_t at = text.find(mark);
      if (at != std::string::npos)
        return InputError("line ", 1 + std::count(text.begin(), text.begin() + at, '\n'), ": ",
                          cause);
    }
    const auto found = clearer.find(error.msg);
    return InputError("line ", std::clamp(error.mark.line + 1, 1, last_line), ": ",
                      found == clearer.end() ? ToValidUtf8(error.msg) : found->second);
  }
}

void MarkAsOverride(Node& node) {
  node.line = 0;
  for (Node& child : node.children) MarkAsOverride(child);
}

absl::StatusOr<Node> OverrideValue(absl::string_view text) {
  if (text.empty() || text == "null") return Node{};
  if (ToValidUtf8(text) != text) return InputError("the value is not UTF-8");
  if (!absl::StrContains("[{\"'", text.front())) {
    return Node{.kind = Kind::kScalar, .text = std::string(text)};
  }
  ASSIGN_OR_RETURN(Node node, ParseYaml(text));
  MarkAsOverride(node);
  return node;
}

// The child that one part of an override's key names. It is made if it is missing.
absl::StatusOr<Node*> Descend(Node& node, absl::string_view part) {
  size_t index = 0;
  if (absl::SimpleAtoi(part, &index)) {
    if (node.kind != Kind::kList) {  // A list of one may be written without its brackets.
      Node list = {.kind = Kind::kList, .key = node.key, .line = node.line};
      if (node.kind != Kind::kNull) list.children.push_back(std::move(node));
      node = std::move(list);
    }
    if (index > node.children.size()) {
      return InputError("there is no item ", index, " in a list of ", node.children.size());
    }
    if (index == node.children.size()) node.children.emplace_back();
    return &node.children[index];
  }
  if (node.kind == Kind::kList) return InputError(node.key, " is a list, so give an index, from 0");
  if (node.kind == Kind::kScalar) return InputError(node.key, " has no keys");
  node.kind = Kind::kMap;
  const auto found = std::ranges::find(node.children, std::string(part), &Node::key);
  if (found != node.children.end()) return &*found;
  return &node.children.emplace_back(Node{.key = std::string(part)});
}

absl::Status Override(absl::string_view key, absl::string_view text, Node& document) {
  ASSIGN_OR_RETURN(Node value, OverrideValue(text));
  const std::vector<std::string> parts =
      absl::StrSplit(key, absl::ByAnyChar(".[]"), absl::SkipEmpty());
  if (parts.empty() || !absl::ascii_isalpha(parts[0][0]) || ToValidUtf8(key) != key ||
      parts.size() + Depth(value) > kMaxDepth) {
    return InputError("this is not the name of a setting");
  }
  Node* node = &document;
  for (const std::string& part : parts) {
    ASSIGN_OR_RETURN(node, Descend(*node, part));
  }
  value.key = node->key;
  *node = std::move(value);
  return absl::OkStatus();
}

}  // namespace

std::optional<double> Node::AsNumber() const {
  double value = 0;
  const bool is_number = kind == Kind::kScalar && !text.starts_with('_') &&
                         absl::SimpleAtod(absl::StrReplaceAll(text, {{"_", ""}}), &value);
  return is_number && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

std::optional<bool> Node::AsBool() const {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

absl::StatusOr<Node> ParseDocument(absl::string_view bytes, absl::string_view name) {
  absl::StatusOr<Node> root = ParseYaml(bytes);
  if (!root.ok()) return InputError(name, " ", root.status().message());
  return root;
}

absl::Status ApplyOverride(absl::string_view assignment, Node& document) {
  const size_t equals = assignment.find('=');
  const absl::string_view key = absl::StripAsciiWhitespace(assignment.substr(0, equals));
  return WithContext(equals == absl::string_view::npos
                         ? InputError("write key=value, as in --set lora.r=32")
                         : Override(key, assignment.substr(equals + 1), document),
                     absl::StrCat("--set ", key));
}

}  // namespace cohort
