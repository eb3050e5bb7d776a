#include <grpcpp/channel.h>

#include <cstdlib>

#include "cohort/v1/job_service.grpc.pb.h"
#include "runtime/rpc/channel.h"
#include "runtime/rpc/server.h"
#include "runtime/rpc/transport.h"
#include "tests/support/certificates.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using absl::StatusCode;
using ::testing::HasSubstr;

class Echo final : public v1::JobService::Service {
  grpc::Status GetJob(grpc::ServerContext*, const v1::GetJobRequest* request,
                      v1::Job* job) override {
    job->set_id(request->id());
    return grpc::Status::OK;
  }
  grpc::Status CancelJob(grpc::ServerContext*, const v1::CancelJobRequest* request,
                         v1::Job*) override {
    return ToGrpc(InputError(request->id()));
  }
};

class RpcTest : public ::testing::Test {
 protected:
  void Serve(const ServerAccess& access) {
    auto started = RpcServer::Start("127.0.0.1:0", access, {&echo_});
    ASSERT_OK(started);
    server_ = *std::move(started);
  }

  v1::JobService::Stub Connect(const ClientAccess& access) {
    return {MakeChannel(absl::StrCat("localhost:", server_->port()), access).value()};
  }

  StatusCode Call(const ClientAccess& access, const std::string& text = "hello") {
    grpc::ClientContext context;
    v1::GetJobRequest request;
    request.set_id(text);
    v1::Job job;
    const absl::Status status = FromGrpc(Connect(access).GetJob(&context, request, &job));
    EXPECT_TRUE(!status.ok() || job.id() == text);
    return status.code();
  }

  fs::path Pem(const std::string& name) {
    fs::path file = scratch_.path() / (name + ".pem");
    if (!IsFile(file)) MakeCertificate(scratch_.path(), name);
    return file;
  }
  fs::path Key(const std::string& name) { return Pem(name).replace_extension(".key"); }

  Scratch scratch_;
  Echo echo_;
  std::unique_ptr<RpcServer> server_;
};

TEST(AddressTest, ReadsHostsAndPorts) {
  EXPECT_EQ(Address::Parse("node-1.cluster:7000")->ToString(), "node-1.cluster:7000");
  EXPECT_EQ(Address::Parse("[::1]:0")->host, "::1");
  EXPECT_EQ(Address::Parse("[::1]:0")->ToString(), "[::1]:0");
  for (const char* text : {"", "7000", ":7000", "a:", "a:-1", "a:65536", "a:1x", "::1:80",
                           "http://a:80", "unix:/tmp/a", "a b:1"}) {
    EXPECT_THAT(Address::Parse(text), IsInputError("HOST:PORT")) << text;
  }
}

TEST(AddressTest, OnlyLiteralLoopbackAddressesCount) {
  for (const char* text : {"127.0.0.1:1", "127.8.9.1:1", "[::1]:1", "LocalHost:1"}) {
    EXPECT_TRUE(Address::Parse(text)->IsLoopback()) << text;
  }
  for (const char* text : {"0.0.0.0:1", "[::]:1", "127.0.0.1.example:1", "localhost.example:1"}) {
    EXPECT_FALSE(Address::Parse(text)->IsLoopback()) << text;
  }
}

TEST_F(RpcTest, ListeningBeyondLoopbackNeedsTlsAndAuthentication) {
  const Address everywhere = {"0.0.0.0", 7000};
  ServerAccess access;
  EXPECT_THAT(access.Check(everywhere), IsInputError("--insecure"));
  EXPECT_THAT(ServerAccess{.token = "t"}.Check(everywhere), IsInputError("needs TLS"));
  EXPECT_OK(ServerAccess{.insecure = true}.Check(everywhere));
  access = {.tls_cert = Pem("a"), .tls_key = Key("a")};
  EXPECT_THAT(access.Check(everywhere), IsInputError("--token-file"));
  access.token = "t";
  EXPECT_OK(access.Check(everywhere));
  access.tls_key = Key("b");
  EXPECT_THAT(access.Check(everywhere), IsInputError("is not the unencrypted PEM key"));
}

TEST(ClientAccessTest, KeepsTheTokenOffAnOpenNetwork) {
  const Address remote = {"learner.example", 7000};
  EXPECT_THAT(ClientAccess{.token = "t"}.Check(remote), IsInputError("unencrypted"));
  EXPECT_OK(ClientAccess{.token = "t", .insecure = true}.Check(remote));
  EXPECT_OK(ClientAccess{.tls = true, .token = "t"}.Check(remote));
}

TEST_F(RpcTest, ReadsATokenAsEditorsSaveIt) {
  EXPECT_EQ(ReadToken(scratch_.Write("t", "\xEF\xBB\xBFsecret\r\n")).value(), "secret");
  EXPECT_THAT(ReadToken(scratch_.Write("t", "\n")), IsInputError("holds no token"));
  EXPECT_THAT(ReadToken(scratch_.Write("t", "a\nb")), IsInputError("one word"));
}

TEST_F(RpcTest, TheTokenIsCheckedWithoutTlsToo) {
  Serve({.token = "secret"});
  EXPECT_EQ(Call({.token = "secret"}), StatusCode::kOk);
  EXPECT_EQ(Call({.token = "secre"}), StatusCode::kUnauthenticated);
  EXPECT_EQ(Call({}), StatusCode::kUnauthenticated);
}

TEST_F(RpcTest, TlsChecksTheServerAndTheToken) {
  Serve({.tls_cert = Pem("a"), .tls_key = Key("a"), .token = "secret"});
  ClientAccess client = {.tls = true, .tls_ca = Pem("a"), .token = "secret"};
  EXPECT_EQ(Call(client), StatusCode::kOk);
  EXPECT_EQ(Call({.tls = true, .tls_ca = Pem("a")}), StatusCode::kUnauthenticated);
  EXPECT_EQ(Call({.tls = true, .tls_ca = Pem("b"), .token = "secret"}), StatusCode::kUnavailable);
  EXPECT_EQ(Call({.token = "secret"}), StatusCode::kUnavailable);
  client.tls_server_name = "other";
  EXPECT_EQ(Call(client), StatusCode::kUnavailable);
}

TEST_F(RpcTest, AClientNeedsACertificateOfTheAuthority) {
  Serve({.tls_cert = Pem("a"), .tls_key = Key("a"), .tls_client_ca = Pem("b")});
  const auto as = [&](const std::string& name) {
    return ClientAccess{
        .tls = true, .tls_ca = Pem("a"), .tls_cert = Pem(name), .tls_key = Key(name)};
  };
  EXPECT_EQ(Call(as("b")), StatusCode::kOk);
  EXPECT_EQ(Call(as("c")), StatusCode::kUnavailable);
  EXPECT_EQ(Call({.tls = true, .tls_ca = Pem("a")}), StatusCode::kUnavailable);
}

TEST_F(RpcTest, APortInUseIsAnError) {
  Serve({});
  Echo second;
  const auto clash = RpcServer::Start(absl::StrCat("localhost:", server_->port()), {}, {&second});
  EXPECT_THAT(std::string(clash.status().message()), HasSubstr("the port is in use"));
}

TEST_F(RpcTest, CarriesBigMessages) {
  Serve({});
  EXPECT_EQ(Call({}, std::string(20 << 20, 'x')), StatusCode::kOk);
}

TEST_F(RpcTest, IgnoresProxyVariables) {
  Serve({});
  // The server is no proxy, so a call that went through it would fail.
  setenv("grpc_proxy", absl::StrCat("http://127.0.0.1:", server_->port()).c_str(), 1);
  setenv("no_grpc_proxy", "nothing.example", 1);
  EXPECT_EQ(Call({}), StatusCode::kOk);
  unsetenv("grpc_proxy");
  unsetenv("no_grpc_proxy");
}

TEST_F(RpcTest, ALongErrorKeepsItsCodeAndBothEnds) {
  Serve({});
  grpc::ClientContext context;
  v1::CancelJobRequest request;
  request.set_id("start" + std::string(50'000, '%') + "end");
  v1::Job job;
  const absl::Status status = FromGrpc(Connect({}).CancelJob(&context, request, &job));
  EXPECT_THAT(status, IsInputError("start%"));
  EXPECT_THAT(status, IsInputError("%end"));
}

}  // namespace
}  // namespace cohort
