#include "runtime/comm/guarded_store.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "absl/time/clock.h"
#include "cohort/v1/meeting.grpc.pb.h"
#include "runtime/base/status.h"
#include "runtime/rpc/channel.h"
#include "runtime/rpc/server.h"
#include "runtime/rpc/transport.h"

namespace cohort {
namespace {

using StoreBytes = std::vector<uint8_t>;
using v1::MeetingRequest;

class ServedStore : public c10d::HashStore, public v1::MeetingService::Service {
 public:
  grpc::Status Call(grpc::ServerContext*, const MeetingRequest* request,
                    v1::MeetingReply* reply) override {
    return ToGrpc(Catching([&] {
      const std::string& key = request->key();
      switch (request->verb()) {
        case MeetingRequest::SET:
          set(key, StoreBytes(request->value().begin(), request->value().end()));
          break;
        case MeetingRequest::GET:
          if (check({key})) reply->set_value(get_to_str(key));
          break;
        case MeetingRequest::ADD:
          reply->set_number(add(key, request->number()));
          break;
        case MeetingRequest::DELETE:
          reply->set_number(deleteKey(key) ? 1 : 0);
          break;
        default:
          reply->set_number(getNumKeys());
      }
      return absl::OkStatus();
    }));
  }

  std::unique_ptr<RpcServer> server;
};

class JoinedStore : public c10d::Store {
 public:
  JoinedStore(const std::shared_ptr<grpc::Channel>& channel, std::chrono::milliseconds timeout)
      : Store(timeout), channel_(channel), stub_(v1::MeetingService::NewStub(channel)) {}

  c10::intrusive_ptr<Store> clone() override {
    return c10::make_intrusive<JoinedStore>(channel_, timeout_);
  }
  void set(const std::string& key, const StoreBytes& value) override {
    Call(MeetingRequest::SET, key, value);
  }
  StoreBytes get(const std::string& key) override { return Await(key, timeout_); }
  int64_t add(const std::string& key, int64_t value) override {
    return Call(MeetingRequest::ADD, key, {}, value).number();
  }
  bool deleteKey(const std::string& key) override {
    return Call(MeetingRequest::DELETE, key).number() != 0;
  }
  bool check(const std::vector<std::string>& keys) override {
    return std::ranges::all_of(
        keys, [&](const std::string& key) { return Call(MeetingRequest::GET, key).has_value(); });
  }
  int64_t getNumKeys() override { return Call(MeetingRequest::COUNT, "").number(); }
  void wait(const std::vector<std::string>& keys) override { wait(keys, timeout_); }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override {
    for (const std::string& key : keys) Await(key, timeout);
  }

 private:
  v1::MeetingReply Call(MeetingRequest::Verb verb, const std::string& key,
                        const StoreBytes& value = {}, int64_t number = 0) {
    MeetingRequest request;
    request.set_verb(verb);
    request.set_key(key);
    request.set_value(std::string(value.begin(), value.end()));
    request.set_number(number);
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + timeout_);
    v1::MeetingReply reply;
    const grpc::Status status = stub_->Call(&context, request, &reply);
    if (!status.ok())
      throw std::runtime_error("the meeting point does not answer: " + status.error_message());
    return reply;
  }

  StoreBytes Await(const std::string& key, std::chrono::milliseconds timeout) {
    const absl::Duration patience = absl::FromChrono(timeout == kNoTimeout ? timeout_ : timeout);
    for (const absl::Time began = absl::Now();;) {
      const v1::MeetingReply reply = Call(MeetingRequest::GET, key);
      if (reply.has_value()) return {reply.value().begin(), reply.value().end()};
      const absl::Duration waited = absl::Now() - began;
      if (waited > patience)
        throw std::runtime_error("no " + key + " within " + absl::FormatDuration(patience));
      absl::SleepFor(std::clamp(waited / 4, absl::Milliseconds(1), absl::Milliseconds(100)));
    }
  }

  const std::shared_ptr<grpc::Channel> channel_;
  const std::unique_ptr<v1::MeetingService::Stub> stub_;
};

}  // namespace

absl::StatusOr<c10::intrusive_ptr<c10d::Store>> ServeGuardedStore(Address& address,
                                                                  const std::string& token,
                                                                  absl::Duration timeout) {
  const auto store = c10::make_intrusive<ServedStore>();
  store->setTimeout(absl::ToChronoMilliseconds(timeout));
  ASSIGN_OR_RETURN(
      store->server,
      RpcServer::Start(address.ToString(), {.token = token, .insecure = true}, {store.get()}));
  address = store->server->address();
  return c10::intrusive_ptr<c10d::Store>(store);
}

absl::StatusOr<c10::intrusive_ptr<c10d::Store>> JoinGuardedStore(const std::string& address,
                                                                 const std::string& token,
                                                                 absl::Duration timeout) {
  ASSIGN_OR_RETURN(const auto channel, MakeChannel(address, {.token = token, .insecure = true}));
  return Catching([&]() -> absl::StatusOr<c10::intrusive_ptr<c10d::Store>> {
    const c10::intrusive_ptr<c10d::Store> store =
        c10::make_intrusive<JoinedStore>(channel, absl::ToChronoMilliseconds(timeout));
    store->getNumKeys();  // A wrong address or token fails here, and not inside a collective.
    return store;
  });
}

}  // namespace cohort
