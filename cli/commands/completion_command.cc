#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "cli/command.h"

namespace cohort {
namespace {

// A completion that offers nothing falls back to file names.
constexpr char kBashScript[] = R"sh(_cohort() {
  local word=$${COMP_WORDS[COMP_CWORD]} previous=$${COMP_WORDS[COMP_CWORD-1]} offers=
  case "$$COMP_CWORD $${COMP_WORDS[1]} $$previous $$word" in
    '1 '*) offers='$0 --help --version' ;;
$1  esac
  COMPREPLY=($$(compgen -W "$$offers" -- "$$word"))
}
complete -o default -F _cohort cohort)sh";

std::vector<Command::Parameter> VisibleParameters(const CommandEntry& entry) {
  static bool unread = false;
  Command command;
  entry.define(command);
  command.Add("--help", &unread, "Print the flags");
  command.Add("--log-json", &unread, "Write each log line as a JSON object");
  std::vector<Command::Parameter> parameters = command.parameters();
  std::erase_if(parameters, [](const Command::Parameter& parameter) { return parameter.hidden; });
  return parameters;
}

std::string BashScript() {
  std::vector<std::string> commands;
  std::string cases;
  const auto add = [&](const std::string& pattern, const std::vector<std::string>& offers) {
    absl::StrAppend(&cases, "    *' ", pattern, "'*) offers='", absl::StrJoin(offers, " "),
                    "' ;;\n");
  };
  for (const CommandEntry& entry : AllCommands()) {
    commands.emplace_back(entry.name);
    std::vector<std::string> flags;
    for (const Command::Parameter& parameter : VisibleParameters(entry)) {
      const bool flag = parameter.is_flag();
      if (flag) flags.push_back(parameter.name);
      if (parameter.choices.empty()) continue;
      add(absl::StrCat(entry.name, " ", flag ? parameter.name : entry.name, " "),
          parameter.choices);
    }
    add(absl::StrCat(entry.name, " '*' -"), flags);
  }
  return absl::Substitute(kBashScript, absl::StrJoin(commands, " "), cases);
}

std::string FishQuoted(const std::string& text) {
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"'", "\\'"}}), "'");
}

std::string FishScript() {
  std::vector<std::string> lines;
  for (const CommandEntry& entry : AllCommands()) {
    lines.push_back(absl::StrCat("complete -c cohort -n __fish_use_subcommand -f -a ", entry.name,
                                 " -d ", FishQuoted(entry.summary)));
    for (const Command::Parameter& parameter : VisibleParameters(entry)) {
      std::string line =
          absl::StrCat("complete -c cohort -n '__fish_seen_subcommand_from ", entry.name, "'");
      if (parameter.name.starts_with("--")) {
        absl::StrAppend(&line, " -l ", parameter.name.substr(2),
                        std::holds_alternative<bool*>(parameter.variable) ? "" : " -r");
      }
      if (!parameter.choices.empty()) {
        absl::StrAppend(&line, " -f -a ", FishQuoted(absl::StrJoin(parameter.choices, " ")));
      }
      lines.push_back(absl::StrCat(line, " -d ", FishQuoted(parameter.help)));
    }
  }
  return absl::StrJoin(lines, "\n");
}

}  // namespace

void DefineCompletion(Command& command) {
  auto& shell = command.Keep<std::string>();
  command.Add("SHELL", &shell, "The shell to complete in", {.choices = {"bash", "zsh", "fish"}});
  command.Run([&shell] {
    if (shell == "zsh") PrintLine("autoload -U +X bashcompinit && bashcompinit");
    PrintLine(shell == "fish" ? FishScript() : BashScript());
    return absl::OkStatus();
  });
}

}  // namespace cohort
