#include "runtime/base/cpu_board.h"

#include <gtest/gtest.h>

namespace cohort {
namespace {

constexpr absl::Time kStart = absl::FromUnixSeconds(1000);

TEST(CpuBoard, ThoseThatComputeShareAllTheCpus) {
  CpuBoard board(5);
  const int learner = board.TakePlace(), worker = board.TakePlace();
  EXPECT_EQ(board.Begin(worker, kStart), 5);
  EXPECT_EQ(board.Begin(learner, kStart), 3);
  board.End(worker, kStart);
  EXPECT_EQ(board.Begin(worker, kStart), 2);

  board.End(worker, kStart);
  EXPECT_EQ(board.Begin(learner, kStart + CpuBoard::kPause / 2), 3);
  EXPECT_EQ(board.Begin(learner, kStart + CpuBoard::kPause), 5);
}

TEST(CpuBoard, EachHasAThreadAndTheDeadLoseTheirShare) {
  CpuBoard board(2);
  for (const int threads : {2, 1, 1, 1}) EXPECT_EQ(board.Begin(board.TakePlace(), kStart), threads);
  EXPECT_EQ(board.Begin(0, kStart + absl::Minutes(1)), 2);
}

}  // namespace
}  // namespace cohort
