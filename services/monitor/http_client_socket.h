#pragma once

#include <string>

namespace cohort {

// The connection of a request under way, which the HTTP library does not show. It stays the
// library's, and is open until the reply has been written.
class HttpClientSocket {
 public:
  static HttpClientSocket Find(int local_port, const std::string& remote_host, int remote_port);

  bool HasLeft() const;
  // Drops what the client still sends, for a few seconds at most. Closing with bytes unread resets
  // the connection, and a client that is still sending then never sees its reply.
  void Drain() const;

 private:
  int descriptor_ = -1;
};

}  // namespace cohort
