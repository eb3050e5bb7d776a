// The emulator vouches for the kernels only if it notices their possible faults.

#include <gmock/gmock.h>

#include <stdexcept>
#include <vector>

#include "tests/sim_gpu/emulator/hardware.h"

namespace cohort::kernels::cuda {
namespace {

using emulator::RunGrid;
using testing::Each;
using testing::HasSubstr;
using testing::Not;

// What each of 64 threads reads from the thread `distance` away.
std::vector<float> PassValues(unsigned distance, void (*barrier)()) {
  std::vector<float> read(64);
  RunGrid(1, 64, 64 * sizeof(float), [&] {
    Shared<float>()[threadIdx.x] = 1;
    barrier();
    read[threadIdx.x] = Shared<float>()[threadIdx.x ^ distance];
  });
  return read;
}

auto Fails(const char* reason) {
  return testing::ThrowsMessage<std::runtime_error>(HasSubstr(reason));
}

TEST(EmulatorTest, MissingBarrierGivesWrongValues) {
  EXPECT_THAT(PassValues(1, __syncwarp), Each(1));
  EXPECT_THAT(PassValues(1, [] {}), Not(Each(1)));
  EXPECT_THAT(PassValues(32, __syncthreads), Each(1));
  EXPECT_THAT(PassValues(32, __syncwarp), Not(Each(1)));
}

TEST(EmulatorTest, CopyArrivesOnlyWhenItsGroupIsWaitedFor) {
  alignas(16) const float source[4] = {1, 1, 1, 1};
  RunGrid(1, 32, 32, [&] {
    if (threadIdx.x != 0) return;
    float* const shared = Shared<float>();
    for (const int first : {0, 4}) {
      CopyAsync(shared + first, source, first == 0);
      CommitCopies();
    }
    EXPECT_TRUE(std::isnan(shared[0]));
    WaitForCopies<1>();
    EXPECT_EQ(shared[0], 1);
    EXPECT_TRUE(std::isnan(shared[4]));
    WaitForCopies<0>();
    EXPECT_EQ(shared[4], 0);
  });
}

TEST(EmulatorTest, ReportsWhatWouldHangOrFaultOnAGpu) {
  const auto run = [](void (*kernel)()) { return [kernel] { RunGrid(1, 64, 4096, kernel); }; };
  EXPECT_THAT(run([] { threadIdx.x % 2 ? __syncwarp() : void(); }), Fails("different things"));
  EXPECT_THAT(run([] { threadIdx.x < 32 ? __syncthreads() : void(); }), Fails("ended before"));
  EXPECT_THAT(run([] { Shared<char>()[4096] = 0; }), Fails("past its shared memory"));
  EXPECT_THAT(run([] { CopyAsync(Shared<char>() + 8, nullptr, false); }), Fails("misaligned"));
  EXPECT_THAT(run([] { MatrixRows(Shared<char>() + threadIdx.x % 32 * 128); }), Fails("conflict"));
  EXPECT_THAT([] { RunGrid(1, 32, 100 << 10, [] {}); }, Fails("limits"));
}

}  // namespace
}  // namespace cohort::kernels::cuda
