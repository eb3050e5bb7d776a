#include <curl/curl.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "rewards/columns.h"
#include "rewards/remote/endpoint.h"
#include "runtime/base/host.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr size_t kMaxReplyBytes = 16 << 20;

template <auto Free>
struct Deleter {
  void operator()(auto* pointer) const { Free(pointer); }
};

// A multi handle keeps its connections open between calls.
using Connection = std::unique_ptr<CURLM, Deleter<curl_multi_cleanup>>;

size_t Append(char* bytes, size_t, size_t size, void* reply) {
  std::string& text = *static_cast<std::string*>(reply);
  if (text.size() + size > kMaxReplyBytes) return 0;
  text.append(bytes, size);
  return size;
}

// The environment's hosts that bypass its proxy, and this machine.
std::string DirectHosts() {
  const std::string hosts = EnvironmentVariable({"no_proxy", "NO_PROXY"});
  return hosts == "*" ? hosts : "localhost,127.0.0.1,::1," + hosts;
}

double AsNumber(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  return value.is_number() ? value.get<double>() : NAN;
}

// A log is one number, or one for each completion.
double Mean(const Json& log) {
  if (!log.is_array()) return AsNumber(log);
  double sum = 0;
  int count = 0;
  for (const Json& value : log) {
    if (value.is_null()) continue;
    sum += AsNumber(value);
    ++count;
  }
  return count > 0 ? sum / count : NAN;
}

absl::StatusOr<v1::RewardOutcome> ParseReply(absl::string_view text) {
  // As text, a NaN spoils only its own score.
  const absl::StatusOr<Json> reply = ParsePythonScores(text);
  if (!reply.ok() || !reply->contains("rewards")) {
    return absl::InternalError("the reply is no JSON object with the key \"rewards\"");
  }
  v1::RewardOutcome outcome;
  for (const Json& value : (*reply)["rewards"]) {
    v1::RewardScore& score = *outcome.add_scores();
    if (!value.is_null()) score.set_value(AsNumber(value));
  }
  if (const auto logs = reply->find("extra_logs"); logs != reply->end() && logs->is_object()) {
    for (const auto& log : logs->items())
      (*outcome.mutable_metrics())[log.key()] = Mean(log.value());
  }
  return outcome;
}

// The body stays out of the message, since servers echo the request in it.
absl::Status Classify(long code) {
  const std::string message = absl::StrCat("HTTP status ", code);
  if (code / 100 == 2) return absl::OkStatus();
  if (code == 401 || code == 403) {
    return absl::FailedPreconditionError(message + "; check the token that token_env names");
  }
  if (code == 404 || code == 405 || code == 501 || code / 100 == 3) {
    return absl::FailedPreconditionError(message + "; check the URL");
  }
  if (code == 408 || code == 429 || (code >= 502 && code <= 504)) return Fault(message);
  return code / 100 == 4 ? InputError(message) : absl::InternalError(message);
}

class HttpEndpoint : public Endpoint {
 public:
  HttpEndpoint(const v1::RewardSpec& spec, std::string url) : spec_(spec), url_(std::move(url)) {
    static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
    COHORT_CHECK(initialized == CURLE_OK);
    std::vector<std::string> lines = {"Content-Type: application/json", "Expect:"};
    if (spec.has_token()) lines.push_back("Authorization: Bearer " + spec.token());
    for (const std::string& line : lines) {
      headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
    }
  }

  absl::StatusOr<v1::RewardOutcome> Call(const RewardGroup& group,
                                         absl::Duration timeout) override {
    ASSIGN_OR_RETURN(const std::string body, RequestBody(group));
    Connection connection = Borrow();
    const absl::StatusOr<std::string> reply = Post(connection.get(), body, timeout);
    {
      absl::MutexLock lock(&mutex_);
      idle_.push_back(std::move(connection));
    }
    if (!reply.ok()) return reply.status();
    return ParseReply(*reply);
  }

  void Cancel() override { cancelled_ = true; }

 private:
  absl::StatusOr<std::string> RequestBody(const RewardGroup& group) const {
    const v1::Prompt& prompt = *group.prompt;
    const absl::StatusOr<Json> label =
        ReadColumn(prompt, spec_.has_column() ? spec_.column() : "answer");
    if (!label.ok() && spec_.has_column() && !group.completions.empty()) return label.status();
    Json body = {{"query", Json::array()}, {"prompts", Json::array()}, {"labels", Json::array()}};
    for (const ScoredText& completion : group.completions) {
      body["query"].push_back(prompt.text() + completion.text);
      body["prompts"].push_back(prompt.text());
      body["labels"].push_back(label.ok() ? *label : Json(""));
    }
    return DumpJson(body);
  }

  Connection Borrow() {
    absl::MutexLock lock(&mutex_);
    if (idle_.empty()) return Connection(curl_multi_init());
    Connection connection = std::move(idle_.back());
    idle_.pop_back();
    return connection;
  }

  absl::StatusOr<std::string> Post(CURLM* connection, const std::string& body,
                                   absl::Duration timeout) const {
    const std::unique_ptr<CURL, Deleter<curl_easy_cleanup>> owner(curl_easy_init());
    CURL* const call = owner.get();
    std::string reply;
    curl_easy_setopt(call, CURLOPT_URL, url_.c_str());
    curl_easy_setopt(call, CURLOPT_HTTPHEADER, headers_.get());
    curl_easy_setopt(call, CURLOPT_POSTFIELDS, body.data());
    curl_easy_setopt(call, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
    curl_easy_setopt(call, CURLOPT_TIMEOUT_MS,
                     std::max<long>(1, absl::ToInt64Milliseconds(timeout)));
    curl_easy_setopt(call, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(call, CURLOPT_NOPROXY, direct_hosts_.c_str());
    curl_easy_setopt(call, CURLOPT_WRITEFUNCTION, Append);
    curl_easy_setopt(call, CURLOPT_WRITEDATA, &reply);
    if (const char* roots = std::getenv("SSL_CERT_FILE"))
      curl_easy_setopt(call, CURLOPT_CAINFO, roots);

    curl_multi_add_handle(connection, call);
    int running = 1;
    while (curl_multi_perform(connection, &running) == CURLM_OK && running > 0 && !cancelled_) {
      curl_multi_poll(connection, nullptr, 0, /*timeout_ms=*/50, nullptr);
    }
    int unread = 0;
    const CURLMsg* const ending = curl_multi_info_read(connection, &unread);
    const CURLcode result = ending != nullptr ? ending->data.result : CURLE_ABORTED_BY_CALLBACK;
    curl_multi_remove_handle(connection, call);

    if (result == CURLE_OPERATION_TIMEDOUT) {
      return absl::DeadlineExceededError("no answer within " + absl::FormatDuration(timeout));
    }
    if (result == CURLE_WRITE_ERROR) return absl::InternalError("the reply is over 16 MiB");
    if (result != CURLE_OK) return Fault(curl_easy_strerror(result));
    long code = 0;
    curl_easy_getinfo(call, CURLINFO_RESPONSE_CODE, &code);
    RETURN_IF_ERROR(Classify(code));
    return reply;
  }

  const v1::RewardSpec spec_;
  const std::string url_;
  const std::string direct_hosts_ = DirectHosts();
  std::unique_ptr<curl_slist, Deleter<curl_slist_free_all>> headers_;
  std::atomic<bool> cancelled_ = false;
  absl::Mutex mutex_;
  std::vector<Connection> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Endpoint> MakeHttpEndpoint(const v1::RewardSpec& spec, const std::string& url) {
  return std::make_unique<HttpEndpoint>(spec, url);
}

}  // namespace cohort
