#pragma once

#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "runtime/base/json.h"

namespace cohort {

// Thrown while a config file is read. The function that opened the file turns it into a status.
class ConfigError : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit ConfigError(const Parts&... parts) : std::runtime_error(absl::StrCat(parts...)) {}
};

// Typed access to a JSON object, with errors that name the field. Null counts as absent.
class Fields {
 public:
  explicit Fields(Json object) : object_(std::move(object)) {
    if (!object_.is_object()) throw ConfigError("expected an object, not ", object_.type_name());
  }

  bool Has(const char* name) const { return object_.contains(name) && !object_[name].is_null(); }

  template <typename T>
  T Get(const char* name) const {
    if (!Has(name)) throw ConfigError("the field '", name, "' is missing");
    try {
      return object_[name].get<T>();
    } catch (const Json::exception&) {
      throw ConfigError("the field '", name, "' has the wrong type");
    }
  }

  template <typename T>
  T Get(const char* name, T fallback) const {
    return Has(name) ? Get<T>(name) : std::move(fallback);
  }

  // For a choice of which Cohort has only the default.
  void Require(const char* name, const std::string& supported) const {
    const std::string given = Get(name, supported);
    if (given != supported)
      throw ConfigError("the value '", given, "' of ", name, " is not supported");
  }

  // A count or a width.
  int Size(const char* name, int most = 1 << 24) const {
    const auto value = Get<double>(name);
    if (value < 1 || value > most || value != static_cast<int>(value)) {
      throw ConfigError("the field '", name, "' is ", value, ", outside 1 to ", most);
    }
    return static_cast<int>(value);
  }

  const Json& json() const { return object_; }

 private:
  Json object_;
};

}  // namespace cohort
