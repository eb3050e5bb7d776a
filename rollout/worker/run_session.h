#pragma once

#include <atomic>
#include <future>

#include "rollout/worker/rollout_run.h"
#include "rollout/worker/shared_loop.h"
#include "rollout/worker/worker.h"
#include "runtime/comm/adapter_link.h"

namespace cohort {

// Obeys the leader's messages about one run, in order. It has a thread of its own, because loading
// a model or reaching a reward server must hold up neither the heartbeats nor the other runs.
class RunSession final : public WorkerRun {
 public:
  // What a connection's sessions share. It must outlive them.
  struct Context {
    const WorkerOptions& options;
    JobDevice& device;
    SharedLoop& loop;
    const std::function<bool()>& stop_requested;
    std::function<void(v1::WorkerMessage)> send;
    // Closes the stream. With a fault of the device, the worker then ends.
    std::function<void(const absl::Status&)> close;
    absl::Mutex nccl;  // Links over NCCL take turns.
    // Runs load in the order that the leader names them.
    std::shared_future<void> last_load;
  };

  RunSession(uint64_t id, v1::StartRollout start, Context& context);
  ~RunSession() override;

  void Obey(v1::LeaderMessage message) override;
  void End(bool orderly) override;

  bool loading() const override { return loading_; }
  bool is_over() const override { return is_over_; }

 private:
  absl::Status Load(const v1::StartRollout& start, std::optional<ShardLine>& line);
  absl::Status Begin(const v1::StartRollout& start, std::optional<ShardLine> line);
  absl::StatusOr<ShardLine> MeetShards(const v1::StartRollout& start,
                                       const std::function<bool()>& cancelled);
  absl::StatusOr<std::string> OwnHost() const;
  absl::StatusOr<at::Tensor> FetchAdapter(const v1::AdapterNotice& notice);
  absl::Status ReceiveAdapter(const v1::AdapterNotice& notice);
  // Ends the run if `work` fails.
  bool Try(const std::function<absl::Status()>& work);
  void Retire();
  void TearDown(bool orderly);
  void Send(v1::WorkerMessage message);
  void Fail(const absl::Status& status);

  const uint64_t id_;
  Context& context_;
  const WorkerOptions& options_;
  const bool sharded_;
  std::atomic<bool> loading_ = true, ended_ = false, is_over_ = false;
  // These belong to the thread.
  JobDevice::Loaded loaded_;
  std::shared_ptr<DecodeLoop> loop_;
  std::unique_ptr<RolloutRun> run_;
  std::unique_ptr<AdapterLink> link_;
  ThreadPool thread_{1};
};

}  // namespace cohort
