#include <ATen/ops/full.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "absl/time/clock.h"
#include "cli/doctor/probes.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/base/subprocess.h"
#include "runtime/comm/addresses.h"
#include "runtime/comm/gathering.h"
#include "runtime/device/device.h"
#include "runtime/rpc/access.h"

// The doctors and their ranks talk through one store:
//   doctor/I   what doctor I brings, as a MachineReadings
//   device/R   the device of rank R
//   timed/R    rank R has left its last collective
//   result/R   the CollectiveReading of rank R
//   done/I     doctor I needs the store no more
namespace cohort {
namespace {

constexpr int64_t kGpuBytes = int64_t{1} << 27;  // About a large model's adapter.
constexpr int64_t kCpuBytes = int64_t{1} << 23;
constexpr int kRepeats = 5;
// How a doctor tells its ranks the way to the store.
constexpr const char* kTicketVariable = "COHORT_DOCTOR_TICKET";

std::string Key(const char* kind, int number) { return absl::StrCat(kind, "/", number); }

absl::Status TimeOnDevice(Collective& ranks, const RankEnvironment& place, c10::Device device,
                          v1::CollectiveReading& reading) {
  const at::TensorOptions options = at::TensorOptions(device).dtype(at::kFloat);
  const at::Tensor values = at::full({reading.bytes() / 4}, 0, options);
  const at::Tensor token = at::full({1}, 0, options);
  const auto time = [&](const char* name, absl::Status (Collective::*call)(const at::Tensor&),
                        double expected) -> absl::StatusOr<double> {
    RETURN_IF_ERROR((ranks.*call)(values.fill_(place.rank + 1)));
    if (!values.eq(expected).all().item<bool>()) return Fault("the ", name, " gave wrong values");
    values.zero_();
    // A sum ends on no rank before it starts on all.
    RETURN_IF_ERROR(ranks.Sum(token));
    Synchronize(device);
    const absl::Time start = absl::Now();
    for (int i = 0; i < kRepeats; ++i) RETURN_IF_ERROR((ranks.*call)(values));
    RETURN_IF_ERROR(ranks.Sum(token));
    Synchronize(device);
    return absl::ToDoubleSeconds(absl::Now() - start) / kRepeats;
  };
  const double size = place.world_size;
  ASSIGN_OR_RETURN(const double sum, time("all-reduce", &Collective::Sum, size * (size + 1) / 2));
  reading.set_all_reduce_seconds(sum);
  ASSIGN_OR_RETURN(const double spread, time("broadcast", &Collective::BroadcastFromFirst, 1));
  reading.set_broadcast_seconds(spread);
  return absl::OkStatus();
}

// This doctor's part of all the ranks.
struct Share {
  int first_rank = 0;
  std::vector<std::string> devices;
};

// Also fills in the reading's backend, ranks and nodes.
absl::StatusOr<Share> Agree(const Rendezvous& store, const v1::MachineReadings& machine,
                            const RankEnvironment& place, v1::CollectiveReading& reading) {
  RETURN_IF_ERROR(store.Set(Key("doctor", place.rank), machine.SerializeAsString()));
  std::vector<int> counts;
  std::set<std::string> hosts;
  for (int i = 0; i < place.world_size; ++i) {
    const absl::StatusOr<std::string> bytes = store.Get(Key("doctor", i));
    v1::MachineReadings other;
    if (!bytes.ok() || !other.ParseFromString(*bytes)) {
      return Fault("rank ", i, " of ", place.world_size, " did not join in time");
    }
    counts.push_back(MeasurableGpus(other).size());
    hosts.insert(other.host().name());
  }
  const bool nccl = std::ranges::min(counts) > 0;
  reading.set_backend(nccl ? "nccl" : "gloo");
  reading.set_nodes(hosts.size());
  Share share;
  for (int i = 0; i < place.world_size; ++i) {
    if (i == place.rank) share.first_rank = reading.ranks();
    reading.set_ranks(reading.ranks() + (nccl ? counts[i] : 1));
  }
  if (!nccl) return Share{share.first_rank, {"cpu"}};
  for (const int i : MeasurableGpus(machine)) share.devices.push_back(absl::StrCat("cuda:", i));
  return share;
}

absl::Status RunRanks(const Rendezvous& store, const Share& share, const RankEnvironment& place,
                      const std::vector<std::string>& command, absl::Duration timeout,
                      v1::CollectiveReading& reading) {
  std::vector<std::unique_ptr<Subprocess>> children;
  int rank = share.first_rank;
  for (const std::string& device : share.devices) {
    RETURN_IF_ERROR(store.Set(Key("device", rank), device));
    ASSIGN_OR_RETURN(children.emplace_back(),
                     Subprocess::Start({
                         .arguments = command,
                         .environment = {{"RANK", absl::StrCat(rank++)},
                                         {"WORLD_SIZE", absl::StrCat(reading.ranks())},
                                         {"MASTER_ADDR", place.master_address},
                                         {kTicketVariable, store.ticket()}},
                         .stdout_fd = STDERR_FILENO,  // NCCL_DEBUG writes to standard output.
                     }));
  }
  const absl::Time deadline = absl::Now() + timeout;
  rank = share.first_rank;
  for (const auto& child : children) {
    const std::optional<int> code =
        child->Wait(std::max(deadline - absl::Now(), absl::ZeroDuration()));
    if (!code) return Fault("rank ", rank, " did not finish in ", absl::FormatDuration(timeout));
    if (*code != 0) return Fault("rank ", rank, " ended with code ", *code);
    ASSIGN_OR_RETURN(const std::string result, store.Get(Key("result", rank)));
    reading.MergeFromString(result);
    if (!reading.error().empty()) return Fault("rank ", rank, ": ", reading.error());
    ++rank;
  }
  return absl::OkStatus();
}

absl::Status Coordinate(const v1::MachineReadings& machine, const RankEnvironment& place,
                        const std::vector<std::string>& command, absl::Duration timeout,
                        v1::CollectiveReading& reading) {
  // Without a token, a stranger could learn or spoil no more than these readings.
  ASSIGN_OR_RETURN(const std::string secret, ReadToken({}));
  ASSIGN_OR_RETURN(const Gathering gathering,
                   Gathering::Attend(place, place.master_address, secret, timeout));
  const Rendezvous& store = gathering.rendezvous;
  ASSIGN_OR_RETURN(const Share share, Agree(store, machine, place, reading));
  absl::Status result = RunRanks(store, share, place, command, timeout, reading);
  store.Set(Key("done", place.rank), "1").IgnoreError();
  for (int i = 1; place.rank == 0 && i < place.world_size && store.Get(Key("done", i)).ok();) ++i;
  return result;
}

}  // namespace

v1::CollectiveReading TimeCollectives(const v1::MachineReadings& machine,
                                      const RankEnvironment& place,
                                      const std::vector<std::string>& rank_command,
                                      absl::Duration timeout) {
  v1::CollectiveReading reading;
  const bool alone = place.world_size == 1;
  if (alone && MeasurableGpus(machine).size() < 2) return reading;
  const absl::Status status = Coordinate(machine, alone ? RankEnvironment{.master_port = 0} : place,
                                         rank_command, timeout, reading);
  if (!status.ok()) {
    reading.clear_all_reduce_seconds();
    reading.clear_broadcast_seconds();
    reading.set_error(std::string(status.message()));
  }
  return reading;
}

absl::Status TimeCollectiveRank(const RankEnvironment& place, absl::Duration timeout) {
  ASSIGN_OR_RETURN(const Rendezvous store,
                   Rendezvous::Join(EnvironmentVariable({kTicketVariable}), timeout));
  v1::CollectiveReading reading;
  const absl::Status status = Catching([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::string name, store.Get(Key("device", place.rank)));
    ASSIGN_OR_RETURN(const c10::Device device, ChooseDevice(name));
    ASSIGN_OR_RETURN(const std::string host, LocalAddressToward(place.master_address));
    ASSIGN_OR_RETURN(const auto ranks, Collective::Create(store, {place.rank, place.world_size,
                                                                  device, host, timeout}));
    reading.set_bytes(device.is_cuda() ? kGpuBytes : kCpuBytes);
    RETURN_IF_ERROR(TimeOnDevice(*ranks, place, device, reading));
    // Leaving closes connections on which a slower rank may still be receiving.
    RETURN_IF_ERROR(store.Set(Key("timed", place.rank), "1"));
    for (int i = 0; i < place.world_size; ++i) RETURN_IF_ERROR(store.Get(Key("timed", i)).status());
    return absl::OkStatus();
  });
  reading.set_error(std::string(status.message()));
  return store.Set(Key("result", place.rank), reading.SerializeAsString());
}

}  // namespace cohort
