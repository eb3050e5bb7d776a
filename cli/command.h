#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"

namespace cohort {

struct FlagRules {
  std::string value_name;           // What --help calls the value, such as HOST:PORT.
  std::pair<double, double> range;  // None if its ends are equal.
  std::vector<std::string> choices;
  std::string environment;  // The variable that gives the value if the flag does not.
  bool optional = false;    // For a positional argument. A flag always is.
  bool hidden = false;      // From --help.
};

// The flags of one subcommand, and what it does. A command's file fills one in:
//
//   void DefineGreet(Command& command) {
//     auto& flags = command.Keep<GreetFlags>();
//     command.Add("NAME", &flags.name, "Who to greet");
//     command.Add("--times", &flags.times, "How often", {.range = {1, 10}});
//     command.Run([&flags] { return Greet(flags); });
//   }
class Command {
 public:
  // A variable's first value is the flag's default. A list of strings takes one value each time
  // that its flag is given; a list of numbers is written 0,1,2. A bool takes no value.
  using Variable =
      std::variant<bool*, int*, int64_t*, double*, std::optional<int>*, std::string*,
                   std::filesystem::path*, std::vector<std::string>*, std::vector<int>*>;

  struct Parameter : FlagRules {
    bool is_flag() const { return name.starts_with('-'); }

    std::string name;
    Variable variable;
    std::string help;
  };

  // A new T that lives as long as the command.
  template <typename T>
  T& Keep() {
    const auto value = std::make_shared<T>();
    kept_.push_back(value);
    return *value;
  }

  // A name without dashes is a positional argument's.
  void Add(std::string name, Variable variable, std::string help, FlagRules rules = {}) {
    parameters_.push_back({std::move(rules), std::move(name), variable, std::move(help)});
  }

  // The body runs once the flags are read. Its error is logged and gives the exit code; one with
  // an empty message gives only the exit code.
  void Run(std::function<absl::Status()> body) { body_ = std::move(body); }

  const std::vector<Parameter>& parameters() const { return parameters_; }
  const std::function<absl::Status()>& body() const { return body_; }

 private:
  std::vector<std::shared_ptr<void>> kept_;
  std::vector<Parameter> parameters_;
  std::function<absl::Status()> body_;
};

struct CommandEntry {
  const char* name;
  void (*define)(Command&);
  const char* summary;
};

// Runs the command that the arguments name, and returns the exit code. `libraries` gives the lines
// that --version prints below Cohort's own.
int RunCommandLine(std::span<const CommandEntry> entries, int argc, const char* const* argv,
                   std::string (*libraries)() = nullptr);

// The entries that RunCommandLine was given.
std::span<const CommandEntry> AllCommands();

// Whether --log-json was given, for a command that calls ConfigureLog or starts other commands.
bool LogJsonRequested();

// Writes a line to standard output at once.
void PrintLine(absl::string_view text, bool bold = false);

}  // namespace cohort
