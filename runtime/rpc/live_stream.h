#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace cohort {

inline constexpr absl::Duration kHeartbeatInterval = absl::Milliseconds(500);

// A two-way gRPC stream that never blocks a sender, and that is cancelled once the peer falls
// silent. One thread must keep calling Read, and do nothing slow in between.
template <typename In, typename Out>
class LiveStream {
 public:
  // `stream` is a ServerReaderWriter or a ClientReaderWriter, and `context` is its call's.
  template <typename Stream, typename Context>
  LiveStream(Stream* stream, Context* context, absl::Duration timeout,
             std::function<Out()> heartbeat)
      : read_([stream](In* message) { return stream->Read(message); }),
        cancel_([context] { context->TryCancel(); }),
        writer_([this, stream] { Write(stream); }),
        watchdog_(
            [this, timeout, heartbeat = std::move(heartbeat)] { Watch(timeout, heartbeat); }) {}

  ~LiveStream() {
    absl::MutexLock lock(&mutex_);
    closing_ = true;
    // A write to a peer that has stopped reading returns only when the call is cancelled.
    const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return outbox_.empty(); };
    if (!mutex_.AwaitWithTimeout(absl::Condition(&idle), absl::Seconds(1))) cancel_();
  }

  // False once the stream has ended.
  bool Read(In* message) {
    const bool open = read_(message);
    silent_beats_ = 0;
    return open;
  }

  // Thread-safe. The protocol must bound what is queued.
  void Send(Out message) {
    absl::MutexLock lock(&mutex_);
    if (!closing_) outbox_.push_back(std::move(message));
  }

  // Thread-safe. Ends the stream after the messages that are queued, or within a second.
  void Close() { beats_until_cancel_ = 2; }

  bool timed_out() const { return timed_out_; }

 private:
  template <typename Stream>
  void Write(Stream* stream) {
    const auto woken = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return closing_ || !outbox_.empty();
    };
    while (true) {
      mutex_.LockWhen(absl::Condition(&woken));
      const Out* const next = outbox_.empty() ? nullptr : &outbox_.front();
      mutex_.Unlock();
      if (next == nullptr) return;
      stream->Write(*next);  // After a failure, Read returns false too.
      absl::MutexLock lock(&mutex_);
      outbox_.pop_front();
    }
  }

  // Counts beats, not time, so that a process that was itself paused does not blame its peer.
  void Watch(absl::Duration timeout, const std::function<Out()>& heartbeat) {
    while (true) {
      const bool closing =
          mutex_.LockWhenWithTimeout(absl::Condition(&closing_), kHeartbeatInterval);
      const bool idle = outbox_.empty();
      mutex_.Unlock();
      if (closing) return;
      if (++silent_beats_ > timeout / kHeartbeatInterval) timed_out_ = true;
      if (timed_out_ || (beats_until_cancel_ > 0 && --beats_until_cancel_ == 0)) cancel_();
      if (idle) Send(heartbeat());
    }
  }

  const std::function<bool(In*)> read_;
  const std::function<void()> cancel_;
  absl::Mutex mutex_;
  std::deque<Out> outbox_ ABSL_GUARDED_BY(mutex_);  // The front stays while it is written.
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<int> silent_beats_ = 0;
  std::atomic<int> beats_until_cancel_ = 0;
  std::atomic<bool> timed_out_ = false;
  std::jthread writer_;
  std::jthread watchdog_;
};

}  // namespace cohort
