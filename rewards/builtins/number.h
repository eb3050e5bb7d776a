#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace cohort {

// A number as it was written, compared exactly: 0.50 equals 1/2, and 0.333 does not equal 1/3.
class Number {
 public:
  // Reads "1,200.5", ".5", "1e-3" or "3/4", without a sign, and removes it from the text's front.
  static std::optional<Number> Consume(absl::string_view& text);

  // These are empty where the result is undefined, or the digits are too many to multiply.
  std::optional<Number> Over(const Number& divisor) const;
  // For a mixed number. Both must be positive.
  std::optional<Number> Plus(const Number& other) const;

  Number operator-() const;
  bool operator==(const Number& other) const;

 private:
  Number(std::string numerator, std::string denominator, int exponent);

  static std::optional<Number> ConsumeDecimal(absl::string_view& text);

  // The value is numerator_ / denominator_ * 10^exponent_. The digits have no zeros at either end,
  // so zero's numerator is empty.
  bool negative_ = false;
  std::string numerator_;
  std::string denominator_;
  int exponent_;
};

}  // namespace cohort
