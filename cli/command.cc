#include "cli/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <type_traits>

#include "absl/strings/numbers.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/base/version.h"

namespace cohort {
namespace {

bool log_json = false;
std::span<const CommandEntry> all_commands;

template <typename T>
CLI::Option* AddVariable(CLI::App& app, const Command::Parameter& parameter, T* variable) {
  const std::string& name = parameter.name;
  const std::string& help = parameter.help;
  if constexpr (std::is_same_v<T, bool>) {
    return app.add_flag(name, *variable, help);
  } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
    const auto set = [variable](const std::string& text) { *variable = text; };
    return app.add_option_function<std::string>(name, set, help)
        ->type_name("PATH")
        ->default_str(variable->string());
  } else if constexpr (std::is_same_v<T, std::optional<int>>) {
    return app.add_option_function<int>(name, [variable](int value) { *variable = value; }, help);
  } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
    // Otherwise `--set a=1 job.yaml` would take the file for a second setting.
    return app.add_option(name, *variable, help)->allow_extra_args(!parameter.is_flag());
  } else if constexpr (std::is_same_v<T, std::vector<int>>) {
    return app.add_option(name, *variable, help)->allow_extra_args(false)->delimiter(',');
  } else {
    return app.add_option(name, *variable, help)->capture_default_str();
  }
}

void AddParameter(CLI::App& app, const Command::Parameter& parameter) {
  CLI::Option* const option = std::visit(
      [&](auto* variable) { return AddVariable(app, parameter, variable); }, parameter.variable);
  option->required(!parameter.is_flag() && !parameter.optional);
  if (parameter.hidden) option->group("");
  if (!parameter.value_name.empty()) option->type_name(parameter.value_name);
  if (!parameter.environment.empty()) option->envname(parameter.environment);
  if (!parameter.choices.empty()) option->check(CLI::IsMember(parameter.choices));
  if (const auto [low, high] = parameter.range; low != high) {
    option->check([low, high](const std::string& text) -> std::string {
      double value = 0;
      if (absl::SimpleAtod(text, &value) && value >= low && value <= high) return "";
      return absl::StrCat("must be from ", low, " to ", high, ", not ", text);
    });
  }
}

// CLI11 would report what is missing before what is misspelt.
std::string UsageError(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
  std::string problem = error.what();
  if (!unknown.empty()) {
    const bool is_command = chosen.empty() && !unknown.front().starts_with('-');
    problem =
        absl::StrCat(is_command ? "there is no command " : "unexpected argument ", unknown.front());
  }
  const std::string command = chosen.empty() ? "" : chosen.front()->get_name() + " ";
  return absl::StrCat(problem, ". See `cohort ", command, "--help`.");
}

}  // namespace

int RunCommandLine(std::span<const CommandEntry> entries, int argc, const char* const* argv,
                   std::string (*libraries)()) {
  all_commands = entries;
  CLI::App app("Cohort trains LoRA adapters with GRPO.", "cohort");
  app.set_version_flag("--version", [libraries] {
    return absl::StrCat("cohort ", AbslView(Version()), libraries ? "\n" + libraries() : "");
  });
  app.require_subcommand(0, 1);
  const std::string log_json_help = "Write each log line as a JSON object";
  app.add_flag("--log-json", log_json, log_json_help);
  std::vector<Command> commands(entries.size());
  const Command* chosen = nullptr;
  for (size_t i = 0; i < entries.size(); ++i) {
    Command& command = commands[i];
    entries[i].define(command);
    CLI::App& subcommand = *app.add_subcommand(entries[i].name, entries[i].summary);
    subcommand.group("Commands")->callback([&] { chosen = &command; });
    for (const Command::Parameter& parameter : command.parameters())
      AddParameter(subcommand, parameter);
    subcommand.add_flag("--log-json", log_json, log_json_help);
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    LogError(UsageError(app, error));
    return 2;
  }
  if (chosen == nullptr) {
    std::fputs(app.help().c_str(), stderr);
    return 2;
  }

  ConfigureLog("", log_json);
  absl::Status status = Catching(chosen->body());
  if (status.ok() && (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)) {
    status = Fault("cannot write to standard output");
  }
  if (!status.message().empty()) LogError(status.message());
  return ExitCode(status);
}

std::span<const CommandEntry> AllCommands() { return all_commands; }

bool LogJsonRequested() { return log_json; }

void PrintLine(absl::string_view text, bool bold) {
  const std::string line =
      absl::StrCat(bold ? "\x1b[1m" : "", Printable(text), bold ? "\x1b[0m\n" : "\n");
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fflush(stdout);
}

}  // namespace cohort
