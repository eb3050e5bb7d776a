#include "kernels/packed_plan.h"

namespace cohort::kernels {

std::shared_ptr<const PackedPlan> PlanPackedAttention(std::span<const Segment> segments,
                                                      at::Device /*device*/) {
  auto plan = std::make_shared<PackedPlan>();
  Segment prefix;
  for (const Segment& segment : segments) {
    TORCH_CHECK(segment.begin == plan->tokens && segment.length > 0,
                "Segments must cover the rows in order, and none may be empty");
    if (segment.prefix_length == 0) prefix = segment;
    TORCH_CHECK(segment.prefix_length == 0 || (segment.prefix_begin == prefix.begin &&
                                               segment.prefix_length == prefix.length),
                "The segment at row ", segment.begin, " does not follow its prefix");
    plan->tokens += segment.length;
  }
  plan->segments.assign(segments.begin(), segments.end());
  return plan;
}

}  // namespace cohort::kernels
