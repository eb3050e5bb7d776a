#include "runtime/comm/pair_store.h"

#include <torch/csrc/distributed/c10d/HashStore.hpp>

namespace cohort {
namespace {

// On the wire a key and then its value each have their size before them. Errors are thrown, as
// c10d expects.
class PairStore : public c10d::HashStore {
 public:
  explicit PairStore(Socket connection) : connection_(std::move(connection)) {}

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    Check(connection_.Send(Framed(key) + Framed({value.begin(), value.end()})));
    HashStore::set(key, value);
  }

  std::vector<uint8_t> get(const std::string& key) override {
    wait({key});
    return HashStore::get(key);
  }

  // The connection's timeout applies.
  void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds&) override {
    wait(keys);
  }

  void wait(const std::vector<std::string>& keys) override {
    while (!check(keys)) {
      const std::string key = ReceiveFrame();
      const std::string value = ReceiveFrame();
      HashStore::set(key, {value.begin(), value.end()});
    }
  }

  // Those calls would pass the connection by.
  bool hasExtendedApi() const override { return false; }

 private:
  using Size = uint16_t;

  static void Check(const absl::Status& status) {
    if (!status.ok()) throw std::runtime_error(std::string(status.message()));
  }

  static std::string Framed(const std::string& bytes) {
    const auto size = static_cast<Size>(bytes.size());
    TORCH_CHECK(size == bytes.size(), "a store's entry is too long");
    return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + bytes;
  }

  std::string ReceiveFrame() const {
    Size size = 0;
    Check(connection_.Receive({reinterpret_cast<char*>(&size), sizeof(size)}));
    std::string bytes(size, '\0');
    Check(connection_.Receive(bytes));
    return bytes;
  }

  const Socket connection_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> MakePairStore(Socket connection) {
  return c10::make_intrusive<PairStore>(std::move(connection));
}

}  // namespace cohort
