#include "job/device/winners.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "runtime/base/files.h"
#include "runtime/base/hash.h"
#include "runtime/base/host.h"
#include "runtime/base/version.h"

namespace cohort {
namespace {

// A file for each question, so that processes never lose each other's answers.
struct CardNote {
  explicit CardNote(const std::string& question)
      : heading(absl::StrCat("Cohort ", std::string(Version()), ", ", question, "\n")),
        path(fs::path(CardMemoryFolder()) / absl::StrCat(absl::Hex(Checksum(heading)))) {}

  const std::string heading;
  const fs::path path;
};

}  // namespace

std::string CardMemoryFolder() {
  const fs::path home = EnvironmentVariable({"HOME"}, "/");
  const fs::path caches = EnvironmentVariable({"XDG_CACHE_HOME"}, home / ".cache");
  return fs::path(EnvironmentVariable({"COHORT_CACHE_DIR"}, caches / "cohort")) / "kernels";
}

std::optional<std::string> RecallOfCard(const std::string& question) {
  const CardNote note(question);
  const std::string text = ReadFile(note.path).value_or("");
  absl::string_view answer = text;
  if (!absl::ConsumePrefix(&answer, note.heading)) return std::nullopt;
  return std::string(absl::StripAsciiWhitespace(answer));
}

void RememberOfCard(const std::string& question, const std::string& answer) {
  const CardNote note(question);
  CreateFolders(note.path.parent_path()).IgnoreError();
  WriteSharedFile(note.path, absl::StrCat(note.heading, answer, "\n")).IgnoreError();
}

}  // namespace cohort
