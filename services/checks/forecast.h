#pragma once

#include <string>
#include <vector>

#include "job/placement/choices.h"
#include "services/checks/rules.h"

// What the doctor says of a job on a machine.
namespace cohort {

// A card that only drives a display must not set the pace.
std::vector<v1::GpuReading> TrainingGpus(const v1::MachineReadings& machine);

// The machine's least memory and lowest rates, measured where they were, and otherwise nominal.
// Without a GPU, an H100's.
Card CardOf(const v1::MachineReadings& machine);

struct Forecast {
  struct Row {
    int gpus = 0;
    Split split;
    Prediction time;
  };

  std::string card;
  Lengths lengths;
  // For 1, 2, 4, 8 and 64 GPUs and the machine's own number, where the job fits.
  std::vector<Row> rows;
  std::vector<Choice> choices;  // For the machine's own GPUs.
  std::string decision;
  std::vector<Check> checks;
};

// `plan` is for CardOf(machine).
Forecast ForecastJob(const CostModel& plan, const v1::MachineReadings& machine);

}  // namespace cohort
