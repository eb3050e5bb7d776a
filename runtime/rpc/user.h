#pragma once

#include <optional>
#include <string>

namespace cohort {

// Whoever a token or a certificate stands for. The default is the holder of the service's own
// token.
struct User {
  enum Role { kUser, kWorker, kAdmin };

  bool is_admin() const { return role == kAdmin; }
  bool MaySee(const std::string& owner) const {
    return is_admin() || (role == kUser && owner == name);
  }

  std::string name = "admin";
  Role role = kAdmin;
  std::string token;
  std::string certificate;  // Its common name.

  double weight = 1;
  // An admin has neither of these two limits.
  int max_priority = 0;
  bool python_rewards = false;
  // In place of the service's own. 0 is no limit.
  std::optional<double> max_running_jobs, max_queued_jobs, max_job_hours, max_job_gib;
};

}  // namespace cohort
