#pragma once

#include <cstdint>
#include <ctime>
#include <deque>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"

namespace cohort::jinja {

// Thrown while a template is parsed or rendered. ChatTemplate turns it into a status.
class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(absl::StrCat(parts...)) {}
};

struct Statement;
class Value;

struct Undefined {
  std::string_view name;
};

struct None {};

struct Sequence {
  enum Kind { kList, kTuple, kGenerator };
  const std::vector<Value>* items;
  Kind kind;
};

using Entries = std::vector<std::pair<Value, Value>>;

struct Dict {
  const Entries* entries;
};

// The only value that can change.
struct Namespace {
  Entries* entries;
};

// The variable `loop`.
struct Loop {
  const std::vector<Value>* items;
  int64_t index;
};

// A macro, or without `macro` a global function or a method.
struct Function {
  std::string_view name;
  const Statement* macro = nullptr;
};

// A Python value. It owns nothing: what it points to lives in the template, the input or the Heap.
class Value {
 public:
  Value() = default;
  template <typename T>
    requires(!std::is_pointer_v<T> && !std::is_same_v<T, std::string>)
  Value(T value) : value_(value) {}

  // Null if the value is of another type.
  template <typename T>
  const T* As() const {
    return std::get_if<T>(&value_);
  }

  template <typename T>
  bool Is() const {
    return As<T>() != nullptr;
  }

  bool IsInteger() const { return Is<int64_t>() || Is<bool>(); }
  bool IsNumber() const { return IsInteger() || Is<double>(); }
  bool IsString() const { return Is<std::string_view>(); }
  bool IsMissing() const { return Is<Undefined>() || Is<None>(); }
  bool Truthy() const;

  // These throw if the value is of another type.
  int64_t Integer() const;
  double Number() const;
  std::string_view String() const {
    if (!IsString()) FailString();
    return *As<std::string_view>();
  }

  // For errors, as in "a list" or "the undefined 'role'".
  std::string Describe() const;

 private:
  [[noreturn]] void FailString() const;

  std::variant<Undefined, None, bool, int64_t, double, std::string_view, Sequence, Dict, Namespace,
               Loop, Function>
      value_;
};

// Owns all that one rendering makes, and frees it at once, so that neither cycles nor deep nesting
// cost anything. It also keeps the rendering within its limits, by throwing Error.
class Heap {
 public:
  // Counts one level of recursion for as long as it lives.
  class Level {
   public:
    explicit Level(Heap& heap) : heap_(heap) {
      heap.Step();
      if (heap.depth_ == kMaxDepth) heap.FailLimit();
      ++heap.depth_;
    }
    Level(const Level&) = delete;
    ~Level() { --heap_.depth_; }

   private:
    Heap& heap_;
  };

  void Step(int64_t count = 1) {
    steps_ += count;
    if (steps_ > kMaxSteps) FailLimit();
  }
  // Counts the time of one pass over a text.
  void Scan(std::string_view text) { Step(1 + std::ssize(text) / 16); }
  // Counts memory before it is allocated.
  void Reserve(size_t count, size_t bytes_each);

  // What is being built grows only through these.
  void Append(std::string& text, std::string_view more);
  void Append(std::vector<Value>& items, Value item);

  Value NewString(std::string text);
  Value NewSequence(std::vector<Value> items, Sequence::Kind kind = Sequence::kList);
  Entries* NewEntries(Entries entries);

  // What strftime_now shows.
  std::time_t now = std::time(nullptr);

 private:
  // The published templates take about a hundred steps a message, and copy its text a few times.
  static constexpr int64_t kMaxSteps = 30'000'000;
  static constexpr int kMaxDepth = 400;

  [[noreturn]] void FailLimit() const;

  int64_t steps_ = 0;
  size_t bytes_ = 0;
  int depth_ = 0;
  std::deque<std::string> strings_;
  std::deque<std::vector<Value>> sequences_;
  std::deque<Entries> entries_;
};

// The arguments of a call.
struct Arguments {
  // Undefined if it was given neither at `position` nor by `name`.
  Value Get(size_t position, std::string_view name = {}) const;

  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> named;
};

}  // namespace cohort::jinja
