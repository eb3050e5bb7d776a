#include "cli/bench/profile.h"

#include "tests/support/testing.h"

namespace cohort {
namespace {

TEST(Profile, ActivitiesThatRunAtOnceShareTheTime) {
  constexpr int64_t kSecond = 1'000'000'000;
  const Activity activities[] = {{0, 0, 4 * kSecond},
                                 {1, 2 * kSecond, 5 * kSecond},
                                 {1, 7 * kSecond, 8 * kSecond},
                                 {2, 3 * kSecond, 3 * kSecond}};
  ProfileEntry entries[3];
  ShareTime(activities, entries);
  EXPECT_NEAR(entries[0].seconds, 2 + 1, 1e-9);
  EXPECT_NEAR(entries[1].seconds, 1 + 1 + 1, 1e-9);
  EXPECT_NEAR(entries[2].seconds, 0, 1e-9);
  EXPECT_EQ(entries[1].calls, 2);
}

TEST(Profile, AKernelIsNamedWithoutItsNamespacesAndParameters) {
  EXPECT_EQ(PlainKernelName("_ZN6cohort12_GLOBAL__N_16KernelILi128EEEvNS_4CallEPFviE"),
            "Kernel<128>");
  EXPECT_EQ(PlainKernelName("aten::mm"), "aten::mm");
  EXPECT_EQ(PlainKernelName("nvjet_tst_128x256_64x4"), "nvjet_tst_128x256_64x4");
}

}  // namespace
}  // namespace cohort
