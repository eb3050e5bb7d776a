#include "runtime/comm/shard_group.h"

#include <ATen/ops/full.h>

#include "runtime/base/status.h"

namespace cohort {

absl::Status ShardGroup::Join(const Meeting& meeting) {
  Leave();
  ASSIGN_OR_RETURN(collective_, Collective::Create(meeting.rendezvous, meeting.place));
  rendezvous_ = meeting.rendezvous;
  index_ = meeting.place.rank;
  count_ = meeting.place.size;
  return absl::OkStatus();
}

void ShardGroup::Leave() { *this = {}; }

absl::StatusOr<std::vector<int64_t>> ShardGroup::Exchange(int64_t number) {
  if (!rendezvous_) return std::vector{number};
  const std::string name = absl::StrCat("exchange ", ++exchanges_, " shard ");
  RETURN_IF_ERROR(rendezvous_->Set(absl::StrCat(name, index_), absl::StrCat(number)));
  std::vector<int64_t> numbers;
  for (int shard = 0; shard < count_; ++shard) {
    const absl::StatusOr<std::string> text = rendezvous_->Get(absl::StrCat(name, shard));
    RETURN_IF_ERROR(WithContext(text.status(), absl::StrCat("waiting for shard ", shard)));
    numbers.push_back(std::stoll(*text));
  }
  return numbers;
}

void ShardGroup::Check(const absl::Status& status) const {
  if (status.ok()) return;
  throw std::runtime_error(absl::StrCat("shard ", index_, " of ", count_,
                                        " cannot reach the others: ", status.message()));
}

at::Tensor ShardGroup::Sum(const at::Tensor& part) const {
  if (count_ == 1 || part.numel() == 0) return part;
  const at::Tensor sum = part.contiguous();
  Check(collective_->Sum(sum));
  return sum;
}

bool ShardGroup::Any(bool own, const at::TensorOptions& options) const {
  if (count_ == 1) return own;
  return Sum(at::full({1}, own ? 1 : 0, options)).item<float>() > 0 || own;
}

at::Tensor ShardGroup::Stack(const at::Tensor& own) const {
  std::vector<int64_t> sizes = own.sizes().vec();
  sizes.insert(sizes.begin(), count_);
  const at::Tensor all = own.new_zeros(sizes);
  all[index_].copy_(own);
  return Sum(all);
}

void ShardGroup::BroadcastFromFirst(const at::Tensor& tensor) const {
  if (count_ > 1) Check(collective_->BroadcastFromFirst(tensor));
}

}  // namespace cohort
