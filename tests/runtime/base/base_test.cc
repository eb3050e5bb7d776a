#include <csignal>
#include <thread>

#include "runtime/base/json.h"
#include "runtime/base/random.h"
#include "runtime/base/strings.h"
#include "runtime/base/subprocess.h"
#include "runtime/base/text_encoding.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

TEST(Strings, InvalidUtf8IsReplacedAsPythonReplacesIt) {
  EXPECT_EQ(ToValidUtf8("a€😀"), "a€😀");
  EXPECT_EQ(ToValidUtf8("a\xE2\x82"), "a\uFFFD");
  EXPECT_EQ(ToValidUtf8("\xED\xA0\x80"), "\uFFFD\uFFFD\uFFFD");
  EXPECT_EQ(ToValidUtf8("\xC0\xAFz"), "\uFFFD\uFFFDz");
}

TEST(Strings, NumbersAreReadable) {
  EXPECT_EQ(WithCommas(-123456), "-123,456");
  EXPECT_EQ(WithCommas(1210), "1,210");
  EXPECT_EQ(Counted(1, "row") + ", " + Counted(1200, "row"), "1 row, 1,200 rows");
  EXPECT_EQ(HumanBytes(1610612736), "1.5 GiB");
}

TEST(Strings, ALongTextKeepsWholeCharactersAtBothEnds) {
  EXPECT_EQ(KeepEnds("abcd", 4), "abcd");
  EXPECT_EQ(KeepEnds("abcde", 4), "ab [...] de");
  EXPECT_EQ(KeepEnds("a€€€z", 6), "a [...] z");
}

TEST(Strings, Utf16IsReadInBothOrdersAndStaysInvalidWhereItIsCut) {
  const TextEncoding big = TextEncoding::Of("\xFE\xFF");
  EXPECT_EQ(TextEncoding::Of("\xFF\xFE").ToUtf8("\xAC\x20\x3D\xD8\x01\xDE"), "€😁");
  EXPECT_EQ(big.ToUtf8("\x20\xAC\xD8\x3D\xDE\x01"), "€😁");
  for (const char* cut : {"\xD8\x3D", "\xD8\x3D\xDE", "\x20"}) {
    EXPECT_THAT(ToValidUtf8(big.ToUtf8(cut)), testing::StartsWith("\uFFFD"));
  }
}

TEST(Random, DeriveIsSplitMix64) {
  EXPECT_EQ(Derive(0, 0), 0xE220A8397B1DCDAF);
  EXPECT_EQ(Derive(0, 1), 0x6E789E6AA1B965F4);
}

TEST(Json, DeepNestingIsRefusedButBracketsInStringsAreNot) {
  EXPECT_THAT(ParseJson(std::string(100000, '[')).status(), IsInputError("nests"));
  EXPECT_OK(ParseJson("\"\\\"" + std::string(1000, '[') + "\""));
}

TEST(Files, ErrorsNameThePath) {
  const Scratch scratch;
  EXPECT_THAT(ReadFile(scratch.path() / "absent"), IsInputError("absent: No such file"));
  EXPECT_THAT(ReadFile(scratch.path()), IsInputError("Is a directory"));
  EXPECT_THAT(ReadFile(scratch.Write("big", "12345"), 4), IsInputError("over the limit"));
}

TEST(Files, ASharedFileIsWholeWhileSeveralWriteIt) {
  const Scratch scratch;
  const fs::path path = scratch.path() / "shared";
  const auto write_and_read = [&] {
    for (int i = 0; i < 20; ++i) {
      ASSERT_OK(WriteSharedFile(path, "whole"));
      ASSERT_EQ(ReadFile(path).value_or(""), "whole");
    }
  };
  std::vector<std::jthread> writers(4);
  for (std::jthread& writer : writers) writer = std::jthread(write_and_read);
  writers.clear();
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch.path()), {}), 1);
}

TEST(Subprocess, ReportsTheExitCode) {
  auto child = Subprocess::Start({{"sh", "-c", "exit $CODE"}, {{"CODE", "7"}}}).value();
  EXPECT_EQ(child->Wait(absl::Seconds(30)), 7);
  EXPECT_THAT(Subprocess::Start({{"no-such-program"}}).status(), IsInputError("no-such-program"));
}

TEST(Subprocess, StopEndsAFrozenChild) {
  auto child = Subprocess::Start({{"sleep", "100"}}).value();
  kill(child->pid(), SIGSTOP);
  child->Stop(absl::Milliseconds(50));
  EXPECT_THAT(child->Wait(absl::ZeroDuration()), testing::Optional(testing::Gt(128)));
}

}  // namespace
}  // namespace cohort
