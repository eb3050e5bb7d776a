#include "rollout/worker/shard_line.h"

#include <future>

#include "absl/time/clock.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

TEST(ShardLine, AllShardsShareOneDeadline) {
  const ShardLine::Options options = {
      .place = {.size = 3, .host = "127.0.0.1", .timeout = absl::Seconds(1)},
      .needs_meeting = false};
  std::future<void> others;
  const absl::StatusOr<ShardLine> line = ShardLine::Open(options, [&](const std::string& ticket) {
    others = std::async(std::launch::async, [&options, ticket] {
      for (int shard = 1; shard < options.place.size; ++shard) {
        absl::SleepFor(options.place.timeout * 0.8);
        ShardLine::Join(options, ticket).IgnoreError();
      }
    });
  });
  EXPECT_THAT(line.status().ToString(), ::testing::HasSubstr("did not connect in 1s"));
}

}  // namespace
}  // namespace cohort
