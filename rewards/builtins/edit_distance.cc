#include "rewards/builtins/edit_distance.h"

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace cohort {
namespace {

// Numbers the distinct characters from 0.
using Alphabet = std::unordered_map<uint32_t, int32_t>;

std::vector<int32_t> Letters(absl::string_view text, Alphabet& alphabet) {
  std::vector<int32_t> letters;
  for (size_t i = 0; i < text.size();) {
    uint32_t bytes = static_cast<uint8_t>(text[i++]);
    while (i < text.size() && (text[i] & 0xC0) == 0x80) {
      bytes = bytes << 8 | static_cast<uint8_t>(text[i++]);
    }
    letters.push_back(alphabet.try_emplace(bytes, alphabet.size()).first->second);
  }
  return letters;
}

// Myers' bit-vector algorithm (1999). Neighbours in the table of distances differ by at most 1, so
// two words hold the differences down a column of 64 rows. One band of 64 rows runs at a time.
int64_t Distance(const std::vector<int32_t>& rows, const std::vector<int32_t>& columns,
                 size_t alphabet_size) {
  std::vector<int8_t> edge(columns.size(), 1);  // The differences along the last finished row.
  std::vector<uint64_t> rows_with(alphabet_size);
  for (size_t top = 0; top < rows.size(); top += 64) {
    const size_t height = std::min<size_t>(64, rows.size() - top);
    for (size_t i = 0; i < height; ++i) rows_with[rows[top + i]] |= uint64_t{1} << i;
    uint64_t down_plus = ~uint64_t{0};
    uint64_t down_minus = 0;
    for (size_t j = 0; j < columns.size(); ++j) {
      const uint64_t carry_plus = edge[j] > 0;
      const uint64_t carry_minus = edge[j] < 0;
      const uint64_t vertical = rows_with[columns[j]] | down_minus;
      const uint64_t equal = rows_with[columns[j]] | carry_minus;
      const uint64_t horizontal = (((equal & down_plus) + down_plus) ^ down_plus) | equal;
      uint64_t across_plus = down_minus | ~(horizontal | down_plus);
      uint64_t across_minus = down_plus & horizontal;
      edge[j] = static_cast<int>(across_plus >> (height - 1) & 1) -
                static_cast<int>(across_minus >> (height - 1) & 1);
      across_plus = across_plus << 1 | carry_plus;
      across_minus = across_minus << 1 | carry_minus;
      down_plus = across_minus | ~(vertical | across_plus);
      down_minus = across_plus & vertical;
    }
    for (size_t i = 0; i < height; ++i) rows_with[rows[top + i]] = 0;
  }
  int64_t distance = rows.size();
  for (const int8_t difference : edge) distance += difference;
  return distance;
}

}  // namespace

double EditSimilarity(absl::string_view a, absl::string_view b) {
  if (a == b) return 1;
  Alphabet alphabet;
  const std::vector<int32_t> rows = Letters(a, alphabet);
  const std::vector<int32_t> columns = Letters(b, alphabet);
  const double longer = std::max(rows.size(), columns.size());
  return 1 - Distance(rows, columns, alphabet.size()) / longer;
}

}  // namespace cohort
