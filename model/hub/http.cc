#include "model/hub/http.h"

#include <curl/curl.h>

#include <array>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/base/version.h"

namespace cohort::hub {
namespace {

constexpr int kMaxRedirects = 8;

// One request and its response, without following a redirect.
class Exchange {
 public:
  Exchange(const Settings& settings, const Request& request)
      : settings_(settings), request_(request) {}

  absl::StatusOr<Response> Run(const std::string& url, bool with_token) {
    CURL* const curl = curl_.get();
    curl_slist* headers = curl_slist_append(nullptr, "Accept-Encoding: identity");
    const absl::Cleanup free_headers = [&] { curl_slist_free_all(headers); };
    if (with_token && !settings_.token.empty()) {
      headers = curl_slist_append(headers, ("Authorization: Bearer " + settings_.token).c_str());
    }
    if (request_.from_byte > 0) {
      curl_easy_setopt(curl, CURLOPT_RANGE, absl::StrCat(request_.from_byte, "-").c_str());
    }
    if (!settings_.certificates.empty()) {
      curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.certificates.c_str());
    }
    const long seconds = absl::ToInt64Seconds(request_.timeout);
    std::array<char, CURL_ERROR_SIZE> error{};
    curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, url.starts_with("https:") ? "https" : "http");
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, absl::StrCat("cohort/", AbslView(Version())).c_str());
    curl_easy_setopt(curl, CURLOPT_NOBODY, request_.head ? 1L : 0L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 100L);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error.data());
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, OnHeader);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, OnProgress);
    for (const CURLoption data : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA}) {
      curl_easy_setopt(curl, data, this);
    }
    const CURLcode result = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
    RETURN_IF_ERROR(status_);
    if (result != CURLE_OK && !body_refused_) {
      return Fault("no answer from ", settings_.endpoint, ": ",
                   error[0] != '\0' ? error.data() : curl_easy_strerror(result));
    }
    response_.code = Code();
    return response_;
  }

  // Empty unless the response was a redirect.
  std::string Destination() const {
    const char* url = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &url);
    return url == nullptr ? "" : url;
  }

 private:
  int Code() const {
    long code = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return static_cast<int>(code);
  }

  static size_t OnHeader(char* data, size_t, size_t size, void* self) {
    auto& headers = static_cast<Exchange*>(self)->response_.headers;
    const absl::string_view line(data, size);
    if (absl::StartsWith(line, "HTTP/")) headers.clear();  // Those before were a proxy's.
    if (const size_t colon = line.find(':');
        colon != absl::string_view::npos && headers.size() < 256) {
      headers[absl::AsciiStrToLower(line.substr(0, colon))] =
          std::string(absl::StripAsciiWhitespace(line.substr(colon + 1)));
    }
    return size;
  }

  static size_t OnBody(char* data, size_t, size_t size, void* pointer) {
    Exchange& self = *static_cast<Exchange*>(pointer);
    if (const int code = self.Code(); code / 100 == 2) {
      self.status_ = self.request_.receive(code, {data, size});
    } else {
      self.body_refused_ = (self.skipped_bytes_ += size) > 1 << 20;
    }
    return self.status_.ok() && !self.body_refused_ ? size : 0;
  }

  static int OnProgress(void* pointer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    Exchange& self = *static_cast<Exchange*>(pointer);
    if (!self.request_.cancelled()) return 0;
    self.status_ = absl::CancelledError("the download was cancelled");
    return 1;
  }

  const Settings& settings_;
  const Request& request_;
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  Response response_;
  absl::Status status_;
  size_t skipped_bytes_ = 0;  // Of an error page, which must end too.
  bool body_refused_ = false;
};

// The scheme, host and port.
std::string Origin(const std::string& url) {
  return url.substr(0, url.find('/', url.find("//") + 2));
}

}  // namespace

std::string Response::Header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<absl::Duration> Response::RequestedWait() const {
  uint32_t seconds = 0;
  const std::string retry_after = Header("retry-after");
  if (absl::SimpleAtoi(retry_after, &seconds)) return absl::Seconds(seconds);
  if (const time_t until = curl_getdate(retry_after.c_str(), nullptr); until >= 0) {
    return std::max(absl::FromTimeT(until) - absl::Now(), absl::ZeroDuration());
  }
  // As in "api";r=0;t=55, where t is the time until the limit resets.
  const std::string limit = Header("ratelimit");
  for (absl::string_view field : absl::StrSplit(limit, absl::ByAnyChar(";, "))) {
    if (absl::ConsumePrefix(&field, "t=") && absl::SimpleAtoi(field, &seconds)) {
      return absl::Seconds(seconds);
    }
  }
  return std::nullopt;
}

absl::StatusOr<Response> Send(const Settings& settings, const Request& request) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) return Fault("libcurl cannot start: ", curl_easy_strerror(started));
  std::string url = settings.endpoint + request.path;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    Exchange exchange(settings, request);
    ASSIGN_OR_RETURN(Response response,
                     exchange.Run(url, Origin(url) == Origin(settings.endpoint)));
    url = exchange.Destination();
    if (url.empty() || (request.head && response.headers.contains("x-linked-size")))
      return response;
  }
  return Fault(settings.endpoint, " redirects without end");
}

std::string Escape(absl::string_view text, absl::string_view keep) {
  std::string escaped;
  for (const char c : text) {
    if (absl::ascii_isalnum(c) || absl::StrContains("-._~", c) || absl::StrContains(keep, c)) {
      escaped += c;
    } else {
      absl::StrAppendFormat(&escaped, "%%%02X", static_cast<unsigned char>(c));
    }
  }
  return escaped;
}

}  // namespace cohort::hub
