#pragma once

#include "job/device/kernel_check.h"
#include "job/device/winners.h"
#include "job/memory/memory_plan.h"

namespace cohort {

struct KernelContest {
  c10::Device gpu;
  const ModelConfig& model;  // This process's shard of it.
  std::span<const kernels::KernelShapes> shapes;
  const v1::JobSpec& job;
  const v1::RowSizes& rows;
  const MemoryPlan& plan;
};

// Puts the kernels first that are the fastest for the job's usual batch. A contest goes as `kept`
// has it, or as this machine remembers it, and is otherwise timed. Returns how they went.
KernelWinners ChooseFastestKernels(const KernelContest& contest, const KernelWinners& kept,
                                   kernels::Choices& choices);

// Which kernels the job runs, for the log.
std::string DescribeKernels(const KernelContest& contest, const kernels::Choices& choices);

}  // namespace cohort
